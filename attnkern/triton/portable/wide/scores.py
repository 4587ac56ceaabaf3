"""The kernel that finds each row's delta, and the one that writes a round's P and dS. Only these know the options."""

import triton
import triton.language as tl

from attnkern.triton.block_sparse.device import block_at, listed_blocks
from attnkern.triton.common.dropout import Dropout, kept, stream_of
from attnkern.triton.common.load_store import Pointers, Source, store_tile
from attnkern.triton.common.mask import Band
from attnkern.triton.common.mods import KernelMods, Site
from attnkern.triton.common.scoring import Scoring, load_slope
from attnkern.triton.common.sequences import Span, Tile, divide, first_statistic
from attnkern.triton.common.softmax_backward import (
    RowTerms,
    Scales,
    delta_of,
    drop,
    load_row_terms,
    score_gradient,
    weigh_again,
)
from attnkern.triton.portable.mod_gradients import Sums, add_shares
from attnkern.triton.portable.streaming import streamed_delta_factors, streamed_mma
from attnkern.triton.portable.wide.workspace import ROUND_PARAMETERS, Round, numbered_tile, slot_of, stored_blocks
from attnkern.triton.scheduler.device import Schedule, is_spare, tile_at
from attnkern.triton.scheduler.host import SCHEDULE_PARAMETERS
from attnkern.triton.scheduler.varlen import look_up


@triton.jit(do_not_specialize=SCHEDULE_PARAMETERS)
def wide_deltas(
    out: Pointers,
    d_out: Pointers,
    stats: tl.tensor,
    d_lse: "tl.tensor | None",
    deltas: tl.tensor,
    sink_delta: "tl.tensor | None",
    first_blocks: "tl.tensor | None",  # gets the first block of queries of each packed sequence, from number -1 on
    scales: Scales,
    heads: tl.tensor,
    all_heads: tl.tensor,
    tiles_per_head: tl.tensor,
    pairs: tl.tensor,
    sorted_heads: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    metadata: "tl.tensor | None",
) -> None:
    schedule = Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata)
    if is_spare(schedule):
        return
    tile = tile_at(schedule, 0, out.block_rows, PERSISTENT=False)
    index, inside = row_statistics(tile, heads, seq_q, out.block_rows)
    factors = streamed_delta_factors(out, d_out, tile, out.dim, out.block_rows, out.block_dim)
    own = load_row_terms(stats, index, inside, 1.0)
    delta, for_sink = delta_of(factors[0], factors[1], own, scales, d_lse, index, inside, tile)
    tl.store(deltas + index, delta, inside)
    if sink_delta is not None:
        tl.store(sink_delta + index, for_sink, inside)
    if metadata is not None:
        _, numbering = look_up(metadata, tl.program_id(0))
        tl.store(first_blocks + tile.sequence.number + 1, numbering.first_tile // heads)


@triton.jit(do_not_specialize=(*ROUND_PARAMETERS, "left", "right", "programs_of_a_tile"))
def wide_scores(
    q: "Source",
    k: "Source",
    v: "Source",
    d_out: "Source",
    weights: "Source",
    d_scores: "Source",
    marks: "tl.tensor | None",  # Under a mask, each slot that is written gets the round's `end_tile` here
    stats: tl.tensor,
    deltas: tl.tensor,
    scales: Scales,
    scoring: Scoring,
    dropout: "Dropout | None",
    mods: "KernelMods | None",
    sums: "tl.tuple | None",  # the gradients of captured tensors, if this kernel adds to them
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    slots: tl.tensor,
    longest_k: tl.tensor,
    blocks: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    metadata: "tl.tensor | None",
    left: "tl.tensor | None",
    right: tl.tensor,
    programs_of_a_tile: tl.tensor,  # They take its blocks in turn
    SHARES: tl.constexpr,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    round_ = Round(first_tile, end_tile, slots, longest_k, blocks, heads, group, seq_q, seq_k)
    # From the last tile back, since under a causal mask it is the longest.
    from_last, turn = divide(tl.program_id(0), programs_of_a_tile)
    number = end_tile - 1 - from_last
    tile, exists = numbered_tile(round_, metadata, number, BLOCK_M)
    if not exists:
        return
    sequence, head, row = tile
    band, kv_head = Band(sequence.queries.length, sequence.keys.length, left, right), head // group
    index, inside = row_statistics(tile, heads, seq_q, BLOCK_M)
    own, delta = load_row_terms(stats, index, inside, scoring.unit), tl.load(deltas + index, inside, other=0.0)
    first_stored, end_stored = stored_blocks(round_, band, row, BLOCK_M, BLOCK_N)
    first, end = listed_blocks(mods, sequence, head, band, row, BLOCK_M, BLOCK_N)
    for entry in range(first + turn, end, programs_of_a_tile):
        block, clauses = block_at(mods, tl.cast(entry, tl.int32))
        # The list of a tile that sees nothing holds block 0.
        if (block >= first_stored) & (block < end_stored):
            key, slot = block * BLOCK_N, slot_of(round_, number, block - first_stored)
            qk = streamed_mma(q, k, tile, kv_head, key, DIM, BLOCK_M, BLOCK_N, STEP)
            undropped, kept_weights, sensitivity = weights_of(qk, own, tile, band, key, clauses, scoring, dropout, mods)
            store_tile(weights, Span(slot, 0, BLOCK_M), 0, 0, kept_weights)
            d_weights = streamed_mma(d_out, v, tile, kv_head, key, DIM_V, BLOCK_M, BLOCK_N, STEP)
            gradient = score_gradient(sensitivity, d_weights, delta[:, None], scales, dropout, mods, kept_weights)
            store_tile(d_scores, Span(slot, 0, BLOCK_M), 0, 0, gradient)
            if sums is not None:
                if dropout is not None:
                    d_weights = tl.where(kept_weights == 0, 0.0, d_weights * dropout.gain)
                d_logits = undropped * (d_weights - delta[:, None])
                add_shares(
                    SHARES, qk, Sums(sums, None, 1.0, undropped, d_logits, False), tile, band, key, scoring, mods
                )
            if marks is not None:
                tl.store(marks + slot, end_tile)


@triton.jit
def row_statistics(
    tile: Tile, heads: tl.tensor, seq_q: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The index of each row in a tensor like the lse, and whether the row exists."""
    queries, rows = tile.sequence.queries, tile.row + tl.arange(0, BLOCK_M)
    return first_statistic(queries, tile.head, heads, seq_q) + rows, rows < queries.length


@triton.jit
def weights_of(
    qk: tl.tensor,
    own: RowTerms,
    tile: Tile,
    band: Band,
    key: tl.tensor,
    clauses: tl.tensor,
    scoring: Scoring,
    dropout: "Dropout | None",
    mods: "KernelMods | None",
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's weights before dropout and after it, and their sensitivity."""
    sequence, head, row = tile
    down, across = tl.arange(0, qk.shape[0]), tl.arange(0, qk.shape[1])
    by_row, site = RowTerms(own.row_max[:, None], own.offset[:, None]), Site(sequence, head, clauses)
    slope = load_slope(scoring, sequence, head)
    weights, sensitivity = weigh_again(qk, by_row, scoring, slope, band, row, key, down, across, mods, site, True)
    undropped = weights
    if dropout is not None:
        stream = stream_of(dropout, sequence.number, head)
        is_kept = kept(dropout, stream, (row + down)[:, None], (key + across)[None, :])
        weights, sensitivity = drop(weights, sensitivity, is_kept, mods)
    return undropped, weights, sensitivity
