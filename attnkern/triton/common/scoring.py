"""From dot products to logits: scale, soft cap, ALiBi and the descales of fp8."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.mask import relative
from attnkern.triton.common.sequences import Sequence

# Below this, `unit * log2(e)` could leave the normal numbers of float32.
LEAST_UNIT = tl.constexpr(1e-30)


class PerHead(NamedTuple):
    """A `[sequences, heads]` tensor with any strides."""

    base: tl.tensor
    sequence_stride: tl.tensor
    head_stride: tl.tensor


class Scoring(NamedTuple):
    """A logit is `unit * adjust(dot product)`. None switches a step off when the kernel is compiled.

    The softmax multiplies by `unit` for free, so a plain positive scale goes there and `adjust` is empty.
    """

    unit: tl.tensor
    scale: tl.tensor | None
    softcap: tl.tensor | None
    slopes: PerHead | None
    sinks: tl.tensor | None  # pointer
    sink_stride: tl.tensor | None
    q_descale: PerHead | None
    k_descale: PerHead | None
    v_descale: PerHead | None
    # These come last. Triton 3.6 forgets a stride of 1 in a tuple inside a tuple, unless a constant follows it.
    fast_tanh: tl.constexpr
    boost: tl.constexpr  # Weights are `2 ** boost` times too large, so that fewer of them underflow in fp8


@triton.jit
def load_slope(scoring: Scoring, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    return load_per_head(scoring.slopes, sequence, head, 0.0)


@triton.jit
def load_descale(scoring: Scoring, sequence: Sequence, kv_head: tl.tensor) -> tl.tensor:
    """Of the dot products."""
    q_descale = load_per_head(scoring.q_descale, sequence, kv_head, 1.0)
    return q_descale * load_per_head(scoring.k_descale, sequence, kv_head, 1.0)


@triton.jit
def load_value_descale(scoring: Scoring, sequence: Sequence, kv_head: tl.tensor) -> tl.tensor:
    return load_per_head(scoring.v_descale, sequence, kv_head, 1.0)


@triton.jit
def load_per_head(table: "PerHead | None", sequence: Sequence, head: tl.tensor, DEFAULT: tl.constexpr) -> tl.tensor:
    value = DEFAULT
    if table is not None:
        row = table.base + sequence.number.to(tl.int64) * table.sequence_stride
        # Tokens outside the packed sequences have no row.
        has_pairs = (sequence.queries.length > 0) & (sequence.keys.length > 0)
        value = tl.load(row + tl.cast(head, tl.int64) * table.head_stride, has_pairs, other=DEFAULT).to(tl.float32)
    return value


@triton.jit
def unit_of(scoring: Scoring, descale: tl.tensor) -> tl.tensor:
    """The descale goes wherever the scale does. A unit of 0 would turn masked scores into NaN."""
    unit = scoring.unit
    if scoring.scale is None and (scoring.q_descale is not None or scoring.k_descale is not None):
        unit = tl.maximum(unit * descale, LEAST_UNIT)
    return unit


@triton.jit
def adjust(
    scores: tl.tensor,
    scoring: Scoring,
    descale: tl.tensor,
    slope: tl.tensor,
    diagonal: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
) -> tl.tensor:
    return add_alibi(scale_and_cap(scores, scoring, descale), scoring, slope, diagonal, down, across)


@triton.jit
def scale_and_cap(scores: tl.tensor, scoring: Scoring, descale: tl.tensor = 1.0) -> tl.tensor:
    if scoring.softcap is not None:
        scores = scoring.softcap * tanh(scores * (scoring.scale * descale / scoring.softcap), scoring.fast_tanh)
    elif scoring.scale is not None:
        scores *= scoring.scale * descale
    return scores


@triton.jit
def through_cap(tangents: tl.tensor, capped: tl.tensor, scoring: Scoring) -> tl.tensor:
    """Times the soft cap's derivative, which is 0 where `capped` has been masked."""
    if scoring.softcap is not None:
        fraction = capped * (1 / scoring.softcap)
        tangents *= tl.maximum(1 - fraction * fraction, 0.0)
    return tangents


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
def tanh(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    if FAST:
        # One instruction, good to 11 bits: as much as a 16-bit score would keep.
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # The closed form cancels near zero, where the series takes over.
        # Triton cannot compile this clamp for float64, which a mod may use.
        near = tl.clamp(x, -0.25, 0.25) if x.dtype.is_fp32() else tl.minimum(tl.maximum(x, -0.25), 0.25)
        square = near * near
        series = near + near * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        falling = tl.exp(-2 * tl.abs(x))
        y = tl.where(x == near, series, tl.where(x < 0, falling - 1, 1 - falling) / (1 + falling))
    return y
