"""The note that goes ahead of a consumer's queries, and says which they are.

So only the producer works out the schedule, which takes divisions or loads, and it does so while the consumers are
still busy with the tile before. A note shares its ticket with a slot of Q, and is handed back with it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnkern.triton.device.schedule import Schedule, Tile
from attnkern.triton.device.sequences import Sequence, Span, dense_sequence
from attnkern.triton.hopper.products import WARPGROUP_ROWS
from attnkern.triton.hopper.ring import Ring, allocate_barriers, claim, in_every_thread, slot_of, wait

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
