"""Writes a consumer's rows of the output, the lse and the softmax's statistics."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.common.dropout import gain_of
from attnkern.triton.common.sequences import Tile, first_statistic
from attnkern.triton.common.softmax import finish, store_stats
from attnkern.triton.hopper.forward.params import Params
from attnkern.triton.hopper.intrinsics import opaque
from attnkern.triton.hopper.mma import WARPGROUP_ROWS, scale_rows
from attnkern.triton.hopper.store import rows_from, store_part


@gluon.jit
def write_tile(params: Params, tile: Tile, acc: gl.tuple, row_max: gl.tensor, partial_sums: gl.tensor) -> None:
    by_row: gl.constexpr = row_max.type.layout
    row_sum = gl.convert_layout(gl.sum(partial_sums, 1), by_row, assert_trivial=True)
    factor, lse = finish(row_max, row_sum, params.scoring, tile, tile.head // params.group)
    factor *= gain_of(params.dropout)
    queries, row = tile.sequence.queries, tile.row
    if params.late_addresses:
        row = opaque(row)
    rows, inside = rows_from(queries, row, by_row)
    first_row = first_statistic(queries, tile.head, params.out.heads, params.out.seq)
    if params.lse is not None:
        gl.store(params.lse + first_row + rows, lse, inside)
    if params.stats is not None:
        store_stats(params.stats + 2 * (first_row + rows), inside, row_max, row_sum, params.scoring, tile)
    for part in gl.static_range(len(acc)):
        result = scale_rows(acc[part], factor)
        result = in_order(result) if params.is_fp8 else result
        store_part(params.out, queries, tile.head, row, part * acc[0].shape[1], result, params.is_fp8)


@gluon.jit
def in_order(part: gl.tensor) -> gl.tensor:
    """Puts the columns of a result back in their places, which leaves a thread four in a row."""
    COLUMNS: gl.constexpr = part.shape[1]
    return part.reshape([WARPGROUP_ROWS, COLUMNS // 16, 2, 8]).permute((0, 1, 3, 2)).reshape([WARPGROUP_ROWS, COLUMNS])
