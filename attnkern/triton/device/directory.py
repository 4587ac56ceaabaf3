"""The directory of a packed call: one int32 array that tells a kernel which sequence each of its tiles belongs to.

It holds the counts of tiles and of pairs, then for each tile the index of its sequence's record, then the records.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.device.sequences import Sequence, Span

TILES, PAIRS, FIRST_TILE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
RECORD_SIZE = tl.constexpr(9)


class Share(NamedTuple):
    """The tiles of one sequence, which are numbered like those of a batch of one."""

    first_tile: tl.tensor
    tiles_per_head: tl.tensor
    sorted_heads: tl.tensor


@triton.jit
def write_record(record: tl.tensor, sequence: Sequence, share: Share) -> None:
    poison = sequence.poison.to(tl.int32, bitcast=True)
    queries, keys = sequence.queries, sequence.keys
    fields = (sequence.number, queries.start, queries.length, keys.start, keys.length, poison)
    for field in tl.static_range(RECORD_SIZE):
        tl.store(record + field, fields[field] if field < len(fields) else share[field - len(fields)])


@triton.jit
def look_up(directory: tl.tensor, number: tl.tensor) -> tuple[Sequence, Share]:
    record = directory + tl.load(directory + FIRST_TILE + number)
    batch = tl.cast(0, tl.int32)
    queries = Span(batch, tl.load(record + 1), tl.load(record + 2))
    keys = Span(batch, tl.load(record + 3), tl.load(record + 4))
    sequence = Sequence(tl.load(record), queries, keys, tl.load(record + 5).to(tl.float32, bitcast=True))
    return sequence, Share(tl.load(record + 6), tl.load(record + 7), tl.load(record + 8))
