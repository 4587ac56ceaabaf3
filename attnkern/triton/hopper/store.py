"""Writes a warpgroup's 64 rows of a result straight from registers, which takes no shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.common.sequences import Span
from attnkern.triton.hopper.intrinsics import not_hoisted
from attnkern.triton.hopper.mma import WARPGROUP_ROWS


class Target(NamedTuple):
    """A contiguous `[batch, seq, heads, dim]` tensor."""

    base: gl.tensor
    seq: gl.tensor
    heads: gl.tensor
    dim: gl.constexpr


@gluon.jit
def store_part(
    target: Target,
    span: Span,
    head: gl.tensor,
    row: gl.tensor,
    FIRST_COLUMN: gl.constexpr,
    part: gl.tensor,
    IN_FOURS: gl.constexpr = False,
) -> None:
    """IN_FOURS says that each thread holds four columns in a row already."""
    layout: gl.constexpr = _store_layout(part.shape[1], IN_FOURS)
    rows, inside = rows_from(span, row, gl.SliceLayout(1, layout))
    columns = FIRST_COLUMN + gl.arange(0, part.shape[1], gl.SliceLayout(0, layout))
    row_numbers = (span.batch * target.seq + span.start + rows) * target.heads + head
    addresses = (target.base + row_numbers.to(gl.int64) * target.dim)[:, None] + columns[None, :]
    values = gl.convert_layout(part.to(target.base.dtype.element_ty), layout)
    gl.store(addresses, values, inside[:, None] & (columns < target.dim)[None, :])


@gluon.jit
def store_rows(
    starts: gl.tensor,
    inside: gl.tensor,
    stride: gl.tensor,  # of a column
    FIRST_COLUMN: gl.constexpr,
    COLUMNS: gl.constexpr,  # that the rows have
    part: gl.tensor,
    IN_FOURS: gl.constexpr,
) -> None:
    """As `store_part`, for rows that lie anywhere."""
    # In float32, a thread's two columns fill the sectors as they are.
    IS_WIDE: gl.constexpr = starts.dtype.element_ty.primitive_bitwidth == 32 and not IN_FOURS
    layout: gl.constexpr = part.type.layout if IS_WIDE else _store_layout(part.shape[1], IN_FOURS)
    columns = (FIRST_COLUMN + gl.arange(0, part.shape[1], gl.SliceLayout(0, layout)))[None, :]
    starts = gl.convert_layout(starts, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    inside = gl.convert_layout(inside, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    values = gl.convert_layout(part.to(starts.dtype.element_ty), layout)
    gl.store(starts + columns.to(gl.int64) * stride, values, inside & (columns < COLUMNS))


@gluon.jit
def rows_from(span: Span, row: gl.tensor, LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The rows, and which of them the span has."""
    rows = not_hoisted(row) + gl.arange(0, WARPGROUP_ROWS, LAYOUT)
    return rows, (rows >= 0) & (rows < span.length)


@gluon.constexpr_function
def _store_layout(columns: int, in_fours: bool) -> gl.DistributedLinearLayout:
    """An MMA's layout after one swap between neighbouring lanes, so that a store fills whole 32-byte sectors."""
    return gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0], *([0, 1 << bit] for bit in range(4, columns.bit_length() - 1))],
        lane_bases=[*([[0, 4], [0, 8]] if in_fours else [[0, 8], [0, 4]]), [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, columns],
    )
