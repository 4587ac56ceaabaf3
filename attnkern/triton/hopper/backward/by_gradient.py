"""A block for a tile of 64 keys, whose dK fills the registers of one consumer, and whose dV those of the other.

The consumer of dV computes the weights, and passes them on through shared memory. The consumer of dK computes the
scores' gradient from them, and stores it for dQ. Each then gives the other its turn.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from attnkern.triton.hopper.backward.block import (
    Block,
    from_half,
    gradient_of_scores,
    kept_weights,
    key_in_loop,
    own_d_scores,
    send_late_pieces,
    start_late_piece,
    start_own_scores,
    start_weight_gradient,
    to_half,
    weights_of,
)
from attnkern.triton.hopper.backward.dq_reducer import send_piece
from attnkern.triton.hopper.backward.params import Params
from attnkern.triton.hopper.backward.workspace import CONSUMERS, PIECE_COLUMNS, SIDE, scrambled, unscrambled
from attnkern.triton.hopper.intrinsics import ping_pong_signal, ping_pong_wait, sync_role
from attnkern.triton.hopper.mma import finish_values, narrow, start_values
from attnkern.triton.hopper.pipeline import release, tile_of, wait

# The first has no exponentials, and so time for an odd piece of dQ.
OF_DK, OF_DV = gl.constexpr(0), gl.constexpr(1)


@gluon.jit
def allocate_sensitivity(dq_sum: gl.tensor, BLOCK_M: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, [SIDE * BLOCK_M // PIECE_COLUMNS, PIECE_COLUMNS], dq_sum.layout)


@gluon.jit
def add_to_dv(params: Params, block: Block, dv: gl.tuple, follows_a_block: gl.tensor) -> gl.tuple:
    HAS_PIECE: gl.constexpr = 1 if params.pieces > OF_DV else 0
    iteration = block.iteration
    wait(params.q, iteration)
    qk = start_own_scores(params, block, OF_DV)
    key = key_in_loop(params, block, OF_DV)
    weights, sensitivity = weights_of(params, block, warpgroup_mma_wait(0, deps=[qk]), key, OF_DV)
    release(params.q, iteration)
    ping_pong_wait(OF_DV)
    _pass_on(params, sensitivity, iteration)
    ping_pong_signal(OF_DK)

    if params.dropout is not None:
        weights = gl.where(kept_weights(params, block, key), weights, 0.0)
    weights = narrow(weights, params.k.descriptors[0])
    wait(params.d_out, iteration)
    started_dv = start_values(weights, tile_of(params.d_out, iteration), dv)
    if HAS_PIECE:
        started_dq = start_late_piece(params, iteration, OF_DV)
    dv = finish_values(started_dv, weights, STARTED_SINCE=HAS_PIECE)
    release(params.d_out, iteration)
    if HAS_PIECE:
        dq = warpgroup_mma_wait(0, deps=[started_dq])
        if follows_a_block:
            send_piece(params, dq, OF_DV)
    if follows_a_block:
        send_late_pieces(params, block.step, iteration, OF_DV + CONSUMERS, OF_DV)
    return dv


@gluon.jit
def add_to_dk(params: Params, block: Block, dk: gl.tuple, follows_a_block: gl.tensor) -> gl.tuple:
    SECOND: gl.constexpr = OF_DK + CONSUMERS
    HAS_SECOND: gl.constexpr = 1 if params.pieces > SECOND else 0
    gl.static_assert(params.bias is None or params.pieces <= 2 * CONSUMERS, "later pieces would follow the signal")
    iteration = block.iteration
    # Even in a tile's first block, where it is thrown away: a branch here would make ptxas serialise the MMAs.
    started_dq = start_late_piece(params, iteration, OF_DK)
    d_weights = start_weight_gradient(params, block, OF_DK)
    dq = warpgroup_mma_wait(len(params.v.buffers), deps=[started_dq])
    if follows_a_block:
        send_piece(params, dq, OF_DK)
    d_weights = warpgroup_mma_wait(0, deps=[d_weights])
    release(params.d_out, iteration)
    key = key_in_loop(params, block, OF_DK)
    if params.dropout is not None:
        d_weights = gl.where(kept_weights(params, block, key), d_weights, 0.0) * params.dropout.gain

    wait(params.q, iteration)
    ping_pong_wait(OF_DK)
    d_scores = gradient_of_scores(params, block, _passed_on(params, d_weights, iteration), d_weights, key)
    own_d_scores(params, iteration, OF_DK).store(d_scores)
    fence_async_shared()
    started_dk = start_values(d_scores, tile_of(params.q, iteration), dk)
    if HAS_SECOND:
        started_dq = start_late_piece(params, iteration, SECOND)
    dk = finish_values(started_dk, d_scores, STARTED_SINCE=HAS_SECOND)
    release(params.q, iteration)
    if HAS_SECOND:
        dq = warpgroup_mma_wait(0, deps=[started_dq])
    # No sooner: with a bias, the next sensitivity takes the place of the gradient that this piece has read.
    ping_pong_signal(OF_DV)
    if HAS_SECOND and follows_a_block:
        send_piece(params, dq, OF_DK)
    if follows_a_block:
        send_late_pieces(params, block.step, iteration, SECOND + CONSUMERS, OF_DK)
    # The next block's first piece reads what every warp has stored.
    sync_role()
    return dk


@gluon.jit
def _pass_on(params: Params, sensitivity: gl.tensor, iteration: gl.tensor) -> None:
    """A bias takes the room for float32. The sensitivity is then the weight, and lies where its gradient will."""
    if params.sensitivity is None:
        own_d_scores(params, iteration, OF_DV).store(to_half(sensitivity).to(params.d_scores.dtype, bitcast=True))
    else:
        params.sensitivity.store(scrambled(sensitivity))


@gluon.jit
def _passed_on(params: Params, like: gl.tensor, iteration: gl.tensor) -> gl.tensor:
    if params.sensitivity is None:
        return from_half(own_d_scores(params, iteration, OF_DK).load(like.type.layout).to(gl.float16, bitcast=True))
    else:
        rows = params.sensitivity.load(scrambled(like).type.layout)
        return gl.convert_layout(unscrambled(rows, SIDE, params.block_m), like.type.layout, assert_trivial=True)
