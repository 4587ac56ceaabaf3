"""Which tiles a program works on, and how its consumers learn of them.

Only the producer works out the schedule, which takes divisions or loads, and it does so while the consumers are still
busy. It sends each a work tile, which shares its stage with that consumer's queries and is released with them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnkern.triton.block_sparse.device import CLAIMED, listed_blocks
from attnkern.triton.common.mask import Band, seen_blocks
from attnkern.triton.common.sequences import Sequence, Span, Tile, dense_sequence, divide
from attnkern.triton.hopper.forward.params import Work
from attnkern.triton.hopper.intrinsics import opaque
from attnkern.triton.hopper.mma import WARPGROUP_ROWS
from attnkern.triton.hopper.pipeline import Ring, allocate_barriers, claim, in_every_thread, slot_of, wait
from attnkern.triton.scheduler.device import (
    Schedule,
    in_cache,
    number_at,
    step_count,
    tile_count,
    tile_in_pairs,
    tile_in_sections,
)

ALL_CONSUMERS = gl.constexpr(-1)


@gluon.jit
def places(work: Work) -> tuple[gl.tensor, gl.tensor]:
    """Of this program's first tile, and past its last. With a queue a place is a tile's number, and else a step."""
    if work.has_queue:
        first, end = gl.program_id(0), tile_count(work.schedule)
    else:
        copies = 0 if work.spread is None else work.spread * (work.consumers - 1)
        first, end = gl.to_tensor(0), step_count(work.schedule, copies)
    return first, end


@gluon.jit
def next_place(work: Work, step: gl.tensor, end: gl.tensor) -> gl.tensor:
    if work.has_queue:
        claimed = work.mods.lists.base + CLAIMED  # type: ignore[union-attr]
        claims = gl.atomic_add(claimed, 1, sem="relaxed")
        # Every tile is followed by one claim. The last of them leaves the count ready for the next launch.
        gl.store(claimed, 0, claims == end - 1)
        place = gl.num_programs(0) + claims
    else:
        place = step + 1
    return place


@gluon.jit
def locate(work: Work, place: gl.tensor) -> tuple[Tile, gl.tensor]:
    """The tile at that place, and the only consumer that computes in it, or ALL_CONSUMERS."""
    ROWS: gl.constexpr = work.consumers * WARPGROUP_ROWS
    # The producer has time to work everything out for each tile, and no registers in which to keep it.
    schedule = Schedule(*[opaque(size) for size in work.schedule[:-1]], work.schedule.directory)  # type: ignore[call-arg]
    consumer = ALL_CONSUMERS
    if work.has_queue:
        tile = tile_in_sections(schedule, place, ROWS)
    else:
        number = number_at(schedule, place)
        if work.spread is not None:
            number, consumer = _original(number, tile_count(schedule), work.spread, work.consumers)
        tile = tile_in_pairs(schedule, number, ROWS)
    sequence, head, row = tile if work.k_feed.pool is None else in_cache(tile, work.is_packed)
    if work.mods is None or not work.mods.has_mask:
        # Spare consumers go before row 0 and not after the last row, where causal tiles are the longest.
        needed = gl.cdiv(sequence.queries.length.to(gl.uint32), WARPGROUP_ROWS)
        if work.joins_heads:
            head, needed = head * work.group, needed * work.group.to(gl.uint32)
        row -= ((work.consumers - 1) * needed % work.consumers).to(gl.int32) * WARPGROUP_ROWS
    return Tile(sequence, head, row), consumer


@gluon.jit
def blocks_of(work: Work, tile: Tile) -> tuple[gl.tensor, gl.tensor]:
    """The half-open range of its key blocks, as entries for `block_at`."""
    ROWS: gl.constexpr = work.consumers * WARPGROUP_ROWS
    sequence, head, row = tile
    band = Band(sequence.queries.length, sequence.keys.length, work.left, work.right)
    if work.joins_heads:
        first, _ = seen_blocks(band, strip_of(work, tile, 0).row, WARPGROUP_ROWS, work.keys)
        _, end = seen_blocks(band, strip_of(work, tile, work.consumers - 1).row, WARPGROUP_ROWS, work.keys, AT_LEAST=1)
    else:
        first, end = listed_blocks(work.mods, sequence, head, band, row, ROWS, work.keys, AT_LEAST=1)
    return first, end


@gluon.jit
def strip_of(work: Work, tile: Tile, consumer: gl.tensor) -> Tile:
    """A consumer's 64 rows of a tile.

    Where heads are joined, a tile names the first head of a group, and its row counts the first strip of every head,
    then the second, and so on. A group then has one tile that is partly empty, and not one for each head.
    """
    head, row = tile.head, tile.row + consumer * WARPGROUP_ROWS
    if work.joins_heads:
        # Up to two spare strips lie before row 0, and `divide` knows no signs. The shift counts in strips.
        strip, member = divide((row >> 6) + 2 * work.group, opaque(work.group))
        head, row = head + member, (strip - 2) * WARPGROUP_ROWS
    return Tile(tile.sequence, head, row)


@gluon.jit
def _original(
    number: gl.tensor, tiles: gl.tensor, spread: gl.tensor, CONSUMERS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The number of a tile that may be a copy, and the consumer for which it was dealt.

    The last `spread` tiles are dealt once for each consumer, which then has a multiprocessor's tensor cores to itself.
    The copies are numbered after all the tiles, so each is the last of its program.
    """
    copy = number - tiles
    consumer = gl.where(copy < 0, gl.where(copy < -spread, ALL_CONSUMERS, 0), 1 + copy % (CONSUMERS - 1))
    return gl.where(copy < 0, number, tiles - 1 - copy // (CONSUMERS - 1)), consumer


# Of a dense sequence, a note needs only the number.
_DENSE_FIELDS = gl.constexpr(5)
_ALL_FIELDS = gl.constexpr(12)


class Note(NamedTuple):
    strip: Tile  # the consumer's 64 rows of a tile
    first: gl.tensor  # the half-open range of the entries for its blocks of keys. Swapped, if it is to stand by
    end: gl.tensor


@gluon.jit
def allocate_notes(queries: Ring, IS_DENSE: gl.constexpr) -> Ring:
    """A buffer for each field: Triton would put a barrier between two stores to one."""
    SLOTS: gl.constexpr = queries.full.shape[0]
    buffers: gl.tuple = ()
    for _ in gl.static_range(_DENSE_FIELDS if IS_DENSE else _ALL_FIELDS):
        buffers += (gl.allocate_shared_memory(gl.int32, [SLOTS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    return Ring((), buffers, allocate_barriers(SLOTS, 1), queries.first_free, queries.threads)


@gluon.jit
def post(notes: Ring, ticket: gl.tensor, note: Note) -> None:
    """Claims the slot, for the queries too."""
    sequence, head, row = note.strip
    number, queries, keys, poison = sequence
    fields: gl.tuple = (number, head, row, note.first, note.end)
    fields += queries + keys + (poison.to(gl.int32, bitcast=True),)
    claim(notes, ticket)
    slot = slot_of(notes.full, ticket)
    for index in gl.static_range(len(notes.buffers)):
        notes.buffers[index].index(slot).store(gl.full([1], fields[index], gl.int32, in_every_thread(gl.num_warps())))
    mbarrier.arrive(notes.full.index(slot))


@gluon.jit
def read(notes: Ring, ticket: gl.tensor, schedule: Schedule) -> Note:
    wait(notes, ticket)
    slot = slot_of(notes.full, ticket)
    fields = [buffer.index(slot).load(in_every_thread(gl.num_warps())).item() for buffer in notes.buffers]
    number, head, row, first, end = fields[:_DENSE_FIELDS]
    if len(fields) == _DENSE_FIELDS:
        sequence = dense_sequence(number, schedule.seq_q, schedule.seq_k)
    else:
        sequence = Sequence(number, Span(*fields[5:8]), Span(*fields[8:11]), fields[11].to(gl.float32, bitcast=True))
    return Note(Tile(sequence, head, row), first, end)


@gluon.jit
def has_blocks(note: Note) -> gl.tensor:
    """`blocks_of` gives every tile one at least. A note without any is the last that its consumer reads."""
    return note.first < note.end


@gluon.jit
def no_strip(schedule: Schedule) -> Tile:
    """It has no rows."""
    zero = gl.to_tensor(0)
    return Tile(dense_sequence(zero, schedule.seq_q, schedule.seq_k), zero, zero - WARPGROUP_ROWS)
