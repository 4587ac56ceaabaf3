"""A pipeline of tiles in shared memory, which the producer fills. It owns the barriers and their phases.

Gluon's shapes are powers of two, so a head dim such as 96 is held as two parts, 64 and 32 wide. A tile is
therefore a tuple of parts, and a tensor is a tuple of descriptors. Iteration `n` uses stage `n % stages`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from attnkern.triton.common.sequences import Span, tma_corner
from attnkern.triton.hopper.intrinsics import WARP, WARPGROUP, arrive, sync, sync_role, tma_load


class Pipeline(NamedTuple):
    descriptors: gl.tuple  # empty unless TMA fills it
    buffers: gl.tuple  # per part: [stages, ..., rows, columns]
    full: gl.shared_memory_descriptor  # an mbarrier per stage
    # Stages are handed back through named barriers: before an mbarrier arrival, Triton makes all four warps sync.
    first_free: gl.tensor
    threads: gl.tensor  # the readers of a stage, and the producer


@gluon.jit
def allocate_pipeline(
    descriptors: gl.tuple,
    STAGES: gl.constexpr,
    READERS: gl.constexpr,
    FIRST_FREE: gl.constexpr,
    BESIDE: gl.constexpr = 0,
    PRODUCERS: gl.constexpr = WARP,
) -> Pipeline:
    """A stage is full after one `load_stage` and BESIDE calls of `load_beside`."""
    buffers = [allocate_buffer(descriptor, STAGES) for descriptor in descriptors]
    return pipeline_of(descriptors, buffers, len(descriptors) + BESIDE, READERS, FIRST_FREE, PRODUCERS)


@gluon.jit
def pipeline_of(
    descriptors: gl.tuple,
    buffers: gl.tuple,
    ARRIVALS: gl.constexpr,
    READERS: gl.constexpr,
    FIRST_FREE: gl.constexpr,
    PRODUCERS: gl.constexpr,
) -> Pipeline:
    """READERS counts warpgroups, and PRODUCERS threads."""
    full = allocate_barriers(buffers[0].shape[0], ARRIVALS)
    return Pipeline(descriptors, buffers, full, FIRST_FREE, READERS * WARPGROUP + PRODUCERS)


@gluon.jit
def load_stage(pipeline: Pipeline, iteration: gl.tensor, span: Span, head: gl.tensor, row: gl.tensor) -> None:
    acquire(pipeline, iteration)
    issue_load(pipeline, iteration, span, head, row)


@gluon.jit
def acquire(pipeline: Pipeline, iteration: gl.tensor) -> None:
    """Waits until the stage is free."""
    stage = stage_of(pipeline.full, iteration)
    if iteration != stage:  # every stage starts free
        sync(pipeline.first_free + stage, pipeline.threads)


@gluon.jit
def issue_load(
    pipeline: Pipeline, iteration: gl.tensor, span: Span, head: gl.tensor, row: gl.tensor, COLUMN: gl.constexpr = 0
) -> None:
    BLOCK: gl.constexpr = pipeline.descriptors[0].block_shape
    stage = stage_of(pipeline.full, iteration)
    for part in gl.static_range(len(pipeline.descriptors)):
        mbarrier.expect(pipeline.full.index(stage), pipeline.descriptors[part].block_type.nbytes)
        corner = tma_corner(span, head, row, COLUMN + part * BLOCK[-1], len(BLOCK))
        tma_load(pipeline.descriptors[part], corner, pipeline.full.index(stage), pipeline.buffers[part].index(stage))


@gluon.jit
def load_beside(
    pipeline: Pipeline,
    iteration: gl.tensor,
    descriptor: gl.tensor,
    corner: gl.tuple,
    buffer: gl.shared_memory_descriptor,
) -> None:
    """Loads a small block that comes and goes with the tile that was just asked for."""
    stage = stage_of(pipeline.full, iteration)
    mbarrier.expect(pipeline.full.index(stage), descriptor.block_type.nbytes)
    tma_load(descriptor, corner, pipeline.full.index(stage), buffer.index(stage))


@gluon.jit
def commit(pipeline: Pipeline, iteration: gl.tensor) -> None:
    """For a stage that the producer's threads wrote themselves."""
    fence_async_shared()
    sync_role()
    mbarrier.arrive(pipeline.full.index(stage_of(pipeline.full, iteration)))


@gluon.jit
def wait(pipeline: Pipeline, iteration: gl.tensor) -> None:
    phase = gl.to_tensor(iteration).to(gl.uint32) // pipeline.full.shape[0]
    mbarrier.wait(pipeline.full.index(stage_of(pipeline.full, iteration)), (phase & 1).to(gl.int32))


@gluon.jit
def tile_of(pipeline: Pipeline, iteration: gl.tensor) -> gl.tuple:
    stage = stage_of(pipeline.full, iteration)
    return [buffer.index(stage).reshape([buffer.shape[-2], buffer.shape[-1]]) for buffer in pipeline.buffers]


@gluon.jit
def release(pipeline: Pipeline, iteration: gl.tensor) -> None:
    stage = stage_of(pipeline.full, iteration)
    arrive(pipeline.first_free + stage, pipeline.threads)


@gluon.jit
def stage_of(stages: gl.shared_memory_descriptor, iteration: gl.tensor) -> gl.tensor:
    iteration = gl.to_tensor(iteration).to(gl.uint32)  # unsigned division by a constant is cheaper
    # Were a single stage plainly 0, the compiler would compute every operand's address before the loop, and spill them.
    return (iteration >> 31 if stages.shape[0] == 1 else iteration % stages.shape[0]).to(gl.int32)


@gluon.jit
def allocate_buffer(descriptor: gl.tensor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, _stacked(STAGES, descriptor.block_shape), descriptor.layout)


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def allocate_barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers


@gluon.constexpr_function
def in_every_thread(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])
