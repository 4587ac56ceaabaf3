"""A warpgroup that sums its share of a tile's dK and dV in registers, and computes its share of each block's dQ.

Keys run down and queries across, so the weights and their gradient feed dV and dK straight from registers. dQ needs
the gradient from both consumers, through shared memory. It runs one block late, so that neither waits for the other
and they can take turns on the tensor cores, twice a block.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from attnkern.triton.block_sparse.device import block_at
from attnkern.triton.common.dropout import gain_of, kept, stream_of
from attnkern.triton.common.mask import inner_keys
from attnkern.triton.common.mods import Site
from attnkern.triton.common.scoring import load_slope
from attnkern.triton.common.softmax_backward import RowTerms, drop, score_gradient, weigh_again
from attnkern.triton.hopper.backward.dq_reducer import hand_over
from attnkern.triton.hopper.backward.scheduler import KeyTile, Work, entries_of, locate, receive
from attnkern.triton.hopper.backward.workspace import CONSUMERS, HAS_EMPTY_ROWS, HAS_LEVELS, MARK, SIDE, TERMS
from attnkern.triton.hopper.intrinsics import give_turn, meet, reinterpret, take_turn
from attnkern.triton.hopper.mma import (
    WARPGROUP_ROWS,
    finish_values,
    narrow,
    product_layout,
    start_scores,
    start_values,
    zeros,
)
from attnkern.triton.hopper.pipeline import in_every_thread, release, slot_of, tile_of, wait
from attnkern.triton.hopper.store import Target, store_part
from attnkern.triton.scheduler.device import tile_count

# At a time, which is what the registers beside dK and dV can hold.
_ZEROED_ROWS = gl.constexpr(32)
_MOST_SUMS_FOR_A_BRANCH = gl.constexpr(64 * 128)
# As the last row of a block that needs no mask, it says that rows have levels. A flag would take another register.
_ALL_ON_EDGE = gl.constexpr(-(2**31))


@gluon.jit
def consume(work: Work, INDEX: gl.constexpr) -> None:
    if INDEX == 1:
        give_turn(0)
    step, ticket = gl.to_tensor(0), gl.to_tensor(0)
    number = receive(work.queue, step, WARPS=4)
    while number < tile_count(work.schedule):
        tile, first_ticket = locate(work, number), ticket
        dk = [zeros(part.shape[1]) for part in own_columns(work, tile_of(work.k, step), INDEX)]
        dv = [zeros(part.shape[1]) for part in own_columns(work, tile_of(work.v, step), 1 - INDEX)]
        least, most = inner_keys(tile.band, own_key(work, tile, INDEX), WARPGROUP_ROWS, work.rows)
        most = gl.where(gl.load(work.workspace.status + HAS_LEVELS) == MARK, _ALL_ON_EDGE, most)
        has_empty_rows = work.may_have_empty_rows and gl.load(work.workspace.status + HAS_EMPTY_ROWS) == MARK
        wait(work.v, step)
        wait(work.k, step)
        for head in range(tile.head * work.group, (tile.head + 1) * work.group):
            slope = load_slope(work.scoring, tile.sequence, head)
            stream = stream_of(work.dropout, tile.sequence.number, head)
            first, end = entries_of(work, tile, head)
            for entry in range(end - 1, first - 1, -1):
                block, clauses = block_at(work.mods, entry)
                row, site = block * work.rows, Site(tile.sequence, head, clauses)
                if has_empty_rows:
                    _zero_empty_rows(work, ticket)
                weights, d_scores = _differentiate(work, tile, row, site, slope, stream, (least, most), ticket, INDEX)
                dk, dv = _accumulate(work, dk, dv, weights, d_scores, step, ticket, ticket != first_ticket, INDEX)
                ticket += 1
        release(work.v, step)

        if ticket != first_ticket:
            # Two turns, as in a block: only after the first has the other consumer stored its gradient.
            for _ in gl.static_range(2):
                take_turn(INDEX)
                give_turn(1 - INDEX)
            _hand_over_pieces(work, step, ticket, INDEX, INDEX)
        release(work.k, step)
        store_share(work, tile, work.dk, dk, work.scales.late, INDEX, FIRST_PANEL=INDEX)
        store_share(work, tile, work.dv, dv, gain_of(work.dropout), INDEX, FIRST_PANEL=1 - INDEX)
        step += 1
        number = receive(work.queue, step, WARPS=4)


@gluon.jit
def _differentiate(
    work: Work,
    tile: KeyTile,
    row: gl.tensor,
    site: Site,
    slope: gl.tensor,
    stream: gl.tensor,
    inner: gl.tuple,
    ticket: gl.tensor,
    INDEX: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """The first turn: K Qᵀ and V dOᵀ. Returns the weights and the gradient of the scores, in 16 bits."""
    wait(work.q, ticket)
    take_turn(INDEX)
    products = start_scores(own_keys(work, tile_of(work.k, ticket), INDEX), tile_of(work.q, ticket))
    if not work.in_series:
        d_weights = _start_weight_gradient(work, ticket, INDEX)
    give_turn(1 - INDEX)

    by_query: gl.constexpr = gl.SliceLayout(0, product_layout(work.rows))
    down = gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, product_layout(work.rows)))
    across = gl.arange(0, work.rows, by_query)
    # The shift adds 0. It keeps what follows from the key inside the loop, where it takes no registers for long.
    key = own_key(work, tile, INDEX) + (ticket >> 31)
    products = warpgroup_mma_wait(0 if work.in_series else len(work.v.buffers), deps=[products])
    # A branch takes registers, which wide heads lack, as does a second number for each weight that must outlast it.
    HAS_SLOPE: gl.constexpr = work.scoring.softcap is not None or (work.mods is not None and work.mods.has_slope)
    ALWAYS_LEVELS: gl.constexpr = HAS_SLOPE or work.sums > _MOST_SUMS_FOR_A_BRANCH
    offset = _term(work, ticket, 1)
    terms = RowTerms(
        _term(work, ticket, 0), offset if ALWAYS_LEVELS and work.may_have_levels else offset.load(by_query)[None, :]
    )
    if ALWAYS_LEVELS:
        weights, sensitivity = weigh_again(
            products,
            terms,
            work.scoring,
            slope,
            tile.band,
            key,
            row,
            down,
            across,
            work.mods,
            site,
            work.may_have_levels,
        )
    else:
        has_levels, on_edge = inner[1] == _ALL_ON_EDGE, (row < inner[0]) | (row > inner[1])
        weights, sensitivity = weigh_again(
            products,
            terms,
            work.scoring,
            slope,
            tile.band,
            key,
            row,
            down,
            across,
            work.mods,
            site,
            has_levels,
            on_edge,
        )
    if work.dropout is not None:
        is_kept = kept(work.dropout, stream, (row + across)[None, :], (key + down)[:, None])
        weights, sensitivity = drop(weights, sensitivity, is_kept, work.mods)
    # Rounding before the second product adds error to dQ and dK. It is done only where an option needs the registers.
    IS_CHANGED: gl.constexpr = work.scoring.softcap is not None or work.scoring.slopes is not None
    IS_CROWDED: gl.constexpr = IS_CHANGED or work.dropout is not None or work.mods is not None
    if work.in_series and IS_CROWDED:
        weights, sensitivity = narrow(weights, work.k.descriptors[0]), narrow(sensitivity, work.k.descriptors[0])
    if work.in_series:
        d_weights = _start_weight_gradient(work, ticket, INDEX)
    elif work.rows > WARPGROUP_ROWS:
        # Already satisfied. It ends the basic block, which keeps these many exponentials above the wait below.
        wait(work.d_out, ticket)

    d_weights = warpgroup_mma_wait(0, deps=[d_weights])
    d_scores = score_gradient(
        sensitivity,
        d_weights,
        _term(work, ticket, 2).load(by_query)[None, :],
        work.scales,
        work.dropout,
        work.mods,
        weights,
    )
    d_scores = narrow(d_scores, work.k.descriptors[0])
    return weights if work.in_series and IS_CROWDED else narrow(weights, work.k.descriptors[0]), d_scores


@gluon.jit
def _term(work: Work, ticket: gl.tensor, TERM: gl.constexpr) -> gl.shared_memory_descriptor:
    """One of the block's vectors, in the order of `workspace.py`."""
    terms = work.terms.index(slot_of(work.terms, ticket))
    return reinterpret(terms, gl.float32, [TERMS * work.rows], gl.SwizzledSharedLayout(1, 1, 1, [0])).slice(
        TERM * work.rows, work.rows
    )


@gluon.jit
def _zero_empty_rows(work: Work, ticket: gl.tensor) -> None:
    """Their Q and dO may hold anything, and a weight of 0 would not keep a NaN out of dK and dV.

    Both consumers write the same values, so neither waits for the other.
    """
    wait(work.q, ticket)
    if _term(work, ticket, 3).slice(0, 1).load(in_every_thread(4)).item() != 0:
        wait(work.d_out, ticket)
        parts = tile_of(work.q, ticket) + tile_of(work.d_out, ticket)
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
        for row in gl.static_range(0, work.rows, _ZEROED_ROWS):
            offset = _term(work, ticket, 1).slice(row, _ZEROED_ROWS).load(gl.SliceLayout(1, layout))
            for part in gl.static_range(len(parts)):
                rows = parts[part].slice(row, _ZEROED_ROWS)
                rows.store(gl.where(offset[:, None] == float("-inf"), 0.0, rows.load(layout)))
        fence_async_shared()
        meet()


@gluon.jit
def _start_weight_gradient(work: Work, ticket: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    wait(work.d_out, ticket)
    return start_scores(own_keys(work, tile_of(work.v, ticket), INDEX), tile_of(work.d_out, ticket))


@gluon.jit
def _accumulate(
    work: Work,
    dk: gl.tuple,
    dv: gl.tuple,
    weights: gl.tensor,
    d_scores: gl.tensor,
    step: gl.tensor,
    ticket: gl.tensor,
    follows_a_block: gl.tensor,
    INDEX: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """The second turn: dV, the dQ of the block before, and dK."""
    # Whether a piece of dQ is computed within the turn. The rest follow it, one at a time.
    HAS_PIECE: gl.constexpr = 1 if work.pieces > INDEX and not work.in_series else 0
    take_turn(INDEX)
    started_dv = start_values(weights, own_columns(work, tile_of(work.d_out, ticket), 1 - INDEX), dv)
    if HAS_PIECE:
        # Even in a tile's first block, where it is thrown away: a branch here would make ptxas serialise the products.
        started_dq = start_late_piece(work, ticket, INDEX, INDEX)
    started_dk = start_values(d_scores, own_columns(work, tile_of(work.q, ticket), INDEX), dk)
    give_turn(1 - INDEX)

    work.d_scores.index(slot_of(work.d_scores, ticket)).slice(INDEX * WARPGROUP_ROWS, WARPGROUP_ROWS).store(d_scores)
    dv = finish_values(started_dv, weights, STARTED_SINCE=HAS_PIECE + len(dk))
    release(work.d_out, ticket)
    if HAS_PIECE:
        dq = warpgroup_mma_wait(len(dk), deps=[started_dq])
        if follows_a_block:
            hand_over(work, dq, INDEX)
    dk = finish_values(started_dk, d_scores)
    release(work.q, ticket)
    # For the store above. Any earlier, with a product under way, it can crash ptxas 12.8.
    fence_async_shared()
    if follows_a_block:
        _hand_over_pieces(work, step, ticket, INDEX + HAS_PIECE * CONSUMERS, INDEX)
    return dk, dv


@gluon.jit
def _hand_over_pieces(work: Work, step: gl.tensor, ticket: gl.tensor, FIRST: gl.constexpr, INDEX: gl.constexpr) -> None:
    for piece in gl.static_range(FIRST, work.pieces, CONSUMERS):
        # Already satisfied. It ends the basic block, or ptxas would hold two pieces at once.
        wait(work.k, step)
        hand_over(work, warpgroup_mma_wait(0, deps=[start_late_piece(work, ticket, piece, INDEX)]), INDEX)


@gluon.jit
def own_key(work: Work, tile: KeyTile, INDEX: gl.constexpr) -> gl.tensor:
    """The first of the consumer's keys."""
    return tile.key + INDEX * SIDE % work.keys


@gluon.jit
def own_keys(work: Work, tile: gl.tuple, INDEX: gl.constexpr) -> gl.tuple:
    return [part.slice(INDEX * SIDE % work.keys, SIDE) for part in tile]


@gluon.jit
def own_columns(work: Work, tile: gl.tuple, FIRST_PANEL: gl.constexpr) -> gl.tuple:
    """All of them where the consumers have different keys, and otherwise every second panel."""
    if work.keys == SIDE:
        panels = _panels(tile)
        own: gl.tuple = ()
        for panel in gl.static_range(FIRST_PANEL, len(panels), CONSUMERS):
            own += (panels[panel],)
    else:
        own = tile
    return own


@gluon.jit
def start_late_piece(work: Work, ticket: gl.tensor, PIECE: gl.constexpr, INDEX: gl.constexpr) -> gl.tensor:
    """One piece of the dQ of the block before `ticket`: the scores' gradient for 64 queries, times a panel of K."""
    panels = _panels(tile_of(work.k, ticket))
    d_scores = work.d_scores.index(slot_of(work.d_scores, ticket + 1)).slice(
        INDEX * SIDE if work.keys == SIDE else 0, work.keys
    )
    by_query = d_scores.slice(PIECE // len(panels) * SIDE, SIDE, dim=1).permute((1, 0))
    panel = panels[PIECE % len(panels)]
    return warpgroup_mma(by_query, panel, zeros(panel.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def store_share(
    work: Work,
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
            own_key(work, tile, INDEX),
            (FIRST_PANEL + part * CONSUMERS) * SIDE if work.keys == SIDE else part * share[0].shape[1],
            share[part] * (factor * tile.sequence.poison),
        )


@gluon.jit
def _panels(tile: gl.tuple) -> gl.tuple:
    panels: gl.tuple = ()
    for part in gl.static_range(len(tile)):
        for column in gl.static_range(0, gl.constexpr(tile[part].shape[1]), SIDE):
            panels += (tile[part].slice(column, min(SIDE, tile[part].shape[1]), dim=1),)
    return panels
