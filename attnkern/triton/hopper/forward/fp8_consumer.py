"""A warpgroup that computes 64 rows of each tile in fp8, where the softmax takes longer than the products.

The turns are those of `consumer.py`, but each lasts until the scores' maximum is known, so that the two consumers
never want exponentials at once. The values' product has a result of its own, and the decay waits a turn, to be
applied as that result is added. Where V is too wide for that result to lie beside the scores, it comes first.

A block of V is published only when the turn's K has landed too, and the last consumer waits for it on behalf of all.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.device.lists import block_at
from attnkern.triton.device.scoring import unit_of
from attnkern.triton.device.softmax import raise_top, weigh
from attnkern.triton.hopper.barriers import give_turn, take_turn
from attnkern.triton.hopper.forward.fp8 import add_values, add_values_now, maxima, pack_weights, start_values
from attnkern.triton.hopper.forward.notes import has_blocks, no_strip, read
from attnkern.triton.hopper.forward.output import write_tile
from attnkern.triton.hopper.forward.rows import after_dropout, indices, receive_queries, rows_of, to_scores
from attnkern.triton.hopper.forward.work import Work
from attnkern.triton.hopper.products import finish_scores, lane_sums, scale_rows, start_scores, zero_accumulator, zeros
from attnkern.triton.hopper.ring import release, tile_of, wait

_WIDEST_BESIDE_SCORES = gl.constexpr(128)


@gluon.jit
def consume_fp8(work: Work, INDEX: gl.constexpr) -> None:
    NEXT: gl.constexpr = (INDEX + 1) % work.consumers
    IN_SERIES: gl.constexpr = work.out.dim > _WIDEST_BESIDE_SCORES
    down, across = indices(work)
    no_top, no_total = gl.full_like(down, float("-inf"), dtype=gl.float32), lane_sums(zeros(work.keys))
    tile, top, total, acc = no_strip(work.schedule), no_top, no_total, zero_accumulator(work.v.buffers)
    weights, late_decay, ticket = pack_weights(zeros(work.keys)), gl.zeros_like(no_top), 0
    if NEXT == 0:
        _pass_turn(work, ticket - 1, NEXT)
    q_ticket = gl.to_tensor(INDEX)
    note = read(work.notes, q_ticket, work.schedule)
    while has_blocks(note):
        rows = rows_of(work, note, q_ticket, down, across)
        finished, finished_top, tile, top = tile, top, rows.tile, no_top
        queries = receive_queries(work, rows)
        for entry in range(rows.end - 1, rows.first - 1, -1):
            block, clauses = block_at(work.mods, entry)
            take_turn(INDEX)
            if IN_SERIES:
                acc = add_values_now(weights, tile_of(work.v, ticket), acc, late_decay)
                release(work.v, ticket)
                started_scores, started_values = start_scores(queries, tile_of(work.k, ticket)), ()
                _pass_turn(work, ticket, NEXT)
            else:
                started_scores = start_scores(queries, tile_of(work.k, ticket))
                started_values = start_values(weights, tile_of(work.v, ticket))

            products = finish_scores(started_scores, started_values)
            scores = to_scores(work, rows, products, entry, block, clauses, ticket)
            unit = unit_of(work.scoring, rows.descale)
            top, exponent, decay = raise_top(maxima(scores), top, unit, work.scoring.boost)
            if not IN_SERIES:
                _pass_turn(work, ticket, NEXT)
                acc = add_values(started_values, weights, acc, late_decay)
                release(work.v, ticket)
            # One basic block with the sum above, which hides behind the slow exponentials.
            wide_weights = weigh(scores, exponent)
            sums = lane_sums(wide_weights)
            weights, late_decay = pack_weights(after_dropout(work, rows, wide_weights, block)), decay

            if entry == rows.end - 1:
                write_tile(work, finished, acc, finished_top, total)
                total, acc = no_total, zero_accumulator(work.v.buffers)
            total = scale_rows(total, decay) + sums
            ticket += 1
        q_ticket += work.consumers
        note = read(work.notes, q_ticket, work.schedule)

    wait(work.v, ticket)
    write_tile(work, tile, add_values_now(weights, tile_of(work.v, ticket), acc, late_decay), top, total)


@gluon.jit
def _pass_turn(work: Work, ticket: gl.tensor, NEXT: gl.constexpr) -> None:
    """Even where the wait is already satisfied, it ends the basic block, so that ptxas cannot pass the turn early."""
    wait(work.v, ticket + 1 if NEXT == 0 else ticket)
    give_turn(NEXT)
