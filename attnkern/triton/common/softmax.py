"""The online softmax. Per row it keeps `top`, the largest score so far, and `total`, the sum of the weights."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.scoring import Scoring, load_descale, load_value_descale, unit_of
from attnkern.triton.common.sequences import Tile

LOG2_E = tl.constexpr(1.4426950408889634)


class Exponent(NamedTuple):
    """Per row: a score weighs `2 ** (score * rate + offset)`."""

    rate: tl.tensor
    offset: tl.tensor


@triton.jit
def raise_top(
    scores: tl.tensor, top: tl.tensor, unit: tl.tensor, BOOST: tl.constexpr
) -> tuple[tl.tensor, Exponent, tl.tensor]:
    """The `top` after one more block, how to weigh that block, and the factor by which earlier weights decay."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    anchor = tl.where(new_top == float("-inf"), 0.0, new_top)
    rate, has_fraction = _rate(anchor, unit)
    offset = anchor * -rate
    if BOOST:
        # Beside a huge logit it could round up, and overflow fp8. Leaving it out is within the rounding of that lse.
        offset += tl.where(has_fraction, BOOST, 0.0)
    return new_top, Exponent(rate, offset), tl.exp2((top - anchor) * rate)


@triton.jit
def weigh(scores: tl.tensor, exponent: Exponent) -> tl.tensor:
    return tl.exp2(tl.fma(scores, exponent.rate[:, None], exponent.offset[:, None]))


@triton.jit
def finish(
    top: tl.tensor,
    total: tl.tensor,
    scoring: Scoring,
    tile: Tile,
    kv_head: tl.tensor,
    v_descale: "tl.tensor | None" = None,
) -> tuple[tl.tensor, tl.tensor]:
    """The factor that turns the weighted sum of values into the output, and the natural log-sum-exp."""
    descale = load_descale(scoring, tile.sequence, kv_head)
    top *= unit_of(scoring, descale)
    total *= 2.0**-scoring.boost
    kept = 1.0
    if scoring.sinks is not None:
        sink = _load_sink(scoring, tile)
        lead = tl.where(total == 0, float("inf"), sink - top)
        kept = tl.exp(-tl.maximum(lead, 0.0, tl.PropagateNan.ALL))
        total = total * kept + tl.exp(tl.minimum(lead, 0.0))
        top = tl.maximum(top, sink)
    # A row that saw no key has summed no value, and its top is still -inf.
    total = tl.where(total == 0, 1.0, total) * tile.sequence.poison
    total *= tl.where(descale >= 0, 1.0, float("nan"))  # `unit_of` cannot carry a sign
    if v_descale is None:
        v_descale = load_value_descale(scoring, tile.sequence, kv_head)
    gain = v_descale * 2.0**-scoring.boost
    return kept / total * gain, top + tl.log(total)


@triton.jit
def store_stats(
    stats: tl.tensor, inside: tl.tensor, top: tl.tensor, total: tl.tensor, scoring: Scoring, tile: Tile
) -> None:
    """`stats` points to each row's pair, as `semantics/stats.py` defines it. Not for fp8."""
    rate, _ = _rate(top, scoring.unit)
    # Every weight in the total carries the rounding error of its offset, which the backward pass does not repeat.
    row_sum = total * tl.exp2(-tl.fma(top, rate, top * -rate))
    if scoring.sinks is not None:
        row_sum += tl.exp(_load_sink(scoring, tile) - top * scoring.unit)
    row_sum = tl.where(total == 0, 0.0, row_sum) * tile.sequence.poison
    low, high = top.to(tl.uint32, bitcast=True).to(tl.uint64), row_sum.to(tl.uint32, bitcast=True).to(tl.uint64)
    tl.store(stats.to(tl.pointer_type(tl.uint64)), low | (high << 32), inside)


@triton.jit
def _load_sink(scoring: Scoring, tile: Tile) -> tl.tensor:
    return tl.load(scoring.sinks + tile.head.to(tl.int64) * scoring.sink_stride).to(tl.float32)


@triton.jit
def _rate(top: tl.tensor, unit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From scores to powers of two, and whether the largest of those has a fraction."""
    # One fma per score leaves the rounding error of `top * rate` in the exponent, and huge logits would overflow.
    # A power of two multiplies exactly. From 2**23 up a logit has no fraction left, so the swap loses nothing.
    rate = unit * LOG2_E
    has_fraction = tl.abs(top * rate) < 2.0**23
    return tl.where(has_fraction, rate, _nearest_power_of_two(rate)), has_fraction


@triton.jit
def _nearest_power_of_two(x: tl.tensor) -> tl.tensor:
    return ((x.to(tl.int32, bitcast=True) + 0x00400000) & 0x7F800000).to(tl.float32, bitcast=True)
