"""Copies a block of a cache into shared memory row by row, since TMA cannot follow pages of any size."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from attnkern.triton.device.cache import PageTable, find_pages
from attnkern.triton.device.sequences import Span
from attnkern.triton.device.tiles import Pointers, row_offsets
from attnkern.triton.hopper.hints import copy_to_shared
from attnkern.triton.hopper.ring import Ring, slot_of

COPY_BYTES = gl.constexpr(16)


@gluon.jit
def locate_block(pool: Pointers, table: "PageTable | None", span: Span, head: gl.tensor, row: gl.tensor) -> gl.tensor:
    """The offset of each row, or a negative one if it does not exist. Each thread looks up just one."""
    down = gl.arange(0, pool.block_rows, gl.BlockedLayout([1], [32], [4], [0]))
    batch, slot, inside = span.batch, span.start + row + down, down < span.length - row
    if table is not None:
        batch, slot, inside = find_pages(table, batch, slot, inside)
    return gl.where(inside, row_offsets(pool, batch, slot, head), -COPY_BYTES)


@gluon.jit
def gather(ring: Ring, ticket: gl.tensor, pool: Pointers, offsets: gl.tensor) -> None:
    """What does not exist is filled with zeros. The slot is full when every thread's copies have arrived."""
    slot = slot_of(ring.full, ticket)
    for part in gl.static_range(len(ring.buffers)):
        _gather_part(ring.buffers[part].index(slot), pool, offsets, part * ring.buffers[0].shape[-1])
    async_copy.mbarrier_arrive(ring.full.index(slot), increment_count=False)


@gluon.jit
def _gather_part(
    buffer: gl.shared_memory_descriptor, pool: Pointers, offsets: gl.tensor, FIRST_COLUMN: gl.constexpr
) -> None:
    VECTOR: gl.constexpr = 8 * COPY_BYTES // buffer.dtype.primitive_bitwidth
    layout: gl.constexpr = _copy_layout(buffer.shape[1], VECTOR)
    offsets = gl.multiple_of(gl.convert_layout(offsets, gl.SliceLayout(1, layout)), VECTOR)[:, None]
    columns = (FIRST_COLUMN + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, layout)))[None, :]
    inside = (offsets >= 0) & (columns < pool.dim)
    copy_to_shared(buffer, pool.base + offsets + columns, inside)


@gluon.constexpr_function
def _copy_layout(width: int, vector: int) -> gl.BlockedLayout:
    across = min(8, width // vector)  # threads: eight fill a line of the cache
    return gl.BlockedLayout([1, vector], [32 // across, across], [4, 1], [1, 0])
