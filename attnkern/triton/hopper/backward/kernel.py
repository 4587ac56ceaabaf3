"""The main kernel of the Hopper backward pass, which lays out shared memory and hands out the roles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.language.extra.cuda import gdc_wait

from attnkern.triton.common.dropout import Dropout
from attnkern.triton.common.mods import KernelMods
from attnkern.triton.common.scoring import Scoring
from attnkern.triton.common.softmax_backward import Scales
from attnkern.triton.hopper.backward.by_gradient import allocate_sensitivity
from attnkern.triton.hopper.backward.dq_reducer import allocate_finish, allocate_pieces, reduce_dq
from attnkern.triton.hopper.backward.load import produce
from attnkern.triton.hopper.backward.mainloop import consume
from attnkern.triton.hopper.backward.params import Params, Workspace
from attnkern.triton.hopper.backward.scheduler import allocate_queue
from attnkern.triton.hopper.backward.semaphores import allocate_mailbox, release_semaphores
from attnkern.triton.hopper.backward.workspace import CONSUMERS, PLACE_PARAMETERS, SIDE
from attnkern.triton.hopper.bias.device import BiasOptions, allocate_bias
from attnkern.triton.hopper.bias.gradient import BiasGradient
from attnkern.triton.hopper.descriptors import parts
from attnkern.triton.hopper.intrinsics import D_OUT_FREE, Q_FREE, TILE_K_FREE, TILE_V_FREE, WARP, WARPGROUP
from attnkern.triton.hopper.pipeline import allocate_buffer, allocate_pipeline
from attnkern.triton.hopper.store import Target
from attnkern.triton.scheduler.device import Schedule
from attnkern.triton.scheduler.host import SIZE_PARAMETERS

_STAGES = gl.constexpr(2)
_MOST_SUMS_FOR_A_BRANCH = gl.constexpr(64 * 128)


@gluon.jit(do_not_specialize=(*SIZE_PARAMETERS, *PLACE_PARAMETERS, "last_heads", "splits"))
def hopper_backward(
    q: gl.tensor,
    q_tail: "gl.tensor | None",
    k: gl.tensor,
    k_tail: "gl.tensor | None",
    v: gl.tensor,
    v_tail: "gl.tensor | None",
    d_out: gl.tensor,
    d_out_tail: "gl.tensor | None",
    dq: "gl.tensor | None",
    dk: gl.tensor,
    dv: gl.tensor,
    terms: gl.tensor,
    dq_sum: gl.tensor,
    semaphores: "gl.tensor | None",
    status: gl.tensor,
    first_head: gl.tensor,
    blocks_per_head: gl.tensor,
    scales: Scales,
    scoring: Scoring,
    dropout: "Dropout | None",
    mods: "KernelMods | None",
    bias: "gl.tensor | None",
    bias_options: "BiasOptions | None",
    d_bias: "BiasGradient | None",
    heads: gl.tensor,
    all_heads: gl.tensor,
    tiles_per_head: gl.tensor,
    pairs: gl.tensor,
    sorted_heads: gl.tensor,
    seq_q: gl.tensor,
    seq_k: gl.tensor,
    metadata: "gl.tensor | None",
    last_heads: "gl.tensor | None",
    group: gl.tensor,
    splits: gl.tensor,
    left: "gl.tensor | None",
    right: gl.tensor,
    DIM: gl.constexpr,
    DIM_V: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    SUMS: gl.constexpr,
    MAY_SUBTRACT_MAX: gl.constexpr,
    MAY_HAVE_EMPTY_ROWS: gl.constexpr,
    D_OUT_STAGES: gl.constexpr,
    IN_SERIES: gl.constexpr,
    KEYS_IN_REGISTERS: gl.constexpr,
    DETERMINISTIC: gl.constexpr,
) -> None:
    PANELS: gl.constexpr = (SUMS // BLOCK_M + SIDE - 1) // SIDE
    PIECES: gl.constexpr = BLOCK_M // SIDE * PANELS
    gl.static_assert(BLOCK_M == SIDE or PANELS == 1 or SUMS // BLOCK_M % SIDE == 0, "a narrow piece must come last")
    # A branch takes registers, which wide heads lack, as does a second number for each weight that must outlast it.
    HAS_SLOPE: gl.constexpr = scoring.softcap is not None or (mods is not None and mods.has_slope)
    # Not assigned to a name first: Triton would turn its constants into run-time values.
    _run_roles(
        Params(
            # Each consumer with its dQ reducer, and the producer.
            queue=allocate_queue(status, THREADS=CONSUMERS * (WARPGROUP + WARP) + WARP),
            q=allocate_pipeline(parts(q, q_tail), STAGES=_STAGES, READERS=CONSUMERS, FIRST_FREE=Q_FREE, BESIDE=1),
            k=allocate_pipeline(parts(k, k_tail), STAGES=1, READERS=CONSUMERS, FIRST_FREE=TILE_K_FREE),
            v=allocate_pipeline(parts(v, v_tail), STAGES=1, READERS=CONSUMERS, FIRST_FREE=TILE_V_FREE),
            d_out=allocate_pipeline(
                parts(d_out, d_out_tail), STAGES=D_OUT_STAGES, READERS=CONSUMERS, FIRST_FREE=D_OUT_FREE
            ),
            terms=allocate_buffer(terms, _STAGES),
            d_scores=gl.allocate_shared_memory(q.dtype, [2, BLOCK_N, BLOCK_M], gl.NVMMASharedLayout(128, 16)),
            sensitivity=None if BLOCK_N > SIDE or bias is not None else allocate_sensitivity(dq_sum, BLOCK_M),
            dq=allocate_pieces(dq_sum, dq),
            dk=Target(dk, seq_k, heads, DIM),
            dv=Target(dv, seq_k, heads, DIM_V),
            workspace=Workspace(terms, dq_sum, semaphores, first_head, blocks_per_head),
            finish=None if dq is None else allocate_finish(dq),
            mailbox=allocate_mailbox() if semaphores is not None and BLOCK_N == SIDE and PIECES > CONSUMERS else None,
            scales=scales,
            scoring=scoring,
            dropout=dropout,
            mods=mods,
            bias=None if bias is None else allocate_bias(bias, bias_options, BLOCK_N // SIDE),
            d_bias=d_bias,
            schedule=Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata),
            last_heads=last_heads,
            group=group,
            splits=splits,
            left=left,
            right=right,
            block_m=BLOCK_M,
            block_n=BLOCK_N,
            sums=SUMS,
            pieces=PIECES,
            panels=PANELS,
            may_subtract_max=MAY_SUBTRACT_MAX,
            always_subtracts=HAS_SLOPE or SUMS > _MOST_SUMS_FOR_A_BRANCH,
            may_have_empty_rows=MAY_HAVE_EMPTY_ROWS,
            in_series=IN_SERIES,
            keys_in_registers=KEYS_IN_REGISTERS,
            deterministic=DETERMINISTIC,
        )
    )


@gluon.jit
def _run_roles(params: Params) -> None:
    fence_async_shared()
    gdc_wait()
    if params.mailbox is None:
        gl.warp_specialize(
            [
                (consume, (params, 0)),
                (consume, (params, 1)),
                (produce, (params,)),
                (reduce_dq, (params, 0)),
                (reduce_dq, (params, 1)),
            ],
            worker_num_warps=[4, 1, 1, 1],
            worker_num_regs=[240, 24, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (params, 0)),
                (consume, (params, 1)),
                (produce, (params,)),
                (reduce_dq, (params, 0)),
                (reduce_dq, (params, 1)),
                (release_semaphores, (params,)),
            ],
            worker_num_warps=[4, 1, 1, 1, 1],
            worker_num_regs=[240, 24, 24, 24, 24],
        )
