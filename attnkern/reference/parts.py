"""Cuts a dense batch and its heads into parts whose tiles fit a budget."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from attnkern.problem import Problem
from attnkern.reference.pool import Pool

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


def cut(start: int, stop: int, step: int) -> list[slice]:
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


def parts_of(problem: Problem, padding: Padding | None, pool: Pool | None = None) -> Iterator[Part]:
    budget = _CPU_BUDGET if problem.q.is_cpu else _DEVICE_BUDGET
    rows, keys = problem.group * min(problem.seq_q, TILE_ROWS), min(problem.seq_k, TILE_KEYS)
    fitting = max(1, budget // max(rows * keys, max(rows, keys) * max(problem.dim, problem.dim_v)))
    batch_slices = cut(0, problem.batch, max(1, fitting // problem.kv_heads))
    for batches, kv_heads in itertools.product(batch_slices, cut(0, problem.kv_heads, fitting)):
        heads = slice(kv_heads.start * problem.group, kv_heads.stop * problem.group)
        piece = indexed(problem, batches, heads, kv_heads)._replace(
            q=problem.q[batches, :, heads],
            k=problem.k[batches, :, kv_heads],
            v=problem.v[batches, :, kv_heads],
        )
        its_padding = None if padding is None else Padding(*(field[batches] for field in padding))
        its_pool = None if pool is None else pool.part(batches, kv_heads)
        yield Part(piece, its_padding, its_pool, batches, heads, kv_heads)
