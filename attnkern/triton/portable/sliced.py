"""The forward kernel for float32 heads of more than one slice, whose parts would not fit the registers.

It is `forward.py` with Q loaded again for each block, a slice at a time, and with an accumulator for each slice of V.
"""

import triton
import triton.language as tl

from attnkern.triton.block_sparse.device import in_steps, key_at, listed_blocks
from attnkern.triton.common.dropout import Dropout, gain_of, kept, stream_of
from attnkern.triton.common.load_store import Source, load_tile, store_tile
from attnkern.triton.common.mask import Band, mask, position
from attnkern.triton.common.mma import SLICE, pv_mma
from attnkern.triton.common.mods import KernelMods, Site, modify
from attnkern.triton.common.paged_kv import PageTable
from attnkern.triton.common.scoring import Scoring, adjust, load_descale, load_slope, unit_of
from attnkern.triton.common.sequences import first_statistic
from attnkern.triton.common.softmax import finish, max_score, store_stats, update_row_max, weigh
from attnkern.triton.portable.streaming import streamed_mma
from attnkern.triton.scheduler.device import Schedule, in_cache, number_at, step_count, tile_count, tile_in_pairs
from attnkern.triton.scheduler.host import SIZE_PARAMETERS

# The columns of V whose sums fill the registers. Wider heads take several passes, and each computes the scores again.
WIDEST = tl.constexpr(256)


@triton.jit(do_not_specialize=SIZE_PARAMETERS)
def sliced_forward(
    q: "Source",
    k: "Source",
    v: "Source",
    table: "PageTable | None",
    out: "Source",
    lse: tl.tensor,
    stats: "tl.tensor | None",
    max_scores: "tl.tensor | None",
    scoring: Scoring,
    dropout: "Dropout | None",
    mods: "KernelMods | None",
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    PERSISTENT: tl.constexpr,
    CACHED: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata)
    PASSES: tl.constexpr = (DIM_V + WIDEST - 1) // WIDEST
    # A persistent program takes a tile's passes in turn. Otherwise each has a program, so that few tiles fill the card.
    first_turn = 0 if PERSISTENT else tl.program_id(0)
    if metadata is not None and tl.program_id(0) // (1 if PERSISTENT else PASSES) >= tile_count(schedule):
        return
    SLICES: tl.constexpr = (DIM_V + PASSES * SLICE - 1) // (PASSES * SLICE)
    down, across = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    for turn in range(step_count(schedule) * PASSES if PERSISTENT else 1):
        step = (first_turn + turn) // PASSES
        column = (first_turn + turn - step * PASSES) * SLICES * SLICE
        tile = tile_in_pairs(schedule, number_at(schedule, step) if PERSISTENT else step, BLOCK_M)
        if CACHED:
            tile = in_cache(tile, PACKED)
        sequence, head, row = tile
        band, kv_head = Band(sequence.queries.length, sequence.keys.length, left, right), head // group
        slope, stream = load_slope(scoring, sequence, head), stream_of(dropout, sequence.number, head)
        descale = load_descale(scoring, sequence, kv_head)
        row_max, row_sum = tl.full([BLOCK_M], float("-inf"), tl.float32), tl.zeros([BLOCK_M], tl.float32)
        accs: tl.tuple = ()
        for _ in tl.static_range(SLICES):
            accs += (tl.zeros([BLOCK_M, SLICE], tl.float32),)
        blocks = listed_blocks(mods, sequence, head, band, row, BLOCK_M, BLOCK_N, 1)
        first, end, stride = in_steps(mods, blocks, BLOCK_N)
        for place in range(first, end, stride):
            key, clauses = key_at(mods, place, BLOCK_N)
            scores = streamed_mma(q, k, tile, kv_head, key, DIM, BLOCK_M, BLOCK_N, SLICE, table)
            scores = adjust(scores, scoring, descale, slope, position(band, row) - key, down, across)
            scores = modify(scores, mods, Site(sequence, head, clauses), row, key, down, across)
            scores = mask(scores, band, row, key, down, across)
            row_max, exponent, rescale = update_row_max(scores, row_max, unit_of(scoring, descale), scoring.boost)
            weights = weigh(scores, exponent)
            row_sum = row_sum * rescale + tl.sum(weights, 1)
            if dropout is not None:
                weights = tl.where(kept(dropout, stream, (row + down)[:, None], (key + across)[None, :]), weights, 0.0)
            summed: tl.tuple = ()
            for index in tl.static_range(SLICES):
                values = load_tile(v, sequence.keys, kv_head, key, table, column + index * SLICE)
                summed += (pv_mma(weights, values, accs[index], rescale, tl.float32),)
            accs = summed
        factor, row_lse = finish(row_max, row_sum, scoring, tile, kv_head)
        factor *= gain_of(dropout)
        for index in tl.static_range(SLICES):
            store_tile(out, sequence.queries, head, row, accs[index] * factor[:, None], None, column + index * SLICE)
        rows, inside = first_statistic(sequence.queries, head, heads, seq_q) + row + down, down < band.seq_q - row
        tl.store(lse + rows, row_lse, inside)
        if stats is not None:
            store_stats(stats + 2 * rows, inside, row_max, row_sum, scoring, tile)
        if max_scores is not None:
            tl.store(max_scores + rows, max_score(row_max, row_sum, scoring, tile, kv_head), inside)
