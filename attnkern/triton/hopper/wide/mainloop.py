"""The two warpgroups that compute a tile of 64 rows, each with half of the output's columns.

The first also computes the scores and the softmax, and hands the weights to the second. The tensor cores take the MMAs
in this order: the first half of block `n - 1`'s values, the scores of block `n`, and then the second half of those
values, under which the softmax of block `n` runs.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attnkern.triton.block_sparse.device import block_at
from attnkern.triton.common.dropout import gain_of, kept, stream_of
from attnkern.triton.common.load_store import row_offsets
from attnkern.triton.common.mask import Band, mask, position
from attnkern.triton.common.mods import Site, any_pairs, modify, modify_pairs
from attnkern.triton.common.scoring import adjust, load_descale, load_slope, scale_and_cap, unit_of
from attnkern.triton.common.sequences import Rows, Tile
from attnkern.triton.common.softmax import Exponent, finish, update_row_max, weigh
from attnkern.triton.hopper.forward.scheduler import WorkTile, has_blocks, receive
from attnkern.triton.hopper.intrinsics import WARPGROUP, WEIGHTS_FULL, WEIGHTS_READ, arrive, opaque, sync
from attnkern.triton.hopper.mma import (
    WARPGROUP_ROWS,
    lane_sums,
    mma_layout,
    narrow,
    operand_layout,
    rescale_rows,
    scale_rows,
    zeros,
)
from attnkern.triton.hopper.pipeline import release, tile_of, wait
from attnkern.triton.hopper.store import store_rows
from attnkern.triton.hopper.wide.key_indices import keys_named, load_entries
from attnkern.triton.hopper.wide.params import BLOCK_N, Params, kv_head_of, rows_of
from attnkern.triton.scheduler.partials import row_at, store_statistics
from attnkern.triton.scheduler.work import WHOLE
from attnkern.triton.split_kv.combine import write_statistics

_BOTH = gl.constexpr(2 * WARPGROUP.value)
# The most columns in one MMA of the scores.
_PIECE = gl.constexpr(128)


class TileState(NamedTuple):
    tile: Tile
    first: gl.tensor  # the entry of its last block
    step: gl.tensor
    head: gl.tensor  # a column, unless the tile has one head
    down: gl.tensor  # from the tile's first query to that of each row
    slope: gl.tensor
    descale: gl.tensor
    stream: gl.tensor  # of dropout


class Block(NamedTuple):
    entry: gl.tensor
    key: gl.tensor  # its first, or with chosen keys its first entry
    clauses: gl.tensor  # of the mask
    given: gl.tensor  # those entries


@gluon.jit
def attend(params: Params) -> None:
    HALF: gl.constexpr = params.v[0].buffers[0].shape[-1]
    step, iteration = gl.to_tensor(0), gl.to_tensor(0)
    work_tile = receive(params.work_tiles, step, params.schedule)
    while has_blocks(work_tile):
        state = _state_of(params, work_tile, step)
        row_max, row_sum = gl.full_like(_down(), float("-inf"), dtype=gl.float32), lane_sums(zeros(BLOCK_N))
        wait(params.q, step)
        logits, _ = _logits(params, state, work_tile.end - 1, iteration, None)
        acc = zeros(HALF)
        # ptxas serialises the MMAs if one is under way at the end of the loop, so that lies before the softmax.
        for entry in range(work_tile.end - 2, work_tile.first - 1, -1):
            started, row_max, row_sum = _start_values(params, state, iteration, logits, (acc, row_max, row_sum))
            iteration += 1
            logits, acc = _logits(params, state, entry, iteration, started)
        started, row_max, row_sum = _start_values(params, state, iteration, logits, (acc, row_max, row_sum))
        sync(WEIGHTS_READ, _BOTH)
        rows = _own_rows(params, work_tile)
        factor = _finish_rows(params, work_tile, rows, row_max, row_sum)
        params.factors.store(factor)
        arrive(WEIGHTS_FULL, _BOTH)
        half = warpgroup_mma_wait(0, deps=[started])
        release(params.v[0], iteration)
        _write_half(params, work_tile, rows, scale_rows(half, factor), 0)
        step, iteration = step + 1, iteration + 1
        work_tile = receive(params.work_tiles, step, params.schedule)


@gluon.jit
def weigh_second_half(params: Params) -> None:
    HALF: gl.constexpr = params.v[1].buffers[0].shape[-1]
    KEYS: gl.constexpr = params.weights[0].shape[1]
    by_row: gl.constexpr = gl.SliceLayout(1, mma_layout(HALF))
    step, iteration = gl.to_tensor(0), gl.to_tensor(0)
    arrive(WEIGHTS_READ, _BOTH)
    work_tile = receive(params.work_tiles, step, params.schedule)
    while has_blocks(work_tile):
        release(params.q, step)
        acc = zeros(HALF)
        for _ in range(work_tile.end - work_tile.first):
            sync(WEIGHTS_FULL, _BOTH)
            weights = [buffer.load(operand_layout(HALF)) for buffer in params.weights]
            started = rescale_rows(acc, params.factors.load(by_row))
            wait(params.v[1], iteration)  # It ends the basic block, so ptxas cannot put the rescale after the turn.
            sync(WEIGHTS_READ, _BOTH)  # This is also its turn on the tensor cores.
            values = tile_of(params.v[1], iteration)[0]
            for run in gl.static_range(len(weights)):
                started = warpgroup_mma(weights[run], values.slice(run * KEYS, KEYS), started, is_async=True)
            acc = warpgroup_mma_wait(0, deps=[started])
            release(params.v[1], iteration)
            iteration += 1
        sync(WEIGHTS_FULL, _BOTH)
        factor = params.factors.load(by_row)
        arrive(WEIGHTS_READ, _BOTH)
        _write_half(params, work_tile, _own_rows(params, work_tile), scale_rows(acc, factor), HALF)
        step += 1
        work_tile = receive(params.work_tiles, step, params.schedule)


@gluon.jit
def _down() -> gl.tensor:
    return gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, mma_layout(BLOCK_N)))


@gluon.jit
def _across() -> gl.tensor:
    return gl.arange(0, BLOCK_N, gl.SliceLayout(0, mma_layout(BLOCK_N)))


@gluon.jit
def _state_of(params: Params, work_tile: WorkTile, step: gl.tensor) -> TileState:
    tile = work_tile.tile
    head, down = tile.head, _down()
    if params.tile_heads > 1:
        rows = rows_of(params, tile, down)
        head, down = rows.head[:, None], rows.query - tile.row
    slope, stream = (
        load_slope(params.scoring, tile.sequence, head),
        stream_of(params.dropout, tile.sequence.number, head),
    )
    descale = load_descale(params.scoring, tile.sequence, kv_head_of(params, tile))
    return TileState(tile, work_tile.first, step, head, down, slope, descale, stream)


@gluon.jit
def _start_scores(params: Params, iteration: gl.tensor, started: "gl.tensor | None") -> tuple[gl.tensor, gl.tensor]:
    """It also finishes the values' MMAs. Columns go in rising order, for the same bits as in the backward pass.

    A warp cannot issue far ahead of the tensor cores. So it hands a stage back in the middle of the next MMA.
    """
    sources = (params.v[0], params.v[1], params.k[0]) if params.is_latent else params.k
    queries, qk = tile_of(params.q, iteration), zeros(BLOCK_N)
    acc = qk
    for index in gl.static_range(len(sources)):
        wait(sources[index], iteration)
        keys = tile_of(sources[index], iteration)
        q, k = _in_pieces(queries[index : index + len(keys)]), _in_pieces(keys)
        for piece in gl.static_range(len(k)):
            qk = warpgroup_mma(q[piece], k[piece].permute((1, 0)), qk, use_acc=index + piece > 0, is_async=True)
            if piece == 0 and index == 0 and started is not None:
                acc = warpgroup_mma_wait(1, deps=[started])
                release(params.v[0], iteration - 1)
            elif piece == 0 and index == 1 and not params.is_latent:
                qk = warpgroup_mma_wait(1, deps=[qk])
                release(params.k[0], iteration)
    return qk, acc


@gluon.jit
def _start_values(
    params: Params, state: TileState, iteration: gl.tensor, logits: gl.tuple, so_far: gl.tuple
) -> gl.tuple:
    """The keys go in runs, so that all the exponentials but the first run's hide behind an MMA."""
    KEYS: gl.constexpr = params.weights[0].shape[1]
    scores, keys = logits
    acc, row_max, row_sum = so_far
    layout: gl.constexpr = operand_layout(acc.shape[1])
    row_max, exponent, rescale = update_row_max(scores, row_max, unit_of(params.scoring, state.descale), 0)
    params.factors.store(rescale)
    acc, row_sum = scale_rows(acc, rescale), scale_rows(row_sum, rescale)
    exponent = Exponent(
        *[gl.convert_layout(x, gl.SliceLayout(1, mma_layout(KEYS)), assert_trivial=True) for x in exponent]
    )
    if not params.is_latent:
        wait(params.v[0], iteration)
    values, runs = tile_of(params.v[0], iteration)[0], _in_runs(scores, KEYS)
    if params.dropout is not None:
        is_kept = _in_runs(
            kept(params.dropout, state.stream, (state.tile.row + state.down)[:, None], keys[None, :]), KEYS
        )
    for run in gl.static_range(len(runs)):
        wide_weights = weigh(runs[run], exponent)
        row_sum += gl.convert_layout(lane_sums(wide_weights), row_sum.type.layout, assert_trivial=True)
        if params.dropout is not None:
            wide_weights = gl.where(is_kept[run], wide_weights, 0.0)
        weights = gl.convert_layout(narrow(wide_weights, values), layout, assert_trivial=True)
        params.weights[run].store(weights)
        acc = warpgroup_mma(weights, values.slice(run * KEYS, KEYS), acc, is_async=True)
    arrive(WEIGHTS_FULL, _BOTH)
    return acc, row_max, row_sum


@gluon.jit
def _in_runs(block: gl.tensor, KEYS: gl.constexpr) -> gl.tuple:
    if block.shape[1] == KEYS:
        return (gl.convert_layout(block, mma_layout(KEYS), assert_trivial=True),)
    else:
        first, second = gl.split(block.reshape([WARPGROUP_ROWS, 2, block.shape[1] // 2]).permute((0, 2, 1)))
        return _in_runs(first, KEYS) + _in_runs(second, KEYS)


@gluon.jit
def _in_pieces(parts: gl.tuple) -> gl.tuple:
    pieces: gl.tuple = ()
    for part in gl.static_range(len(parts)):
        if parts[part].shape[1] <= _PIECE:
            pieces += (parts[part],)
        else:
            for column in gl.static_range(0, gl.constexpr(parts[part].shape[1]), _PIECE):
                pieces += (parts[part].slice(column, _PIECE, dim=1),)
    return pieces


@gluon.jit
def _look_up(params: Params, state: TileState, entry: gl.tensor) -> Block:
    """Before the block's MMAs, which hide the loads."""
    number, clauses, given = entry, 0, 0
    if params.indices is not None:
        # Most blocks hide no key. To see that, a warp need read each entry only once.
        is_plain: gl.constexpr = params.scoring.slopes is None and params.mods is None and params.dropout is None
        across = gl.arange(0, BLOCK_N, gl.BlockedLayout([2], [32], [4], [0])) if is_plain else _across()
        given = load_entries(params.indices, state.tile, kv_head_of(params, state.tile), entry * BLOCK_N + across)
    else:
        number, clauses = block_at(params.mods, entry)
    return Block(entry, number * BLOCK_N, clauses, given)


@gluon.jit
def _finish_scores(params: Params, state: TileState, qk: gl.tensor, block: Block, iteration: gl.tensor) -> gl.tensor:
    scores = warpgroup_mma_wait(0, deps=[qk])
    release(params.k[len(params.k) - 1], iteration)
    if block.entry == state.first:
        release(params.q, state.step)
    return scores


@gluon.jit
def _logits(
    params: Params, state: TileState, entry: gl.tensor, iteration: gl.tensor, started: "gl.tensor | None"
) -> gl.tuple:
    """Scaled, modified and masked, with the key of each column. Also the finished values, if they were `started`."""
    block = _look_up(params, state, entry)
    qk, acc = _start_scores(params, iteration, started)
    sync(WEIGHTS_READ, _BOTH)
    sequence, _, row = state.tile
    band = Band(sequence.queries.length, sequence.keys.length, params.left, params.right)
    key, down, across = block.key, state.down, _across()
    keys = key + across
    if params.indices is None:
        scores = _finish_scores(params, state, qk, block, iteration)
        scores = adjust(scores, params.scoring, state.descale, state.slope, position(band, row) - key, down, across)
        scores = modify(scores, params.mods, Site(sequence, state.head, block.clauses), row, key, down, across)
        scores = mask(scores, band, row, key, down, across)
    elif params.scoring.slopes is None and params.mods is None and params.dropout is None:
        hides_any = gl.min(keys_named(params.indices, state.tile, band, block.given)[1].to(gl.int32)) == 0
        scores = scale_and_cap(_finish_scores(params, state, qk, block, iteration), params.scoring, state.descale)
        if hides_any:
            given = load_entries(params.indices, state.tile, kv_head_of(params, state.tile), opaque(key) + across)
            scores = gl.where(keys_named(params.indices, state.tile, band, given)[1][None, :], scores, float("-inf"))
    else:
        keys, is_seen = keys_named(params.indices, state.tile, band, block.given)
        scores = scale_and_cap(_finish_scores(params, state, qk, block, iteration), params.scoring, state.descale)
        if params.scoring.slopes is not None:
            scores -= state.slope * gl.abs(position(band, row) - keys).to(gl.float32)[None, :]
        if params.mods is not None:
            pairs = any_pairs(params.mods, sequence, state.head, (row + down * 0)[:, None], keys[None, :])
            scores = modify_pairs(scores, params.mods, pairs)
        scores = gl.where(is_seen[None, :], scores, float("-inf"))
    return (scores, keys), acc


@gluon.jit
def _own_rows(params: Params, work_tile: WorkTile) -> Rows:
    """Worked out as the tile is written, and not kept through its loop."""
    sequence, head, row = work_tile.tile
    return rows_of(params, Tile(sequence, opaque(head), opaque(row)), _down())


@gluon.jit
def _finish_rows(
    params: Params, work_tile: WorkTile, rows: Rows, row_max: gl.tensor, partial_sums: gl.tensor
) -> gl.tensor:
    """Writes their statistics, and gives the factor for their weighted values."""
    sequence = work_tile.tile.sequence
    row_sum = gl.convert_layout(gl.sum(partial_sums, 1), row_max.type.layout, assert_trivial=True)
    factor = gl.full_like(row_max, 1.0)
    if params.stream_k and work_tile.slot != WHOLE:
        partials, poisoned = params.work.partials, row_sum * sequence.poison  # type: ignore[union-attr]
        store_statistics(partials, work_tile.slot + _down(), rows.inside, params.results.width, row_max, poisoned)
    else:
        kv_head = kv_head_of(params, work_tile.tile)
        factor, lse = finish(row_max, row_sum, params.scoring, Tile(sequence, rows.head, rows.query), kv_head)
        write_statistics(params.results, params.scoring, sequence, rows, kv_head, (row_max, row_sum, lse))
        factor *= gain_of(params.dropout)
    return factor


@gluon.jit
def _write_half(params: Params, work_tile: WorkTile, rows: Rows, half: gl.tensor, FIRST: gl.constexpr) -> None:
    if params.stream_k and work_tile.slot != WHOLE:
        partials = params.work.partials  # type: ignore[union-attr]
        slots = row_at(partials, opaque(work_tile.slot) + _down(), params.results.width)
        store_rows(slots, rows.inside, 1, FIRST, params.results.width, half, False)
    else:
        span = work_tile.tile.sequence.queries
        starts = params.results.out.base + row_offsets(
            params.results.out, span.batch, span.start + rows.query, rows.head
        )
        store_rows(starts, rows.inside, 1, FIRST, params.results.out.dim, half, False)
