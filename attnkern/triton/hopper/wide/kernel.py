"""The kernel for wide heads, which lays out shared memory and hands out the roles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.language.extra.cuda import gdc_launch_dependents

from attnkern.triton.common.dropout import Dropout
from attnkern.triton.common.load_store import Pointers
from attnkern.triton.common.mods import KernelMods
from attnkern.triton.common.paged_kv import PageTable
from attnkern.triton.common.scoring import Scoring
from attnkern.triton.hopper.descriptors import parts, shared_layout
from attnkern.triton.hopper.forward.scheduler import allocate_work_tiles
from attnkern.triton.hopper.intrinsics import WARPGROUP, WIDE_K_FREE, WIDE_Q_FREE, WIDE_V_FREE
from attnkern.triton.hopper.mma import WARPGROUP_ROWS
from attnkern.triton.hopper.pipeline import Pipeline, allocate_pipeline, pipeline_of
from attnkern.triton.hopper.wide.key_indices import KeyIndices
from attnkern.triton.hopper.wide.load import produce
from attnkern.triton.hopper.wide.mainloop import attend, weigh_second_half
from attnkern.triton.hopper.wide.params import BLOCK_N, Params
from attnkern.triton.scheduler.device import Schedule
from attnkern.triton.scheduler.host import SIZE_PARAMETERS
from attnkern.triton.scheduler.work import Work
from attnkern.triton.split_kv.combine import Results

# Keys whose weights go to the tensor cores at a time: the fewest that an MMA takes.
_RUN = gl.constexpr(16)


@gluon.jit(do_not_specialize=(*SIZE_PARAMETERS, "out_heads"))
def hopper_wide_forward(
    q: Pointers,
    qv: "Pointers | None",
    k_pool: "Pointers | None",
    v_pool: "Pointers | None",
    k: "gl.tensor | None",  # These three are TMA's descriptors
    k_tail: "gl.tensor | None",
    v: "gl.tensor | None",
    table: "PageTable | None",
    indices: "KeyIndices | None",
    sequences: "Work | None",
    out: Pointers,
    lse: "gl.tensor | None",
    stats: "gl.tensor | None",
    max_scores: "gl.tensor | None",
    out_heads: gl.tensor,
    scoring: Scoring,
    dropout: "Dropout | None",
    mods: "KernelMods | None",
    heads: gl.tensor,
    all_heads: gl.tensor,
    tiles_per_head: gl.tensor,
    pairs: gl.tensor,
    sorted_heads: gl.tensor,
    seq_q: gl.tensor,
    seq_k: gl.tensor,
    metadata: "gl.tensor | None",
    group: gl.tensor,
    left: "gl.tensor | None",
    right: gl.tensor,
    work: "Work | None",
    K_WIDTHS: gl.constexpr,  # of the parts of K's first pipeline
    MORE_K_WIDTHS: gl.constexpr,  # and of its second, if it has two
    HALF: gl.constexpr,  # of V's columns
    TILE_HEADS: gl.constexpr,
    CACHED: gl.constexpr,
    PACKED: gl.constexpr,
    STREAM_K: gl.constexpr,
    PRODUCER_REGISTERS: gl.constexpr,
) -> None:
    # fp8 is widened as it is loaded.
    DTYPE: gl.constexpr = gl.float16 if q.base.dtype.element_ty.is_fp8() else q.base.dtype.element_ty
    LATENT: gl.constexpr = qv is not None
    STAGES: gl.constexpr = 2 if LATENT else 1
    if STREAM_K:
        # The combine kernel may then start on each SM as soon as this one has left it.
        gdc_launch_dependents()
    if k is None:
        keys: gl.tuple = (_gathered(k_pool, DTYPE, K_WIDTHS, STAGES, WIDE_K_FREE),)
        if MORE_K_WIDTHS is not None:
            keys = (keys[0], _gathered(k_pool, DTYPE, MORE_K_WIDTHS, STAGES, WIDE_K_FREE + 1))
        values = (
            _gathered(v_pool, DTYPE, (HALF,), STAGES, WIDE_V_FREE),
            _gathered(v_pool, DTYPE, (HALF,), STAGES, WIDE_V_FREE + 2),
        )
    else:
        if MORE_K_WIDTHS is None:
            keys = (_by_tma(parts(k, k_tail), STAGES, WIDE_K_FREE),)
        else:
            keys = (_by_tma((k,), STAGES, WIDE_K_FREE), _by_tma(parts(k, k_tail), STAGES, WIDE_K_FREE + 1))
        values = (_by_tma((v,), STAGES, WIDE_V_FREE), _by_tma((v,), STAGES, WIDE_V_FREE + 2))
    q_buffers: gl.tuple = ()
    sources = (values[0], values[1], keys[0]) if LATENT else keys
    for index in gl.static_range(len(sources)):
        q_buffers += [_buffer(DTYPE, 1, part.shape[-1]) for part in sources[index].buffers]
    queries = pipeline_of((), q_buffers, _arrivals(q.base.dtype.element_ty), 2, WIDE_Q_FREE, WARPGROUP)
    weights: gl.tuple = ()
    for _ in gl.static_range(BLOCK_N // _RUN):
        weights += (gl.allocate_shared_memory(DTYPE, [WARPGROUP_ROWS, _RUN], shared_layout(_RUN, 16, 2, 128)),)
    # Not assigned to a name first: Triton would turn its constants into run-time values.
    _run_roles(
        Params(
            q=queries,
            work_tiles=allocate_work_tiles(queries, IS_DENSE=metadata is None, STREAM_K=STREAM_K),
            k=keys,
            v=values,
            weights=weights,
            factors=gl.allocate_shared_memory(gl.float32, [WARPGROUP_ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
            q_pool=q,
            qv_pool=qv,
            k_pool=k_pool,
            v_pool=v_pool,
            table=table,
            indices=indices,
            sequences=sequences,
            results=Results(out, lse, stats, max_scores, out_heads, group, seq_q, out.block_dim),
            scoring=scoring,
            dropout=dropout,
            mods=mods,
            schedule=Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata),
            work=work,
            group=TILE_HEADS if STREAM_K else group,
            left=left,
            right=right,
            tile_heads=TILE_HEADS,
            is_latent=LATENT,
            is_cached=CACHED,
            is_packed=PACKED,
            stream_k=STREAM_K,
        ),
        PRODUCER_REGISTERS,
    )


@gluon.jit
def _run_roles(params: Params, PRODUCER_REGISTERS: gl.constexpr) -> None:
    fence_async_shared()
    # The first role runs on the launched warps and keeps the registers that the others leave.
    gl.warp_specialize(
        [(attend, (params,)), (produce, (params,)), (weigh_second_half, (params,))],
        worker_num_warps=[4, 4],
        worker_num_regs=[PRODUCER_REGISTERS, 176],
    )


@gluon.jit
def _by_tma(descriptors: gl.tuple, STAGES: gl.constexpr, FIRST_FREE: gl.constexpr) -> Pipeline:
    return allocate_pipeline(descriptors, STAGES, 1, FIRST_FREE, PRODUCERS=WARPGROUP)


@gluon.jit
def _gathered(
    pool: Pointers, DTYPE: gl.constexpr, WIDTHS: gl.constexpr, STAGES: gl.constexpr, FIRST_FREE: gl.constexpr
) -> Pipeline:
    buffers: gl.tuple = ()
    for part in gl.static_range(len(WIDTHS)):
        buffers += (_buffer(DTYPE, STAGES, WIDTHS[part]),)
    return pipeline_of((), buffers, _arrivals(pool.base.dtype.element_ty), 1, FIRST_FREE, WARPGROUP)


@gluon.jit
def _buffer(DTYPE: gl.constexpr, STAGES: gl.constexpr, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    """Of keys, or of as many queries."""
    return gl.allocate_shared_memory(DTYPE, [STAGES, BLOCK_N, WIDTH], shared_layout(WIDTH, 16, 2, 128))


@gluon.constexpr_function
def _arrivals(dtype: gl.dtype) -> int:
    return 1 if dtype.is_fp8() else WARPGROUP.value
