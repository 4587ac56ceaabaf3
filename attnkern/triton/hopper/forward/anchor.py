"""Conditional rescaling: the row max may lag, so that most blocks need no shuffles and no rescale.

Weights may be taken against any score of their row, if they do not overflow. So a row keeps its anchor until a score
leads it by `_SLACK`, and a warp skips the rescale if none of its rows has such a score. Rows decide alone, so a row's
bits do not depend on its neighbours.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.common.softmax import LOG2_E, Exponent, update_row_max
from attnkern.triton.hopper.intrinsics import any_above
from attnkern.triton.hopper.mma import WARPGROUP_ROWS

# In powers of two. float16 holds such weights.
_SLACK = gl.constexpr(14.0)
# Of an exponent. From here on its rounding is coarse, and the backward pass needs the largest weight to be 1.
_LARGEST_LAGGING = gl.constexpr(2.0**16)


class Anchor(NamedTuple):
    exponent: Exponent
    limit: gl.tensor  # the largest score that leaves it where it is


@gluon.jit
def no_anchor(like: gl.tensor) -> Anchor:
    return Anchor(Exponent(gl.full_like(like, 1.0), gl.full_like(like, 0.0)), gl.full_like(like, float("-inf")))


@gluon.jit
def lane_maxima(scores: gl.tensor) -> gl.tensor:
    """`[rows, 4]`: of each lane's own columns."""
    return gl.max(gl.max(scores.reshape([WARPGROUP_ROWS, scores.shape[1] // 8, 4, 2]), 1), 2)


@gluon.jit
def must_rise(anchor: Anchor, maxima: gl.tensor) -> gl.tensor:
    """Whether any row of this warp must, given its `lane_maxima`."""
    limits = gl.convert_layout(anchor.limit, gl.SliceLayout(1, maxima.type.layout), assert_trivial=True)
    return any_above(maxima, limits[:, None])


@gluon.jit
def rise(anchor: Anchor, row_max: gl.tensor, maxima: gl.tensor, unit: gl.tensor) -> tuple[Anchor, gl.tensor, gl.tensor]:
    """Also returns the new `row_max`, and the factor that rescales earlier weights."""
    largest = gl.convert_layout(gl.max(maxima, 1), row_max.type.layout, assert_trivial=True)
    largest = gl.where(largest > anchor.limit, largest, row_max)
    row_max, exponent, rescale = update_row_max(largest[:, None], row_max, unit, 0)
    slack = gl.where(gl.abs(exponent.offset) < _LARGEST_LAGGING, _SLACK / LOG2_E / unit, 0.0)
    return Anchor(exponent, row_max + slack), row_max, rescale
