"""Hands out tiles in order to whichever program is free. Its producer claims one and tells the other roles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnkern.triton.hopper.barriers import NUMBER_FREE, arrive, sync
from attnkern.triton.hopper.ring import in_every_thread


class Queue(NamedTuple):
    claimed: gl.tensor  # pointer to the count of claims, which starts at 0
    number: gl.shared_memory_descriptor  # of this program's next tile
    full: gl.shared_memory_descriptor
    threads: gl.tensor  # of all the roles. The producer is one warp


@gluon.jit
def allocate_queue(claimed: gl.tensor, THREADS: gl.constexpr) -> Queue:
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    number = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Queue(claimed, number, full, THREADS)


@gluon.jit
def claim(queue: Queue, step: gl.tensor) -> gl.tensor:
    number = gl.atomic_add(queue.claimed, 1, sem="relaxed")
    if step > 0:
        sync(NUMBER_FREE, queue.threads)
    queue.number.store(gl.full([1], number, gl.int32, in_every_thread(1)))
    mbarrier.arrive(queue.full)
    return number


@gluon.jit
def receive(queue: Queue, step: gl.tensor, WARPS: gl.constexpr) -> gl.tensor:
    mbarrier.wait(queue.full, step & 1)
    number = queue.number.load(in_every_thread(WARPS)).item()
    arrive(NUMBER_FREE, queue.threads)
    return number
