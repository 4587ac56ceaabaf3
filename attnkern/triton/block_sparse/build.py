"""The kernel that writes the block lists of `device.py`, for the tiles of the kernel that will read them.

A mask function is evaluated on every block of the band. A grid says at once which blocks are empty or full, for lists
of keys and of queries alike, and leaves a function only the rest.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnkern.mods.ir import traced
from attnkern.triton._compat import INTERPRETED
from attnkern.triton.block_sparse.device import CLAIMED, entry_of, has_lists, row_start
from attnkern.triton.common.mask import Band, seen_blocks, sees, transposed
from attnkern.triton.common.mods import ALL_CLAUSES, KernelMods, tile_pairs
from attnkern.triton.common.primitives import decode_int
from attnkern.triton.common.sequences import Sequence, divide
from attnkern.triton.scheduler.device import Schedule, first_key, in_cache, tile_count, tile_in_pairs
from attnkern.triton.scheduler.host import SIZE_PARAMETERS

_EMPTY, _PARTIAL, _FULL = map(tl.constexpr, (traced.EMPTY, traced.PARTIAL, traced.FULL))
# Blocks that are looked up in a grid at a time.
_LOOKED_UP = tl.constexpr(8 if INTERPRETED else 256)
_SCAN_TILES, _SCAN_BLOCKS = tl.constexpr(16), tl.constexpr(128)


@triton.jit(do_not_specialize=(*SIZE_PARAMETERS, "call"))
def list_blocks(
    mods: KernelMods,
    call: tl.tensor,  # Unless it is 0, the lists are kept if this call has found nothing changed
    heads: tl.tensor,
    all_heads: tl.tensor,
    tiles_per_head: tl.tensor,
    pairs: tl.tensor,
    sorted_heads: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    metadata: "tl.tensor | None",
    group: tl.tensor,
    left: "tl.tensor | None",
    right: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    PACKED: tl.constexpr,
    KIND: tl.constexpr,  # reads the grid; None if there is none
    GRID_STEPS: tl.constexpr,  # its block size, down and across
    SAMPLES: tl.constexpr,  # enough such steps to cross a block of the lists
    HAS_FUNCTION: tl.constexpr,  # beside the grid
    MARKS_PARTIAL: tl.constexpr,
    HAS_ORDER: tl.constexpr,
    COUNTS_ORDER: tl.constexpr,  # The second launch, which sums what the first has marked
    OVERLAPS: tl.constexpr,  # with the launch before it and the one after
) -> None:
    if OVERLAPS:
        gdc_launch_dependents()
        gdc_wait()
    if (call != 0) & (tl.load(mods.lists.base) != call):
        return
    tl.store(mods.lists.base + CLAIMED, 0)
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata)
    for number in range(tl.program_id(0), tile_count(schedule), tl.num_programs(0)):
        tile = tile_in_pairs(schedule, tl.cast(number, tl.int32), DOWN)
        if mods.is_cached:
            tile = in_cache(tile, PACKED)
        sequence = tile.sequence
        first_head, end_head, row = tile.head, tile.head + 1, tile.row
        if mods.keys_down:
            first_head, end_head, row = first_head * group, end_head * group, first_key(tile, DOWN)
        # The first sequence, or the first head, stands for all that share its lists.
        is_own = (sequence.number == 0) | (decode_int(mods.lists.sequence_stride) > 0)
        end_head = tl.where(decode_int(mods.lists.head_stride) > 0, end_head, 1)
        for head in range(first_head, tl.where(is_own, end_head, 0)):
            if mods.keys_down:
                band = transposed(Band(sequence.queries.length, sequence.keys.length, left, right))
            else:
                band = Band(sequence.queries.length, sequence.keys.length, left, right)
            if has_lists(mods, band, ACROSS):
                if not COUNTS_ORDER:
                    _list_tile(
                        mods,
                        sequence,
                        head,
                        band,
                        row,
                        DOWN,
                        ACROSS,
                        KIND,
                        GRID_STEPS,
                        SAMPLES,
                        HAS_FUNCTION,
                        MARKS_PARTIAL,
                        HAS_ORDER,
                    )
                elif row == 0:
                    _count_order(mods, sequence, head, band, DOWN, ACROSS)


@triton.jit
def _list_tile(
    mods: KernelMods,
    sequence: Sequence,
    head: tl.tensor,
    band: Band,
    row: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    KIND: tl.constexpr,
    GRID_STEPS: tl.constexpr,
    SAMPLES: tl.constexpr,
    HAS_FUNCTION: tl.constexpr,
    MARKS_PARTIAL: tl.constexpr,
    HAS_ORDER: tl.constexpr,
) -> None:
    own = mods.lists.base + row_start(mods, sequence, head, row, DOWN)
    first, end = seen_blocks(band, row, DOWN, ACROSS)
    count = 0
    if KIND is None:
        for block in range(first, end):
            column = tl.cast(block, tl.int32) * ACROSS
            is_seen, clauses = _classify(mods, sequence, head, band, row, column, DOWN, ACROSS)
            tl.store(own + 1 + count, entry_of(block, clauses), is_seen != 0)
            count += is_seen
            if HAS_ORDER:
                tl.store(own + 1 + decode_int(mods.lists.capacity) + block, is_seen)
    else:
        for start in range(first, end, _LOOKED_UP):
            blocks = tl.cast(start, tl.int32) + tl.arange(0, _LOOKED_UP)
            least, most = _kinds(mods, sequence, head, band, row, blocks, DOWN, ACROSS, KIND, GRID_STEPS, SAMPLES)
            seen = ((most != _EMPTY) & (blocks < end)).to(tl.int32)
            hiding = tl.where(least != _FULL if MARKS_PARTIAL else least == _EMPTY, ALL_CLAUSES, 0)
            if HAS_FUNCTION:
                seen, hiding = _classify_partial(mods, sequence, head, band, row, blocks, seen, hiding, DOWN, ACROSS)
            tl.store(own + count + tl.cumsum(seen, 0), entry_of(blocks, hiding), seen != 0)
            count += tl.sum(seen)
            if HAS_ORDER:
                tl.store(own + 1 + decode_int(mods.lists.capacity) + blocks, seen, blocks < end)
    if not mods.keys_down:
        # A forward kernel takes at least one block. All of this one is hidden, by the mask or by the band.
        tl.store(own + 1, entry_of(0, ALL_CLAUSES), count == 0)
        count = tl.maximum(count, 1)
    tl.store(own, count)


@triton.jit
def _kinds(
    mods: KernelMods,
    sequence: Sequence,
    head: tl.tensor,
    band: Band,
    row: tl.tensor,
    blocks: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    KIND: tl.constexpr,
    GRID_STEPS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For each of the `blocks`, the least and the greatest kind among the grid's blocks that it overlaps."""
    least, most = tl.zeros_like(blocks) + _FULL, tl.zeros_like(blocks) + _EMPTY
    for sample in range(SAMPLES[0] * SAMPLES[1]):
        down, across = divide(sample, SAMPLES[1])
        down = tl.minimum(down * GRID_STEPS[0], tl.minimum(DOWN, band.seq_q - row) - 1) + tl.arange(0, 1)
        columns = tl.minimum(blocks * ACROSS + tl.minimum(across * GRID_STEPS[1], ACROSS - 1), band.seq_k - 1)
        kinds = KIND(tile_pairs(mods, sequence, head, row, 0, down, columns), mods.captured).reshape(_LOOKED_UP)
        least, most = tl.minimum(least, kinds), tl.maximum(most, kinds)
    return least, most


@triton.jit
def _classify_partial(
    mods: KernelMods,
    sequence: Sequence,
    head: tl.tensor,
    band: Band,
    row: tl.tensor,
    blocks: tl.tensor,
    seen: tl.tensor,
    hiding: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`seen` and `hiding`, with the answer of `_classify` wherever both are set."""
    is_left = (seen != 0) & (hiding != 0)
    block = tl.max(tl.where(is_left, blocks, -1))
    while block >= 0:
        is_seen, clauses = _classify(mods, sequence, head, band, row, block * ACROSS, DOWN, ACROSS)
        seen, hiding = tl.where(blocks == block, is_seen, seen), tl.where(blocks == block, clauses, hiding)
        block = tl.max(tl.where(is_left & (blocks < block), blocks, -1))
    return seen, hiding


@triton.jit
def _classify(
    mods: KernelMods,
    sequence: Sequence,
    head: tl.tensor,
    band: Band,
    row: tl.tensor,
    column: tl.tensor,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """1 if any pair is seen, and the clauses that hide any. Those outside the band are left to its own mask."""
    down, across = tl.arange(0, DOWN), tl.arange(0, ACROSS)
    pairs = tile_pairs(mods, sequence, head, row, column, down, across)
    in_band = sees(band, row + down, column + across) & (down < band.seq_q - row)[:, None]
    seen = in_band
    for clause in tl.static_range(mods.clause_count):
        seen &= mods.mask(pairs, mods.captured, clause)
    is_seen, clauses = _any(seen), 0
    if is_seen != 0:
        for clause in tl.static_range(mods.clause_count):
            clauses |= _any(in_band & ~mods.mask(pairs, mods.captured, clause)) << clause
    return is_seen, clauses


@triton.jit
def _any(tile: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tile.to(tl.int32), 0), 0)


@triton.jit
def _count_order(
    mods: KernelMods, sequence: Sequence, head: tl.tensor, band: Band, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> None:
    """Replaces each tile's mark for a block by the sum of the marks of the tiles before it."""
    marks = mods.lists.base + 1 + decode_int(mods.lists.capacity)
    for first_block in range(0, tl.cdiv(band.seq_k, ACROSS), _SCAN_BLOCKS):
        blocks = first_block + tl.arange(0, _SCAN_BLOCKS)[None, :]
        before = tl.zeros([1, _SCAN_BLOCKS], tl.int32)
        for first_row in range(0, band.seq_q, _SCAN_TILES * DOWN):
            rows = first_row + tl.arange(0, _SCAN_TILES)[:, None] * DOWN
            first, end = seen_blocks(band, rows, DOWN, ACROSS)
            addresses = marks + row_start(mods, sequence, head, rows, DOWN) + blocks
            is_marked = (rows < band.seq_q) & (blocks >= first) & (blocks < end)
            listed = tl.load(addresses, is_marked, other=0)
            tl.store(addresses, before + tl.cumsum(listed, 0) - listed, is_marked)
            before += tl.sum(listed, 0, keep_dims=True)
