"""The directory of a packed or cached call: one int32 array that tells which sequence each tile belongs to.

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
    number, queries, keys, poison = sequence
    fields = (number, queries.start, queries.length, keys.start, keys.length, poison.to(tl.int32, bitcast=True))
    for field in tl.static_range(RECORD_SIZE):
        tl.store(record + field, fields[field] if field < len(fields) else share[field - len(fields)])


@triton.jit
def look_up(directory: tl.tensor, tile: tl.tensor) -> tuple[Sequence, Share]:
    record = directory + tl.load(directory + FIRST_TILE + tile)
    fields: tl.tuple = ()
    for field in tl.static_range(RECORD_SIZE):
        fields += (tl.load(record + field),)
    number, q_start, seq_q, k_start, seq_k, poison, first_tile, tiles_per_head, sorted_heads = fields
    batch, poison = tl.cast(0, tl.int32), poison.to(tl.float32, bitcast=True)
    sequence = Sequence(number, Span(batch, q_start, seq_q), Span(batch, k_start, seq_k), poison)
    return sequence, Share(first_tile, tiles_per_head, sorted_heads)
