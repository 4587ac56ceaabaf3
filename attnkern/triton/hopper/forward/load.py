"""The role that brings Q, K and V to shared memory, as far ahead of the consumers as the pipelines allow.

It is one warp where TMA does all the work, and a warpgroup where it gathers or converts.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.common.chunks import chunk_of, first_block_of, loaded_keys
from attnkern.triton.common.load_store import row_offsets
from attnkern.triton.common.paged_kv import page_poison
from attnkern.triton.common.sequences import Sequence, Span, Tile
from attnkern.triton.hopper.bias.device import is_read, load_box
from attnkern.triton.hopper.forward.load_kv import AFTER_WARM_UP, COPY_BYTES, convert, fetch, gather, look_up
from attnkern.triton.hopper.forward.params import Params
from attnkern.triton.hopper.forward.scheduler import (
    ALL_CONSUMERS,
    WorkTile,
    block_in,
    blocks_of,
    empty_tile,
    locate,
    next_place,
    places,
    rows_of,
    send,
    warpgroup_tile,
)
from attnkern.triton.hopper.intrinsics import WARPGROUP, opaque
from attnkern.triton.hopper.mma import WARPGROUP_ROWS
from attnkern.triton.hopper.pipeline import commit, issue_load, wait
from attnkern.triton.scheduler.splits import for_each_split
from attnkern.triton.scheduler.work import WHOLE, Split, slot_of


class Progress(NamedTuple):
    step: gl.tensor  # tiles so far
    iteration: gl.tensor  # blocks so far
    behind: gl.tuple  # V runs one block behind K. This is the corner of its next block


@gluon.jit
def produce(params: Params) -> None:
    zero = gl.to_tensor(0)
    # V's first block lies past the last key, so it is filled with zeros.
    no_keys = Span(zero, zero, zero)
    behind = (no_keys, zero, params.schedule.seq_k, look_up(params.v_source, params.table, no_keys, zero))
    progress = Progress(zero + 2, zero + AFTER_WARM_UP, behind) if params.warms_up else Progress(zero, zero, behind)
    if params.stream_k:
        progress, _ = for_each_split(params.work, _lanes(), _load_split, params, (progress, zero - 2))
    else:
        place, end_place = places(params)
        while place < end_place:
            tile, consumer = locate(params, place)
            first, end = blocks_of(params, tile)
            step = progress.step
            work_tile = WorkTile(tile, first, end, WHOLE)
            progress, _ = _load_tile(params, work_tile, consumer, progress, _pages(params, work_tile, end - 1))
            place = next_place(params, step, end_place)
    step, iteration, behind = progress
    fetch(params.v_source, params.table, iteration, behind)
    if params.v_source.is_converted:
        _convert_blocks(params, iteration - 1)
        convert(params.v_source.loaded, params.v, iteration)
        commit(params.v, iteration)
    for index in range(opaque(params.consumers)):
        send(params.work_tiles, step * params.consumers + index, WorkTile(empty_tile(params.schedule), 0, 0, WHOLE))


@gluon.jit
def _load_split(params: Params, split: Split, state: gl.tuple) -> gl.tuple:
    """The state also has the last request whose pages were all found to exist."""
    progress, checked = state
    number, queries, keys, poison = split.sequence
    first, end = split.first_block + split.start, split.first_block + split.stop
    if not params.chunk:
        # The consumers need a block, so an empty split gets one past the last key.
        is_empty, past = split.start == split.stop, gl.cdiv(keys.length, params.block_n)
        first, end = gl.where(is_empty, past, first), gl.where(is_empty, past + 1, end)
    tile = Tile(split.sequence, split.kv_head * params.group, split.row)
    pages = _pages(params, WorkTile(tile, first, end, split.slot), end - 1)
    if params.table is not None and number != checked:
        # This also brings the page ids near.
        portion = (split.start, split.stop, split.blocks)
        poison *= page_poison(params.table, _loaded_keys(params, split.sequence)[0], _lanes(), portion)
        checked = gl.where((split.slot == WHOLE) & (poison == 1), number, checked)
    tile = Tile(Sequence(number, queries, keys, poison), tile.head, tile.row)
    if params.chunk:
        # Each slot takes a work tile.
        while first < end:
            next_chunk = first_block_of(chunk_of(first, params.chunk) + 1, params.chunk)
            stop = gl.where(split.start == 0, end, gl.minimum(next_chunk, end))
            work_tile = WorkTile(tile, first, stop, slot_of(params.work, split, first))
            progress, pages = _load_tile(params, work_tile, ALL_CONSUMERS, progress, pages)
            first = stop
    else:
        progress, _ = _load_tile(params, WorkTile(tile, first, end, split.slot), ALL_CONSUMERS, progress, pages)
    return progress, checked


@gluon.jit
def _pages(params: Params, work_tile: WorkTile, entry: gl.tensor) -> gl.tensor:
    """Of that entry's block."""
    if params.table is None:
        return gl.to_tensor(0)
    else:
        keys, skipped = _loaded_keys(params, work_tile.tile.sequence)
        block, _ = block_in(params, work_tile.first, work_tile.end, entry)
        return look_up(params.k_source, params.table, keys, block * params.block_n - skipped)


@gluon.jit
def _loaded_keys(params: Params, sequence: Sequence) -> tuple[Span, gl.tensor]:
    return loaded_keys(sequence, params.left, params.k_source.may_start_early)


@gluon.jit
def _load_tile(
    params: Params, work_tile: WorkTile, consumer: gl.tensor, progress: Progress, pages: gl.tensor
) -> tuple[Progress, gl.tensor]:
    """`pages` are those of its first block. With chunks, it returns those of the block after its last."""
    tile, first, end, _ = work_tile
    step, iteration, behind = progress
    kv_head = tile.head // params.group
    keys, skipped = _loaded_keys(params, tile.sequence)
    for entry in range(end - 1, first - 1, -1):
        block, clauses = block_in(params, first, end, entry)
        corner = (keys, kv_head, block * params.block_n - skipped, pages)
        pages = _pages(params, work_tile, entry - 1 if params.chunk else gl.maximum(entry - 1, first))
        # What is converted is loaded an iteration early. The one before comes first: Q's stage may wait for it.
        if params.k_source.is_converted:
            fetch(params.k_source, params.table, iteration, corner)
        if params.v_source.is_converted:
            fetch(params.v_source, params.table, iteration, behind)
            _convert_blocks(params, iteration - 1)
        if not params.k_source.is_converted:
            fetch(params.k_source, params.table, iteration, corner)
        if params.bias is not None:
            for index in range(opaque(params.consumers)):
                own = warpgroup_tile(params, tile, index)
                load_box(params.bias, iteration, index, own, block * params.block_n, is_read(params.mods, clauses))
        if entry == end - 1:
            _send_work_tiles(params, step, work_tile, consumer)
        if not params.v_source.is_converted:
            fetch(params.v_source, params.table, iteration, behind)
        behind = corner
        iteration += 1
    return Progress(step + 1, iteration, behind), pages


@gluon.jit
def _send_work_tiles(params: Params, step: gl.tensor, work_tile: WorkTile, consumer: gl.tensor) -> None:
    tile, first, end, slot = work_tile
    # Unrolled, it would crowd the consumers out of the instruction cache.
    for index in range(opaque(params.consumers)):
        iteration, own = step * params.consumers + index, warpgroup_tile(params, tile, index)
        computes = (consumer == ALL_CONSUMERS) | (consumer == index)
        blocks = (gl.where(computes, first, end), gl.where(computes, end, first))
        own_slot = gl.where(slot == WHOLE, slot, slot + index * WARPGROUP_ROWS)
        send(params.work_tiles, iteration, WorkTile(own, *blocks, own_slot))
        if params.stream_k:
            queries = tile.sequence.queries
            query, head, inside = rows_of(params, own, _lanes(WARPGROUP_ROWS))
            offsets = row_offsets(params.q_pool, queries.batch, queries.start + query, head)
            gather(params.q, iteration, params.q_pool, gl.where(inside, offsets, -COPY_BYTES))
        elif computes:
            issue_load(params.q, iteration, own.sequence.queries, own.head, own.row)


@gluon.jit
def _lanes(COUNT: gl.constexpr = WARPGROUP) -> gl.tensor:
    return gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def _convert_blocks(params: Params, iteration: gl.tensor) -> None:
    if iteration >= (AFTER_WARM_UP if params.warms_up else 0):
        if params.k_source.is_converted:
            convert(params.k_source.loaded, params.k, iteration)
            commit(params.k, iteration)
        convert(params.v_source.loaded, params.v, iteration)
        if params.is_fp8 and not params.in_series:
            wait(params.k, iteration)  # These consumers wait for V alone.
        commit(params.v, iteration)
