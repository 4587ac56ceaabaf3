"""Where the splits of a tile wait to be combined.

It is one float32 array, with a row for each row of a slot: its weighted sum of values, its row max and its row sum.
The first rows are headers, one for each program, which tell the combine kernel what to do on that program's behalf.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.sequences import Sequence, Span, divide

# Columns after the values. Eight keep every row on whole sectors.
EXTRA_COLUMNS = tl.constexpr(8)
_FIELDS = tl.constexpr(11)


class Header(NamedTuple):
    rows: tl.tensor  # to be combined. If there are none, the other fields are unwritten
    slot: tl.tensor  # where the first of them lies in the first split
    splits: tl.tensor
    slot_rows: tl.tensor
    kv_head: tl.tensor
    row: tl.tensor  # of the first, among the rows of that KV head
    sequence: Sequence  # Its poison is in the row sums, and of its keys only the length is kept


@triton.jit
def row_at(partials: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return partials + row.to(tl.int64) * (WIDTH + EXTRA_COLUMNS)


@triton.jit
def slot_at(slot: tl.tensor, slot_rows: tl.tensor) -> tl.tensor:
    """Its first row."""
    return tl.num_programs(0) + slot * slot_rows


@triton.jit
def clear_header(partials: tl.tensor, WIDTH: tl.constexpr) -> None:
    tl.store(row_at(partials, tl.program_id(0), WIDTH), 0.0)


@triton.jit
def write_header(partials: tl.tensor, WIDTH: tl.constexpr, tile: Header, part: tl.tensor, parts: tl.tensor) -> None:
    """For this program's equal part of the tile's rows."""
    number, queries, keys, _ = tile.sequence
    each, _ = divide(tile.rows + parts - 1, parts)
    skipped = part * each
    fields: tl.tuple = (tl.minimum(each, tile.rows - skipped), tile.slot + skipped, tile.splits, tile.slot_rows)
    fields += (tile.kv_head, tile.row + skipped, number, queries.batch, queries.start, queries.length, keys.length)
    for field in tl.static_range(_FIELDS):
        tl.store(row_at(partials, tl.program_id(0), WIDTH) + field, fields[field].to(tl.float32, bitcast=True))


@triton.jit
def read_header(partials: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> Header:
    fields: tl.tuple = ()
    for field in tl.static_range(_FIELDS):
        fields += (tl.load(row_at(partials, index, WIDTH) + field).to(tl.int32, bitcast=True),)
    number, batch, start, queries, keys = fields[6:]
    sequence = Sequence(number, Span(batch, start, queries), Span(batch, start, keys), tl.cast(1.0, tl.float32))
    return Header(*fields[:6], sequence)  # type: ignore[call-arg]


@triton.jit
def store_statistics(
    partials: tl.tensor, rows: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, row_max: tl.tensor, row_sum: tl.tensor
) -> None:
    tl.store(row_at(partials, rows, WIDTH) + WIDTH, row_max, inside)
    tl.store(row_at(partials, rows, WIDTH) + (WIDTH + 1), row_sum, inside)
