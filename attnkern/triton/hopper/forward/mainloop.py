"""A warpgroup that computes 64 rows of each tile, in 16 bits.

Each turn issues two products: the scores of one key block, and the values weighted by the block before. That
holds across tiles too, so the tensor cores never drain, and a tile is written out during the first turn of the
next. It also leaves one copy of the softmax in the code, which must fit the instruction cache once per consumer.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.block_sparse.device import block_at
from attnkern.triton.common.dropout import kept, stream_of
from attnkern.triton.common.mask import Band, mask, position
from attnkern.triton.common.mods import Site, modify
from attnkern.triton.common.scoring import adjust, load_descale, load_slope, unit_of
from attnkern.triton.common.sequences import Tile
from attnkern.triton.common.softmax import raise_top, weigh
from attnkern.triton.hopper.forward.epilogue import write_tile
from attnkern.triton.hopper.forward.params import Work
from attnkern.triton.hopper.forward.scheduler import Note, has_blocks, no_strip, read
from attnkern.triton.hopper.intrinsics import give_turn, not_hoisted, take_turn
from attnkern.triton.hopper.mma import (
    WARPGROUP_ROWS,
    decay_rows,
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
from attnkern.triton.hopper.pipeline import release, tile_of, wait


class Rows(NamedTuple):
    tile: Tile
    first: gl.tensor  # the half-open range of the entries for its blocks of keys
    end: gl.tensor
    down: gl.tensor  # these two are the `indices`
    across: gl.tensor
    slope: gl.tensor
    descale: gl.tensor
    stream: gl.tensor  # of dropout
    q_ticket: gl.tensor


@gluon.jit
def indices(work: Work) -> tuple[gl.tensor, gl.tensor]:
    """Down a block of scores, and across it."""
    down = gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, product_layout(work.keys)))
    return down, gl.arange(0, work.keys, gl.SliceLayout(0, product_layout(work.keys)))


@gluon.jit
def rows_of(work: Work, note: Note, q_ticket: gl.tensor, down: gl.tensor, across: gl.tensor) -> Rows:
    tile, first, end = note
    slope = load_slope(work.scoring, tile.sequence, tile.head)
    descale = load_descale(work.scoring, tile.sequence, tile.head // work.group)
    stream = stream_of(work.dropout, tile.sequence.number, tile.head)
    return Rows(tile, first, end, down, across, slope, descale, stream, q_ticket)


@gluon.jit
def receive_queries(work: Work, rows: Rows) -> gl.tuple:
    wait(work.q, rows.q_ticket)
    queries = tile_of(work.q, rows.q_ticket)
    if work.queries_in_registers:
        queries = to_registers(queries, work.keys)
    return queries


@gluon.jit
def to_scores(
    work: Work,
    rows: Rows,
    products: gl.tensor,
    entry: gl.tensor,
    block: gl.tensor,
    clauses: gl.tensor,
    ticket: gl.tensor,
) -> gl.tensor:
    """Also hands back the slots that the products were the last to read."""
    scores = gl.convert_layout(products, product_layout(work.keys), assert_trivial=True)
    release(work.k, ticket)
    if entry == (rows.end - 1 if work.queries_in_registers else rows.first):
        release(work.q, rows.q_ticket)
    sequence, head, row = rows.tile
    band = Band(sequence.queries.length, sequence.keys.length, work.left, work.right)
    key, down, across = block * work.keys, rows.down, rows.across
    scores = adjust(scores, work.scoring, rows.descale, rows.slope, position(band, row) - key, down, across)
    scores = modify(scores, work.mods, Site(sequence, head, clauses), row, key, down, across)
    return mask(scores, band, row, key, down, across)


@gluon.jit
def after_dropout(work: Work, rows: Rows, weights: gl.tensor, block: gl.tensor) -> gl.tensor:
    if work.dropout is not None:
        queries, keys = (not_hoisted(rows.tile.row) + rows.down)[:, None], (block * work.keys + rows.across)[None, :]
        weights = gl.where(kept(work.dropout, rows.stream, queries, keys), weights, 0.0)
    return weights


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
