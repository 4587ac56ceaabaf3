"""The Hopper forward kernel, which lays out shared memory and hands out the roles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from attnkern.triton.common.dropout import Dropout
from attnkern.triton.common.load_store import Pointers
from attnkern.triton.common.mods import KernelMods
from attnkern.triton.common.paged_kv import PageTable
from attnkern.triton.common.scoring import Scoring
from attnkern.triton.hopper.bias.device import BiasOptions, allocate_bias
from attnkern.triton.hopper.forward.chunks import allocate_totals
from attnkern.triton.hopper.forward.linear_weights import allocate_summands
from attnkern.triton.hopper.forward.load import produce
from attnkern.triton.hopper.forward.load_kv import Source, converted_pipeline, load_pipeline
from attnkern.triton.hopper.forward.mainloop import consume
from attnkern.triton.hopper.forward.mainloop_fp8 import consume_fp8
from attnkern.triton.hopper.forward.params import Params
from attnkern.triton.hopper.forward.scheduler import allocate_work_tiles
from attnkern.triton.hopper.intrinsics import K_FREE, Q_FREE, V_FREE, WARP, WARPGROUP
from attnkern.triton.hopper.store import Target
from attnkern.triton.scheduler.device import Schedule
from attnkern.triton.scheduler.host import SIZE_PARAMETERS
from attnkern.triton.scheduler.work import Work


@gluon.jit(do_not_specialize=(*SIZE_PARAMETERS, "out_heads", "spread"))
def hopper_forward(
    q: "gl.tensor | Pointers",
    q_tail: "gl.tensor | None",
    k: "gl.tensor | Pointers",
    k_tail: "gl.tensor | None",
    v: "gl.tensor | Pointers",
    v_tail: "gl.tensor | None",
    table: "PageTable | None",
    out: gl.tensor,
    strided_out: "Pointers | None",
    lse: "gl.tensor | None",
    stats: "gl.tensor | None",
    max_scores: "gl.tensor | None",
    out_heads: gl.tensor,  # not `heads * group`: a product would take a register, and a parameter takes none
    scoring: Scoring,
    dropout: "Dropout | None",
    mods: "KernelMods | None",
    bias: "gl.tensor | None",
    bias_options: "BiasOptions | None",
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
    spread: "gl.tensor | None",
    work: "Work | None",
    totals: "gl.tensor | None",
    DIM_V: gl.constexpr,
    BLOCK_N: gl.constexpr,
    CONSUMERS: gl.constexpr,
    QUERIES_IN_REGISTERS: gl.constexpr,
    LATE_ADDRESSES: gl.constexpr,
    LAGS: gl.constexpr,
    LINEAR_WEIGHTS: gl.constexpr,
    IN_SERIES: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
    PRODUCER_REGISTERS: gl.constexpr,
    Q_WIDTHS: gl.constexpr,  # None without Stream-K
    K_WIDTHS: gl.constexpr,  # None unless K and V are a cache
    V_WIDTHS: gl.constexpr,
    V_SWIZZLE: gl.constexpr,
    FP8_KEYS: gl.constexpr,
    PACKED: gl.constexpr,
    HAS_QUEUE: gl.constexpr,
    PACK_GQA: gl.constexpr,
    CHUNK: gl.constexpr,
) -> None:
    CACHED: gl.constexpr = K_WIDTHS is not None
    STREAM_K: gl.constexpr = Q_WIDTHS is not None
    DTYPE: gl.constexpr = q.base.dtype.element_ty if STREAM_K else q.dtype  # type: ignore[union-attr]
    IS_FP8: gl.constexpr = DTYPE.is_fp8()
    WIDENS: gl.constexpr = FP8_KEYS and not IS_FP8
    PRODUCERS: gl.constexpr = WARPGROUP if CACHED or FP8_KEYS or STREAM_K else WARP
    # An fp8 consumer may wait for the next turn before it hands back its queries.
    Q_STAGES: gl.constexpr = 2 * CONSUMERS if IS_FP8 and not IN_SERIES else CONSUMERS
    if STREAM_K:
        # The combine kernel may then start on each SM as soon as this one has left it.
        gdc_launch_dependents()
    queries = load_pipeline(q, q_tail, Q_WIDTHS, 128, 1, Q_FREE, PRODUCERS, Q_STAGES)
    keys = load_pipeline(k, k_tail, K_WIDTHS, 128, CONSUMERS, K_FREE, PRODUCERS)
    values = load_pipeline(v, v_tail, V_WIDTHS, V_SWIZZLE, CONSUMERS, V_FREE, PRODUCERS)
    # Not assigned to a name first: Triton would turn its constants into run-time values.
    _run_roles(
        Params(
            q=queries,
            q_pool=q if STREAM_K else None,
            work_tiles=allocate_work_tiles(queries, IS_DENSE=metadata is None, STREAM_K=STREAM_K),
            k=converted_pipeline(keys, DTYPE) if WIDENS else keys,
            v=converted_pipeline(values, DTYPE if IS_FP8 else gl.float16) if FP8_KEYS else values,
            k_source=Source(keys, k if CACHED else None, WIDENS, CACHED and k.may_start_early),
            v_source=Source(values, v if CACHED else None, FP8_KEYS, CACHED and v.may_start_early),
            table=table,
            out=Target(out, seq_q, out_heads, DIM_V),
            strided_out=strided_out,
            lse=lse,
            stats=stats,
            max_scores=max_scores,
            scoring=scoring,
            dropout=dropout,
            mods=mods,
            bias=None if bias is None else allocate_bias(bias, bias_options, CONSUMERS),
            schedule=Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata),
            work=work,
            totals=totals if totals is not None else allocate_totals(values.buffers, CONSUMERS) if CHUNK else (),
            summands=(allocate_summands(BLOCK_N),) if LINEAR_WEIGHTS else (),
            spread=spread,
            group=work.group if STREAM_K else group,  # type: ignore[union-attr]
            left=left,
            right=right,
            block_n=BLOCK_N,
            consumers=CONSUMERS,
            # In series, the compiled loop can put the weights in the registers that hold the queries.
            queries_in_registers=QUERIES_IN_REGISTERS and not IN_SERIES,
            late_addresses=LATE_ADDRESSES,
            lags=LAGS,
            is_fp8=IS_FP8,
            in_series=IN_SERIES,
            is_packed=PACKED,
            has_queue=HAS_QUEUE,
            pack_gqa=PACK_GQA,
            stream_k=STREAM_K,
            chunk=CHUNK,
            spills_totals=totals is not None,
            warms_up=STREAM_K and not IS_FP8 and mods is None,
        ),
        PRODUCERS,
        CONSUMER_REGISTERS,
        PRODUCER_REGISTERS,
    )


@gluon.jit
def _run_roles(
    params: Params, PRODUCERS: gl.constexpr, CONSUMER_REGISTERS: gl.constexpr, REGISTERS: gl.constexpr
) -> None:
    """PRODUCERS counts the producer's threads, and REGISTERS those of each."""
    fence_async_shared()
    if params.has_queue:
        gdc_wait()  # for the block lists
    # The first role runs on the launched warps and keeps the registers that the others leave.
    if params.is_fp8 and params.consumers == 3:
        gl.warp_specialize(
            [(consume_fp8, (params, 0)), (produce, (params,)), (consume_fp8, (params, 1)), (consume_fp8, (params, 2))],
            worker_num_warps=[4, 4, 4],
            worker_num_regs=[REGISTERS, CONSUMER_REGISTERS, CONSUMER_REGISTERS],
        )
    elif params.is_fp8:
        gl.warp_specialize(
            [(consume_fp8, (params, 0)), (consume_fp8, (params, 1)), (produce, (params,))],
            worker_num_warps=[4, 4],
            worker_num_regs=[CONSUMER_REGISTERS, REGISTERS],
        )
    elif params.consumers == 1:
        gl.warp_specialize(
            [(consume, (params, 0)), (produce, (params,))],
            worker_num_warps=[PRODUCERS // WARP],
            worker_num_regs=[REGISTERS],
        )
    elif params.stream_k:
        # This order puts the producer's long start in the part of the code that a launch fetches ahead.
        gl.warp_specialize(
            [(consume, (params, 0)), (produce, (params,)), (consume, (params, 1))],
            worker_num_warps=[4, 4],
            worker_num_regs=[REGISTERS, CONSUMER_REGISTERS],
        )
    elif params.consumers == 2:
        gl.warp_specialize(
            [(consume, (params, 0)), (consume, (params, 1)), (produce, (params,))],
            worker_num_warps=[4, PRODUCERS // WARP],
            worker_num_regs=[CONSUMER_REGISTERS, REGISTERS],
        )
    else:
        # In this order the consumers' code lies in one piece, and collides least in the instruction cache.
        gl.warp_specialize(
            [(consume, (params, 0)), (produce, (params,)), (consume, (params, 1)), (consume, (params, 2))],
            worker_num_warps=[1, 4, 4],
            worker_num_regs=[REGISTERS, CONSUMER_REGISTERS, CONSUMER_REGISTERS],
        )
