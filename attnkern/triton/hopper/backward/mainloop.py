"""A warpgroup that sums its share of a tile's dK and dV in registers, and computes its share of each block's dQ.

Keys run down and queries across, so the weights and their gradient feed dV and dK straight from registers. dQ needs
the gradient from both consumers, through shared memory. It runs one block late, so that neither waits for the other
and they can ping-pong on the tensor cores, with two turns a block.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from attnkern.triton._compat import SPILLS_LONG_BLOCKS
from attnkern.triton.block_sparse.device import block_at
from attnkern.triton.common.dropout import gain_of, kept, stream_of
from attnkern.triton.common.mask import inner_keys
from attnkern.triton.common.mods import Site
from attnkern.triton.common.scoring import load_slope
from attnkern.triton.common.softmax_backward import RowTerms, score_gradient, weigh_again
from attnkern.triton.hopper.backward.dq_reducer import send_piece
from attnkern.triton.hopper.backward.params import Params
from attnkern.triton.hopper.backward.scheduler import KeyTile, entries_of, locate, receive
from attnkern.triton.hopper.backward.workspace import CONSUMERS, SIDE, TERMS
from attnkern.triton.hopper.bias.device import apply_bias, is_read
from attnkern.triton.hopper.bias.gradient import send_bias_gradient
from attnkern.triton.hopper.intrinsics import opaque, ping_pong_signal, ping_pong_wait, reinterpret, sync_role
from attnkern.triton.hopper.mma import (
    WARPGROUP_ROWS,
    finish_values,
    mma_layout,
    narrow,
    start_scores,
    start_values,
    zeros,
)
from attnkern.triton.hopper.pipeline import in_every_thread, release, stage_of, tile_of, wait
from attnkern.triton.hopper.store import Target, store_part
from attnkern.triton.scheduler.device import tile_count

# At a time, which is what the registers beside dK and dV can hold.
_ZEROED_ROWS = gl.constexpr(32)
# In place of the last row that needs no mask, it makes every block subtract the row max. A flag takes a register.
_ALL_ON_EDGE = gl.constexpr(-(2**31))


@gluon.jit
def consume(params: Params, INDEX: gl.constexpr) -> None:
    # A tile's last piece of dQ then follows dK and dV, which gives its reducer the time to load the sum so far.
    SENDS_LAST: gl.constexpr = params.finish is not None and params.pieces == CONSUMERS
    if INDEX == 1:
        ping_pong_signal(0)
    step, iteration = gl.to_tensor(0), gl.to_tensor(0)
    number, marks = receive(params.queue, step, WARPS=4)
    while number < tile_count(params.schedule):
        tile, first_iteration = locate(params, number), iteration
        dk = [zeros(part.shape[1]) for part in own_columns(params, tile_of(params.k, step), INDEX)]
        dv = [zeros(part.shape[1]) for part in own_columns(params, tile_of(params.v, step), 1 - INDEX)]
        least, most = inner_keys(tile.band, own_key(params, tile, INDEX), WARPGROUP_ROWS, params.block_m)
        most = gl.where(marks & 1 != 0, _ALL_ON_EDGE, most)
        has_empty_rows = params.may_have_empty_rows and marks & 2 != 0
        wait(params.v, step)
        wait(params.k, step)
        for head in range(tile.head * params.group, (tile.head + 1) * params.group):
            slope = load_slope(params.scoring, tile.sequence, head)
            stream = stream_of(params.dropout, tile.sequence.number, head)
            first, end = entries_of(params, tile, head)
            for entry in range(end - 1, first - 1, -1):
                block, clauses = block_at(params.mods, entry)
                row, site = _in_loop(params, block) * params.block_m, Site(tile.sequence, head, clauses)
                if has_empty_rows:
                    _zero_empty_rows(params, iteration)
                weights, d_scores = _differentiate(
                    params, tile, row, site, slope, stream, (least, most), iteration, INDEX
                )
                dk, dv = _accumulate(
                    params, dk, dv, weights, d_scores, step, iteration, iteration != first_iteration, INDEX
                )
                iteration += 1
        release(params.v, step)

        if iteration != first_iteration:
            # Two turns, as in a block: only after the first has the other consumer stored its gradient.
            for _ in gl.static_range(2):
                ping_pong_wait(INDEX)
                ping_pong_signal(1 - INDEX)
            if not SENDS_LAST:
                _send_pieces(params, step, iteration, INDEX, INDEX)
        if SENDS_LAST:
            dq = warpgroup_mma_wait(0, deps=[start_late_piece(params, iteration, INDEX, INDEX)])
        release(params.k, step)
        store_share(params, tile, params.dk, dk, params.scales.late, INDEX, FIRST_PANEL=INDEX)
        store_share(params, tile, params.dv, dv, gain_of(params.dropout), INDEX, FIRST_PANEL=1 - INDEX)
        if SENDS_LAST and iteration != first_iteration:
            send_piece(params, dq, INDEX)
        step += 1
        number, marks = receive(params.queue, step, WARPS=4)


@gluon.jit
def _differentiate(
    params: Params,
    tile: KeyTile,
    row: gl.tensor,
    site: Site,
    slope: gl.tensor,
    stream: gl.tensor,
    inner: gl.tuple,
    iteration: gl.tensor,
    INDEX: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The first turn: K Qᵀ and V dOᵀ. Returns the weights and the gradient of the scores, in 16 bits."""
    wait(params.q, iteration)
    ping_pong_wait(INDEX)
    qk = start_scores(own_keys(params, tile_of(params.k, iteration), INDEX), tile_of(params.q, iteration))
    if not params.in_series:
        d_weights = _start_weight_gradient(params, iteration, INDEX)
    ping_pong_signal(1 - INDEX)

    by_query: gl.constexpr = gl.SliceLayout(0, mma_layout(params.block_m))
    down = gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, mma_layout(params.block_m)))
    across = gl.arange(0, params.block_m, by_query)
    # The shift adds 0. It keeps what follows from the key inside the loop, where it takes no registers for long.
    key = _in_loop(params, own_key(params, tile, INDEX) + (iteration >> 31))
    qk = warpgroup_mma_wait(0 if params.in_series else len(params.v.buffers), deps=[qk])
    qk = apply_bias(params.bias, qk, iteration, is_read(params.mods, site.clauses), INDEX, KEYS_DOWN=True)
    offset = _term(params, iteration, 1)
    terms = RowTerms(
        _term(params, iteration, 0),
        offset if params.always_subtracts and params.may_subtract_max else offset.load(by_query)[None, :],
    )
    if params.always_subtracts:
        weights, sensitivity = weigh_again(
            qk,
            terms,
            params.scoring,
            slope,
            tile.band,
            key,
            row,
            down,
            across,
            params.mods,
            site,
            params.may_subtract_max,
        )
    else:
        subtracts_max, on_edge = inner[1] == _ALL_ON_EDGE, (row < inner[0]) | (row > inner[1])
        weights, sensitivity = weigh_again(
            qk,
            terms,
            params.scoring,
            slope,
            tile.band,
            key,
            row,
            down,
            across,
            params.mods,
            site,
            subtracts_max,
            on_edge,
        )
    # Rounding before the second MMA adds error to dQ and dK. It is done only where an option needs the registers.
    IS_CHANGED: gl.constexpr = params.scoring.softcap is not None or params.scoring.slopes is not None
    IS_CROWDED: gl.constexpr = IS_CHANGED or params.mods is not None
    if params.in_series and IS_CROWDED:
        weights, sensitivity = narrow(weights, params.k.descriptors[0]), narrow(sensitivity, params.k.descriptors[0])
    if params.in_series:
        d_weights = _start_weight_gradient(params, iteration, INDEX)
    elif params.block_m > WARPGROUP_ROWS:
        # Already satisfied. It ends the basic block, which keeps these many exponentials above the wait below.
        wait(params.d_out, iteration)

    d_weights = warpgroup_mma_wait(0, deps=[d_weights])
    if params.dropout is not None:
        # This late, no register has to remember the mask. The `&` shows that a thread's two keys share a patch.
        is_kept = kept(params.dropout, stream, (row + across)[None, :], ((key & -SIDE) + down)[:, None])
        weights, d_weights = gl.where(is_kept, weights, 0.0), gl.where(is_kept, d_weights, 0.0) * params.dropout.gain
    delta = _term(params, iteration, 2).load(by_query)[None, :]
    d_scores = score_gradient(sensitivity, d_weights, delta, params.scales, None)
    # Of two consumers with the same keys, only the first sends it.
    if params.d_bias is not None and params.block_n > INDEX * SIDE:
        send_bias_gradient(params.d_bias, d_scores, site.sequence, site.head, row, key)
    d_scores = narrow(d_scores, params.k.descriptors[0])
    return weights if params.in_series and IS_CROWDED else narrow(weights, params.k.descriptors[0]), d_scores


@gluon.jit
def _in_loop(params: Params, index: gl.tensor) -> gl.tensor:
    return opaque(index) if SPILLS_LONG_BLOCKS and params.block_m > WARPGROUP_ROWS else index


@gluon.jit
def _term(params: Params, iteration: gl.tensor, TERM: gl.constexpr) -> gl.shared_memory_descriptor:
    """One of the block's vectors, in the order of `workspace.py`."""
    terms = params.terms.index(stage_of(params.terms, iteration))
    return reinterpret(terms, gl.float32, [TERMS * params.block_m], gl.SwizzledSharedLayout(1, 1, 1, [0])).slice(
        TERM * params.block_m, params.block_m
    )


@gluon.jit
def _zero_empty_rows(params: Params, iteration: gl.tensor) -> None:
    """Their Q and dO may hold anything, and a weight of 0 would not keep a NaN out of dK and dV.

    Both consumers write the same values, so neither waits for the other.
    """
    wait(params.q, iteration)
    if _term(params, iteration, 3).slice(0, 1).load(in_every_thread(4)).item() != 0:
        wait(params.d_out, iteration)
        parts = tile_of(params.q, iteration) + tile_of(params.d_out, iteration)
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
        for row in gl.static_range(0, params.block_m, _ZEROED_ROWS):
            offset = _term(params, iteration, 1).slice(row, _ZEROED_ROWS).load(gl.SliceLayout(1, layout))
            for part in gl.static_range(len(parts)):
                rows = parts[part].slice(row, _ZEROED_ROWS)
                rows.store(gl.where(offset[:, None] == float("-inf"), 0.0, rows.load(layout)))
        fence_async_shared()
        sync_role()


@gluon.jit
def _start_weight_gradient(params: Params, iteration: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    wait(params.d_out, iteration)
    return start_scores(own_keys(params, tile_of(params.v, iteration), INDEX), tile_of(params.d_out, iteration))


@gluon.jit
def _accumulate(
    params: Params,
    dk: gl.tuple,
    dv: gl.tuple,
    weights: gl.tensor,
    d_scores: gl.tensor,
    step: gl.tensor,
    iteration: gl.tensor,
    follows_a_block: gl.tensor,
    INDEX: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """The second turn: dV, the dQ of the block before, and dK."""
    # Whether a piece of dQ is computed within the turn. The rest follow it, one at a time.
    HAS_PIECE: gl.constexpr = 1 if params.pieces > INDEX and not params.in_series else 0
    ping_pong_wait(INDEX)
    started_dv = start_values(weights, own_columns(params, tile_of(params.d_out, iteration), 1 - INDEX), dv)
    if HAS_PIECE:
        # Even in a tile's first block, where it is thrown away: a branch here would make ptxas serialise the MMAs.
        started_dq = start_late_piece(params, iteration, INDEX, INDEX)
    started_dk = start_values(d_scores, own_columns(params, tile_of(params.q, iteration), INDEX), dk)
    ping_pong_signal(1 - INDEX)

    if params.d_scores.shape[1] > INDEX * SIDE:
        params.d_scores.index(stage_of(params.d_scores, iteration)).slice(INDEX * SIDE, SIDE).store(d_scores)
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
        _send_pieces(params, step, iteration, INDEX + HAS_PIECE * CONSUMERS, INDEX)
    return dk, dv


@gluon.jit
def _send_pieces(
    params: Params, step: gl.tensor, iteration: gl.tensor, FIRST: gl.constexpr, INDEX: gl.constexpr
) -> None:
    for piece in gl.static_range(FIRST, params.pieces, CONSUMERS):
        # Already satisfied. It ends the basic block, or ptxas would hold two pieces at once.
        wait(params.k, step)
        send_piece(params, warpgroup_mma_wait(0, deps=[start_late_piece(params, iteration, piece, INDEX)]), INDEX)


@gluon.jit
def own_key(params: Params, tile: KeyTile, INDEX: gl.constexpr) -> gl.tensor:
    """The first of the consumer's keys."""
    return tile.key + INDEX * SIDE % params.block_n


@gluon.jit
def own_keys(params: Params, tile: gl.tuple, INDEX: gl.constexpr) -> gl.tuple:
    return [part.slice(INDEX * SIDE % params.block_n, SIDE) for part in tile]


@gluon.jit
def own_columns(params: Params, tile: gl.tuple, FIRST_PANEL: gl.constexpr) -> gl.tuple:
    """All of them where the consumers have different keys, and otherwise every second panel."""
    if params.block_n == SIDE:
        panels = _panels(tile)
        own: gl.tuple = ()
        for panel in gl.static_range(FIRST_PANEL, len(panels), CONSUMERS):
            own += (panels[panel],)
    else:
        own = tile
    return own


@gluon.jit
def start_late_piece(params: Params, iteration: gl.tensor, PIECE: gl.constexpr, INDEX: gl.constexpr) -> gl.tensor:
    """One piece of the dQ of the block before `iteration`: the scores' gradient for 64 queries, times a panel of K."""
    panels = _panels(tile_of(params.k, iteration))
    d_scores = params.d_scores.index(stage_of(params.d_scores, iteration + 1)).slice(
        INDEX * (params.d_scores.shape[1] - params.block_n), params.block_n
    )
    by_query = d_scores.slice(PIECE // len(panels) * SIDE, SIDE, dim=1).permute((1, 0))
    panel = panels[PIECE % len(panels)]
    return warpgroup_mma(by_query, panel, zeros(panel.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def store_share(
    params: Params,
    tile: KeyTile,
    target: Target,
    share: gl.tuple,
    factor: gl.tensor,
    INDEX: gl.constexpr,
    FIRST_PANEL: gl.constexpr,
) -> None:
    for part in gl.static_range(len(share)):
        store_part(
            target,
            tile.sequence.keys,
            tile.head,
            own_key(params, tile, INDEX),
            (FIRST_PANEL + part * CONSUMERS) * SIDE if params.block_n == SIDE else part * share[0].shape[1],
            share[part] * (factor * tile.sequence.poison),
        )


@gluon.jit
def _panels(tile: gl.tuple) -> gl.tuple:
    panels: gl.tuple = ()
    for part in gl.static_range(len(tile)):
        for column in gl.static_range(0, gl.constexpr(tile[part].shape[1]), SIDE):
            panels += (tile[part].slice(column, min(SIDE, tile[part].shape[1]), dim=1),)
    return panels
