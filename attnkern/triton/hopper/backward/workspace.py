"""The float32 memory in which dQ is summed, with the kernels that run before and after the main one.

It is laid out in blocks of one head's BLOCK_M queries, so that TMA moves a block without bounds. A block has its terms
(each row's maximum, offset and delta, and whether any is empty), a semaphore for each consumer, and its dQ in
pieces of 64 rows and up to 64 columns. The numbers of a piece lie in the order in which a warpgroup holds them, which
spares shared memory bank conflicts.

The main kernel and the last start while the one before them is ending. `gdc_wait` returns once that has ended.

A large dense problem takes several rounds, each of which has the workspace for some of the batch's heads.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnkern.problem import Problem
from attnkern.triton.common.load_store import Pointers, load_tile, store_tile
from attnkern.triton.common.mask import Band, seen_blocks
from attnkern.triton.common.sequences import first_statistic
from attnkern.triton.common.softmax_backward import LARGEST_FOLDED, Scales, delta_of, load_row_terms
from attnkern.triton.scheduler.device import Schedule, first_block, is_spare, tile_in_sections
from attnkern.triton.scheduler.host import SCHEDULE_PARAMETERS, TileSchedule

CONSUMERS = tl.constexpr(2)
SIDE = tl.constexpr(64)
TERMS = tl.constexpr(4)
# The words of `status`: the count of claimed tiles, and whether any row of the round has a large maximum, or is empty.
CLAIMED, SUBTRACTS_MAX, HAS_EMPTY_ROWS, STATUS_WORDS = map(tl.constexpr, range(4))
# Marks either. No kernel comes early enough to clear them, and a stale mark costs only time.
MARK = tl.constexpr(0x6D61726B)
PIECE = tl.constexpr(64 * 64)
# A whole piece as TMA sees it, whose rows are at most 256 long.
PIECE_ROWS, PIECE_COLUMNS = tl.constexpr(16), tl.constexpr(256)
MOST_BYTES = 512 << 20
# Tiles of a round for each SM. With fewer, many would stand idle at its end, and speed comes before memory.
LEAST_WAVES = 12
PLACE_PARAMETERS = ("first_head", "blocks_per_head")


class Round(NamedTuple):
    """Heads of the main kernel, counted over the whole batch."""

    first: int
    heads: int


def rounds(key_schedule: TileSchedule, bytes_per_head: int, sms: int) -> list[Round]:
    """The first is the largest. Packed tiles are numbered by sequence, so their heads cannot be divided."""
    all_heads = key_schedule.arguments["all_heads"]
    wanted = math.ceil(all_heads / max(1, MOST_BYTES // bytes_per_head))
    most = int(key_schedule.tiles / (LEAST_WAVES * sms)) if key_schedule.arguments["metadata"] is None else 1
    each = math.ceil(all_heads / max(1, min(wanted, most)))
    return [Round(first, min(each, all_heads - first)) for first in range(0, all_heads, each)]


def may_subtract_max(problem: Problem) -> bool:
    """A soft cap of the usual size keeps every row maximum small enough to be folded, if nothing follows it."""
    is_capped = problem.softcap is not None and problem.softcap < LARGEST_FOLDED.value / 2
    return (
        not is_capped
        or problem.alibi_slopes is not None
        or (problem.mods is not None and problem.mods.score is not None)
    )


@triton.jit
def scrambled(piece: tl.tensor) -> tl.tensor:
    """A row is (warp, half, quad) and a column is (eighth, lane, pair). A thread holds whole halves and pairs."""
    axes = piece.reshape(4, 2, 8, piece.shape[1] // 8, 4, 2)
    return axes.permute(3, 0, 2, 4, 1, 5).reshape(SIDE * piece.shape[1] // PIECE_COLUMNS, PIECE_COLUMNS)


@triton.jit
def unscrambled(pieces: tl.tensor, BLOCK_M: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    WIDTH: tl.constexpr = min(SIDE, COLUMNS)
    axes = pieces.reshape(BLOCK_M // SIDE, COLUMNS // WIDTH, WIDTH // 8, 4, 8, 4, 2, 2)
    return axes.permute(0, 3, 6, 4, 1, 2, 5, 7).reshape(BLOCK_M, COLUMNS)


@triton.jit(do_not_specialize=(*SCHEDULE_PARAMETERS, *PLACE_PARAMETERS, "right"))
def prepare_workspace(
    out: Pointers,
    d_out: Pointers,
    stats: tl.tensor,
    unit: tl.tensor,
    scales: Scales,
    d_lse: "tl.tensor | None",
    delta: "tl.tensor | None",
    terms: tl.tensor,
    semaphores: "tl.tensor | None",
    dq: "Pointers | None",  # given if the main kernel finishes dQ
    right: "tl.tensor | None",
    dq_sum: tl.tensor,
    status: tl.tensor,
    first_head: tl.tensor,
    blocks_per_head: tl.tensor,
    heads: tl.tensor,
    all_heads: tl.tensor,
    tiles_per_head: tl.tensor,
    pairs: tl.tensor,
    sorted_heads: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    metadata: "tl.tensor | None",
    BLOCK_M: tl.constexpr,
    SUMS: tl.constexpr,  # of a block
) -> None:
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata)
    gdc_launch_dependents()
    if not is_spare(schedule):
        tile = tile_in_sections(schedule, tl.program_id(0), BLOCK_M, first_head)
        sequence, head, row = tile
        queries, down = sequence.queries, tl.arange(0, BLOCK_M)
        index, inside = first_statistic(queries, head, heads, seq_q) + row + down, down < queries.length - row
        outputs, d_outputs = load_tile(out, queries, head, row), load_tile(d_out, queries, head, row)
        own = load_row_terms(stats, index, inside, unit, LARGEST_FOLDED)
        row_delta, for_sink = delta_of(outputs, d_outputs, own, scales, d_lse, index, inside, tile)
        block = (first_block(schedule, sequence, head, 1, first_head, blocks_per_head, BLOCK_M) + row // BLOCK_M).to(
            tl.int64
        )
        has_empty_rows = tl.max((inside & (own.offset == float("-inf"))).to(tl.float32))
        tl.store(status + SUBTRACTS_MAX, MARK, tl.max(tl.abs(own.row_max)) != 0)
        tl.store(status + HAS_EMPTY_ROWS, MARK, has_empty_rows != 0)
        values = (own.row_max, own.offset, row_delta, has_empty_rows)
        for term in tl.static_range(TERMS):
            tl.store(terms + (block * TERMS + term) * BLOCK_M + down, values[term])
        if dq is None:
            for first in tl.static_range(0, SUMS, PIECE):
                tl.store(dq_sum + block * SUMS + first + tl.arange(0, min(PIECE, SUMS - first)), 0.0)
        elif seen_blocks(Band(queries.length, sequence.keys.length, None, right), row, BLOCK_M, 1)[1] == 0:
            # No tile of keys will come to this block.
            store_tile(dq, queries, head, row, tl.zeros([BLOCK_M, dq.block_dim], tl.float32) * sequence.poison)
        if semaphores is not None:
            tl.store(semaphores + block * CONSUMERS + tl.arange(0, CONSUMERS), 0)
        if delta is not None:
            tl.store(delta + index, for_sink, inside)
    if tl.program_id(0) == 0:
        tl.store(status + CLAIMED, 0)


@triton.jit(do_not_specialize=(*SCHEDULE_PARAMETERS, *PLACE_PARAMETERS))
def finish_query_gradient(
    dq: Pointers,
    scale: tl.tensor,
    dq_sum: tl.tensor,
    status: tl.tensor,
    first_head: tl.tensor,
    blocks_per_head: tl.tensor,
    heads: tl.tensor,
    all_heads: tl.tensor,
    tiles_per_head: tl.tensor,
    pairs: tl.tensor,
    sorted_heads: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    metadata: "tl.tensor | None",
    BLOCK_M: tl.constexpr,
    SUMS: tl.constexpr,  # of a block
) -> None:
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata)
    gdc_wait()
    if tl.program_id(0) == 0:
        tl.store(status + SUBTRACTS_MAX + tl.arange(0, 2), 0)
    if not is_spare(schedule):
        sequence, head, row = tile_in_sections(schedule, tl.program_id(0), BLOCK_M, first_head)
        block = (first_block(schedule, sequence, head, 1, first_head, blocks_per_head, BLOCK_M) + row // BLOCK_M).to(
            tl.int64
        )
        index = tl.arange(0, BLOCK_M * dq.block_dim)
        pieces = tl.load(dq_sum + block * SUMS + index, index < SUMS)
        narrow = (pieces * (scale * sequence.poison)).to(dq.base.dtype.element_ty)
        store_tile(dq, sequence.queries, head, row, unscrambled(narrow, BLOCK_M, dq.block_dim))
