"""With `invariant=True`, the sum of a tile's chunks so far. A consumer has no registers for its weighted values.

They wait in shared memory, or where that is full in global memory, in the order in which the threads hold them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.common.chunks import row_sum_of
from attnkern.triton.common.softmax import split_factors
from attnkern.triton.hopper.forward.params import Params
from attnkern.triton.hopper.intrinsics import opaque
from attnkern.triton.hopper.mma import WARPGROUP_ROWS, by_row, scale_rows


class Total(NamedTuple):
    is_kept: gl.tensor  # If not, the rest means nothing
    row_max: gl.tensor
    row_sum: gl.tensor


@gluon.jit
def allocate_totals(values: gl.tuple, CONSUMERS: gl.constexpr) -> gl.tuple:
    """A buffer for each part of V."""
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return [
        gl.allocate_shared_memory(gl.float32, [CONSUMERS, WARPGROUP_ROWS * part.shape[-1]], layout) for part in values
    ]


@gluon.jit
def chunk_sum(sums: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(row_sum_of(sums), like.type.layout, assert_trivial=True)


@gluon.jit
def add_chunk(
    params: Params, total: Total, acc: gl.tuple, row_max: gl.tensor, row_sum: gl.tensor, INDEX: gl.constexpr
) -> tuple[gl.tuple, gl.tensor, gl.tensor]:
    """As `softmax.add_split`."""
    if total.is_kept:
        row_max, rescale, weight = split_factors(total.row_max, row_max, params.scoring.unit)
        row_sum = gl.fma(total.row_sum, rescale, row_sum * weight)
        added: gl.tuple = ()
        for part in gl.static_range(len(acc)):
            kept = _load(params, acc, part, INDEX)
            added += (gl.fma(kept, by_row(rescale, kept), scale_rows(acc[part], weight)),)
        acc = added
    return acc, row_max, row_sum


@gluon.jit
def keep(params: Params, acc: gl.tuple, INDEX: gl.constexpr) -> None:
    for part in gl.static_range(len(acc)):
        if params.spills_totals:
            gl.store(_addresses(params, acc, part, INDEX), _by_thread(acc[part]))
        else:
            params.totals[part].index(INDEX).store(_by_thread(acc[part]))


@gluon.jit
def _load(params: Params, acc: gl.tuple, PART: gl.constexpr, INDEX: gl.constexpr) -> gl.tensor:
    if params.spills_totals:
        flat = gl.load(_addresses(params, acc, PART, INDEX))
    else:
        flat = params.totals[PART].index(INDEX).load(_by_thread(acc[PART]).type.layout)
    COLUMNS: gl.constexpr = acc[PART].shape[1]
    matrix = flat.reshape([COLUMNS // 8, 4, 8, 4, 2, 2]).permute((1, 4, 2, 0, 3, 5)).reshape([WARPGROUP_ROWS, COLUMNS])
    return gl.convert_layout(matrix, acc[PART].type.layout, assert_trivial=True)


@gluon.jit
def _by_thread(part: gl.tensor) -> gl.tensor:
    """A row is (warp, half, quad) and a column is (eighth, lane, pair). A thread holds whole halves and pairs."""
    return part.reshape([4, 2, 8, part.shape[1] // 8, 4, 2]).permute((3, 0, 2, 4, 1, 5)).reshape([part.numel])


@gluon.jit
def _addresses(params: Params, acc: gl.tuple, PART: gl.constexpr, INDEX: gl.constexpr) -> gl.tensor:
    """Every part has the room of the first."""
    flat = _by_thread(acc[PART])
    place = (opaque(gl.program_id(0)) * params.consumers + INDEX) * len(acc) + PART
    return params.totals + place * acc[0].numel + gl.arange(0, flat.shape[0], flat.type.layout)
