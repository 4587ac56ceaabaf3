"""Applies a call's score and mask functions to a tile. A kernel is compiled without them when it gets None."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.mask import relative
from attnkern.triton.common.primitives import settled
from attnkern.triton.common.sequences import Sequence

MOST_CLAUSES = tl.constexpr(4)
ALL_CLAUSES = tl.constexpr((1 << MOST_CLAUSES.value) - 1)


class KernelMods(NamedTuple):
    """Made for one kernel. What is absent is False, since a tuple that holds None cannot be compared with None."""

    captured: tl.tuple  # for each tensor its pointer, and then the encoded size and stride of each axis
    lists: tl.tuple  # the `Lists` of the mask
    score: tl.constexpr  # (score, pairs, captured) -> the new score
    sloped: tl.constexpr  # likewise -> the new score, and its derivative by the old one
    mask: tl.constexpr  # (pairs, captured, CLAUSE) -> whether that clause holds
    has_score: tl.constexpr
    has_slope: tl.constexpr  # other than 1
    has_mask: tl.constexpr
    clause_count: tl.constexpr
    is_cached: tl.constexpr
    keys_down: tl.constexpr  # whether the kernel's tiles have their keys down and their queries across


class Pairs(NamedTuple):
    """The inputs of a Program, which broadcast to a tile."""

    b: tl.tensor
    h: tl.tensor
    q_idx: tl.tensor
    kv_idx: tl.tensor
    row: tl.tensor
    gap: tl.tensor  # q_idx - kv_idx, as float32
    first_q_idx: tl.tensor  # scalars, which are read only if the KernelMods were made for aligned tiles
    first_kv_idx: tl.tensor


class Site(NamedTuple):
    """What mods need to know of a block besides its corner."""

    sequence: Sequence
    head: tl.tensor  # of the queries
    clauses: tl.tensor  # a bit for each clause of the mask that hides any of its pairs


@triton.jit
def modify(
    scores: tl.tensor,
    mods: "KernelMods | None",
    site: Site,
    row: tl.tensor,
    column: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
) -> tl.tensor:
    """The band's mask must follow, since a score function may return anything for what that hides."""
    if mods is not None:
        scores = _rescore(scores, mods, tile_pairs(mods, site.sequence, site.head, row, column, down, across))
        if mods.has_score:
            scores = settled(scores)
        scores = hide(scores, mods, site, row, column, down, across)
    return scores


@triton.jit
def modify_pairs(scores: tl.tensor, mods: KernelMods, pairs: Pairs) -> tl.tensor:
    """For a kernel that reads no lists."""
    scores = _rescore(scores, mods, pairs)
    for clause in tl.static_range(mods.clause_count):
        scores = tl.where(mods.mask(pairs, mods.captured, clause), scores, float("-inf"))
    return scores


@triton.jit
def hide(
    scores: tl.tensor,
    mods: KernelMods,
    site: Site,
    row: tl.tensor,
    column: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
) -> tl.tensor:
    for clause in tl.static_range(mods.clause_count):
        if site.clauses & (1 << clause) != 0:
            # Always 0. It keeps each clause's indices inside its branch, where other blocks need no registers for them.
            shift = (column >> 31) << (8 + clause)
            pairs = tile_pairs(mods, site.sequence, site.head, row + shift, column + shift, down, across)
            scores = tl.where(mods.mask(pairs, mods.captured, clause), scores, float("-inf"))
    return scores


@triton.jit
def _rescore(scores: tl.tensor, mods: KernelMods, pairs: Pairs) -> tl.tensor:
    if mods.has_score:
        scores, _ = tl.broadcast(mods.score(scores, pairs, mods.captured), scores)
    return scores


@triton.jit
def tile_pairs(
    mods: KernelMods,
    sequence: Sequence,
    head: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
) -> Pairs:
    """Of the tile that starts at (`row`, `column`)."""
    rows, columns = (row + down)[:, None], (column + across)[None, :]
    q_shift, kv_shift = _shifts(mods, sequence)
    if mods.keys_down:
        by_column, by_row = _floats_apart(across, down + (row + kv_shift - column - q_shift))
        gap = by_column - by_row
        pairs = Pairs(sequence.number, head, columns + q_shift, rows + kv_shift, columns, gap, column, row)
    else:
        by_column, by_row = _floats_apart(across, down + (row + q_shift - column - kv_shift))
        gap = by_row - by_column
        pairs = Pairs(sequence.number, head, rows + q_shift, columns + kv_shift, rows, gap, row, column)
    return pairs


@triton.jit
def any_pairs(mods: KernelMods, sequence: Sequence, head: tl.tensor, queries: tl.tensor, keys: tl.tensor) -> Pairs:
    """For a tile of any queries, heads and keys. All three broadcast, and count from the start of their span."""
    q_shift, kv_shift = _shifts(mods, sequence)
    q_idx, kv_idx = queries + q_shift, keys + kv_shift
    return Pairs(sequence.number, head, q_idx, kv_idx, queries, (q_idx - kv_idx).to(tl.float32), q_shift, kv_shift)


@triton.jit
def _floats_apart(across: tl.tensor, per_row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`relative` as floats, whose difference costs one instruction a score and no conversion."""
    by_column, by_row = relative(across, per_row)
    # Subtracting a constant 0 among the others can crash the vectoriser of Triton 3.7.
    return (by_column + 1).to(tl.float32), (by_row + 1).to(tl.float32)


@triton.jit
def _shifts(mods: KernelMods, sequence: Sequence) -> tuple[tl.tensor, tl.tensor]:
    """The q_idx and kv_idx at which the spans start. In a cache both are positions."""
    q_shift, kv_shift = 0, 0
    if mods.is_cached:
        kv_shift = sequence.keys.start
        q_shift = kv_shift + sequence.keys.length - sequence.queries.length
    return q_shift, kv_shift
