"""The warp that has TMA add one consumer's pieces of dQ to the workspace, so that the consumer never waits for memory.

In the deterministic order, a block's counter says how many tiles of keys have added to it, and tiles add from first
to last. A tile waits only for tiles that were claimed before it, so their programs are running.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from attnkern.triton.block_sparse.device import block_at, turn_of
from attnkern.triton.common.mask import seen_blocks, transposed
from attnkern.triton.hopper.backward.scheduler import KeyTile, Work, entries_of, locate, receive, workspace_block
from attnkern.triton.hopper.backward.workspace import CONSUMERS, PIECE_COLUMNS, PIECE_ROWS, scrambled
from attnkern.triton.hopper.intrinsics import DQ_FREE, DQ_FULL, WARP, WARPGROUP, arrive, sync, tma_add
from attnkern.triton.scheduler.device import tile_count


@gluon.jit
def hand_over(work: Work, piece: gl.tensor, INDEX: gl.constexpr) -> None:
    """Called by the consumer."""
    sync(DQ_FREE + INDEX, WARPGROUP + WARP)
    rows = scrambled(piece)
    work.dq.index(INDEX).slice(0, rows.shape[0]).store(rows)
    fence_async_shared()
    arrive(DQ_FULL + INDEX, WARPGROUP + WARP)


@gluon.jit
def add_pieces(work: Work, INDEX: gl.constexpr) -> None:
    arrive(DQ_FREE + INDEX, WARPGROUP + WARP)
    step = gl.to_tensor(0)
    number = receive(work.queue, step, WARPS=1)
    while number < tile_count(work.schedule):
        tile = locate(work, number)
        for head in range(tile.head * work.group, (tile.head + 1) * work.group):
            first, end = entries_of(work, tile, head)
            for entry in range(end - 1, first - 1, -1):
                block, _ = block_at(work.mods, entry)
                place, turn = workspace_block(work, tile, head, block), _tiles_before(work, tile, block)
                if work.workspace.turns is not None:
                    turn = turn_of(work.mods, first, block, turn)
                _add_block(work, place, turn, INDEX)
        step += 1
        number = receive(work.queue, step, WARPS=1)


@gluon.jit
def _add_block(work: Work, block: gl.tensor, turn: gl.tensor, INDEX: gl.constexpr) -> None:
    space = work.workspace
    BLOCK_ROWS: gl.constexpr = work.sums // PIECE_COLUMNS
    BOX_ROWS: gl.constexpr = space.dq_sum.block_shape[0]
    if space.turns is not None:
        _wait_for_turn(space.turns + block * CONSUMERS + INDEX, turn)
    for piece in gl.static_range(INDEX, work.pieces, CONSUMERS):
        sync(DQ_FULL + INDEX, WARPGROUP + WARP)
        for row in gl.static_range(0, min(PIECE_ROWS, BLOCK_ROWS - piece * PIECE_ROWS), BOX_ROWS):
            corner = [block * BLOCK_ROWS + piece * PIECE_ROWS + row, 0]
            tma_add(space.dq_sum, corner, work.dq.index(INDEX).slice(row, BOX_ROWS))
        tma.store_wait(0)
        arrive(DQ_FREE + INDEX, WARPGROUP + WARP)
    if space.turns is not None:
        _pass_turn(space.turns + block * CONSUMERS + INDEX, turn + 1)


@gluon.jit
def _tiles_before(work: Work, tile: KeyTile, block: gl.tensor) -> gl.tensor:
    """How many tiles of keys before this one the block sees through the band."""
    first, _ = seen_blocks(transposed(tile.band), block * work.rows, work.rows, work.keys)
    return tile.key // work.keys - first


@gluon.jit
def _wait_for_turn(counter: gl.tensor, turn: gl.tensor) -> None:
    while gl.inline_asm_elementwise("ld.acquire.gpu.b32 $0, [$1];", "=r,l", [counter], gl.int32, False, 1) != turn:
        pass


@gluon.jit
def _pass_turn(counter: gl.tensor, turn: gl.tensor) -> None:
    # store_wait waits only until TMA has read its source. This waits, in the lane that asked, until it has added.
    WAIT: gl.constexpr = "cp.async.bulk.wait_group 0; bar.warp.sync -1;"
    STORE_ONCE: gl.constexpr = "{ .reg .pred one; elect.sync _|one, -1; @one st.release.gpu.b32 [$1], $2; }"
    gl.inline_asm_elementwise(WAIT + STORE_ONCE, "=r,l,r", [counter, turn], gl.int32, is_pure=False, pack=1)
