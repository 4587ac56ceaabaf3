"""The online softmax. Per row it keeps `row_max`, the largest score so far, and `row_sum`, the sum of the weights."""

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
def update_row_max(
    scores: tl.tensor, row_max: tl.tensor, unit: tl.tensor, BOOST: tl.constexpr
) -> tuple[tl.tensor, Exponent, tl.tensor]:
    """The `row_max` after one more block, how to weigh that block, and the factor that rescales earlier weights."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    anchor = tl.where(new_max == float("-inf"), 0.0, new_max)
    rate, has_fraction = _rate(anchor, unit)
    offset = anchor * -rate
    if BOOST:
        # Beside a huge logit it could round up, and overflow fp8. Leaving it out is within the rounding of that lse.
        offset += tl.where(has_fraction, BOOST, 0.0)
    return new_max, Exponent(rate, offset), tl.exp2((row_max - anchor) * rate)


@triton.jit
def rescale_to(new_max: tl.tensor, row_max: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """The factor for weights that were taken against `row_max`."""
    anchor = tl.where(new_max == float("-inf"), 0.0, new_max)
    return tl.exp2((row_max - anchor) * _rate(anchor, unit)[0])


@triton.jit
def no_keys(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """The row max, row sum and weighted values of rows that have seen none."""
    return tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def add_split(so_far: tl.tuple, split: tl.tuple, unit: tl.tensor) -> tl.tuple:
    """Its rounding is explicit, so that all kernels get the same bits from it."""
    row_max, rescale, weight = split_factors(so_far[0], split[0], unit)
    row_sum = tl.fma(so_far[1], rescale, split[1] * weight)
    return row_max, row_sum, tl.fma(so_far[2], rescale[:, None], split[2] * weight[:, None])


@triton.jit
def split_factors(one_max: tl.tensor, other_max: tl.tensor, unit: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The row max of two splits together, and the factor for each."""
    row_max = tl.maximum(one_max, other_max)
    return row_max, rescale_to(row_max, one_max, unit), rescale_to(row_max, other_max, unit)


@triton.jit
def weigh(scores: tl.tensor, exponent: Exponent) -> tl.tensor:
    return tl.exp2(tl.fma(scores, exponent.rate[:, None], exponent.offset[:, None]))


@triton.jit
def finish(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    scoring: Scoring,
    tile: Tile,
    kv_head: tl.tensor,
    v_descale: "tl.tensor | None" = None,
) -> tuple[tl.tensor, tl.tensor]:
    """The factor that turns the weighted sum of values into the output, and the natural log-sum-exp."""
    descale = load_descale(scoring, tile.sequence, kv_head)
    row_max *= unit_of(scoring, descale)
    row_sum *= 2.0**-scoring.boost
    kept = 1.0
    if scoring.sinks is not None:
        sink = _load_sink(scoring, tile)
        lead = tl.where(row_sum == 0, float("inf"), sink - row_max)
        kept = tl.exp(-tl.maximum(lead, 0.0, tl.PropagateNan.ALL))
        row_sum = row_sum * kept + tl.exp(tl.minimum(lead, 0.0))
        row_max = tl.maximum(row_max, sink)
    # A row that saw no key has summed no value, and its maximum is still -inf.
    row_sum = tl.where(row_sum == 0, 1.0, row_sum) * tile.sequence.poison
    row_sum *= tl.where(descale >= 0, 1.0, float("nan"))  # `unit_of` cannot carry a sign
    if v_descale is None:
        v_descale = load_value_descale(scoring, tile.sequence, kv_head)
    gain = v_descale * 2.0**-scoring.boost
    return kept / row_sum * gain, row_max + tl.log(row_sum)


@triton.jit
def store_stats(
    stats: tl.tensor, inside: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, scoring: Scoring, tile: Tile
) -> None:
    """`stats` points to each row's pair, as `semantics/stats.py` defines it. Not for fp8."""
    rate, _ = _rate(row_max, scoring.unit)
    # Every weight in the row sum carries the rounding error of its offset, which the backward pass does not repeat.
    saved_sum = row_sum * tl.exp2(-tl.fma(row_max, rate, row_max * -rate))
    if scoring.sinks is not None:
        saved_sum += tl.exp(_load_sink(scoring, tile) - row_max * scoring.unit)
    saved_sum = tl.where(row_sum == 0, 0.0, saved_sum) * tile.sequence.poison
    low, high = row_max.to(tl.uint32, bitcast=True).to(tl.uint64), saved_sum.to(tl.uint32, bitcast=True).to(tl.uint64)
    tl.store(stats.to(tl.pointer_type(tl.uint64)), low | (high << 32), inside)


@triton.jit
def max_score(row_max: tl.tensor, row_sum: tl.tensor, scoring: Scoring, tile: Tile, kv_head: tl.tensor) -> tl.tensor:
    """The largest logit among a row's keys. A maximum passes over NaN, so the sum must tell of one."""
    descale = load_descale(scoring, tile.sequence, kv_head)
    unit = unit_of(scoring, descale) * tile.sequence.poison * tl.where(descale >= 0, 1.0, float("nan"))
    return tl.where((row_sum >= 0) | (row_max == float("inf")), row_max * unit, float("nan"))


@triton.jit
def _load_sink(scoring: Scoring, tile: Tile) -> tl.tensor:
    return tl.load(scoring.sinks + tile.head.to(tl.int64) * scoring.sink_stride).to(tl.float32)


@triton.jit
def _rate(row_max: tl.tensor, unit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From scores to powers of two, and whether the largest of those has a fraction."""
    # One fma per score leaves the rounding error of `row_max * rate` in the exponent, and huge logits would overflow.
    # A power of two multiplies exactly. From 2**23 up a logit has no fraction left, so the swap loses nothing.
    rate = unit * LOG2_E
    has_fraction = tl.abs(row_max * rate) < 2.0**23
    return tl.where(has_fraction, rate, _nearest_power_of_two(rate)), has_fraction


@triton.jit
def _nearest_power_of_two(x: tl.tensor) -> tl.tensor:
    return ((x.to(tl.int32, bitcast=True) + 0x00400000) & 0x7F800000).to(tl.float32, bitcast=True)
