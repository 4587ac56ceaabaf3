"""A block for a tile of 128 keys, of which each consumer has 64. They ping-pong, with two turns a block."""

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
from attnkern.triton.hopper.backward.workspace import CONSUMERS
from attnkern.triton.hopper.intrinsics import ping_pong_signal, ping_pong_wait
from attnkern.triton.hopper.mma import WARPGROUP_ROWS, finish_values, narrow, start_values
from attnkern.triton.hopper.pipeline import release, tile_of, wait


@gluon.jit
def differentiate(params: Params, block: Block, INDEX: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The first turn: K Qᵀ and V dOᵀ. Returns the weights and the gradient of the scores, in 16 bits."""
    wait(params.q, block.iteration)
    ping_pong_wait(INDEX)
    qk = start_own_scores(params, block, INDEX)
    if not params.in_series:
        d_weights = start_weight_gradient(params, block, INDEX)
    ping_pong_signal(1 - INDEX)

    key = key_in_loop(params, block, INDEX)
    qk = warpgroup_mma_wait(0 if params.in_series else len(params.v.buffers), deps=[qk])
    weights, sensitivity = weights_of(params, block, qk, key, INDEX)
    # Rounding before the second MMA adds error to dQ and dK. It is done only where an option needs the registers.
    IS_CHANGED: gl.constexpr = params.scoring.softcap is not None or params.scoring.slopes is not None
    IS_CROWDED: gl.constexpr = IS_CHANGED or params.mods is not None
    ROUNDS: gl.constexpr = params.in_series and IS_CROWDED
    if ROUNDS and params.d_bias is not None:
        held = to_half(weights)
    elif ROUNDS:
        weights, sensitivity = narrow(weights, params.k.descriptors[0]), narrow(sensitivity, params.k.descriptors[0])
    if params.in_series:
        d_weights = start_weight_gradient(params, block, INDEX)
    elif params.block_m > WARPGROUP_ROWS:
        # Already satisfied. It ends the basic block, which keeps these many exponentials above the wait below.
        wait(params.d_out, block.iteration)

    d_weights = warpgroup_mma_wait(0, deps=[d_weights])
    if ROUNDS and params.d_bias is not None:
        weights = from_half(held)
        sensitivity = weights
    if params.dropout is not None:
        # This late, no register has to remember the mask.
        is_kept = kept_weights(params, block, key)
        weights, d_weights = gl.where(is_kept, weights, 0.0), gl.where(is_kept, d_weights, 0.0) * params.dropout.gain
    d_scores = gradient_of_scores(params, block, sensitivity, d_weights, key)
    return weights if ROUNDS and params.d_bias is None else narrow(weights, params.k.descriptors[0]), d_scores


@gluon.jit
def accumulate(
    params: Params,
    block: Block,
    dk: gl.tuple,
    dv: gl.tuple,
    weights: gl.tensor,
    d_scores: gl.tensor,
    follows_a_block: gl.tensor,
    INDEX: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """The second turn: dV, the dQ of the block before, and dK."""
    # Whether a piece of dQ is computed within the turn. The rest follow it, one at a time.
    HAS_PIECE: gl.constexpr = 1 if params.pieces > INDEX and not params.in_series else 0
    iteration = block.iteration
    ping_pong_wait(INDEX)
    started_dv = start_values(weights, tile_of(params.d_out, iteration), dv)
    if HAS_PIECE:
        # Even in a tile's first block, where it is thrown away: a branch here would make ptxas serialise the MMAs.
        started_dq = start_late_piece(params, iteration, INDEX)
    started_dk = start_values(d_scores, tile_of(params.q, iteration), dk)
    ping_pong_signal(1 - INDEX)

    own_d_scores(params, iteration, INDEX).store(d_scores)
    dv = finish_values(started_dv, weights, STARTED_SINCE=HAS_PIECE + len(dk))
    release(params.d_out, iteration)
    if HAS_PIECE:
        dq = warpgroup_mma_wait(len(dk), deps=[started_dq])
        if follows_a_block:
            send_piece(params, dq, INDEX)
    dk = finish_values(started_dk, d_scores)
    release(params.q, iteration)
    # For the store above. Any earlier, with an MMA under way, it can crash ptxas 12.8.
    fence_async_shared()
    if follows_a_block:
        send_late_pieces(params, block.step, iteration, INDEX + HAS_PIECE * CONSUMERS, INDEX)
    return dk, dv
