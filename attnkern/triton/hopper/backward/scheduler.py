"""Which tile of keys a program takes next from the queue, and which blocks of queries that tile meets."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnkern.triton.block_sparse.device import listed_blocks
from attnkern.triton.common.mask import Band, seen_blocks, transposed
from attnkern.triton.common.sequences import Sequence
from attnkern.triton.hopper.backward.params import Params, Queue
from attnkern.triton.hopper.backward.workspace import CLAIMED, HAS_EMPTY_ROWS, MARK, SUBTRACTS_MAX
from attnkern.triton.hopper.bias.device import by_head
from attnkern.triton.hopper.intrinsics import NUMBER_FREE, arrive, sync
from attnkern.triton.hopper.pipeline import in_every_thread
from attnkern.triton.scheduler.device import (
    first_block,
    first_key,
    tile_count,
    tile_in_sections,
    tile_with_last_section,
)


@gluon.jit
def allocate_queue(status: gl.tensor, THREADS: gl.constexpr) -> Queue:
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    number = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Queue(status, number, full, THREADS)


@gluon.jit
def next_tile(params: Params, step: gl.tensor) -> gl.tensor:
    """The marks travel with the number, so that no consumer starts a tile with a wait for global memory."""
    queue = params.queue
    number = gl.atomic_add(queue.status + CLAIMED, 1, sem="relaxed")
    word = number << 2
    if not params.always_subtracts:
        word |= (gl.load(queue.status + SUBTRACTS_MAX) == MARK).to(gl.int32)
    if params.may_have_empty_rows:
        word |= (gl.load(queue.status + HAS_EMPTY_ROWS) == MARK).to(gl.int32) << 1
    if step > 0:
        sync(NUMBER_FREE, queue.threads)
    queue.number.store(gl.full([1], word, gl.int32, in_every_thread(1)))
    mbarrier.arrive(queue.full)
    return number


@gluon.jit
def clear_marks(params: Params, number: gl.tensor) -> None:
    """Each program ends on a number past the tiles. When the last of those is claimed, no tile needs the marks."""
    if number == tile_count(params.schedule) + gl.num_programs(0) - 1:
        gl.store(params.queue.status + SUBTRACTS_MAX, 0)
        gl.store(params.queue.status + HAS_EMPTY_ROWS, 0)


@gluon.jit
def receive(queue: Queue, step: gl.tensor, WARPS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The number of the next tile, and its marks."""
    mbarrier.wait(queue.full, step & 1)
    word = queue.number.load(in_every_thread(WARPS)).item()
    arrive(NUMBER_FREE, queue.threads)
    return word >> 2, word & 3


class KeyTile(NamedTuple):
    sequence: Sequence
    head: gl.tensor  # of dK and dV, which have one for each split of a KV head
    key: gl.tensor
    band: Band  # transposed
    first: gl.tensor  # the half-open range of its blocks of queries in the band
    end: gl.tensor


@gluon.jit
def locate(params: Params, number: gl.tensor) -> KeyTile:
    if params.last_heads is None:
        tile = tile_in_sections(params.schedule, number, params.block_n, params.workspace.first_head)
    else:
        tile = tile_with_last_section(
            params.schedule, number, params.block_n, params.workspace.first_head, params.last_heads
        )
    tile = by_head(params.bias, tile, params.schedule.heads)
    sequence, key = tile.sequence, first_key(tile, params.block_n)
    band = transposed(Band(sequence.queries.length, sequence.keys.length, params.left, params.right))
    first, end = seen_blocks(band, key, params.block_n, params.block_m)
    return KeyTile(sequence, tile.head, key, band, first, end)


@gluon.jit
def entries_of(params: Params, tile: KeyTile, head: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The half-open range of one query head's blocks, as entries for `block_at`."""
    first, end = tile.first, tile.end
    if params.mods is not None:
        first, end = listed_blocks(
            params.mods, tile.sequence, head, tile.band, tile.key, params.block_n, params.block_m
        )
    return first, end


@gluon.jit
def workspace_block(params: Params, tile: KeyTile, head: gl.tensor, block: gl.tensor) -> gl.tensor:
    """The number in the workspace of one of the sequence's blocks."""
    first_head, blocks_per_head = params.workspace.first_head, params.workspace.blocks_per_head
    return (
        first_block(params.schedule, tile.sequence, head, params.group, first_head, blocks_per_head, params.block_m)
        + block
    )
