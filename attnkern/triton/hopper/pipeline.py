"""A ring of tiles in shared memory, which the producer fills. It owns the barriers and their phases.

Gluon's shapes are powers of two, so a head dim such as 96 is held as two parts, 64 and 32 wide. A tile is
therefore a tuple of parts, and a tensor is a tuple of descriptors. The `n`th tile through a ring has ticket `n`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from attnkern.triton.common.sequences import Span, tma_corner
from attnkern.triton.hopper.intrinsics import WARP, WARPGROUP, arrive, meet, sync, tma_load


class Ring(NamedTuple):
    descriptors: gl.tuple  # empty unless TMA fills it
    buffers: gl.tuple  # per part: [slots, ..., rows, columns]
    full: gl.shared_memory_descriptor  # an mbarrier per slot
    # Slots are handed back through named barriers: before an mbarrier arrival, Triton makes all four warps meet.
    first_free: gl.tensor
    threads: gl.tensor  # the readers of a slot, and the producer


@gluon.jit
def allocate_ring(
    descriptors: gl.tuple,
    SLOTS: gl.constexpr,
    READERS: gl.constexpr,
    FIRST_FREE: gl.constexpr,
    BESIDE: gl.constexpr = 0,
    PRODUCERS: gl.constexpr = WARP,
) -> Ring:
    """A slot is full after one `fill` and BESIDE calls of `fill_beside`."""
    buffers = [allocate_buffer(descriptor, SLOTS) for descriptor in descriptors]
    return ring_of(descriptors, buffers, len(descriptors) + BESIDE, READERS, FIRST_FREE, PRODUCERS)


@gluon.jit
def ring_of(
    descriptors: gl.tuple,
    buffers: gl.tuple,
    ARRIVALS: gl.constexpr,
    READERS: gl.constexpr,
    FIRST_FREE: gl.constexpr,
    PRODUCERS: gl.constexpr,
) -> Ring:
    """READERS counts warpgroups, and PRODUCERS threads."""
    full = allocate_barriers(buffers[0].shape[0], ARRIVALS)
    return Ring(descriptors, buffers, full, FIRST_FREE, READERS * WARPGROUP + PRODUCERS)


@gluon.jit
def fill(ring: Ring, ticket: gl.tensor, span: Span, head: gl.tensor, row: gl.tensor) -> None:
    claim(ring, ticket)
    request(ring, ticket, span, head, row)


@gluon.jit
def claim(ring: Ring, ticket: gl.tensor) -> None:
    """Waits until the slot is free."""
    slot = slot_of(ring.full, ticket)
    if ticket != slot:  # the first lap finds every slot free
        sync(ring.first_free + slot, ring.threads)


@gluon.jit
def request(ring: Ring, ticket: gl.tensor, span: Span, head: gl.tensor, row: gl.tensor) -> None:
    BLOCK: gl.constexpr = ring.descriptors[0].block_shape
    slot = slot_of(ring.full, ticket)
    for part in gl.static_range(len(ring.descriptors)):
        mbarrier.expect(ring.full.index(slot), ring.descriptors[part].block_type.nbytes)
        corner = tma_corner(span, head, row, part * BLOCK[-1], len(BLOCK))
        tma_load(ring.descriptors[part], corner, ring.full.index(slot), ring.buffers[part].index(slot))


@gluon.jit
def fill_beside(
    ring: Ring, ticket: gl.tensor, descriptor: gl.tensor, corner: gl.tuple, buffer: gl.shared_memory_descriptor
) -> None:
    """Loads a small block that comes and goes with the tile that was just asked for."""
    slot = slot_of(ring.full, ticket)
    mbarrier.expect(ring.full.index(slot), descriptor.block_type.nbytes)
    tma_load(descriptor, corner, ring.full.index(slot), buffer.index(slot))


@gluon.jit
def publish(ring: Ring, ticket: gl.tensor) -> None:
    """For a slot that the producer's threads wrote themselves."""
    fence_async_shared()
    meet()
    mbarrier.arrive(ring.full.index(slot_of(ring.full, ticket)))


@gluon.jit
def wait(ring: Ring, ticket: gl.tensor) -> None:
    lap = gl.to_tensor(ticket).to(gl.uint32) // ring.full.shape[0]
    mbarrier.wait(ring.full.index(slot_of(ring.full, ticket)), (lap & 1).to(gl.int32))


@gluon.jit
def tile_of(ring: Ring, ticket: gl.tensor) -> gl.tuple:
    slot = slot_of(ring.full, ticket)
    return [buffer.index(slot).reshape([buffer.shape[-2], buffer.shape[-1]]) for buffer in ring.buffers]


@gluon.jit
def release(ring: Ring, ticket: gl.tensor) -> None:
    slot = slot_of(ring.full, ticket)
    arrive(ring.first_free + slot, ring.threads)


@gluon.jit
def slot_of(slots: gl.shared_memory_descriptor, ticket: gl.tensor) -> gl.tensor:
    ticket = gl.to_tensor(ticket).to(gl.uint32)  # unsigned division by a constant is cheaper
    # Were a single slot plainly 0, the compiler would work out every operand's address before the loop, and spill them.
    return (ticket >> 31 if slots.shape[0] == 1 else ticket % slots.shape[0]).to(gl.int32)


@gluon.jit
def allocate_buffer(descriptor: gl.tensor, SLOTS: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, _stacked(SLOTS, descriptor.block_shape), descriptor.layout)


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def allocate_barriers(SLOTS: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(slot), count=ARRIVALS)
    return barriers


@gluon.constexpr_function
def in_every_thread(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])
