"""Writes a consumer's rows of the output, the lse, the softmax's statistics and the max scores, or of a split."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.common.dropout import gain_of
from attnkern.triton.common.load_store import Pointers, row_offsets
from attnkern.triton.common.sequences import Rows, Tile, first_statistic
from attnkern.triton.common.softmax import finish, max_score, store_stats
from attnkern.triton.hopper.forward.params import Params
from attnkern.triton.hopper.forward.scheduler import rows_of
from attnkern.triton.hopper.intrinsics import opaque
from attnkern.triton.hopper.mma import WARPGROUP_ROWS, scale_rows
from attnkern.triton.hopper.store import rows_from, store_part, store_rows
from attnkern.triton.scheduler.partials import row_at, store_statistics
from attnkern.triton.scheduler.work import WHOLE, Work


@gluon.jit
def write_tile(
    params: Params,
    tile: Tile,
    slot: gl.tensor,
    acc: gl.tuple,
    row_max: gl.tensor,
    partial_sums: gl.tensor,
    largest: "gl.tensor | None" = None,
) -> None:
    """`largest` has each lane's largest score, where `row_max` may lag and the call returns max scores."""
    by_row: gl.constexpr = row_max.type.layout
    row_sum = gl.convert_layout(gl.sum(partial_sums, 1), by_row, assert_trivial=True)
    if not params.stream_k:
        true_max = row_max if largest is None else gl.convert_layout(gl.max(largest, 1), by_row, assert_trivial=True)
        _write_rows(params, tile, acc, row_max, row_sum, true_max)
    else:
        down = gl.arange(0, WARPGROUP_ROWS, by_row)
        rows = rows_of(params, Tile(tile.sequence, opaque(tile.head), opaque(tile.row)), down)
        if slot == WHOLE:
            _write_packed_rows(params, params.strided_out, tile, rows, acc, row_max, row_sum)
        else:
            poisoned = row_sum * tile.sequence.poison
            _write_split(params, params.work, opaque(slot) + down, rows.inside, acc, row_max, poisoned)


@gluon.jit
def _write_rows(
    params: Params, tile: Tile, acc: gl.tuple, row_max: gl.tensor, row_sum: gl.tensor, true_max: gl.tensor
) -> None:
    factor, lse = finish(row_max, row_sum, params.scoring, tile, tile.head // params.group)
    factor *= gain_of(params.dropout)
    queries, row = tile.sequence.queries, tile.row
    if params.late_addresses:
        row = opaque(row)
    by_row: gl.constexpr = row_max.type.layout
    rows, inside = rows_from(queries, row, by_row)
    _write_statistics(params, tile, rows, inside, lse, row_max, row_sum, true_max)
    for part in gl.static_range(len(acc)):
        result = _scaled(params, acc[part], factor)
        store_part(params.out, queries, tile.head, row, part * acc[0].shape[1], result, params.is_fp8)


@gluon.jit
def _write_packed_rows(
    params: Params, out: Pointers, tile: Tile, rows: Rows, acc: gl.tuple, row_max: gl.tensor, row_sum: gl.tensor
) -> None:
    queries, by_row = tile.sequence.queries, Tile(tile.sequence, rows.head, rows.query)
    factor, lse = finish(row_max, row_sum, params.scoring, by_row, tile.head // params.group)
    _write_statistics(params, by_row, rows.query, rows.inside, lse, row_max, row_sum, row_max)
    starts = out.base + row_offsets(out, queries.batch, queries.start + rows.query, rows.head)
    for part in gl.static_range(len(acc)):
        result = _scaled(params, acc[part], factor)
        store_rows(starts, rows.inside, out.dim_stride, part * acc[0].shape[1], params.out.dim, result, params.is_fp8)


@gluon.jit
def _write_split(
    params: Params,
    work: Work,
    rows: gl.tensor,
    inside: gl.tensor,
    acc: gl.tuple,
    row_max: gl.tensor,
    row_sum: gl.tensor,
) -> None:
    """Without the boost, so that the splits of both kernels are combined alike."""
    UNBOOST: gl.constexpr = 2.0**-params.scoring.boost
    store_statistics(work.partials, rows, inside, work.width, row_max, row_sum * UNBOOST)
    starts = row_at(work.partials, rows, work.width)
    for part in gl.static_range(len(acc)):
        result = in_order(acc[part] * UNBOOST) if params.is_fp8 else acc[part]
        store_rows(starts, inside, 1, part * acc[0].shape[1], work.width, result, params.is_fp8)


@gluon.jit
def _write_statistics(
    params: Params,
    tile: Tile,
    rows: gl.tensor,
    inside: gl.tensor,
    lse: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    true_max: gl.tensor,
) -> None:
    first_row = first_statistic(tile.sequence.queries, tile.head, params.out.heads, params.out.seq)
    if params.lse is not None:
        gl.store(params.lse + first_row + rows, lse, inside)
    if params.stats is not None:
        store_stats(params.stats + 2 * (first_row + rows), inside, row_max, row_sum, params.scoring, tile)
    if params.max_scores is not None:
        largest = max_score(true_max, row_sum, params.scoring, tile, tile.head // params.group)
        gl.store(params.max_scores + first_row + rows, largest, inside)


@gluon.jit
def _scaled(params: Params, part: gl.tensor, factor: gl.tensor) -> gl.tensor:
    result = scale_rows(part, factor)
    return in_order(result) if params.is_fp8 else result


@gluon.jit
def in_order(part: gl.tensor) -> gl.tensor:
    """Puts the columns of a result back in their places, which leaves a thread four in a row."""
    COLUMNS: gl.constexpr = part.shape[1]
    return part.reshape([WARPGROUP_ROWS, COLUMNS // 16, 2, 8]).permute((0, 1, 3, 2)).reshape([WARPGROUP_ROWS, COLUMNS])
