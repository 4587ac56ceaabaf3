"""A consumer's 64 rows of a tile, and the steps of their softmax that do not depend on the dtype."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.device.dropout import kept, stream_of
from attnkern.triton.device.masking import Band, mask, position
from attnkern.triton.device.mods import Site, modify
from attnkern.triton.device.schedule import Tile
from attnkern.triton.device.scoring import adjust, load_descale, load_slope
from attnkern.triton.hopper.forward.notes import Note
from attnkern.triton.hopper.forward.work import Work
from attnkern.triton.hopper.hints import not_hoisted
from attnkern.triton.hopper.products import WARPGROUP_ROWS, product_layout, to_registers
from attnkern.triton.hopper.ring import release, tile_of, wait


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
