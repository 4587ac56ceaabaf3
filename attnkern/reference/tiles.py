"""Divides a batch and its heads into parts that fit a budget, and scores a tile: `[batch, heads, rows, keys]`."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from attnkern.problem import Problem
from attnkern.reference.mods import TileMods
from attnkern.reference.paged_kv import Pool
from attnkern.semantics import dropout

TILE_ROWS = 256
TILE_KEYS = 1024
# Elements in one temporary. A CPU wants them in its cache; an accelerator wants few launches.
_CPU_BUDGET = 1 << 20
_DEVICE_BUDGET = 1 << 24


class Padding(NamedTuple):
    """How packed sequences were laid out as a dense batch. Each field is `[batch]`.

    The padding comes first. Masks align at the bottom right, so it changes no distance from a query to a key.
    """

    sequence: Tensor  # its index among the packed sequences
    queries: Tensor  # how many rows of zeros come before its first query
    keys: Tensor


class Part(NamedTuple):
    problem: Problem
    padding: Padding | None
    pool: Pool | None  # where there is one, the Problem's k and v have only their shapes
    # Where it lies in the whole.
    batches: slice
    heads: slice
    kv_heads: slice


def slices(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def indexed(problem: Problem, sequences: Tensor | slice, heads: slice, kv_heads: slice) -> Problem:
    """With the options that are given by sequence or by head cut down to these."""
    slopes, sinks = problem.alibi_slopes, problem.sinks
    descales = (problem.q_descale, problem.k_descale, problem.v_descale)
    q_descale, k_descale, v_descale = (None if x is None else x[sequences, kv_heads] for x in descales)
    return problem._replace(
        alibi_slopes=None if slopes is None else slopes[sequences, heads],
        sinks=None if sinks is None else sinks[heads],
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
    )


def budget_of(problem: Problem) -> int:
    return _CPU_BUDGET if problem.q.is_cpu else _DEVICE_BUDGET


def parts_of(problem: Problem, padding: Padding | None, pool: Pool | None = None) -> Iterator[Part]:
    rows, keys = problem.group * min(problem.seq_q, TILE_ROWS), min(problem.seq_k, TILE_KEYS)
    fitting = max(1, budget_of(problem) // max(rows * keys, max(rows, keys) * max(problem.dim, problem.dim_v)))
    batch_slices = slices(0, problem.batch, max(1, fitting // problem.kv_heads))
    for batches, kv_heads in itertools.product(batch_slices, slices(0, problem.kv_heads, fitting)):
        heads = slice(kv_heads.start * problem.group, kv_heads.stop * problem.group)
        piece = indexed(problem, batches, heads, kv_heads)._replace(
            q=problem.q[batches, :, heads],
            k=problem.k[batches, :, kv_heads],
            v=problem.v[batches, :, kv_heads],
        )
        its_padding = None if padding is None else Padding(*(field[batches] for field in padding))
        its_pool = None if pool is None else pool.part(batches, kv_heads)
        yield Part(piece, its_padding, its_pool, batches, heads, kv_heads)


def working_dtype(problem: Problem) -> torch.dtype:
    return torch.float64 if problem.q.dtype == torch.float64 else torch.float32


def grouped_matmul(per_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """Stacks the rows of a group's heads, so that K and V are never repeated."""
    batch, heads, rows, inner = per_head.shape
    return (per_head.view(batch, per_kv_head.shape[1], -1, inner) @ per_kv_head).view(batch, heads, rows, -1)


class QueryTile:
    def __init__(self, part: Part, rows: slice) -> None:
        self.part, self.problem, self.rows = part, part.problem, rows
        self.dtype = working_dtype(self.problem)
        self.q = self.load(self.problem.q, rows).contiguous()
        shift = self.problem.seq_k - self.problem.seq_q
        self.positions = slice(rows.start + shift, rows.stop + shift)
        self._hidden_rows: Tensor | bool = False

    def load(self, tensor: Tensor, tokens: slice) -> Tensor:
        """May be a view of the caller's tensor, so it must not be written."""
        return tensor[:, tokens].transpose(1, 2).to(self.dtype)

    def keys(self, keys: slice) -> Tensor:
        return self._load_either("k", keys)

    def values(self, keys: slice) -> Tensor:
        return self._load_either("v", keys)

    def descaled(self, tile: Tensor, *descales: Tensor | None) -> Tensor:
        """In place. Applied to a product rather than to its fp8 factors, which then stay exact."""
        given = [descale.to(self.dtype) for descale in descales if descale is not None]
        if given:
            factor = functools.reduce(torch.mul, given)
            tile.unflatten(1, (self.problem.kv_heads, -1)).mul_(factor[:, :, None, None, None])
        return tile

    def key_tiles(self) -> list[slice]:
        """Together they cover every key that one of these queries sees."""
        left, right, seq_k = self.problem.left, self.problem.right, self.problem.seq_k
        first = 0 if left is None else max(0, self.positions.start - left)
        end = seq_k if right is None else min(seq_k, self.positions.stop + right)
        return slices(first, end, TILE_KEYS)

    def sees_no_key(self) -> Tensor:
        """Without mods only the right side of a window can hide every key, since no query sits past the last one."""
        if self.problem.mods is not None:
            is_empty = self.q.new_ones((), dtype=torch.bool)
            for keys in self.key_tiles():
                is_empty = is_empty & (self.to_logits(self.scores(keys), keys) == -math.inf).all(3, keepdim=True)
            return is_empty
        if self.problem.right is None:
            return self.q.new_zeros((), dtype=torch.bool)
        first_key = 0 if self.part.padding is None else self.part.padding.keys[:, None, None, None]
        return self._indices(self.positions)[:, None] + self.problem.right < first_key

    def hide_rows(self, rows: Tensor) -> None:
        """They stay empty when their queries are zeroed, though a score_mod might then let them see."""
        self._hidden_rows = rows

    def scores(self, keys: slice) -> Tensor:
        scores = grouped_matmul(self.q, self.keys(keys).mT)
        return self.descaled(scores, self.problem.q_descale, self.problem.k_descale).mul_(self.problem.scale)

    def to_logits(self, scores: Tensor, keys: slice) -> Tensor:
        """In place."""
        return self.modded_and_masked(self.capped_and_sloped(scores, keys), keys)

    def capped_and_sloped(self, scores: Tensor, keys: slice) -> Tensor:
        """In place."""
        if (softcap := self.problem.softcap) is not None:
            scores.div_(softcap).tanh_().mul_(softcap)
        return self.sloped(scores, keys)

    def sloped(self, scores: Tensor, keys: slice) -> Tensor:
        """In place."""
        if self.problem.alibi_slopes is not None:
            slopes = self.problem.alibi_slopes[:, :, None, None].to(self.dtype)
            scores.addcmul_(slopes, self._ahead(keys).abs().to(self.dtype), value=-1)
        return scores

    def modded_and_masked(self, scores: Tensor, keys: slice) -> Tensor:
        """In place."""
        problem, positions = self.problem, self.positions
        if (mods := self.mods(keys)) is not None:
            scores.copy_(torch.where(mods.hidden() | self._hidden_rows, -math.inf, mods.changed(scores)))
        # The keys between the two edges of the window are seen by every query.
        if problem.left is not None and keys.start < (end := min(keys.stop, positions.stop - 1 - problem.left)):
            hidden = self._ahead(slice(keys.start, end)) < -problem.left
            scores[..., : end - keys.start].masked_fill_(hidden, -math.inf)
        if problem.right is not None and (start := max(keys.start, positions.start + problem.right + 1)) < keys.stop:
            hidden = self._ahead(slice(start, keys.stop)) > problem.right
            scores[..., start - keys.start :].masked_fill_(hidden, -math.inf)
        if self.part.padding is not None:
            scores.masked_fill_(self._indices(keys) < self.part.padding.keys[:, None, None, None], -math.inf)
        return scores

    def dropout_factors(self, keys: slice) -> Tensor | None:
        """What dropout multiplies each weight by. None without dropout."""
        seed, p = self.problem.dropout_seed, self.problem.dropout_p
        return None if seed is None else dropout.kept(seed, p, *self._place(keys)).to(self.dtype).div_(1 - p)

    def mods(self, keys: slice) -> TileMods | None:
        if self.problem.mods is None:
            return None
        b, h, row, kv_idx = (index[(None,) * (4 - index.ndim)] for index in self._place(keys))
        q_idx = row
        if self.part.pool is not None:
            origin = self.part.pool.origin[:, None, None, None]
            q_idx, kv_idx = (
                (origin + self._indices(self.positions)[:, None]).int(),
                (origin + self._indices(keys)).int(),
            )
        return TileMods(self.problem.mods, {"b": b, "h": h, "q_idx": q_idx, "kv_idx": kv_idx, "row": row})

    def _place(self, keys: slice) -> list[Tensor]:
        """Each pair's sequence, head, query and key, in int32. The last two are negative in the padding."""
        padding = self.part.padding
        sequence = self._indices(self.part.batches) if padding is None else padding.sequence
        head, query, key = self._indices(self.part.heads), self._indices(self.rows)[:, None], self._indices(keys)
        if padding is not None:
            query, key = query - padding.queries[:, None, None, None], key - padding.keys[:, None, None, None]
        return [index.int() for index in (sequence[:, None, None, None], head[:, None, None], query, key)]

    def _load_either(self, side: Literal["k", "v"], keys: slice) -> Tensor:
        pool, padding = self.part.pool, self.part.padding
        if pool is None:
            return self.load(getattr(self.problem, side), keys)
        assert padding is not None
        return self.load(pool.gather(getattr(pool, side), keys, padding.keys), slice(None))

    def _ahead(self, keys: slice) -> Tensor:
        """How far each key lies after each query."""
        return self._indices(keys) - self._indices(self.positions)[:, None]

    def _indices(self, some: slice) -> Tensor:
        return torch.arange(some.start, some.stop, device=self.q.device)
