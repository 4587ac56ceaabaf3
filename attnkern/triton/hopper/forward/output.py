"""Writes a consumer's rows of the output and the lse straight from registers, which takes no shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.device.schedule import Tile
from attnkern.triton.device.softmax import finish
from attnkern.triton.hopper.forward.work import Work
from attnkern.triton.hopper.products import WARPGROUP_ROWS, scale_rows
from attnkern.triton.hopper.versions import not_hoisted


@gluon.jit
def write_tile(work: Work, tile: Tile, acc: gl.tuple, top: gl.tensor, lane_totals: gl.tensor) -> None:
    by_row: gl.constexpr = top.type.layout
    total = gl.convert_layout(gl.sum(lane_totals, 1), by_row, assert_trivial=True)
    factor, lse = finish(top, total, work.scoring, tile.head)
    rows, inside = _rows(work, tile, by_row)
    gl.store(work.lse + (tile.batch * work.schedule.heads + tile.head) * work.band.seq_q + rows, lse, inside)
    for part in gl.static_range(len(acc)):
        _write_part(work, tile, scale_rows(acc[part], factor), part * acc[0].shape[1])


@gluon.jit
def _write_part(work: Work, tile: Tile, part: gl.tensor, FIRST_COLUMN: gl.constexpr) -> None:
    layout: gl.constexpr = _store_layout(part.shape[1])
    rows, inside = _rows(work, tile, gl.SliceLayout(1, layout))
    columns = FIRST_COLUMN + gl.arange(0, part.shape[1], gl.SliceLayout(0, layout))
    row_numbers = (tile.batch * work.band.seq_q + rows) * work.schedule.heads + tile.head
    addresses = (work.out + row_numbers.to(gl.int64) * work.dim_v)[:, None] + columns[None, :]
    values = gl.convert_layout(part.to(work.out.dtype.element_ty), layout)
    gl.store(addresses, values, inside[:, None] & (columns < work.dim_v)[None, :])


@gluon.jit
def _rows(work: Work, tile: Tile, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    rows = not_hoisted(tile.row) + gl.arange(0, WARPGROUP_ROWS, LAYOUT)
    return rows, (rows >= 0) & (rows < work.band.seq_q)


@gluon.constexpr_function
def _store_layout(columns: int) -> gl.DistributedLinearLayout:
    """A product's layout after one swap between neighbouring lanes, so that a store fills whole 32-byte sectors."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0], *([0, 1 << bit] for bit in range(4, columns.bit_length() - 1))],
        lane_bases=[[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, columns],
    )
