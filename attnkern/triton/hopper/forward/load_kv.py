"""How blocks of K, or of V, reach their pipeline.

They come by TMA, or from a cache row by row, since TMA cannot follow pages of any size. fp8 lands in a staging
pipeline, and the producer converts it to the form that the tensor cores need, a piece at a time for want of registers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from attnkern.triton.common.load_store import Pointers, in_span, row_offsets
from attnkern.triton.common.mma import widen
from attnkern.triton.common.paged_kv import PageTable, in_pages, pages_of
from attnkern.triton.common.sequences import Span
from attnkern.triton.hopper.descriptors import parts, shared_layout
from attnkern.triton.hopper.intrinsics import WARPGROUP, copy_to_shared, reinterpret
from attnkern.triton.hopper.pipeline import (
    Pipeline,
    acquire,
    allocate_barriers,
    allocate_pipeline,
    issue_load,
    pipeline_of,
    stage_of,
    tile_of,
    wait,
)

# Blocks in each pipeline. A third is no faster where it fits, and needs two more named barriers.
STAGES = gl.constexpr(2)
# The first iteration after a warm-up. A new barrier is in the same phase as after two rounds of the stages.
AFTER_WARM_UP = gl.constexpr(2 * STAGES.value)


class Source(NamedTuple):
    loaded: Pipeline  # The consumers' own pipeline, unless the blocks are converted
    pool: Pointers | None  # None is TMA
    is_converted: gl.constexpr
    may_start_early: gl.constexpr  # as in the pool


@gluon.jit
def load_pipeline(
    source: "gl.tensor | Pointers",
    tail: "gl.tensor | None",
    WIDTHS: gl.constexpr,
    SWIZZLE: gl.constexpr,
    READERS: gl.constexpr,
    FIRST_FREE: gl.constexpr,
    PRODUCERS: gl.constexpr,
    DEPTH: gl.constexpr = STAGES,
) -> Pipeline:
    """WIDTHS are those of the parts of a pool, and None for descriptors, which have their own."""
    if WIDTHS is None:
        pipeline = allocate_pipeline(parts(source, tail), DEPTH, READERS, FIRST_FREE, PRODUCERS=PRODUCERS)
    else:
        buffers: gl.tuple = ()
        for part in gl.static_range(len(WIDTHS)):
            buffers += (_buffer(source.base.dtype.element_ty, DEPTH, source.block_rows, WIDTHS[part], SWIZZLE, False),)
        pipeline = pipeline_of((), buffers, WARPGROUP, READERS, FIRST_FREE, PRODUCERS)
    return pipeline


@gluon.jit
def converted_pipeline(loaded: Pipeline, DTYPE: gl.constexpr) -> Pipeline:
    """It takes over the named barriers of `loaded`. The producer alone reads that, and needs none."""
    buffers = [_buffer(DTYPE, STAGES, part.shape[-2], part.shape[-1], 128, DTYPE.is_fp8()) for part in loaded.buffers]
    return Pipeline((), buffers, allocate_barriers(STAGES, 1), loaded.first_free, loaded.threads)


@gluon.jit
def fetch(source: Source, table: "PageTable | None", iteration: gl.tensor, corner: gl.tuple) -> None:
    """A corner is a span, a head, a row, and what `look_up` gave for them."""
    if source.pool is not None:
        offsets = locate_block(source.pool, table, *corner)
    if not source.is_converted:
        acquire(source.loaded, iteration)
    if source.pool is None:
        issue_load(source.loaded, iteration, *corner[:3])
    else:
        gather(source.loaded, iteration, source.pool, offsets)


@gluon.jit
def _buffer(
    DTYPE: gl.constexpr,
    DEPTH: gl.constexpr,
    BLOCK_N: gl.constexpr,
    WIDTH: gl.constexpr,
    SWIZZLE: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = shared_layout(
        BLOCK_N if TRANSPOSED else WIDTH, DTYPE.primitive_bitwidth, 2, SWIZZLE, TRANSPOSED
    )
    return gl.allocate_shared_memory(DTYPE, [DEPTH, BLOCK_N, WIDTH], layout)


COPY_BYTES = gl.constexpr(16)


@gluon.jit
def look_up(source: Source, table: "PageTable | None", span: Span, row: gl.tensor) -> gl.tensor:
    """The page of each row of a block. Ask a block ahead: a load returns only after the copies that came before it."""
    if table is None:
        return gl.to_tensor(0)
    else:
        return pages_of(table, span.batch, *_rows(source.pool, span, row))


@gluon.jit
def _rows(pool: Pointers, span: Span, row: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Their positions, and which of them exist. Each thread has just one."""
    down = gl.arange(0, pool.block_rows, gl.BlockedLayout([1], [32], [4], [0]))
    return span.start + row + down, in_span(pool, span, row, down)


@gluon.jit
def locate_block(
    pool: Pointers, table: "PageTable | None", span: Span, head: gl.tensor, row: gl.tensor, pages: gl.tensor
) -> gl.tensor:
    """The offset of each row, or a negative one if it does not exist."""
    batch = span.batch
    position, inside = _rows(pool, span, row)
    if table is not None:
        batch, position, inside = in_pages(table, pages, position, inside)
    return gl.where(inside, row_offsets(pool, batch, position, head), -COPY_BYTES)


@gluon.jit
def gather(pipeline: Pipeline, iteration: gl.tensor, pool: Pointers, offsets: gl.tensor) -> None:
    """What does not exist is filled with zeros. The stage is full when every thread's copies have arrived."""
    stage = stage_of(pipeline.full, iteration)
    for part in gl.static_range(len(pipeline.buffers)):
        _gather_part(pipeline.buffers[part].index(stage), pool, offsets, part * pipeline.buffers[0].shape[-1])
    async_copy.mbarrier_arrive(pipeline.full.index(stage), increment_count=False)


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


# Columns of V that are transposed at a time. A slice of shared memory must hold whole rows of its swizzle.
PIECE = gl.constexpr(64)


@gluon.jit
def convert(loaded: Pipeline, pipeline: Pipeline, iteration: gl.tensor) -> None:
    """The stage is still to be committed."""
    wait(loaded, iteration)
    acquire(pipeline, iteration)
    sources, targets = tile_of(loaded, iteration), tile_of(pipeline, iteration)
    for part in gl.static_range(len(sources)):
        if targets[part].dtype.is_fp8():
            _transpose(sources[part], targets[part])
        else:
            _widen(sources[part], targets[part])


@gluon.jit
def _widen(source: gl.shared_memory_descriptor, target: gl.shared_memory_descriptor) -> None:
    BLOCK_N: gl.constexpr = source.shape[0]
    STEP: gl.constexpr = min(BLOCK_N, 4096 // source.shape[1])
    ACROSS: gl.constexpr = min(16, source.shape[1] // 8)
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    for row in gl.static_range(0, BLOCK_N, STEP):
        target.slice(row, STEP).store(widen(source.slice(row, STEP).load(layout), target.dtype))


@gluon.jit
def _transpose(source: gl.shared_memory_descriptor, target: gl.shared_memory_descriptor) -> None:
    """An fp8 MMA needs V with its keys side by side, and the hardware transposes only 16-bit pairs.

    Within each 16, keys and columns stay in the order in which that leaves them. `fp8.py` makes up for both.
    """
    BLOCK_N: gl.constexpr = source.shape[0]
    WIDTH: gl.constexpr = source.shape[1]
    COLUMNS: gl.constexpr = min(PIECE, WIDTH)
    pairs = reinterpret(source, gl.int16, [BLOCK_N, WIDTH // 2], gl.NVMMASharedLayout(COLUMNS, 16))
    for column in gl.static_range(0, WIDTH, COLUMNS):
        piece = pairs.slice(column // 2, COLUMNS // 2, dim=1).load(_transposed_pairs(BLOCK_N, COLUMNS // 2))
        even, odd = gl.inline_asm_elementwise(
            "prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;",
            "=&r,=&r,r,r",
            [piece],
            (gl.int8, gl.int8),
            is_pure=True,
            pack=4,
        )
        values = (
            gl.join(even, odd).reshape([BLOCK_N // 16, 2, 4, 2, COLUMNS // 16, 8, 2]).permute((0, 2, 1, 3, 4, 6, 5))
        )
        target.slice(column, COLUMNS, dim=1).store(values.reshape([BLOCK_N, COLUMNS]).to(target.dtype, bitcast=True))


@gluon.constexpr_function
def _transposed_pairs(keys: int, pairs: int) -> gl.DistributedLinearLayout:
    """What a transposing ldmatrix gives. A thread's first four registers are four keys of one pair."""
    more_keys = ([1 << bit, 0] for bit in range(6, keys.bit_length() - 1))
    return gl.DistributedLinearLayout(
        reg_bases=[[1, 0], [8, 0], *([0, 1 << bit] for bit in range(3, pairs.bit_length() - 1)), *more_keys],
        lane_bases=[[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[keys, pairs],
    )
