"""The float32 memory in which dQ is summed, with the kernels that run before and after the main one.

It is laid out in blocks of one head's BLOCK_M queries, so that the main kernel needs no bounds. A block has its rows'
TERMS, and its dQ in the order of `in_lane_order`.
"""

import triton
import triton.language as tl

from attnkern.triton.common.load_store import Pointers, load_tile, store_tile
from attnkern.triton.common.sequences import Tile, first_statistic
from attnkern.triton.common.softmax_backward import Scales, delta_of, load_row_terms
from attnkern.triton.scheduler.device import Schedule, first_block, is_spare, tile_in_pairs
from attnkern.triton.scheduler.host import SCHEDULE_PARAMETERS

# Each row's maximum, offset and delta. The fourth pads them to a power of two.
ROW_MAX, OFFSET, DELTA, TERMS = map(tl.constexpr, (0, 1, 2, 4))


@triton.jit
def in_lane_order(dq: tl.tensor) -> tl.tensor:
    """Eight columns after another, and so that one register of a warp's MMA result is 128 adjacent bytes."""
    ROWS: tl.constexpr = dq.shape[0]
    COLUMNS: tl.constexpr = dq.shape[1]
    return dq.reshape(ROWS // 8, 8, COLUMNS // 8, 4, 2).permute(2, 0, 4, 1, 3).reshape(ROWS * COLUMNS)


@triton.jit
def _in_rows(sums: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return sums.reshape(COLUMNS // 8, ROWS // 8, 2, 8, 4).permute(1, 3, 0, 4, 2).reshape(ROWS, COLUMNS)


@triton.jit
def block_of(
    schedule: Schedule, tile: Tile, group: tl.tensor, blocks_per_head: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tensor:
    first = first_block(schedule, tile.sequence, tile.head, group, 0, blocks_per_head, BLOCK_M)
    return (first + tile.row // BLOCK_M).to(tl.int64)


@triton.jit(do_not_specialize=(*SCHEDULE_PARAMETERS, "blocks_per_head"))
def ampere_prepare(
    out: Pointers,
    d_out: Pointers,
    stats: tl.tensor,
    d_lse: "tl.tensor | None",
    sink_delta: "tl.tensor | None",
    unit: tl.tensor,
    scales: Scales,
    terms: tl.tensor,
    dq_sum: tl.tensor,
    blocks_per_head: tl.tensor,
    heads: tl.tensor,
    all_heads: tl.tensor,
    tiles_per_head: tl.tensor,
    pairs: tl.tensor,
    sorted_heads: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    metadata: "tl.tensor | None",
    COLUMNS: tl.constexpr,  # of dQ in the workspace
) -> None:
    BLOCK_M: tl.constexpr = out.block_rows
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata)
    if is_spare(schedule):
        return
    tile = tile_in_pairs(schedule, tl.program_id(0), BLOCK_M)
    block, down = block_of(schedule, tile, 1, blocks_per_head, BLOCK_M), tl.arange(0, BLOCK_M)
    queries, head, row = tile.sequence.queries, tile.head, tile.row
    index, inside = first_statistic(queries, head, heads, seq_q) + row + down, down < queries.length - row
    own = load_row_terms(stats, index, inside, unit)
    outputs, d_outputs = load_tile(out, queries, head, row), load_tile(d_out, queries, head, row)
    delta, for_sink = delta_of(outputs, d_outputs, own, scales, d_lse, index, inside, tile)
    own_terms = terms + block * (TERMS * BLOCK_M) + down
    tl.store(own_terms + ROW_MAX * BLOCK_M, own.row_max)
    tl.store(own_terms + OFFSET * BLOCK_M, own.offset)
    tl.store(own_terms + DELTA * BLOCK_M, delta)
    if sink_delta is not None:
        tl.store(sink_delta + index, for_sink, inside)
    for column in tl.static_range(0, COLUMNS, 32):
        tl.store(dq_sum + (block * COLUMNS + column) * BLOCK_M + tl.arange(0, 32 * BLOCK_M), 0.0)


@triton.jit(do_not_specialize=(*SCHEDULE_PARAMETERS, "blocks_per_head"))
def ampere_finish(
    dq: Pointers,
    scale: tl.tensor,
    dq_sum: tl.tensor,
    blocks_per_head: tl.tensor,
    heads: tl.tensor,
    all_heads: tl.tensor,
    tiles_per_head: tl.tensor,
    pairs: tl.tensor,
    sorted_heads: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    metadata: "tl.tensor | None",
    COLUMNS: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = dq.block_rows
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata)
    if is_spare(schedule):
        return
    tile = tile_in_pairs(schedule, tl.program_id(0), BLOCK_M)
    start = dq_sum + block_of(schedule, tile, 1, blocks_per_head, BLOCK_M) * (COLUMNS * BLOCK_M)
    index = tl.arange(0, BLOCK_M * dq.block_dim)
    sums = tl.load(start + index, index < BLOCK_M * COLUMNS) * (scale * tile.sequence.poison)
    rounded = _in_rows(sums.to(dq.base.dtype.element_ty), BLOCK_M, dq.block_dim)
    store_tile(dq, tile.sequence.queries, tile.head, tile.row, rounded)
