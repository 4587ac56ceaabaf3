"""Which tiles a program works on, and how its consumers learn of them.

Only the producer works out the schedule, which takes divisions or loads, and it does so while the consumers are still
busy. It sends each a work tile, which shares its stage with that consumer's queries and is released with them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnkern.triton.block_sparse.device import CLAIMED, block_at, listed_blocks
from attnkern.triton.common.mask import Band, seen_blocks
from attnkern.triton.common.sequences import Rows, Sequence, Span, Tile, dense_sequence, divide
from attnkern.triton.hopper.bias.device import by_head
from attnkern.triton.hopper.forward.params import Params
from attnkern.triton.hopper.intrinsics import opaque
from attnkern.triton.hopper.mma import WARPGROUP_ROWS
from attnkern.triton.hopper.pipeline import Pipeline, acquire, allocate_barriers, in_every_thread, stage_of, wait
from attnkern.triton.scheduler import varlen
from attnkern.triton.scheduler.device import (
    Schedule,
    in_cache,
    number_at,
    step_count,
    tile_count,
    tile_in_pairs,
    tile_in_sections,
)
from attnkern.triton.scheduler.work import WHOLE

ALL_CONSUMERS = gl.constexpr(-1)


@gluon.jit
def places(params: Params) -> tuple[gl.tensor, gl.tensor]:
    """Of this program's first tile, and past its last. With a queue a place is a tile's number, and else a step."""
    if params.has_queue:
        first, end = gl.program_id(0), tile_count(params.schedule)
    else:
        copies = 0 if params.spread is None else params.spread * (params.consumers - 1)
        first, end = gl.to_tensor(0), step_count(params.schedule, copies)
    return first, end


@gluon.jit
def next_place(params: Params, step: gl.tensor, end: gl.tensor) -> gl.tensor:
    if params.has_queue:
        metadata = params.schedule.metadata
        claimed = params.mods.lists.base + CLAIMED if metadata is None else metadata + varlen.CLAIMED  # type: ignore[union-attr]
        claims = gl.atomic_add(claimed, 1, sem="relaxed")
        # Every tile is followed by one claim. The last of them leaves the count ready for the next launch.
        gl.store(claimed, 0, claims == end - 1)
        place = gl.num_programs(0) + claims
    else:
        place = step + 1
    return place


@gluon.jit
def locate(params: Params, place: gl.tensor) -> tuple[Tile, gl.tensor]:
    """The tile at that place, and the only consumer that computes in it, or ALL_CONSUMERS."""
    BLOCK_M: gl.constexpr = params.consumers * WARPGROUP_ROWS
    # The producer has time to work everything out for each tile, and no registers in which to keep it.
    schedule = Schedule(*[opaque(size) for size in params.schedule[:-1]], params.schedule.metadata)  # type: ignore[call-arg]
    consumer = ALL_CONSUMERS
    if params.has_queue:
        tile = tile_in_sections(schedule, place, BLOCK_M)
    else:
        number = number_at(schedule, place)
        if params.spread is not None:
            number, consumer = _original(number, tile_count(schedule), params.spread, params.consumers)
        tile = tile_in_pairs(schedule, number, BLOCK_M)
    tile = by_head(params.bias, tile, schedule.heads)
    sequence, head, row = tile if params.k_source.pool is None else in_cache(tile, params.is_packed)
    if params.mods is None or not params.mods.has_mask:
        # Spare consumers go before row 0 and not after the last row, where causal tiles are the longest.
        needed = gl.cdiv(sequence.queries.length.to(gl.uint32), WARPGROUP_ROWS)
        if params.pack_gqa:
            head, needed = head * params.group, needed * params.group.to(gl.uint32)
        row -= ((params.consumers - 1) * needed % params.consumers).to(gl.int32) * WARPGROUP_ROWS
    return Tile(sequence, head, row), consumer


@gluon.jit
def blocks_of(params: Params, tile: Tile) -> tuple[gl.tensor, gl.tensor]:
    """The half-open range of its key blocks, as entries for `block_at`."""
    BLOCK_M: gl.constexpr = params.consumers * WARPGROUP_ROWS
    sequence, head, row = tile
    band = Band(sequence.queries.length, sequence.keys.length, params.left, params.right)
    if params.pack_gqa:
        first, _ = seen_blocks(band, warpgroup_tile(params, tile, 0).row, WARPGROUP_ROWS, params.block_n)
        _, end = seen_blocks(
            band, warpgroup_tile(params, tile, params.consumers - 1).row, WARPGROUP_ROWS, params.block_n, AT_LEAST=1
        )
    else:
        first, end = listed_blocks(params.mods, sequence, head, band, row, BLOCK_M, params.block_n, AT_LEAST=1)
    return first, end


@gluon.jit
def block_in(params: Params, first: gl.tensor, end: gl.tensor, entry: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """As `block_at`. Entries fall, and an invariant call's blocks rise."""
    return block_at(params.mods, first + (end - 1 - entry) if params.chunk else entry)


@gluon.jit
def warpgroup_tile(params: Params, tile: Tile, consumer: gl.tensor) -> Tile:
    """A consumer's 64 rows of a tile.

    With packed GQA, a tile names the first head of a group, and its row counts the first 64 rows of every head,
    then the next 64, and so on. A group then has one tile that is partly empty, and not one for each head.
    Stream-K packs the heads row by row, and the result names the head and query of the first row. See `rows_of`.
    """
    head, row = tile.head, tile.row + consumer * WARPGROUP_ROWS
    if params.stream_k:
        row, member = divide(row, params.group)
        head += member
    elif params.pack_gqa:
        # Up to two spare warpgroups lie before row 0, and `divide` knows no signs. The shift divides by 64.
        row_block, member = divide((row >> 6) + 2 * params.group, opaque(params.group))
        head, row = head + member, (row_block - 2) * WARPGROUP_ROWS
    return Tile(tile.sequence, head, row)


@gluon.jit
def rows_of(params: Params, tile: Tile, down: gl.tensor) -> Rows:
    """Those of a consumer, with Stream-K. `down` counts them from 0."""
    _, first_member = divide(tile.head, params.group)
    later, member = divide(first_member + down, params.group)
    query = tile.row + later
    return Rows(query, tile.head - first_member + member, (query >= 0) & (query < tile.sequence.queries.length))


@gluon.jit
def _original(
    number: gl.tensor, tiles: gl.tensor, spread: gl.tensor, CONSUMERS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The number of a tile that may be a copy, and the consumer that computes it.

    The last `spread` tiles are split by warpgroup across idle SMs, as a copy for each consumer.
    The copies are numbered after all the tiles, so each is the last of its program.
    """
    copy = number - tiles
    consumer = gl.where(copy < 0, gl.where(copy < -spread, ALL_CONSUMERS, 0), 1 + copy % (CONSUMERS - 1))
    return gl.where(copy < 0, number, tiles - 1 - copy // (CONSUMERS - 1)), consumer


# Of a dense sequence, a work tile holds only the batch index.
_DENSE_FIELDS = gl.constexpr(5)
_ALL_FIELDS = gl.constexpr(12)  # and with Stream-K one more


class WorkTile(NamedTuple):
    tile: Tile  # the consumer's 64 rows of a tile
    first: gl.tensor  # the half-open range of the entries for its blocks of keys. Swapped, if it is to stand by
    end: gl.tensor
    slot: gl.tensor  # of those rows, as in a `Split`


@gluon.jit
def allocate_work_tiles(queries: Pipeline, IS_DENSE: gl.constexpr, STREAM_K: gl.constexpr) -> Pipeline:
    """A buffer for each field: Triton would put a barrier between two stores to one."""
    STAGES: gl.constexpr = queries.full.shape[0]
    buffers: gl.tuple = ()
    for _ in gl.static_range(_ALL_FIELDS + 1 if STREAM_K else _DENSE_FIELDS if IS_DENSE else _ALL_FIELDS):
        buffers += (gl.allocate_shared_memory(gl.int32, [STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),)
    return Pipeline((), buffers, allocate_barriers(STAGES, 1), queries.first_free, queries.threads)


@gluon.jit
def send(work_tiles: Pipeline, iteration: gl.tensor, work_tile: WorkTile) -> None:
    """Acquires the stage, for the queries too."""
    acquire(work_tiles, iteration)
    publish(work_tiles, iteration, work_tile)


@gluon.jit
def publish(work_tiles: Pipeline, iteration: gl.tensor, work_tile: WorkTile) -> None:
    sequence, head, row = work_tile.tile
    number, queries, keys, poison = sequence
    fields: gl.tuple = (number, head, row, work_tile.first, work_tile.end)
    fields += queries + keys + (poison.to(gl.int32, bitcast=True), work_tile.slot)
    stage = stage_of(work_tiles.full, iteration)
    for index in gl.static_range(len(work_tiles.buffers)):
        work_tiles.buffers[index].index(stage).store(
            gl.full([1], fields[index], gl.int32, in_every_thread(gl.num_warps()))
        )
    mbarrier.arrive(work_tiles.full.index(stage))


@gluon.jit
def receive(work_tiles: Pipeline, iteration: gl.tensor, schedule: Schedule) -> WorkTile:
    wait(work_tiles, iteration)
    stage = stage_of(work_tiles.full, iteration)
    fields = [buffer.index(stage).load(in_every_thread(gl.num_warps())).item() for buffer in work_tiles.buffers]
    number, head, row, first, end = fields[:_DENSE_FIELDS]
    if len(fields) == _DENSE_FIELDS:
        sequence = dense_sequence(number, schedule.seq_q, schedule.seq_k)
    else:
        sequence = Sequence(number, Span(*fields[5:8]), Span(*fields[8:11]), fields[11].to(gl.float32, bitcast=True))
    return WorkTile(Tile(sequence, head, row), first, end, fields[-1] if len(fields) > _ALL_FIELDS else WHOLE)


@gluon.jit
def has_blocks(work_tile: WorkTile) -> gl.tensor:
    """`blocks_of` gives every tile at least one. A work tile with none is the last that its consumer reads."""
    return work_tile.first < work_tile.end


@gluon.jit
def empty_tile(schedule: Schedule) -> Tile:
    """It has no rows."""
    zero = gl.to_tensor(0)
    return Tile(dense_sequence(zero, schedule.seq_q, schedule.seq_k), zero, zero - WARPGROUP_ROWS)
