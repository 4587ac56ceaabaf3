"""A warpgroup that computes 64 rows of each tile, and their tangents.

In its turn it issues three MMAs on the values of the block before, and three on this block's keys. The weights and
the scores' tangents take the same registers, so only the scores' own MMA is issued before those on the values end.
As in the forward kernel, this goes on across tiles, and a tile is written out in the first iteration of the next.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from attnkern.triton.block_sparse.device import block_at
from attnkern.triton.common.scoring import through_cap
from attnkern.triton.common.sequences import Tile, first_statistic
from attnkern.triton.common.softmax import finish, update_row_max, weigh
from attnkern.triton.hopper.forward.epilogue import write_tile
from attnkern.triton.hopper.forward.mainloop import indices, masked_scores, state_of
from attnkern.triton.hopper.forward.params import Params
from attnkern.triton.hopper.forward.scheduler import empty_tile, has_blocks, receive
from attnkern.triton.hopper.intrinsics import opaque, ping_pong_signal, ping_pong_wait
from attnkern.triton.hopper.mma import (
    lane_sums,
    narrow,
    rescale_rows,
    scale_rows,
    start_scores,
    start_values,
    zero_accumulator,
    zeros,
)
from attnkern.triton.hopper.pipeline import Pipeline, release, tile_of, wait
from attnkern.triton.hopper.store import Target, rows_from, store_part
from attnkern.triton.scheduler.work import WHOLE


class TangentParams(NamedTuple):
    q: Pipeline  # One without buffers is a tangent of zero. Either this or `k` has some
    k: Pipeline
    v: Pipeline
    out: Target
    lse: gl.tensor
    scale: gl.tensor
    parts: gl.constexpr  # of an accumulator. Triton 3.6 also loses the constant in `out` unless one follows


@gluon.jit
def consume(params: Params, tangents: TangentParams, INDEX: gl.constexpr) -> None:
    down, across = indices(params)
    no_max, no_sum = gl.full_like(down, float("-inf"), dtype=gl.float32), lane_sums(zeros(params.block_n))
    tile, row_max, row_sum, t_sum = empty_tile(params.schedule), no_max, no_sum, lane_sums(zeros(params.block_n))
    acc, t_acc = zero_accumulator(params.v.buffers), zero_accumulator(params.v.buffers)
    weights = narrow(zeros(params.block_n), params.v.buffers[0])
    t_weights = narrow(zeros(params.block_n), params.v.buffers[0])
    if INDEX == 1:
        ping_pong_signal(0)
    iteration, q_iteration = 0, gl.to_tensor(INDEX)
    work_tile = receive(params.work_tiles, q_iteration, params.schedule)
    while has_blocks(work_tile):
        finished, finished_max, row_max = tile, row_max, no_max
        state = state_of(params, work_tile, q_iteration, down, across)
        tile = state.tile
        for entry in range(state.end - 1, state.first - 1, -1):
            block, clauses = block_at(params.mods, entry)
            wait(params.v, iteration)
            ping_pong_wait(INDEX)
            started = _start_values(params, tangents, iteration, weights, t_weights, acc, t_acc)
            wait(params.q, q_iteration)
            wait(params.k, iteration)
            qk = start_scores(tile_of(params.q, q_iteration), tile_of(params.k, iteration))
            acc, t_acc = _finish_values(started, weights, t_weights, tangents.parts, len(params.k.buffers))
            t_qk = _start_tangents_of_scores(params, tangents, q_iteration, iteration)
            ping_pong_signal(1 - INDEX)
            release(params.v, iteration)

            if entry == state.end - 1:
                _write_tile(params, tangents, finished, acc, t_acc, finished_max, row_sum, t_sum)
                row_sum, t_sum = no_sum, no_sum
                acc, t_acc = zero_accumulator(params.v.buffers), zero_accumulator(params.v.buffers)
            qk, t_qk = warpgroup_mma_wait(0, deps=[qk, t_qk])
            scores = masked_scores(params, state, qk, entry, block, clauses, iteration)
            row_max, exponent, rescale = update_row_max(scores, row_max, params.scoring.unit, 0)
            wide_weights = weigh(scores, exponent)
            t_scores = through_cap(t_qk * tangents.scale, scores, params.scoring)
            weights = narrow(wide_weights, params.v.buffers[0])
            # Summed as the MMA gets them, so that their rounding cancels where one key has all the weight.
            t_weights, as_rounded = _narrow_and_widen(wide_weights * t_scores, params.v.buffers[0])
            row_sum = scale_rows(row_sum, rescale) + lane_sums(wide_weights)
            t_sum = scale_rows(t_sum, rescale) + lane_sums(as_rounded)
            acc, t_acc = [rescale_rows(part, rescale) for part in acc], [rescale_rows(part, rescale) for part in t_acc]
            iteration += 1
        q_iteration += params.consumers
        work_tile = receive(params.work_tiles, q_iteration, params.schedule)

    wait(params.v, iteration)
    started = _start_values(params, tangents, iteration, weights, t_weights, acc, t_acc)
    acc, t_acc = _finish_values(started, weights, t_weights, tangents.parts, 0)
    _write_tile(params, tangents, tile, acc, t_acc, row_max, row_sum, t_sum)


@gluon.jit
def _narrow_and_widen(weights: gl.tensor, like: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """`narrow`, and its result as float32. After a cast, the pairs would be split, and joined again for their MMA."""
    if like.dtype == gl.bfloat16:
        STEPS: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;"
    else:
        STEPS: gl.constexpr = (  # type: ignore[no-redef]
            "{ .reg .b16 a, b; cvt.rn.f16x2.f32 $0, $4, $3; mov.b32 {a, b}, $0; cvt.f32.f16 $1, a; cvt.f32.f16 $2, b; }"
        )
    return gl.inline_asm_elementwise(STEPS, "=r,=f,=f,f,f", [weights], (like.dtype, gl.float32), is_pure=True, pack=2)


@gluon.jit
def _start_tangents_of_scores(
    params: Params, tangents: TangentParams, q_iteration: gl.tensor, iteration: gl.tensor
) -> gl.tensor:
    """`[tQ Q] [K tK]ᵀ`, as one accumulation."""
    queries, keys = tile_of(tangents.q, q_iteration), tile_of(tangents.k, iteration)
    if len(tangents.q.buffers) > 0:
        keys = tile_of(params.k, iteration) + keys
    if len(tangents.k.buffers) > 0:
        queries = queries + tile_of(params.q, q_iteration)
    return start_scores(queries, keys)


@gluon.jit
def _start_values(
    params: Params,
    tangents: TangentParams,
    iteration: gl.tensor,
    weights: gl.tensor,
    t_weights: gl.tensor,
    acc: gl.tuple,
    t_acc: gl.tuple,
) -> gl.tuple:
    """The parts of both accumulators."""
    values = tile_of(params.v, iteration)
    started, t_started = start_values(weights, values, acc), start_values(t_weights, values, t_acc)
    if len(tangents.v.buffers) > 0:
        t_started = start_values(weights, tile_of(tangents.v, iteration), t_started)
    return started + t_started


@gluon.jit
def _finish_values(
    started: gl.tuple, weights: gl.tensor, t_weights: gl.tensor, PARTS: gl.constexpr, STARTED_SINCE: gl.constexpr
) -> tuple[gl.tuple, gl.tuple]:
    # The tensor cores read the weights from registers until they are done.
    done = warpgroup_mma_wait(STARTED_SINCE, deps=started + (weights, t_weights))  # noqa: RUF005 (as `finish_values`)
    return done[:PARTS], done[PARTS:-2]


@gluon.jit
def _write_tile(
    params: Params,
    tangents: TangentParams,
    tile: Tile,
    acc: gl.tuple,
    t_acc: gl.tuple,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    t_sum: gl.tensor,
) -> None:
    """The two sums are still apart for each lane."""
    by_row: gl.constexpr = row_max.type.layout
    # Otherwise what follows from these would be computed before the tile's loop, and spilled.
    tile = Tile(tile.sequence, opaque(tile.head), opaque(tile.row))
    row_max = opaque(row_max.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)
    factor, _ = finish(row_max, _over_lanes(row_sum, by_row), params.scoring, tile, tile.head // params.group)
    t_lse, queries, row = _over_lanes(t_sum, by_row) * factor, tile.sequence.queries, tile.row
    for part in gl.static_range(len(acc)):
        t_out = scale_rows(t_acc[part] - scale_rows(acc[part], t_lse), factor)
        store_part(tangents.out, queries, tile.head, row, part * acc[0].shape[1], t_out)
    rows, inside = rows_from(queries, row, by_row)
    gl.store(tangents.lse + first_statistic(queries, tile.head, params.out.heads, params.out.seq) + rows, t_lse, inside)
    write_tile(params, tile, WHOLE, acc, row_max, row_sum)


@gluon.jit
def _over_lanes(sums: gl.tensor, BY_ROW: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(gl.sum(sums, 1), BY_ROW, assert_trivial=True)
