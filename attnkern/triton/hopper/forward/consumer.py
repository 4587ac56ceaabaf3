"""A warpgroup that computes 64 rows of each tile, in 16 bits.

Each turn issues two products: the scores of one key block, and the values weighted by the block before. That
holds across tiles too, so the tensor cores never drain, and a tile is written out during the first turn of the
next. It also leaves one copy of the softmax in the code, which must fit the instruction cache once per consumer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.device.lists import block_at
from attnkern.triton.device.scoring import unit_of
from attnkern.triton.device.softmax import raise_top, weigh
from attnkern.triton.hopper.barriers import give_turn, take_turn
from attnkern.triton.hopper.forward.notes import has_blocks, no_strip, read
from attnkern.triton.hopper.forward.output import write_tile
from attnkern.triton.hopper.forward.rows import after_dropout, indices, receive_queries, rows_of, to_scores
from attnkern.triton.hopper.forward.work import Work
from attnkern.triton.hopper.products import (
    decay_rows,
    finish_scores,
    finish_values,
    lane_sums,
    narrow,
    scale_rows,
    start_scores,
    start_values,
    zero_accumulator,
    zeros,
)
from attnkern.triton.hopper.ring import release, tile_of, wait


@gluon.jit
def consume(work: Work, INDEX: gl.constexpr) -> None:
    NEXT: gl.constexpr = (INDEX + 1) % work.consumers
    down, across = indices(work)
    no_top, no_total = gl.full_like(down, float("-inf"), dtype=gl.float32), lane_sums(zeros(work.keys))
    tile, top, total, acc = no_strip(work.schedule), no_top, no_total, zero_accumulator(work.v.buffers)
    weights, ticket = narrow(zeros(work.keys), work.v.buffers[0]), 0
    if NEXT == 0 and work.consumers > 1:
        give_turn(NEXT)
    q_ticket = gl.to_tensor(INDEX)
    note = read(work.notes, q_ticket, work.schedule)
    while has_blocks(note):
        finished, finished_top, top = tile, top, no_top
        rows = rows_of(work, note, q_ticket, down, across)
        tile = rows.tile
        queries = receive_queries(work, rows)
        for entry in range(rows.end - 1, rows.first - 1, -1):
            block, clauses = block_at(work.mods, entry)
            wait(work.k, ticket)
            if work.consumers > 1:
                take_turn(INDEX)
            started_scores = start_scores(queries, tile_of(work.k, ticket))
            wait(work.v, ticket)
            started_values = start_values(weights, tile_of(work.v, ticket), acc)
            if work.consumers > 1:
                give_turn(NEXT)

            products = finish_scores(started_scores, started_values)
            scores = to_scores(work, rows, products, entry, block, clauses, ticket)
            top, exponent, decay = raise_top(scores, top, unit_of(work.scoring, rows.descale), work.scoring.boost)
            # Already satisfied. It ends the basic block, so ptxas cannot lift the wait below above the maximum.
            wait(work.v, ticket)
            acc = finish_values(started_values, weights)
            release(work.v, ticket)

            if entry == rows.end - 1:
                write_tile(work, finished, acc, finished_top, total)
                total, acc = no_total, zero_accumulator(work.v.buffers)
            # One basic block: the sums, casts and rescaling hide behind the slow exponentials.
            wide_weights = weigh(scores, exponent)
            total = scale_rows(total, decay) + lane_sums(wide_weights)
            weights = narrow(after_dropout(work, rows, wide_weights, block), work.v.buffers[0])
            acc = [decay_rows(part, decay) for part in acc]
            ticket += 1
        q_ticket += work.consumers
        note = read(work.notes, q_ticket, work.schedule)

    wait(work.v, ticket)
    acc = finish_values(start_values(weights, tile_of(work.v, ticket), acc), weights)
    write_tile(work, tile, acc, top, total)
    if work.spread is not None:
        _stand_by(work, ticket, q_ticket, INDEX)


@gluon.jit
def _stand_by(work: Work, first_ticket: gl.tensor, q_ticket: gl.tensor, INDEX: gl.constexpr) -> None:
    """Meets the barriers of a tile that another consumer computes, if the last note names one."""
    note = read(work.notes, q_ticket, work.schedule)  # Again, or it would take registers all along.
    release(work.q, q_ticket)
    for ticket in range(first_ticket, first_ticket + note.first - note.end):
        wait(work.k, ticket)
        wait(work.v, ticket)
        take_turn(INDEX)
        give_turn((INDEX + 1) % work.consumers)
        release(work.k, ticket)
        release(work.v, ticket)
