"""How blocks of K, or of V, reach their ring: by TMA or by gathering, and as they are or converted on the way."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.device.cache import PageTable
from attnkern.triton.device.tiles import Pointers
from attnkern.triton.hopper.barriers import WARPGROUP
from attnkern.triton.hopper.descriptors import parts, shared_layout
from attnkern.triton.hopper.forward.gather import gather, locate_block
from attnkern.triton.hopper.ring import Ring, allocate_barriers, allocate_ring, claim, request, ring_of

# Blocks in each ring. A third is no faster where it fits, and needs two more named barriers.
STAGES = gl.constexpr(2)


class Feed(NamedTuple):
    landing: Ring  # The consumers' own ring, unless the blocks are converted
    pool: Pointers | None  # None is TMA
    is_converted: gl.constexpr


@gluon.jit
def landing_ring(
    source: "gl.tensor | Pointers",
    tail: "gl.tensor | None",
    WIDTHS: gl.constexpr,
    SWIZZLE: gl.constexpr,
    READERS: gl.constexpr,
    FIRST_FREE: gl.constexpr,
    PRODUCERS: gl.constexpr,
) -> Ring:
    """WIDTHS are those of the parts of a pool, and None for descriptors, which have their own."""
    if WIDTHS is None:
        ring = allocate_ring(parts(source, tail), STAGES, READERS, FIRST_FREE, PRODUCERS=PRODUCERS)
    else:
        buffers: gl.tuple = ()
        for part in gl.static_range(len(WIDTHS)):
            buffers += (_buffer(source.base.dtype.element_ty, source.block_rows, WIDTHS[part], SWIZZLE, False),)
        ring = ring_of((), buffers, WARPGROUP, READERS, FIRST_FREE, PRODUCERS)
    return ring


@gluon.jit
def converted_ring(landing: Ring, DTYPE: gl.constexpr) -> Ring:
    """It takes over the landing's named barriers. The producer alone reads a landing, and needs none."""
    buffers = [_buffer(DTYPE, part.shape[-2], part.shape[-1], 128, DTYPE.is_fp8()) for part in landing.buffers]
    return Ring((), buffers, allocate_barriers(STAGES, 1), landing.first_free, landing.threads)


@gluon.jit
def fetch(feed: Feed, table: "PageTable | None", ticket: gl.tensor, corner: gl.tuple) -> None:
    if feed.pool is not None:
        # Before the wait for a slot, which hides the look-up of the pages.
        offsets = locate_block(feed.pool, table, *corner)
    if not feed.is_converted:
        claim(feed.landing, ticket)
    if feed.pool is None:
        request(feed.landing, ticket, *corner)
    else:
        gather(feed.landing, ticket, feed.pool, offsets)


@gluon.jit
def _buffer(
    DTYPE: gl.constexpr, KEYS: gl.constexpr, WIDTH: gl.constexpr, SWIZZLE: gl.constexpr, TRANSPOSED: gl.constexpr
) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = shared_layout(
        KEYS if TRANSPOSED else WIDTH, DTYPE.primitive_bitwidth, 2, SWIZZLE, TRANSPOSED
    )
    return gl.allocate_shared_memory(DTYPE, [STAGES, KEYS, WIDTH], layout)
