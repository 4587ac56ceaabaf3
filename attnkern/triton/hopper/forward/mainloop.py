"""A warpgroup that computes 64 rows of each tile, in 16 bits.

Each iteration issues two MMAs: the scores of one key block, and the values weighted by the block before. That
holds across tiles too, so the tensor cores never drain, and a tile is written out in the first iteration of the
next. It also leaves one copy of the softmax in the code, which must fit the instruction cache once per consumer.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.common.chunks import block_sums, starts_chunk
from attnkern.triton.common.dropout import kept, stream_of
from attnkern.triton.common.mask import Band, mask, position
from attnkern.triton.common.mods import Site, modify
from attnkern.triton.common.scoring import adjust, load_descale, load_slope, unit_of
from attnkern.triton.common.sequences import Tile, dense_sequence
from attnkern.triton.common.softmax import update_row_max, weigh
from attnkern.triton.hopper.bias.device import apply_bias, is_read
from attnkern.triton.hopper.forward.anchor import lane_maxima, must_rise, no_anchor, rise
from attnkern.triton.hopper.forward.chunks import Total, add_chunk, chunk_sum, keep
from attnkern.triton.hopper.forward.epilogue import write_tile
from attnkern.triton.hopper.forward.load_kv import AFTER_WARM_UP, STAGES
from attnkern.triton.hopper.forward.params import Params
from attnkern.triton.hopper.forward.scheduler import WorkTile, block_in, empty_tile, has_blocks, receive, rows_of
from attnkern.triton.hopper.intrinsics import not_hoisted, ping_pong_signal, ping_pong_wait
from attnkern.triton.hopper.mma import (
    WARPGROUP_ROWS,
    finish_scores,
    finish_values,
    lane_sums,
    mma_layout,
    narrow,
    rescale_rows,
    scale_rows,
    start_scores,
    start_values,
    to_registers,
    zero_accumulator,
    zeros,
)
from attnkern.triton.hopper.pipeline import release, tile_of, wait
from attnkern.triton.scheduler.work import WHOLE


class TileState(NamedTuple):
    tile: Tile
    first: gl.tensor  # the half-open range of the entries for its blocks of keys
    end: gl.tensor
    head: gl.tensor  # with Stream-K, a column
    down: gl.tensor  # these two are the `indices`. With Stream-K, the rows of one query have the same `down`
    across: gl.tensor
    slope: gl.tensor
    descale: gl.tensor
    stream: gl.tensor  # of dropout
    q_iteration: gl.tensor


@gluon.jit
def indices(params: Params) -> tuple[gl.tensor, gl.tensor]:
    """Down a block of scores, and across it."""
    down = gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, mma_layout(params.block_n)))
    return down, gl.arange(0, params.block_n, gl.SliceLayout(0, mma_layout(params.block_n)))


@gluon.jit
def state_of(
    params: Params, work_tile: WorkTile, q_iteration: gl.tensor, down: gl.tensor, across: gl.tensor
) -> TileState:
    tile, first, end, _ = work_tile
    head = tile.head
    if params.stream_k:
        rows = rows_of(params, tile, down)
        down, head = rows.query - tile.row, rows.head[:, None]
    slope = load_slope(params.scoring, tile.sequence, head)
    descale = load_descale(params.scoring, tile.sequence, tile.head // params.group)
    stream = stream_of(params.dropout, tile.sequence.number, tile.head)
    return TileState(tile, first, end, head, down, across, slope, descale, stream, q_iteration)


@gluon.jit
def receive_queries(params: Params, state: TileState) -> gl.tuple:
    wait(params.q, state.q_iteration)
    queries = tile_of(params.q, state.q_iteration)
    if params.queries_in_registers:
        queries = to_registers(queries, params.block_n)
    return queries


@gluon.jit
def masked_scores(
    params: Params,
    state: TileState,
    qk: gl.tensor,
    entry: gl.tensor,
    block: gl.tensor,
    clauses: gl.tensor,
    iteration: gl.tensor,
) -> gl.tensor:
    """Scales, modifies and masks a block. Also releases the stages that the MMAs were the last to read."""
    scores = gl.convert_layout(qk, mma_layout(params.block_n), assert_trivial=True)
    if params.bias is None:
        release(params.k, iteration)
    if entry == (state.end - 1 if params.queries_in_registers else state.first):
        release(params.q, state.q_iteration)
    sequence, _, row = state.tile
    band = Band(sequence.queries.length, sequence.keys.length, params.left, params.right)
    # Triton 3.7 would count the mask's bounds in five loop variables, and ptxas then copy the weights between the MMAs.
    key, down, across = not_hoisted(block) * params.block_n, state.down, state.across
    scores = adjust(scores, params.scoring, state.descale, state.slope, position(band, row) - key, down, across)
    scores = modify(scores, params.mods, Site(sequence, state.head, clauses), row, key, down, across)
    return mask(scores, band, row, key, down, across)


@gluon.jit
def after_dropout(params: Params, state: TileState, weights: gl.tensor, block: gl.tensor) -> gl.tensor:
    if params.dropout is not None:
        # The `&` changes nothing, but shows the compiler that a thread's two rows lie in one patch.
        queries = ((not_hoisted(state.tile.row) & -WARPGROUP_ROWS) + state.down)[:, None]
        keys = (block * params.block_n + state.across)[None, :]
        weights = gl.where(kept(params.dropout, state.stream, queries, keys), weights, 0.0)
    return weights


@gluon.jit
def consume(params: Params, INDEX: gl.constexpr) -> None:
    NEXT: gl.constexpr = (INDEX + 1) % params.consumers
    down, across = indices(params)
    no_max, no_sum = gl.full_like(down, float("-inf"), dtype=gl.float32), _sums(params, zeros(params.block_n))
    tile, row_max, row_sum, acc = empty_tile(params.schedule), no_max, no_sum, zero_accumulator(params.v.buffers)
    weights, slot = narrow(zeros(params.block_n), params.v.buffers[0]), gl.to_tensor(WHOLE)
    total, continues = Total(gl.to_tensor(False), gl.zeros_like(no_max), gl.zeros_like(no_max)), gl.to_tensor(True)
    largest = lane_maxima(zeros(params.block_n)) if params.lags and params.max_scores is not None else None
    if NEXT == 0 and params.consumers > 1:
        ping_pong_signal(NEXT)
    iteration, q_iteration, work_tile = _start(params, INDEX)
    while has_blocks(work_tile):
        finished, finished_slot, finished_max, row_max = tile, slot, row_max, row_max if params.chunk else no_max
        skipped = _blocks_to_skip(params, work_tile, INDEX)
        work_tile = WorkTile(work_tile.tile, work_tile.first + skipped, work_tile.end, work_tile.slot)
        state = state_of(params, work_tile, q_iteration, down, across)
        tile, slot = state.tile, gl.to_tensor(work_tile.slot)
        queries, anchor = receive_queries(params, state), no_anchor(no_max)
        for entry in range(state.end - 1, state.first - 1, -1):
            block, clauses = block_in(params, state.first, state.end, entry)
            wait(params.k, iteration)
            if params.consumers > 1:
                ping_pong_wait(INDEX)
            started_scores = start_scores(queries, tile_of(params.k, iteration))
            wait(params.v, iteration)
            started_values = start_values(
                weights, tile_of(params.v, iteration), acc, continues if params.chunk else True
            )
            if params.consumers > 1:
                ping_pong_signal(NEXT)

            qk = finish_scores(started_scores, started_values)
            qk = apply_bias(params.bias, qk, iteration, is_read(params.mods, clauses), INDEX, KEYS_DOWN=False)
            scores = masked_scores(params, state, qk, entry, block, clauses, iteration)
            if params.chunk:
                ends_chunk = (entry == state.end - 1) | starts_chunk(block, params.chunk)
                finished_max, row_max = row_max, gl.where(ends_chunk, no_max, row_max)
            unit = unit_of(params.scoring, state.descale)
            if params.lags:
                maxima = lane_maxima(scores)
                rises = must_rise(anchor, maxima)
            else:
                row_max, exponent, rescale = update_row_max(scores, row_max, unit, params.scoring.boost)
            # Already satisfied. It ends the basic block, so ptxas cannot lift the wait below above the maximum.
            wait(params.v, iteration)
            if params.bias is not None:
                # Only now: a barrier does not wait for reads of the bias, and TMA could overtake them.
                release(params.k, iteration)
            acc = finish_values(started_values, weights)
            release(params.v, iteration)

            if params.chunk:
                finished_sum = finished_max
                if ends_chunk:
                    finished_sum, row_sum, rescale = chunk_sum(row_sum, row_max), no_sum, gl.full_like(rescale, 1.0)
            elif entry == state.end - 1:
                write_tile(params, finished, finished_slot, acc, finished_max, row_sum, largest)
                row_sum, acc = no_sum, zero_accumulator(params.v.buffers)
            if params.lags:
                if rises:
                    anchor, row_max, factor = rise(anchor, row_max, maxima, unit)
                    row_sum, acc = scale_rows(row_sum, factor), [scale_rows(part, factor) for part in acc]
                exponent, rescale = anchor.exponent, gl.full_like(row_max, 1.0)
                if largest is not None:
                    largest = maxima if entry == state.end - 1 else gl.maximum(largest, maxima)
            # One basic block: the sums, casts and rescaling hide behind the slow exponentials.
            wide_weights = weigh(scores, exponent)
            row_sum = scale_rows(row_sum, rescale) + _sums(params, wide_weights)
            weights = narrow(after_dropout(params, state, wide_weights, block), params.v.buffers[0])
            if not params.lags:
                acc = [rescale_rows(part, rescale) for part in acc]
            if params.chunk:
                # After the weights, which leave it the registers of the scores.
                if ends_chunk:
                    acc, total_max, total_sum = add_chunk(params, total, acc, finished_max, finished_sum, INDEX)
                    total = Total(entry != state.end - 1, total_max, total_sum)
                    if total.is_kept:
                        keep(params, acc, INDEX)
                    else:
                        write_tile(params, finished, finished_slot, acc, total_max, total_sum[:, None])
                continues = not ends_chunk
            iteration += 1
        if params.stream_k and INDEX > 0:
            _stand_by(params, iteration, skipped, INDEX)
            iteration += skipped
        q_iteration += params.consumers
        work_tile = receive(params.work_tiles, q_iteration, params.schedule)

    wait(params.v, iteration)
    acc = finish_values(
        start_values(weights, tile_of(params.v, iteration), acc, continues if params.chunk else True), weights
    )
    if params.chunk:
        acc, row_max, total_sum = add_chunk(params, total, acc, row_max, chunk_sum(row_sum, row_max), INDEX)
        row_sum = total_sum[:, None]
    write_tile(params, tile, slot, acc, row_max, row_sum, largest)
    if params.spread is not None:
        # The last work tile may name a tile that another consumer computes. Kept, it would take registers all along.
        work_tile = receive(params.work_tiles, q_iteration, params.schedule)
        release(params.q, q_iteration)
        _stand_by(params, iteration, work_tile.first - work_tile.end, INDEX)


@gluon.jit
def _sums(params: Params, weights: gl.tensor) -> gl.tensor:
    return block_sums(weights) if params.chunk else lane_sums(weights)


@gluon.jit
def _start(params: Params, INDEX: gl.constexpr) -> tuple[gl.tensor, gl.tensor, WorkTile]:
    """The first iteration, that of its queries, and its work tile.

    A first iteration takes 5 µs longer than the others, waiting for its instructions, and Stream-K's producer takes as
    long to find a tile. So the consumers warm up on a tile without rows, in stages that nothing has been loaded to.
    """
    if params.warms_up:
        release(params.k, AFTER_WARM_UP - STAGES)
        release(params.v, AFTER_WARM_UP - STAGES)
        tile = Tile(dense_sequence(gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)), gl.to_tensor(0), gl.to_tensor(0))
        work_tile = WorkTile(tile, gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(0))
        return gl.to_tensor(AFTER_WARM_UP - 1), gl.to_tensor(params.consumers + INDEX), work_tile
    else:
        return gl.to_tensor(0), gl.to_tensor(INDEX), receive(params.work_tiles, gl.to_tensor(INDEX), params.schedule)


@gluon.jit
def _blocks_to_skip(params: Params, work_tile: WorkTile, INDEX: gl.constexpr) -> gl.tensor:
    """A decode beside a prefill leaves the second consumer no rows. It needs one block, to end the tile before."""
    if params.stream_k and INDEX > 0:
        sequence, _, row = work_tile.tile
        return gl.where(row < sequence.queries.length, 0, work_tile.end - work_tile.first - 1)
    else:
        return 0


@gluon.jit
def _stand_by(params: Params, first_iteration: gl.tensor, blocks: gl.tensor, INDEX: gl.constexpr) -> None:
    """Meets the barriers of blocks that only other consumers compute."""
    for iteration in range(first_iteration, first_iteration + blocks):
        wait(params.k, iteration)
        wait(params.v, iteration)
        ping_pong_wait(INDEX)
        ping_pong_signal((INDEX + 1) % params.consumers)
        release(params.k, iteration)
        release(params.v, iteration)
