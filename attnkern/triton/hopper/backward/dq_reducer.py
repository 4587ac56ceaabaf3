"""The warp that has TMA add one consumer's pieces of dQ to the workspace, so that the consumer never waits for memory.

With a `Finish`, no other kernel touches the sums. The first tile of keys that a block sees stores its piece, and the
others add theirs. For the last, the reducer loads the sum so far, the consumer adds its piece and rounds, and the
reducer stores that in dQ.

The last tile waits on the block's semaphore for all the others, and they wait for the first; in the deterministic order
each waits for all before it. A tile waits only for tiles that were claimed before it, so their programs are running.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from attnkern.triton.block_sparse.device import block_at, write_order
from attnkern.triton.common.mask import seen_blocks, transposed
from attnkern.triton.common.sequences import tma_corner
from attnkern.triton.hopper.backward.params import Finish, Params
from attnkern.triton.hopper.backward.scheduler import KeyTile, entries_of, locate, receive, workspace_block
from attnkern.triton.hopper.backward.semaphores import NO_MORE, signal, wait_for_tiles
from attnkern.triton.hopper.backward.workspace import CONSUMERS, PIECE_COLUMNS, PIECE_ROWS, SIDE, scrambled, unscrambled
from attnkern.triton.hopper.descriptors import shared_layout
from attnkern.triton.hopper.intrinsics import (
    DQ_FREE,
    DQ_FULL,
    WARP,
    WARPGROUP,
    arrive,
    opaque,
    reinterpret,
    sync,
    sync_role,
    tma_add,
    tma_load,
    tma_store,
)
from attnkern.triton.hopper.mma import narrow
from attnkern.triton.hopper.pipeline import allocate_barriers, in_every_thread
from attnkern.triton.scheduler.device import tile_count

# The place of a tile among those that a block sees.
_NOT_LAST, _LAST, _ONLY = map(gl.constexpr, range(3))
_ADD, _STORE, _LOAD = map(gl.constexpr, range(3))
_THREADS = gl.constexpr(WARPGROUP.value + WARP.value)


@gluon.jit
def allocate_pieces(dq_sum: gl.tensor, dq: "gl.tensor | None") -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [CONSUMERS, PIECE_ROWS, PIECE_COLUMNS]
    if dq is None:
        return gl.allocate_shared_memory(gl.float32, SHAPE, dq_sum.layout)
    else:
        # A rounded piece is swizzled, which needs a wider alignment.
        aligned = gl.allocate_shared_memory(gl.float32, SHAPE, shared_layout(PIECE_COLUMNS, 32, 2, 128))
        return reinterpret(aligned, gl.float32, SHAPE, dq_sum.layout)


@gluon.jit
def allocate_finish(dq: gl.tensor) -> Finish:
    places = gl.allocate_shared_memory(gl.int32, [CONSUMERS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Finish(dq, places, allocate_barriers(CONSUMERS, ARRIVALS=1))


@gluon.jit
def send_piece(params: Params, piece: gl.tensor, INDEX: gl.constexpr) -> None:
    """Called by the consumer."""
    sync(DQ_FREE + INDEX, _THREADS)
    rows = scrambled(piece)
    if params.finish is None:
        params.dq.index(INDEX).slice(0, rows.shape[0]).store(rows)
    else:
        buffer = params.dq.index(opaque(gl.to_tensor(INDEX)))
        place = params.finish.places.index(INDEX).load(in_every_thread(4)).item()
        if place == _NOT_LAST:
            buffer.slice(0, rows.shape[0]).store(rows)
        else:
            if place == _LAST:
                earlier = unscrambled(buffer.slice(0, rows.shape[0]).load(rows.type.layout), SIDE, piece.shape[1])
                piece += gl.convert_layout(earlier, piece.type.layout, assert_trivial=True)
            rounded, box = narrow(piece * params.scales.late, params.finish.dq), _as_box(buffer, params.finish.dq)
            sync_role()  # It overwrites what other warps read.
            box.reshape([SIDE, box.shape[-1]]).slice(0, piece.shape[1], dim=1).store(rounded)
    fence_async_shared()
    arrive(DQ_FULL + INDEX, _THREADS)


@gluon.jit
def _as_box(buffer: gl.shared_memory_descriptor, dq: gl.tensor) -> gl.shared_memory_descriptor:
    """The start of a consumer's buffer, as what TMA stores in dQ."""
    return reinterpret(buffer, dq.dtype, _boxes_of_a_buffer(dq.block_shape), dq.layout).index(0)


@gluon.constexpr_function
def _boxes_of_a_buffer(box: list[int]) -> list[int]:
    return [2 * box[-2] // box[-1], *box]


@gluon.jit
def reduce_dq(params: Params, INDEX: gl.constexpr) -> None:
    if params.finish is None:
        arrive(DQ_FREE + INDEX, _THREADS)
    step, loads, signals = gl.to_tensor(0), opaque(gl.to_tensor(0)), gl.to_tensor(0)
    number, _marks = receive(params.queue, step, WARPS=1)
    while number < tile_count(params.schedule):
        tile = locate(params, number)
        for head in range(tile.head * params.group, (tile.head + 1) * params.group):
            first, end = entries_of(params, tile, head)
            if params.pieces > INDEX and params.finish is None:
                for entry in range(end - 1, first - 1, -1):
                    block, _ = block_at(params.mods, entry)
                    place, order = workspace_block(params, tile, head, block), _tiles_before(params, tile, block)
                    if params.deterministic:
                        order = write_order(params.mods, first, block, order)
                    signals = _add_block(params, place, order, True, signals, INDEX)
            elif params.pieces > INDEX:
                # The next tile sees the blocks from here on.
                shared, _ = seen_blocks(tile.band, tile.key + params.block_n, params.block_n, params.block_m)
                shared = gl.where(tile.key + params.block_n < tile.band.seq_q, gl.minimum(shared, end), end)
                if shared < end:
                    _ask_for_piece(params, _NOT_LAST, INDEX)
                for block in range(end - 1, shared - 1, -1):
                    place, order = workspace_block(params, tile, head, block), _tiles_before(params, tile, block)
                    signals = _add_block(params, place, order, block > shared, signals, INDEX)
                for block in range(shared - 1, first - 1, -1):
                    loads = _finish_block(params, tile, head, block, loads, INDEX)
        step += 1
        number, _marks = receive(params.queue, step, WARPS=1)
    if params.mailbox is not None:
        signal(params, NO_MORE, signals, INDEX)


@gluon.jit
def _ask_for_piece(params: Params, place: gl.tensor, INDEX: gl.constexpr) -> None:
    params.finish.places.index(INDEX).store(gl.full([1], place, gl.int32, in_every_thread(1)))  # type: ignore[union-attr]
    arrive(DQ_FREE + INDEX, _THREADS)


@gluon.jit
def _add_block(
    params: Params, block: gl.tensor, order: gl.tensor, adds_next: gl.tensor, signals: gl.tensor, INDEX: gl.constexpr
) -> gl.tensor:
    """Its first piece has been asked for. With `adds_next`, it asks for that of the next block."""
    semaphores = params.workspace.semaphores
    if semaphores is not None and order > 0:
        wait_for_tiles(params, block, order if params.deterministic else 1, INDEX)
    for piece in gl.static_range(INDEX, params.pieces, CONSUMERS):
        sync(DQ_FULL + INDEX, _THREADS)
        if params.finish is not None and order == 0:
            _move_piece(params, block, piece, INDEX, _STORE)
        else:
            _move_piece(params, block, piece, INDEX, _ADD)
        tma.store_wait(0)
        if piece + CONSUMERS < params.pieces or adds_next:
            arrive(DQ_FREE + INDEX, _THREADS)
    return signals if semaphores is None else signal(params, block, signals, INDEX)


@gluon.jit
def _finish_block(
    params: Params, tile: KeyTile, head: gl.tensor, block: gl.tensor, loads: gl.tensor, INDEX: gl.constexpr
) -> gl.tensor:
    """`loads` counts the pieces that this reducer has loaded."""
    place, order = workspace_block(params, tile, head, block), _tiles_before(params, tile, block)
    if order > 0:
        wait_for_tiles(params, place, order, INDEX)
    for piece in gl.static_range(INDEX, params.pieces, CONSUMERS):
        if order > 0:
            _move_piece(params, place, piece, INDEX, _LOAD)
            mbarrier.wait(params.finish.loaded.index(INDEX), loads & 1)  # type: ignore[union-attr]
            loads += 1
        _ask_for_piece(params, gl.where(order > 0, _LAST, _ONLY), INDEX)
        sync(DQ_FULL + INDEX, _THREADS)
        row, dq = block * params.block_m + piece // params.panels * SIDE, params.finish.dq  # type: ignore[union-attr]
        corner = tma_corner(tile.sequence.queries, head, row, piece % params.panels * SIDE, len(dq.block_shape))
        tma_store(dq, corner, _as_box(params.dq.index(INDEX), dq))
        tma.store_wait(0)
    return loads


@gluon.jit
def _move_piece(params: Params, block: gl.tensor, PIECE: gl.constexpr, INDEX: gl.constexpr, HOW: gl.constexpr) -> None:
    """Between the consumer's buffer and the workspace."""
    dq_sum = params.workspace.dq_sum
    BLOCK_ROWS: gl.constexpr = params.sums // PIECE_COLUMNS
    WHOLE_ROWS: gl.constexpr = min(PIECE_ROWS, BLOCK_ROWS * SIDE // params.block_m)
    ROWS: gl.constexpr = min(WHOLE_ROWS, BLOCK_ROWS - PIECE * WHOLE_ROWS)
    BOX_ROWS: gl.constexpr = dq_sum.block_shape[0]
    if HOW == _LOAD:
        mbarrier.expect(params.finish.loaded.index(INDEX), ROWS // BOX_ROWS * dq_sum.block_type.nbytes)  # type: ignore[union-attr]
    for row in gl.static_range(0, ROWS, BOX_ROWS):
        corner, box = [block * BLOCK_ROWS + PIECE * WHOLE_ROWS + row, 0], params.dq.index(INDEX).slice(row, BOX_ROWS)
        if HOW == _ADD:
            tma_add(dq_sum, corner, box)
        elif HOW == _STORE:
            tma_store(dq_sum, corner, box)
        else:
            tma_load(dq_sum, corner, params.finish.loaded.index(INDEX), box)  # type: ignore[union-attr]


@gluon.jit
def _tiles_before(params: Params, tile: KeyTile, block: gl.tensor) -> gl.tensor:
    """How many tiles of keys before this one the block sees through the band."""
    first, _ = seen_blocks(transposed(tile.band), block * params.block_m, params.block_m, params.block_n)
    return tile.key // params.block_n - first
