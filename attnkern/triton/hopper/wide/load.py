"""The warpgroup that finds each tile, and brings its Q, K and V to shared memory.

Shared memory holds little more than is being read, so each half of a block is loaded as soon as its own stage is free.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.block_sparse.device import block_at, listed_blocks
from attnkern.triton.common.load_store import Pointers
from attnkern.triton.common.mask import Band
from attnkern.triton.common.paged_kv import find_pages, page_poison
from attnkern.triton.common.sequences import Sequence, Span, Tile, divide
from attnkern.triton.hopper.forward.scheduler import WorkTile, empty_tile, publish, send
from attnkern.triton.hopper.intrinsics import WARPGROUP
from attnkern.triton.hopper.mma import WARPGROUP_ROWS
from attnkern.triton.hopper.pipeline import Pipeline, acquire, commit, issue_load, tile_of
from attnkern.triton.hopper.wide.gather import commit_parts, load_parts, own_rows, prefetch, store_parts
from attnkern.triton.hopper.wide.key_indices import in_its_sequence, keys_named, load_entries, poison_of
from attnkern.triton.hopper.wide.params import BLOCK_N, Params, kv_head_of, rows_of
from attnkern.triton.scheduler.device import in_cache, step_count, tile_at
from attnkern.triton.scheduler.splits import for_each_split
from attnkern.triton.scheduler.work import WHOLE, Split


class Progress(NamedTuple):
    step: gl.tensor  # tiles so far
    iteration: gl.tensor  # blocks so far


class Block(NamedTuple):
    """Where a block of keys lies."""

    head: gl.tensor
    # For TMA. In a cache it takes only blocks that lie in one page and have no slot past the last key.
    span: Span
    row: gl.tensor
    is_whole: gl.tensor
    # For each row that a thread gathers: its sequence or page, and its slot there, or -1 if there is no such key.
    batches: gl.tensor
    slots: gl.tensor


@gluon.jit
def produce(params: Params) -> None:
    progress = Progress(gl.to_tensor(0), gl.to_tensor(0))
    if params.indices is not None:
        progress = for_each_split(params.work, _lanes(), _load_split, params, progress, _resolve)
    elif params.stream_k:
        progress = for_each_split(params.work, _lanes(), _load_split, params, progress)
    else:
        for step in range(step_count(params.schedule)):
            tile = tile_at(params.schedule, step, WARPGROUP_ROWS, True)
            if params.is_cached:
                tile = in_cache(tile, params.is_packed)
            sequence, head, row = tile
            band = Band(sequence.queries.length, sequence.keys.length, params.left, params.right)
            first, end = listed_blocks(params.mods, sequence, head, band, row, WARPGROUP_ROWS, BLOCK_N, AT_LEAST=1)
            progress = _load_tile(params, WorkTile(tile, first, end, WHOLE), (), progress)
    send(params.work_tiles, progress.step, WorkTile(empty_tile(params.schedule), 0, 0, WHOLE))


@gluon.jit
def _resolve(params: Params, split: Split) -> Split:
    return in_its_sequence(params.sequences, _lanes(), split)


@gluon.jit
def _load_split(params: Params, split: Split, progress: Progress) -> Progress:
    query, member = divide(split.row, params.tile_heads)
    tile = Tile(split.sequence, split.kv_head * params.tile_heads + member, query)
    # The consumers need a block, so an empty split gets one past the last key.
    past = gl.cdiv(split.sequence.keys.length, BLOCK_N) if params.indices is None else split.blocks
    first = gl.where(split.start == split.stop, past, split.first_block + split.start)
    end = gl.where(split.start == split.stop, past + 1, split.first_block + split.stop)
    return _load_tile(params, WorkTile(tile, first, end, split.slot), (split.start, split.stop, split.blocks), progress)


@gluon.jit
def _load_tile(params: Params, work_tile: WorkTile, portion: gl.tuple, progress: Progress) -> Progress:
    """`portion` is as for `page_poison`. It is empty for a whole tile, whose metadata has checked its pages."""
    HALF: gl.constexpr = params.v[0].buffers[0].shape[-1]
    tile, first, end, _ = work_tile
    step, iteration = progress
    _load_queries(params, step, tile)
    block = _locate(params, tile, end - 1)
    publish(params.work_tiles, step, _with_pages_checked(params, work_tile, portion))
    for entry in range(end - 1, first - 1, -1):
        if params.is_latent:
            block = _load_latent(params, iteration, block, tile, gl.maximum(entry - 1, first))
        else:
            behind, block = block, _locate(params, tile, entry)
            for half in gl.static_range(len(params.k)):
                _fill(params.k[half], iteration, params.k_pool, block, half * params.k[0].buffers[0].shape[-1])
            # The second half of V is needed only after the next block's K.
            if entry < end - 1:
                _fill(params.v[1], iteration - 1, params.v_pool, behind, HALF)
            _fill(params.v[0], iteration, params.v_pool, block, 0)
        iteration += 1
    if not params.is_latent:
        _fill(params.v[1], iteration - 1, params.v_pool, block, HALF)
    return Progress(step + 1, iteration)


@gluon.jit
def _load_latent(params: Params, iteration: gl.tensor, block: Block, tile: Tile, next_entry: gl.tensor) -> Block:
    """Gives the next block, which it looks up while it would be waiting."""
    HALF: gl.constexpr = params.v[0].buffers[0].shape[-1]
    if params.v_pool is not None and params.v_pool.base.dtype.element_ty.is_fp8():
        # All at once, since the fence of a commit would wait for each load in turn.
        left = _load(params.v[0], params.v_pool, block, 0)
        tail = _load(params.k[0], params.k_pool, block, 0)
        right = _load(params.v[1], params.v_pool, block, HALF)
        ahead = _locate(params, tile, next_entry)
        _store(params.v[0], iteration, params.v_pool, left)
        prefetch(params.v_pool, _rows(ahead), 0, 2 * HALF)
        prefetch(params.k_pool, _rows(ahead), 0, params.k_pool.block_dim)  # type: ignore[union-attr]
        _store(params.k[0], iteration, params.k_pool, tail)
        _store(params.v[1], iteration, params.v_pool, right)
        commit(params.v[0], iteration)
        commit(params.v[1], iteration)
        commit(params.k[0], iteration)
    else:
        _fill(params.v[0], iteration, params.v_pool, block, 0)
        _fill(params.k[0], iteration, params.k_pool, block, 0)
        if params.v_pool is not None:
            # The second half's stage is free too briefly to be filled from memory.
            prefetch(params.v_pool, _rows(block), HALF, HALF)
        ahead = _locate(params, tile, next_entry)
        _fill(params.v[1], iteration, params.v_pool, block, HALF)
    return ahead


@gluon.jit
def _with_pages_checked(params: Params, work_tile: WorkTile, portion: gl.tuple) -> WorkTile:
    tile, first, end, slot = work_tile
    number, queries, keys, poison = tile.sequence
    if params.indices is not None:
        band = Band(queries.length, keys.length, params.left, params.right)
        place = (kv_head_of(params, tile), first * BLOCK_N, end * BLOCK_N)
        poison *= poison_of(params.indices, params.table, tile, band, place, _lanes())
    elif params.stream_k:
        poison *= page_poison(params.table, keys, _lanes(), portion)
    return WorkTile(Tile(Sequence(number, queries, keys, poison), tile.head, tile.row), first, end, slot)


@gluon.jit
def _load_queries(params: Params, step: gl.tensor, tile: Tile) -> None:
    """Acquires the stage, for the work tile too."""
    acquire(params.q, step)
    span, buffers = tile.sequence.queries, tile_of(params.q, step)
    query, head, inside = rows_of(params, tile, own_rows(params.q_pool))
    rows = (span.batch, gl.where(inside, span.start + query, -1), head)
    if params.is_latent:
        store_parts(buffers[:2], params.qv_pool, load_parts(buffers[:2], params.qv_pool, rows, 0))
        buffers = buffers[2:]
    store_parts(buffers, params.q_pool, load_parts(buffers, params.q_pool, rows, 0))
    commit_parts(params.q, step, params.q_pool)


@gluon.jit
def _locate(params: Params, tile: Tile, entry: gl.tensor) -> Block:
    number = entry if params.stream_k else block_at(params.mods, entry)[0]
    span, head, key = tile.sequence.keys, kv_head_of(params, tile), number * BLOCK_N
    place, row, is_whole = span, key, key + BLOCK_N <= span.length
    batches, slots = key * 0, key * 0
    if params.k_pool is not None:
        keys = key + own_rows(params.k_pool)
        inside = keys < span.length
        if params.indices is not None:
            band = Band(tile.sequence.queries.length, span.length, params.left, params.right)
            keys, inside = keys_named(params.indices, tile, band, load_entries(params.indices, tile, head, keys))
        batches, slots = span.batch, span.start + keys
        row += span.start
        if params.table is not None:
            batches, slots, inside = find_pages(params.table, batches, slots, inside)
            if len(params.v[0].descriptors) > 0:
                page, row, is_whole = find_pages(params.table, span.batch, row, is_whole)
                place = Span(page.to(gl.int32), span.start, span.length)
                is_whole &= row + BLOCK_N <= params.table.page_size
        slots = gl.where(inside, slots, -1)
    return Block(head, place, row, is_whole, batches, slots)


@gluon.jit
def _fill(pipeline: Pipeline, iteration: gl.tensor, pool: "Pointers | None", block: Block, FIRST: gl.constexpr) -> None:
    """With the block's columns from FIRST on."""
    if pool is None:
        _by_tma(pipeline, iteration, block, FIRST)
    elif len(pipeline.descriptors) == 0:
        _store(pipeline, iteration, pool, _load(pipeline, pool, block, FIRST))
        commit_parts(pipeline, iteration, pool)
    elif block.is_whole:
        _by_tma(pipeline, iteration, block, FIRST)
    else:
        _store(pipeline, iteration, pool, _load(pipeline, pool, block, FIRST))
        commit_parts(pipeline, iteration, pool)


@gluon.jit
def _by_tma(pipeline: Pipeline, iteration: gl.tensor, block: Block, FIRST: gl.constexpr) -> None:
    acquire(pipeline, iteration)
    issue_load(pipeline, iteration, block.span, block.head, block.row, FIRST)


@gluon.jit
def _load(pipeline: Pipeline, pool: Pointers, block: Block, FIRST: gl.constexpr) -> gl.tuple:
    return load_parts(pipeline.buffers, pool, _rows(block), FIRST)


@gluon.jit
def _store(pipeline: Pipeline, iteration: gl.tensor, pool: Pointers, loaded: gl.tuple) -> None:
    acquire(pipeline, iteration)
    store_parts(tile_of(pipeline, iteration), pool, loaded)


@gluon.jit
def _rows(block: Block) -> gl.tuple:
    return block.batches, block.slots, block.head


@gluon.jit
def _lanes() -> gl.tensor:
    return gl.arange(0, WARPGROUP, gl.BlockedLayout([1], [32], [4], [0]))
