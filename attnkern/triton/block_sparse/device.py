"""Reads the lists of the blocks that a mask leaves to each tile.

A tile has one row of an int32 array: a count, that many entries in rising order, and perhaps each block's write order.
An entry is the number of a block, above a bit for each clause of the mask that hides a part of it. A sequence that is
longer than its rows allow for has no lists, and applies every clause to every block of its band.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.mask import Band, seen_blocks
from attnkern.triton.common.mods import ALL_CLAUSES, MOST_CLAUSES, KernelMods
from attnkern.triton.common.primitives import decode_int
from attnkern.triton.common.sequences import Sequence

# The array starts with the number of the last call that found the mask's tensors changed. Next is the count of a queue
# of tiles. A kernel leaves it at 0, so no launch is needed to clear it.
CLAIMED, FIRST_ROW = tl.constexpr(1), tl.constexpr(2)
# Without lists, the index of a block is its number less this.
_UNLISTED = tl.constexpr(1 << 30)


class Lists(NamedTuple):
    """The numbers are encoded."""

    base: tl.tensor
    capacity: tl.tensor  # entries in a row
    width: tl.tensor  # of a row
    # In rows. They are 0 where the lists are the same for all.
    sequence_stride: tl.tensor
    head_stride: tl.tensor


@triton.jit
def listed_blocks(
    mods: "KernelMods | None",
    sequence: Sequence,
    head: tl.tensor,
    band: Band,
    row: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    AT_LEAST: tl.constexpr = 0,
) -> tuple[tl.tensor, tl.tensor]:
    """Like `seen_blocks`, but the range is one of indices for `block_at`. `row` is a multiple of BLOCK_M."""
    first, end = seen_blocks(band, row, BLOCK_M, BLOCK_N, AT_LEAST)
    if mods is not None and mods.has_mask:
        is_listed, start = has_lists(mods, band, BLOCK_N), row_start(mods, sequence, head, row, BLOCK_M)
        count = tl.load(mods.lists.base + start, is_listed, other=end - first)
        first = tl.where(is_listed, start + 1, first - _UNLISTED)
        end = first + count
    return first, end


@triton.jit
def block_at(mods: "KernelMods | None", index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The number of a block, and the clauses of the mask that it needs."""
    block, clauses = index, 0
    if mods is not None and mods.has_mask:
        entry = tl.load(mods.lists.base + index, index >= 0, other=entry_of(index + _UNLISTED, ALL_CLAUSES))
        block, clauses = entry >> MOST_CLAUSES, entry & ALL_CLAUSES
    return block, clauses


@triton.jit
def in_steps(
    mods: "KernelMods | None", blocks: tl.tuple, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A range of `listed_blocks` for `key_at`. Without a mask it counts in keys, which spares the loop registers."""
    step = 1 if mods is not None and mods.has_mask else BLOCK_N
    return blocks[0] * step, blocks[1] * step, step


@triton.jit
def key_at(mods: "KernelMods | None", place: tl.tensor, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Like `block_at`, but gives the first key of the block."""
    key, clauses = block_at(mods, tl.cast(place, tl.int32))
    if mods is not None and mods.has_mask:
        key *= BLOCK_N
    return key, clauses


@triton.jit
def write_order(mods: "KernelMods | None", first: tl.tensor, block: tl.tensor, in_band: tl.tensor) -> tl.tensor:
    """How many earlier tiles list this block. `first` starts the range of this one; `in_band` is for no mask."""
    order = in_band
    if mods is not None and mods.has_mask:
        order = tl.load(mods.lists.base + (first + decode_int(mods.lists.capacity) + block), first >= 0, other=in_band)
    return order


@triton.jit
def entry_of(block: tl.tensor, clauses: tl.tensor) -> tl.tensor:
    return (tl.cast(block, tl.int32) << MOST_CLAUSES) | clauses


@triton.jit
def has_lists(mods: KernelMods, band: Band, BLOCK_N: tl.constexpr) -> tl.tensor:
    return (band.seq_k > 0) & (band.seq_k <= decode_int(mods.lists.capacity) * BLOCK_N)


@triton.jit
def row_start(
    mods: KernelMods, sequence: Sequence, head: tl.tensor, row: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Packed sequences have a stride of 1, which makes room for the short tile that each may end with."""
    start = sequence.keys.start if mods.keys_down else sequence.queries.start
    tile = sequence.number * decode_int(mods.lists.sequence_stride) + start // BLOCK_M + row // BLOCK_M
    return FIRST_ROW + (head * decode_int(mods.lists.head_stride) + tile) * decode_int(mods.lists.width)
