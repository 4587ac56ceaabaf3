"""A warpgroup that computes 64 rows of each tile.

Each turn issues two products: the scores of one key block, and the values weighted by the block before. That
holds across tiles too, so the tensor cores never drain, and a tile is written out during the first turn of the
next. It also leaves one copy of the softmax in the code, which must fit the instruction cache once per consumer.

In fp8 the values' product has a result of its own, and no registers are left for the scores beside it. So there the
two run one after the other, and the decay waits a turn, to be applied as that result is added.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.device.dropout import kept, stream_of
from attnkern.triton.device.masking import Band, mask, position
from attnkern.triton.device.schedule import Tile, step_count
from attnkern.triton.device.scoring import adjust, load_descale, load_slope, unit_of
from attnkern.triton.device.sequences import dense_sequence
from attnkern.triton.device.softmax import raise_top, weigh
from attnkern.triton.hopper.barriers import give_turn, take_turn
from attnkern.triton.hopper.forward.fp8 import add_values, pack_weights
from attnkern.triton.hopper.forward.output import write_tile
from attnkern.triton.hopper.forward.work import Work, locate
from attnkern.triton.hopper.products import (
    WARPGROUP_ROWS,
    finish_scores,
    finish_values,
    lane_sums,
    narrow,
    product_layout,
    scale_rows,
    start_scores,
    start_values,
    to_registers,
    zero_accumulator,
    zeros,
)
from attnkern.triton.hopper.ring import release, tile_of, wait


@gluon.jit
def consume(work: Work, INDEX: gl.constexpr) -> None:
    NEXT: gl.constexpr = (INDEX + 1) % work.consumers
    down = gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, product_layout(work.keys)))
    across = gl.arange(0, work.keys, gl.SliceLayout(0, product_layout(work.keys)))
    no_top, no_total = gl.full_like(down, float("-inf"), dtype=gl.float32), lane_sums(zeros(work.keys))

    # The first turn finishes a tile that has no rows.
    zero = gl.to_tensor(0)
    tile = Tile(dense_sequence(zero, work.schedule.seq_q, work.schedule.seq_k), zero, zero - WARPGROUP_ROWS)
    top, total, acc = no_top, no_total, zero_accumulator(work.v.buffers)
    weights = _narrow(work, zeros(work.keys))
    ticket, decay = 0, gl.zeros_like(no_top)
    if NEXT == 0:
        give_turn(NEXT)
    for step in range(step_count(work.schedule)):
        finished, finished_top, top = tile, top, no_top
        whole, first, end = locate(work, step)
        tile = Tile(whole.sequence, whole.head, whole.row + INDEX * WARPGROUP_ROWS)
        band = Band(tile.sequence.queries.length, tile.sequence.keys.length, work.left, work.right)
        slope = load_slope(work.scoring, tile.sequence, tile.head)
        descale = load_descale(work.scoring, tile.sequence, tile.head // work.group)
        stream = stream_of(work.dropout, tile.sequence.number, tile.head)
        q_ticket = step * work.consumers + INDEX
        wait(work.q, q_ticket)
        queries = tile_of(work.q, q_ticket)
        if work.queries_in_registers:
            queries = to_registers(queries, work.keys)

        for block in range(end - 1, first - 1, -1):
            wait(work.k, ticket)
            take_turn(INDEX)
            if work.is_fp8:
                wait(work.v, ticket)
                acc = add_values(weights, tile_of(work.v, ticket), acc, decay)
                release(work.v, ticket)
                started_scores, started_values = start_scores(queries, tile_of(work.k, ticket)), ()
            else:
                started_scores = start_scores(queries, tile_of(work.k, ticket))
                wait(work.v, ticket)
                started_values = start_values(weights, tile_of(work.v, ticket), acc)
            give_turn(NEXT)

            scores = gl.convert_layout(finish_scores(started_scores, started_values), product_layout(work.keys), True)
            release(work.k, ticket)
            if block == (end - 1 if work.queries_in_registers else first):
                release(work.q, q_ticket)
            key = block * work.keys
            scores = adjust(scores, work.scoring, descale, slope, position(band, tile.row) - key, down, across)
            scores = mask(scores, band, tile.row, key, down, across)
            top, exponent, decay = raise_top(scores, top, unit_of(work.scoring, descale), work.scoring.boost)
            if not work.is_fp8:
                # Already satisfied. It ends the basic block, so ptxas cannot lift the wait below above the maximum.
                wait(work.v, ticket)
                acc = finish_values(started_values, weights)
                release(work.v, ticket)

            if block == end - 1:
                write_tile(work, finished, acc, finished_top, total)
                total, acc = no_total, zero_accumulator(work.v.buffers)
            # One basic block: the sums, casts and rescaling hide behind the slow exponentials.
            wide_weights = weigh(scores, exponent)
            total = scale_rows(total, decay) + lane_sums(wide_weights)
            if work.dropout is not None:
                is_kept = kept(work.dropout, stream, (tile.row + down)[:, None], (key + across)[None, :])
                wide_weights = gl.where(is_kept, wide_weights, 0.0)
            weights = _narrow(work, wide_weights)
            if not work.is_fp8:
                acc = [scale_rows(part, decay) for part in acc]
            ticket += 1

    wait(work.v, ticket)
    if work.is_fp8:
        acc = add_values(weights, tile_of(work.v, ticket), acc, decay)
    else:
        acc = finish_values(start_values(weights, tile_of(work.v, ticket), acc), weights)
    write_tile(work, tile, acc, top, total)


@gluon.jit
def _narrow(work: Work, weights: gl.tensor) -> gl.tensor:
    return pack_weights(weights) if work.is_fp8 else narrow(weights, work.v.buffers[0])
