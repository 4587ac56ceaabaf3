"""A block's semaphores count the tiles that are done with its dQ.

Each dQ reducer has one of its own, and releases it. That takes about a microsecond, which at wide heads would hold up
the reducer's next piece. There the reducers share a semaphore, and a further warp releases it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnkern.triton.hopper.backward.params import Mailbox, Params
from attnkern.triton.hopper.backward.workspace import CONSUMERS
from attnkern.triton.hopper.pipeline import allocate_barriers, in_every_thread

NO_MORE = gl.constexpr(-1)


@gluon.jit
def allocate_mailbox() -> Mailbox:
    block = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Mailbox(block, allocate_barriers(1, CONSUMERS).index(0), allocate_barriers(1, 1).index(0))


@gluon.jit
def wait_for_tiles(params: Params, block: gl.tensor, tiles: gl.tensor, INDEX: gl.constexpr) -> None:
    semaphore = _semaphore(params, block, INDEX if params.mailbox is None else 0)
    while gl.inline_asm_elementwise("ld.acquire.gpu.b32 $0, [$1];", "=r,l", [semaphore], gl.int32, False, 1) < tiles:
        pass
    gl.inline_asm_elementwise("fence.proxy.async.global;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def signal(params: Params, block: gl.tensor, signals: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    """The reducer is done with the block. `signals` counts its calls."""
    # store_wait waits only until TMA has read its source. This waits, in the lane that asked, until it has written.
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; bar.warp.sync -1;", "=r", [], gl.int32, False, 1)
    if params.mailbox is None:
        _release(_semaphore(params, block, INDEX))
    else:
        mbarrier.wait(params.mailbox.free, ~signals & 1)  # It starts free.
        if INDEX == 0:
            params.mailbox.block.store(gl.full([1], block, gl.int32, in_every_thread(1)))
        mbarrier.arrive(params.mailbox.full)
    return signals + 1


@gluon.jit
def release_semaphores(params: Params) -> None:
    """The further warp, until the reducers signal NO_MORE."""
    taken = gl.to_tensor(0)
    block = _take(params.mailbox, taken)
    while block != NO_MORE:
        _release(_semaphore(params, block, 0))
        taken += 1
        block = _take(params.mailbox, taken)


@gluon.jit
def _take(mailbox: Mailbox, taken: gl.tensor) -> gl.tensor:
    mbarrier.wait(mailbox.full, taken & 1)
    block = mailbox.block.load(in_every_thread(1)).item()
    mbarrier.arrive(mailbox.free)
    return block


@gluon.jit
def _semaphore(params: Params, block: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    return params.workspace.semaphores + block * CONSUMERS + INDEX


@gluon.jit
def _release(semaphore: gl.tensor) -> None:
    # Without `release` this is faster, but nothing then promises that other SMs see the sums first.
    ADD_ONCE: gl.constexpr = "{ .reg .pred one; elect.sync _|one, -1; @one red.release.gpu.add.s32 [$1], 1; }"
    gl.inline_asm_elementwise(ADD_ONCE, "=r,l", [semaphore], gl.int32, is_pure=False, pack=1)
