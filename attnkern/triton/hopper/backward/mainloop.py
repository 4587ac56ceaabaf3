"""A warpgroup that sums its share of a tile's dK and dV in registers, and computes its share of each block's dQ.

The two consumers divide a tile `by_keys.py`, or at wide heads `by_gradient.py`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from attnkern.triton.block_sparse.device import block_at
from attnkern.triton.common.dropout import gain_of, stream_of
from attnkern.triton.common.mask import inner_keys
from attnkern.triton.common.mods import Site
from attnkern.triton.common.scoring import load_slope
from attnkern.triton.hopper.backward.block import (
    ALL_ON_EDGE,
    Block,
    in_loop,
    keys_in_registers,
    own_key,
    send_late_pieces,
    start_late_piece,
    zero_empty_rows,
)
from attnkern.triton.hopper.backward.by_gradient import OF_DK, OF_DV, add_to_dk, add_to_dv
from attnkern.triton.hopper.backward.by_keys import accumulate, differentiate
from attnkern.triton.hopper.backward.dq_reducer import send_piece
from attnkern.triton.hopper.backward.params import Params
from attnkern.triton.hopper.backward.scheduler import KeyTile, entries_of, locate, receive
from attnkern.triton.hopper.backward.workspace import CONSUMERS, SIDE
from attnkern.triton.hopper.intrinsics import ping_pong_signal, ping_pong_wait
from attnkern.triton.hopper.mma import WARPGROUP_ROWS, zero_accumulator
from attnkern.triton.hopper.pipeline import release, wait
from attnkern.triton.hopper.store import Target, store_part
from attnkern.triton.scheduler.device import tile_count


@gluon.jit
def consume(params: Params, INDEX: gl.constexpr) -> None:
    BY_KEYS: gl.constexpr = params.block_n > SIDE
    HAS_DK: gl.constexpr = BY_KEYS or INDEX == OF_DK
    HAS_DV: gl.constexpr = BY_KEYS or INDEX == OF_DV
    FIRST: gl.constexpr = 0 if BY_KEYS else OF_DV
    # A tile's last piece of dQ then follows dK and dV, which gives its reducer the time to load the sum so far.
    SENDS_LAST: gl.constexpr = params.finish is not None and params.pieces == CONSUMERS
    if INDEX != FIRST:
        ping_pong_signal(FIRST)
    step, iteration = gl.to_tensor(0), gl.to_tensor(0)
    number, marks = receive(params.queue, step, WARPS=4)
    while number < tile_count(params.schedule):
        tile, first_iteration = locate(params, number), iteration
        dk = zero_accumulator(params.k.buffers) if HAS_DK else ()
        dv = zero_accumulator(params.v.buffers) if HAS_DV else ()
        least, most = inner_keys(tile.band, own_key(params, tile, INDEX), WARPGROUP_ROWS, params.block_m)
        most = gl.where(marks & 1 != 0, ALL_ON_EDGE, most)
        has_empty_rows = params.may_have_empty_rows and marks & 2 != 0
        wait(params.v, step)
        wait(params.k, step)
        keys = keys_in_registers(params, step, INDEX) if params.keys_in_registers and HAS_DV else ()
        for head in range(tile.head * params.group, (tile.head + 1) * params.group):
            slope = load_slope(params.scoring, tile.sequence, head)
            stream = stream_of(params.dropout, tile.sequence.number, head)
            first, end = entries_of(params, tile, head)
            for entry in range(end - 1, first - 1, -1):
                index, clauses = block_at(params.mods, entry)
                row, site = in_loop(params, index) * params.block_m, Site(tile.sequence, head, clauses)
                block = Block(tile, keys, row, site, slope, stream, (least, most), step, iteration)
                if has_empty_rows:
                    zero_empty_rows(params, iteration)
                if BY_KEYS:
                    weights, d_scores = differentiate(params, block, INDEX)
                    dk, dv = accumulate(params, block, dk, dv, weights, d_scores, iteration != first_iteration, INDEX)
                elif HAS_DK:
                    dk = add_to_dk(params, block, dk, iteration != first_iteration)
                else:
                    dv = add_to_dv(params, block, dv, iteration != first_iteration)
                iteration += 1
        release(params.v, step)

        if iteration != first_iteration:
            # The turns of a block: only after the first has the other consumer stored its gradient.
            for _ in gl.static_range(2 if BY_KEYS else 1):
                ping_pong_wait(INDEX)
                ping_pong_signal(1 - INDEX)
            if not SENDS_LAST:
                send_late_pieces(params, step, iteration, INDEX, INDEX)
        if SENDS_LAST:
            dq = warpgroup_mma_wait(0, deps=[start_late_piece(params, iteration, INDEX)])
        release(params.k, step)
        _store_share(params, tile, params.dk, dk, params.scales.late, INDEX)
        _store_share(params, tile, params.dv, dv, gain_of(params.dropout), INDEX)
        if SENDS_LAST and iteration != first_iteration:
            send_piece(params, dq, INDEX)
        step += 1
        number, marks = receive(params.queue, step, WARPS=4)


@gluon.jit
def _store_share(
    params: Params, tile: KeyTile, target: Target, share: gl.tuple, factor: gl.tensor, INDEX: gl.constexpr
) -> None:
    for part in gl.static_range(len(share)):
        store_part(
            target,
            tile.sequence.keys,
            tile.head,
            own_key(params, tile, INDEX),
            part * share[0].shape[1],
            share[part] * (factor * tile.sequence.poison),
        )
