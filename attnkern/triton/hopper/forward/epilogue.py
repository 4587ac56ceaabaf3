"""Writes a consumer's rows of the output and the lse."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.common.dropout import gain_of
from attnkern.triton.common.sequences import Tile, first_statistic
from attnkern.triton.common.softmax import finish, store_stats
from attnkern.triton.hopper.forward.params import Work
from attnkern.triton.hopper.intrinsics import opaque
from attnkern.triton.hopper.mma import WARPGROUP_ROWS, scale_rows
from attnkern.triton.hopper.store import rows_from, store_part


@gluon.jit
def write_tile(work: Work, tile: Tile, acc: gl.tuple, top: gl.tensor, lane_totals: gl.tensor) -> None:
    by_row: gl.constexpr = top.type.layout
    total = gl.convert_layout(gl.sum(lane_totals, 1), by_row, assert_trivial=True)
    factor, lse = finish(top, total, work.scoring, tile, tile.head // work.group)
    factor *= gain_of(work.dropout)
    queries, row = tile.sequence.queries, tile.row
    if work.late_addresses:
        row = opaque(row)
    rows, inside = rows_from(queries, row, by_row)
    first_row = first_statistic(queries, tile.head, work.out.heads, work.out.seq)
    if work.lse is not None:
        gl.store(work.lse + first_row + rows, lse, inside)
    if work.stats is not None:
        store_stats(work.stats + 2 * (first_row + rows), inside, top, total, work.scoring, tile)
    for part in gl.static_range(len(acc)):
        result = scale_rows(acc[part], factor)
        result = in_order(result) if work.is_fp8 else result
        store_part(work.out, queries, tile.head, row, part * acc[0].shape[1], result, work.is_fp8)


@gluon.jit
def in_order(part: gl.tensor) -> gl.tensor:
    """Puts the columns of a result back in their places, which leaves a thread four in a row."""
    COLUMNS: gl.constexpr = part.shape[1]
    return part.reshape([WARPGROUP_ROWS, COLUMNS // 16, 2, 8]).permute((0, 1, 3, 2)).reshape([WARPGROUP_ROWS, COLUMNS])
