"""The Hopper kernel of forward mode, and its producer. Tiles and their schedule are those of the forward kernel."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from attnkern.triton.block_sparse.device import block_at
from attnkern.triton.common.mods import KernelMods
from attnkern.triton.common.scoring import Scoring
from attnkern.triton.common.sequences import Span
from attnkern.triton.hopper.descriptors import parts
from attnkern.triton.hopper.forward.load_kv import STAGES, Source
from attnkern.triton.hopper.forward.params import Params
from attnkern.triton.hopper.forward.scheduler import (
    WorkTile,
    allocate_work_tiles,
    blocks_of,
    empty_tile,
    locate,
    next_place,
    places,
    send,
    warpgroup_tile,
)
from attnkern.triton.hopper.intrinsics import K_FREE, Q_FREE, V_FREE, opaque
from attnkern.triton.hopper.jvp.mainloop import TangentParams, consume
from attnkern.triton.hopper.pipeline import Pipeline, acquire, allocate_buffer, allocate_pipeline, issue_load
from attnkern.triton.hopper.store import Target
from attnkern.triton.scheduler.device import Schedule
from attnkern.triton.scheduler.host import SIZE_PARAMETERS
from attnkern.triton.scheduler.work import WHOLE

CONSUMERS = gl.constexpr(2)


@gluon.jit(do_not_specialize=(*SIZE_PARAMETERS, "out_heads"))
def hopper_jvp(
    q: gl.tensor,
    q_tail: "gl.tensor | None",
    k: gl.tensor,
    k_tail: "gl.tensor | None",
    v: gl.tensor,
    v_tail: "gl.tensor | None",
    t_q: "gl.tensor | None",
    t_q_tail: "gl.tensor | None",
    t_k: "gl.tensor | None",
    t_k_tail: "gl.tensor | None",
    t_v: "gl.tensor | None",
    t_v_tail: "gl.tensor | None",
    out: gl.tensor,
    t_out: gl.tensor,
    lse: gl.tensor,
    t_lse: gl.tensor,
    stats: "gl.tensor | None",
    max_scores: "gl.tensor | None",
    out_heads: gl.tensor,
    scale: gl.tensor,
    scoring: Scoring,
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
    DIM_V: gl.constexpr,
    BLOCK_N: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
    PRODUCER_REGISTERS: gl.constexpr,
    HAS_QUEUE: gl.constexpr,
    PACK_GQA: gl.constexpr,
) -> None:
    queries, t_queries = _pipelines(q, q_tail, t_q, t_q_tail, CONSUMERS, 1, Q_FREE)
    keys, t_keys = _pipelines(k, k_tail, t_k, t_k_tail, STAGES, CONSUMERS, K_FREE)
    values, t_values = _pipelines(v, v_tail, t_v, t_v_tail, STAGES, CONSUMERS, V_FREE)
    # Not assigned to names first: Triton would turn their constants into run-time values.
    _run_roles(
        Params(
            q=queries,
            q_pool=None,
            work_tiles=allocate_work_tiles(queries, IS_DENSE=metadata is None, STREAM_K=False),
            k=keys,
            v=values,
            k_source=Source(keys, None, False, False),
            v_source=Source(values, None, False, False),
            table=None,
            out=Target(out, seq_q, out_heads, DIM_V),
            strided_out=None,
            lse=lse,
            stats=stats,
            max_scores=max_scores,
            scoring=scoring,
            dropout=None,
            mods=mods,
            bias=None,
            schedule=Schedule(heads, all_heads, tiles_per_head, pairs, sorted_heads, seq_q, seq_k, metadata),
            work=None,
            totals=(),
            summands=(),
            spread=None,
            group=group,
            left=left,
            right=right,
            block_n=BLOCK_N,
            consumers=CONSUMERS,
            queries_in_registers=False,
            late_addresses=False,
            lags=False,
            is_fp8=False,
            in_series=False,
            is_packed=metadata is not None,
            has_queue=HAS_QUEUE,
            pack_gqa=PACK_GQA,
            stream_k=False,
            chunk=0,
            spills_totals=False,
            warms_up=False,
        ),
        TangentParams(
            t_queries, t_keys, t_values, Target(t_out, seq_q, out_heads, DIM_V), t_lse, scale, len(values.buffers)
        ),
        CONSUMER_REGISTERS,
        PRODUCER_REGISTERS,
    )


@gluon.jit
def _pipelines(
    main: gl.tensor,
    tail: "gl.tensor | None",
    t_main: "gl.tensor | None",
    t_tail: "gl.tensor | None",
    DEPTH: gl.constexpr,
    READERS: gl.constexpr,
    FIRST_FREE: gl.constexpr,
) -> tuple[Pipeline, Pipeline]:
    """Of a tensor and of its tangent, which share their barriers."""
    of_tangent = () if t_main is None else parts(t_main, t_tail)
    primal = allocate_pipeline(parts(main, tail), DEPTH, READERS, FIRST_FREE, BESIDE=len(of_tangent))
    buffers = [allocate_buffer(descriptor, DEPTH) for descriptor in of_tangent]
    return primal, Pipeline(of_tangent, buffers, primal.full, primal.first_free, primal.threads)


@gluon.jit
def _run_roles(
    params: Params, tangents: TangentParams, CONSUMER_REGISTERS: gl.constexpr, PRODUCER_REGISTERS: gl.constexpr
) -> None:
    fence_async_shared()
    gl.warp_specialize(
        [(consume, (params, tangents, 0)), (consume, (params, tangents, 1)), (_produce, (params, tangents))],
        worker_num_warps=[4, 1],
        worker_num_regs=[CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


@gluon.jit
def _produce(params: Params, tangents: TangentParams) -> None:
    zero = gl.to_tensor(0)
    # V runs one block behind K. Its first block lies past the last key, so it is filled with zeros.
    step, iteration, behind = 0, 0, (Span(zero, zero, zero), zero, params.schedule.seq_k)
    place, end_place = places(params)
    while place < end_place:
        tile, _ = locate(params, place)
        first, end = blocks_of(params, tile)
        for entry in range(end - 1, first - 1, -1):
            acquire(params.v, iteration)
            _issue_loads(params.v, tangents.v, iteration, *behind)
            block, _clauses = block_at(params.mods, entry)
            behind = (tile.sequence.keys, tile.head // params.group, block * params.block_n)
            acquire(params.k, iteration)
            _issue_loads(params.k, tangents.k, iteration, *behind)
            if entry == end - 1:
                for index in range(opaque(CONSUMERS)):
                    own = warpgroup_tile(params, tile, index)
                    send(params.work_tiles, step * CONSUMERS + index, WorkTile(own, first, end, WHOLE))
                    _issue_loads(
                        params.q, tangents.q, step * CONSUMERS + index, own.sequence.queries, own.head, own.row
                    )
            iteration += 1
        place = next_place(params, gl.to_tensor(step), end_place)
        step += 1
    acquire(params.v, iteration)
    _issue_loads(params.v, tangents.v, iteration, *behind)
    for index in range(opaque(CONSUMERS)):
        send(params.work_tiles, step * CONSUMERS + index, WorkTile(empty_tile(params.schedule), 0, 0, WHOLE))


@gluon.jit
def _issue_loads(
    primal: Pipeline, tangent: Pipeline, iteration: gl.tensor, span: Span, head: gl.tensor, row: gl.tensor
) -> None:
    issue_load(primal, iteration, span, head, row)
    if len(tangent.buffers) > 0:
        issue_load(tangent, iteration, span, head, row)
