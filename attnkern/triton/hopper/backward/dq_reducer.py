"""The warp that has TMA add one consumer's pieces of dQ to the workspace, so that the consumer never waits for memory.

In the deterministic order, a block's counter says how many tiles of keys have added to it, and tiles add from first
to last. A tile waits only for tiles that were claimed before it, so their programs are running.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from attnkern.triton.block_sparse.device import block_at, write_order
from attnkern.triton.common.mask import seen_blocks, transposed
from attnkern.triton.hopper.backward.params import Params
from attnkern.triton.hopper.backward.scheduler import KeyTile, entries_of, locate, receive, workspace_block
from attnkern.triton.hopper.backward.workspace import CONSUMERS, PIECE_COLUMNS, PIECE_ROWS, SIDE, scrambled
from attnkern.triton.hopper.intrinsics import DQ_FREE, DQ_FULL, WARP, WARPGROUP, arrive, sync, tma_add
from attnkern.triton.scheduler.device import tile_count


@gluon.jit
def send_piece(params: Params, piece: gl.tensor, INDEX: gl.constexpr) -> None:
    """Called by the consumer."""
    sync(DQ_FREE + INDEX, WARPGROUP + WARP)
    rows = scrambled(piece)
    params.dq.index(INDEX).slice(0, rows.shape[0]).store(rows)
    fence_async_shared()
    arrive(DQ_FULL + INDEX, WARPGROUP + WARP)


@gluon.jit
def reduce_dq(params: Params, INDEX: gl.constexpr) -> None:
    arrive(DQ_FREE + INDEX, WARPGROUP + WARP)
    step = gl.to_tensor(0)
    number, _marks = receive(params.queue, step, WARPS=1)
    while number < tile_count(params.schedule):
        tile = locate(params, number)
        for head in range(tile.head * params.group, (tile.head + 1) * params.group):
            first, end = entries_of(params, tile, head)
            for entry in range(end - 1, first - 1, -1):
                block, _ = block_at(params.mods, entry)
                place, order = workspace_block(params, tile, head, block), _tiles_before(params, tile, block)
                if params.workspace.semaphores is not None:
                    order = write_order(params.mods, first, block, order)
                _add_block(params, place, order, INDEX)
        step += 1
        number, _marks = receive(params.queue, step, WARPS=1)


@gluon.jit
def _add_block(params: Params, block: gl.tensor, order: gl.tensor, INDEX: gl.constexpr) -> None:
    space = params.workspace
    BLOCK_ROWS: gl.constexpr = params.sums // PIECE_COLUMNS
    WHOLE_ROWS: gl.constexpr = min(PIECE_ROWS, BLOCK_ROWS * SIDE // params.block_m)
    BOX_ROWS: gl.constexpr = space.dq_sum.block_shape[0]
    if space.semaphores is not None:
        _wait_for_semaphore(space.semaphores + block * CONSUMERS + INDEX, order)
    for piece in gl.static_range(INDEX, params.pieces, CONSUMERS):
        sync(DQ_FULL + INDEX, WARPGROUP + WARP)
        for row in gl.static_range(0, min(WHOLE_ROWS, BLOCK_ROWS - piece * WHOLE_ROWS), BOX_ROWS):
            corner = [block * BLOCK_ROWS + piece * WHOLE_ROWS + row, 0]
            tma_add(space.dq_sum, corner, params.dq.index(INDEX).slice(row, BOX_ROWS))
        tma.store_wait(0)
        arrive(DQ_FREE + INDEX, WARPGROUP + WARP)
    if space.semaphores is not None:
        _signal_semaphore(space.semaphores + block * CONSUMERS + INDEX, order + 1)


@gluon.jit
def _tiles_before(params: Params, tile: KeyTile, block: gl.tensor) -> gl.tensor:
    """How many tiles of keys before this one the block sees through the band."""
    first, _ = seen_blocks(transposed(tile.band), block * params.block_m, params.block_m, params.block_n)
    return tile.key // params.block_n - first


@gluon.jit
def _wait_for_semaphore(semaphore: gl.tensor, order: gl.tensor) -> None:
    while gl.inline_asm_elementwise("ld.acquire.gpu.b32 $0, [$1];", "=r,l", [semaphore], gl.int32, False, 1) != order:
        pass


@gluon.jit
def _signal_semaphore(semaphore: gl.tensor, order: gl.tensor) -> None:
    # store_wait waits only until TMA has read its source. This waits, in the lane that asked, until it has added.
    WAIT: gl.constexpr = "cp.async.bulk.wait_group 0; bar.warp.sync -1;"
    STORE_ONCE: gl.constexpr = "{ .reg .pred one; elect.sync _|one, -1; @one st.release.gpu.b32 [$1], $2; }"
    gl.inline_asm_elementwise(WAIT + STORE_ONCE, "=r,l,r", [semaphore, order], gl.int32, is_pure=False, pack=1)
