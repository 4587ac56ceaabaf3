"""From dot products to logits: scale, soft cap and ALiBi."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.device.masking import relative
from attnkern.triton.device.sequences import Sequence


class Scoring(NamedTuple):
    """A logit is `unit * adjust(dot product)`. None switches a step off when the kernel is compiled.

    The softmax multiplies by `unit` for free, so a plain positive scale goes there and `adjust` is empty.
    """

    unit: tl.tensor
    scale: tl.tensor | None
    softcap: tl.tensor | None
    slopes: tl.tensor | None  # pointer
    slope_batch_stride: tl.tensor | None
    slope_head_stride: tl.tensor | None
    sinks: tl.tensor | None  # pointer
    sink_stride: tl.tensor | None
    fast_tanh: tl.constexpr


@triton.jit
def load_slope(scoring: Scoring, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    slope = 0.0
    if scoring.slopes is not None:
        row = scoring.slopes + sequence.number.to(tl.int64) * scoring.slope_batch_stride
        # Tokens outside the packed sequences have no row of slopes.
        has_pairs = (sequence.queries.length > 0) & (sequence.keys.length > 0)
        slope = tl.load(row + tl.cast(head, tl.int64) * scoring.slope_head_stride, has_pairs, other=0.0).to(tl.float32)
    return slope


@triton.jit
def adjust(
    scores: tl.tensor, scoring: Scoring, slope: tl.tensor, diagonal: tl.tensor, down: tl.tensor, across: tl.tensor
) -> tl.tensor:
    return add_alibi(scale_and_cap(scores, scoring), scoring, slope, diagonal, down, across)


@triton.jit
def scale_and_cap(scores: tl.tensor, scoring: Scoring) -> tl.tensor:
    if scoring.softcap is not None:
        scores = scoring.softcap * _tanh(scores * (scoring.scale / scoring.softcap), scoring.fast_tanh)
    elif scoring.scale is not None:
        scores *= scoring.scale
    return scores


@triton.jit
def add_alibi(
    scores: tl.tensor, scoring: Scoring, slope: tl.tensor, diagonal: tl.tensor, down: tl.tensor, across: tl.tensor
) -> tl.tensor:
    """`diagonal` is the position of the tile's first query minus the index of its first key."""
    if scoring.slopes is not None:
        column, own_column = relative(across, down + diagonal)
        scores -= slope * tl.abs(column.to(tl.float32) - own_column.to(tl.float32))
    return scores


@triton.jit
def _tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:
        # One instruction, good to 11 bits: as much as a 16-bit score would keep.
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # The closed form cancels near zero, where the series takes over.
        near = tl.clamp(x, -0.25, 0.25)
        square = near * near
        series = near + near * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        falling = tl.exp(-2 * tl.abs(x))
        y = tl.where(x == near, series, tl.where(x < 0, falling - 1, 1 - falling) / (1 + falling))
    return y
