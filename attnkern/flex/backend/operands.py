"""A Problem as FlexAttention takes it: heads before tokens, few layouts, and every free number in a tensor."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.flex.backend import blocks
from attnkern.flex.backend.blocks import BLOCK, Band, BlockLists, Documents, Ranges, block_lists_of_ranges
from attnkern.flex.backend.mods import Mod, Scoring
from attnkern.flex.backend.support import padded_dim
from attnkern.mods.ir.traced import TracedMods, with_grid_in_mask
from attnkern.problem import Gradients, Outcome, Problem
from attnkern.semantics.stats import has_weights


class Sparsity(NamedTuple):
    """What the host knows that helps to list the blocks of a caller's mask. No compiled function reads it."""

    band: Band | None  # None if packed
    reach: int  # how many keys a block of queries may span. If packed, a guess
    settled: TracedMods | None  # the mods as they came, if their grid alone gives the kinds of our blocks


class RowShifts(NamedTuple):
    values: Tensor  # [batch, heads, seq_q], subtracted from each row's logits
    is_visited: Tensor  # for each block of queries. The results of the others mean nothing


class Operands(NamedTuple):
    q: Tensor  # [batch, heads, seq_q, padded dim]
    k: Tensor  # [batch, kv_heads, seq_k, padded dim]
    v: Tensor  # [batch, kv_heads, seq_k, padded dim_v]
    blocks: BlockLists
    lowest: Tensor  # the visible diagonals, as in Band; if packed, those of each query
    highest: Tensor
    scoring: Scoring
    sinks: Tensor | None
    dim: int  # before padding
    dim_v: int
    return_lse: bool
    mask: Mod | None  # right for every pair by itself. `blocks` do not follow it yet
    score: Mod | None
    sparsity: Sparsity | None
    shifts: RowShifts | None = None

    @classmethod
    def of(cls, problem: Problem, documents: Documents | None = None) -> "Operands":
        device = problem.q.device
        if documents is None:
            band = Band.of(problem)
            lists = blocks.kept_block_lists(band, device)
            lowest, highest = blocks.integer(band.lowest, device), blocks.integer(band.highest, device)
        else:
            lists = block_lists_of_ranges(documents.ranges)
            lowest, highest = documents.diagonals()
        mask, score, sparsity = _mods(problem, documents)
        # Each tensor is detached into an object of its own: Dynamo recompiles when two inputs become the same one.
        return cls(
            # The output takes the layout of q, and must have its tokens outermost.
            q=_heads_first(problem.q, may_stay_head_major=False),
            k=_heads_first(problem.k, may_stay_head_major=True),
            v=_heads_first(problem.v, may_stay_head_major=True),
            blocks=lists,
            lowest=lowest.detach(),
            highest=highest.detach(),
            scoring=_scoring(problem, documents),
            sinks=None if problem.sinks is None else _dense(problem.sinks.float()).detach(),
            dim=problem.dim,
            dim_v=problem.dim_v,
            return_lse=problem.return_lse,
            mask=mask,
            score=score,
            sparsity=sparsity,
        )


class BackwardOperands(NamedTuple):
    """What the backward pass takes beside the Operands."""

    out: Tensor  # [batch, heads, seq_q, padded dim_v]
    row_max: Tensor  # [batch, heads, seq_q]
    row_sum: Tensor
    # The row max, or 0 in a row without weights. Inductor's backward kernel can capture only an input of the graph.
    shifts: Tensor
    d_out: Tensor
    d_lse: Tensor | None
    query_blocks: BlockLists  # for each block of keys
    deterministic: bool

    @classmethod
    def of(cls, problem: Problem, outcome: Outcome, seen_by: Ranges | None = None) -> "BackwardOperands":
        """`seen_by` has the queries that see each key, if the problem is packed."""
        if seen_by is None:
            lists = blocks.kept_block_lists(Band.of(problem).transposed, problem.q.device)
        else:
            lists = block_lists_of_ranges(seen_by)
        return cls(
            out=_heads_first(outcome.out, may_stay_head_major=False),
            row_max=per_row(outcome.stats[..., 0]),
            row_sum=per_row(outcome.stats[..., 1]),
            shifts=per_row(outcome.stats[..., 0].where(has_weights(outcome.stats), 0)),
            d_out=_heads_first(outcome.d_out, may_stay_head_major=True),
            d_lse=None if outcome.d_lse is None else per_row(outcome.d_lse),
            # A symmetric band has the same cached lists both ways.
            query_blocks=BlockLists(*(tensor.detach() for tensor in lists)),
            deterministic=problem.deterministic,
        )


# The output, the lse if it was asked for, and with RowShifts the lse of the keys' shifted logits.
FlexResult = tuple[Tensor, Tensor | None, Tensor | None]
# What a variant supplies: the two passes, eager or compiled.
Attend = Callable[[Operands], FlexResult]
Differentiate = Callable[[Operands, BackwardOperands], Gradients]


def _mods(problem: Problem, documents: Documents | None) -> tuple[Mod | None, Mod | None, Sparsity | None]:
    if problem.mods is None:
        return None, None, None
    mods, places = with_grid_in_mask(problem.mods), None if documents is None else documents.places()
    mask, score = Mod.of(mods.mask, mods.tensors, places), Mod.of(mods.score, mods.tensors, places, mods.wanted)
    if mods.mask is None:
        return None, score, None
    band = None if problem.is_packed else Band.of(problem)
    reach = BLOCK + (2 * problem.max_seqlen_k if band is None else band.highest - band.lowest)
    is_open = band is not None and problem.left is None and problem.right is None
    is_settled = is_open and mods.grid is not None and mods.grid.rows % BLOCK == mods.grid.keys % BLOCK == 0
    settled = problem.mods if is_settled else None
    return mask, score, Sparsity(band, reach, settled)


def _scoring(problem: Problem, documents: Documents | None) -> Scoring:
    device, slopes, shift = problem.q.device, problem.alibi_slopes, None
    if slopes is not None and documents is not None:
        slopes, shift = per_row(slopes.float()[documents.sequence].T[None]), documents.shift
    elif slopes is not None:
        slopes = _dense((slopes[0] if problem.batch == 1 or slopes.stride(0) == 0 else slopes).float()).detach()
        shift = blocks.integer(problem.seq_k - problem.seq_q, device).detach()
    # FlexAttention rounds dS before it applies its own scale, and float16 could overflow.
    is_default = problem.scale == problem.dim**-0.5 and not (problem.return_stats and problem.q.dtype == torch.float16)
    scale = None if is_default else blocks.real(problem.scale, device).detach()
    softcap = None if problem.softcap is None else blocks.real(problem.softcap, device).detach()
    return Scoring(scale, softcap, slopes, shift)


def _heads_first(tensor: Tensor, may_stay_head_major: bool) -> Tensor:
    """A dense `[batch, heads, seq, padded dim]` tensor, copied only if `tensor` is not dense already.

    Free strides would reach the kernel as symbols of unknown alignment, which costs it its wide loads.
    """
    batch, seq, heads, dim = tensor.shape
    if (width := padded_dim(dim)) != dim:
        tensor = torch.nn.functional.pad(tensor, (0, width - dim))
    if may_stay_head_major and not tensor.is_contiguous() and _is_dense(tensor.transpose(1, 2)):
        head_stride, token_stride = seq * width, width
    else:
        tensor = _dense(tensor)
        head_stride, token_stride = width, heads * width
    # Spelt out because an axis of size 1 may carry any stride; detached so that Dynamo ignores the base of the view.
    return tensor.as_strided((batch, heads, seq, width), (seq * heads * width, head_stride, token_stride, 1)).detach()


def per_row(tensor: Tensor) -> Tensor:
    """A dense `[batch, heads, seq]` tensor, with its strides spelt out likewise."""
    _, heads, seq = tensor.shape
    return _dense(tensor).as_strided(tensor.shape, (heads * seq, seq, 1)).detach()


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.storage_offset() == 0


def _dense(tensor: Tensor) -> Tensor:
    return tensor if _is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)
