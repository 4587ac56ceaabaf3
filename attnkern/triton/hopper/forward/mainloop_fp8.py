"""A warpgroup that computes 64 rows of each tile in fp8, where the softmax takes longer than the MMAs.

The values' MMA has a result of its own, which is added in float32. Where that fits the registers beside the scores,
two consumers ping-pong as in `mainloop.py`, and the rescale waits a turn, to be applied as that result is added. With
exponentials a turn lasts until the scores' maximum is known, so that the two never want them at once. A block of V is
committed only when the turn's K has arrived too, and the last consumer waits for it on behalf of all.

Otherwise a consumer takes each step after the last, and only the others' work overlaps with it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from attnkern.triton.block_sparse.device import block_at
from attnkern.triton.common.mask import Band, seen_blocks
from attnkern.triton.common.scoring import unit_of
from attnkern.triton.common.sequences import Tile
from attnkern.triton.common.softmax import Exponent, update_row_max, weigh
from attnkern.triton.hopper.forward.epilogue import write_tile
from attnkern.triton.hopper.forward.linear_weights import linear_bytes, update_anchor
from attnkern.triton.hopper.forward.mainloop import (
    TileState,
    after_dropout,
    indices,
    masked_scores,
    receive_queries,
    state_of,
)
from attnkern.triton.hopper.forward.params import Params
from attnkern.triton.hopper.forward.scheduler import empty_tile, has_blocks, receive
from attnkern.triton.hopper.intrinsics import ping_pong_signal, ping_pong_wait
from attnkern.triton.hopper.mma import (
    WARPGROUP_ROWS,
    finish_scores,
    finish_values,
    lane_sums,
    operand_layout,
    scale_rows,
    start_scores,
    zero_accumulator,
    zeros,
)
from attnkern.triton.hopper.pipeline import release, tile_of, wait
from attnkern.triton.scheduler.work import WHOLE


@gluon.jit
def consume_fp8(params: Params, INDEX: gl.constexpr) -> None:
    if params.in_series:
        _in_series(params, INDEX)
    else:
        _in_turns(params, INDEX)


@gluon.jit
def _in_turns(params: Params, INDEX: gl.constexpr) -> None:
    NEXT: gl.constexpr = (INDEX + 1) % params.consumers
    down, across = indices(params)
    no_max, no_sum = gl.full_like(down, float("-inf"), dtype=gl.float32), lane_sums(zeros(params.block_n))
    tile, row_sum, acc = empty_tile(params.schedule), no_sum, _no_values(params)
    anchor, row_max = no_max, gl.full_like(no_max, float("-inf"))
    weights, late_rescale, iteration = pack_weights(zeros(params.block_n)), gl.zeros_like(no_max), 0
    slot = gl.to_tensor(WHOLE)
    if NEXT == 0:
        _signal_next(params, iteration - 1, NEXT)
    q_iteration = gl.to_tensor(INDEX)
    work_tile = receive(params.work_tiles, q_iteration, params.schedule)
    while has_blocks(work_tile):
        state = state_of(params, work_tile, q_iteration, down, across)
        finished, finished_anchor, finished_max = tile, anchor, row_max
        tile, anchor, row_max = state.tile, no_max, no_max
        finished_slot, slot = slot, gl.to_tensor(work_tile.slot)
        queries = receive_queries(params, state)
        for entry in range(state.end - 1, state.first - 1, -1):
            block, clauses = block_at(params.mods, entry)
            ping_pong_wait(INDEX)
            started_scores = start_scores(queries, tile_of(params.k, iteration))
            started_values = start_fp8_values(weights, tile_of(params.v, iteration) + params.summands)
            if len(params.summands):
                _signal_next(params, iteration, NEXT)

            qk = finish_scores(started_scores, started_values)
            scores = masked_scores(params, state, qk, entry, block, clauses, iteration)
            scores, anchor, row_max, exponent, rescale = _update(params, state, scores, anchor, row_max)
            if not len(params.summands):
                _signal_next(params, iteration, NEXT)
            acc = add_values(started_values, weights, acc, late_rescale)
            release(params.v, iteration)
            # One basic block with the sum above, which hides behind the slow exponentials.
            weights, sums = _weights(params, state, scores, exponent, block)
            late_rescale = rescale

            if entry == state.end - 1:
                _write(params, finished, finished_slot, acc, finished_anchor, finished_max, row_sum)
                row_sum, acc = no_sum, _no_values(params)
            row_sum = scale_rows(row_sum, rescale) + sums
            iteration += 1
        q_iteration += params.consumers
        work_tile = receive(params.work_tiles, q_iteration, params.schedule)

    acc = add_values_now(params, iteration, weights, acc, late_rescale)
    _write(params, tile, slot, acc, anchor, row_max, row_sum)


@gluon.jit
def _in_series(params: Params, INDEX: gl.constexpr) -> None:
    down, across = indices(params)
    iteration, q_iteration = gl.to_tensor(0), gl.to_tensor(INDEX)
    work_tile = receive(params.work_tiles, q_iteration, params.schedule)
    # V runs one block behind K, and its first is empty.
    wait(params.v, iteration)
    release(params.v, iteration)
    while has_blocks(work_tile):
        state = state_of(params, work_tile, q_iteration, down, across)
        row_max, row_sum = gl.full_like(down, float("-inf"), dtype=gl.float32), lane_sums(zeros(params.block_n))
        anchor, acc = gl.full_like(row_max, float("-inf")), _no_values(params)
        queries = receive_queries(params, state)
        end = _own_end(params, state) if params.consumers > 2 else state.end
        for _ in range(end, state.end):
            wait(params.k, iteration)
            release(params.k, iteration)
            iteration += 1
            wait(params.v, iteration)
            release(params.v, iteration)
        for entry in range(end - 1, state.first - 1, -1):
            block, clauses = block_at(params.mods, entry)
            wait(params.k, iteration)
            qk = finish_scores(start_scores(queries, tile_of(params.k, iteration)), ())
            scores = masked_scores(params, state, qk, entry, block, clauses, iteration)
            scores, anchor, row_max, exponent, rescale = _update(params, state, scores, anchor, row_max)
            weights, sums = _weights(params, state, scores, exponent, block)
            row_sum = scale_rows(row_sum, rescale) + sums
            iteration += 1
            acc = add_values_now(params, iteration, weights, acc, rescale)
            release(params.v, iteration)
        _write(params, state.tile, gl.to_tensor(work_tile.slot), acc, anchor, row_max, row_sum)
        q_iteration += params.consumers
        work_tile = receive(params.work_tiles, q_iteration, params.schedule)


@gluon.jit
def _own_end(params: Params, state: TileState) -> gl.tensor:
    """Without the blocks that only a later consumer's rows see. There are no block lists."""
    sequence, _, row = state.tile
    band = Band(sequence.queries.length, sequence.keys.length, params.left, params.right)
    _, end = seen_blocks(band, row, WARPGROUP_ROWS, params.block_n)
    return gl.maximum(gl.minimum(end, state.end), state.first + 1)


@gluon.jit
def _no_values(params: Params) -> gl.tuple:
    return zero_accumulator(params.v.buffers + params.summands)


@gluon.jit
def _update(params: Params, state: TileState, scores: gl.tensor, anchor: gl.tensor, row_max: gl.tensor) -> gl.tuple:
    """As `update_anchor`. With exponentials, the anchor is the row max."""
    unit = unit_of(params.scoring, state.descale)
    if len(params.summands):
        return update_anchor(scores, maxima(scores), anchor, row_max, unit)
    else:
        anchor, exponent, rescale = update_row_max(maxima(scores)[:, None], anchor, unit, params.scoring.boost)
        return scores, anchor, row_max, exponent, rescale


@gluon.jit
def _weights(params: Params, state: TileState, scores: gl.tensor, exponent: Exponent, block: gl.tensor) -> gl.tuple:
    """Packed, and each lane's sums of them, unless an MMA takes those."""
    if len(params.summands):
        return linear_bytes(_as_operand(gl.fma(scores, exponent.rate[:, None], exponent.offset[:, None]))), 0.0
    else:
        weights = weigh(scores, exponent)
        sums = lane_sums(weights)
        return pack_weights(after_dropout(params, state, weights, block)), sums


@gluon.jit
def _write(
    params: Params,
    tile: Tile,
    slot: gl.tensor,
    acc: gl.tuple,
    anchor: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
) -> None:
    if len(params.summands):
        write_tile(params, tile, slot, acc[:-1], anchor, acc[-1], row_max[:, None])
    else:
        write_tile(params, tile, slot, acc, anchor, row_sum)


@gluon.jit
def _signal_next(params: Params, iteration: gl.tensor, NEXT: gl.constexpr) -> None:
    """Even where the wait is already satisfied, it ends the basic block, so that ptxas cannot pass the turn early."""
    wait(params.v, iteration + 1 if NEXT == 0 else iteration)
    ping_pong_signal(NEXT)


@gluon.jit
def _as_operand(weights: gl.tensor) -> gl.tensor:
    """A thread holds keys 0, 1, 8 and 9 of a result, and must hold 0 to 3 of an operand. V's keys are moved to suit."""
    BLOCK_N: gl.constexpr = weights.shape[1]
    weights = weights.reshape([WARPGROUP_ROWS, BLOCK_N // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))
    return gl.convert_layout(
        weights.reshape([WARPGROUP_ROWS, BLOCK_N]), operand_layout(BLOCK_N, 8), assert_trivial=True
    )


@gluon.jit
def pack_weights(weights: gl.tensor) -> gl.tensor:
    """Rounds each four to e4m3, into the int32 of the first. Bytes that cross a loop's end would be taken apart."""
    return gl.inline_asm_elementwise(
        """{ .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $5, $4; cvt.rn.satfinite.e4m3x2.f32 high, $7, $6;
        mov.b32 $0, {low, high}; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; }""",
        "=r,=r,=r,=r,f,f,f,f",
        [_as_operand(weights)],
        gl.int32,
        is_pure=True,
        pack=4,
    )


@gluon.jit
def maxima(scores: gl.tensor) -> gl.tensor:
    """Each thread follows several maxima in a row at once, or each step would wait for the one before."""
    several = gl.max(scores.reshape([WARPGROUP_ROWS, scores.shape[1] // 16, 16]), 1)
    return gl.convert_layout(gl.max(several, 1), gl.SliceLayout(1, scores.type.layout), assert_trivial=True)


@gluon.jit
def start_fp8_values(packed_weights: gl.tensor, values: gl.tuple) -> gl.tuple:
    """An fp8 MMA keeps about 13 bits of its running sum, so each block is summed alone and then added."""
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [packed_weights], gl.int8, True, pack=4)
    started: gl.tuple = ()
    for part in gl.static_range(len(values)):
        started += (_start_part(weights.to(gl.float8e4nv, bitcast=True), values[part]),)
    return started


@gluon.jit
def add_values(started: gl.tuple, packed_weights: gl.tensor, acc: gl.tuple, rescale: gl.tensor) -> gl.tuple:
    pv = finish_values(started, packed_weights)
    sums: gl.tuple = ()
    for part in gl.static_range(len(acc)):
        sums += (gl.fma(*_terms(acc[part], rescale, pv[part])),)
    return sums


@gluon.jit
def add_values_now(
    params: Params, iteration: gl.tensor, packed_weights: gl.tensor, acc: gl.tuple, rescale: gl.tensor
) -> gl.tuple:
    """A part at a time, which takes the fewest registers."""
    sums: gl.tuple = ()
    PARTS: gl.constexpr = len(params.v.buffers)
    for part in gl.static_range(PARTS):
        # After the first part this only ends the basic block, or ptxas would hold two results at once.
        wait(params.v, iteration)
        values = (tile_of(params.v, iteration)[part],) + (params.summands if part == PARTS - 1 else ())
        products = finish_values(start_fp8_values(packed_weights, values), packed_weights)
        for index in gl.static_range(len(values)):
            # Not pure, or the compiler would put it off until after the next MMA.
            terms = _terms(acc[part + index], rescale, products[index])
            sums += (gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", terms, gl.float32, False, 1),)
    return sums


@gluon.jit
def _start_part(weights: gl.tensor, values: gl.shared_memory_descriptor) -> gl.tensor:
    COLUMNS: gl.constexpr = values.shape[1]
    weights = gl.convert_layout(weights, operand_layout(COLUMNS, 8), assert_trivial=True)
    return warpgroup_mma(weights, values, zeros(COLUMNS, 8), use_acc=False, is_async=True)


@gluon.jit
def _terms(acc: gl.tensor, rescale: gl.tensor, pv: gl.tensor) -> gl.tuple:
    rescale = gl.convert_layout(rescale, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
    return acc, rescale, gl.convert_layout(pv, acc.type.layout, assert_trivial=True)
