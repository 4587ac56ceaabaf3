"""The softmax backwards: its weights computed again from the statistics, and the gradient of its scores.

With weights P, their gradient dP = dO Vᵀ and delta = rowsum(dO ∘ O) - dLSE, the scores' gradient is P ∘ (dP - delta).
A tile may have its queries down and its keys across, or the reverse, with the band transposed to match.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton._compat import IS_INTERPRETED
from attnkern.triton.device.dropout import Dropout
from attnkern.triton.device.masking import Band, mask, position
from attnkern.triton.device.mods import Mods, Site, hide, modify, tile_pairs
from attnkern.triton.device.schedule import Tile
from attnkern.triton.device.scoring import Scoring, add_alibi, scale_and_cap


class Factors(NamedTuple):
    """From the host, since a parameter takes no register. `step * span` is `unit * log2(e)`, and both are negative."""

    step: tl.tensor  # a power of two, which multiplies exactly
    span: tl.tensor  # -256 or less, so that a weight of `2 ** span` is 0
    # Their product is the scale. The first is applied before dS is rounded, unless it is None; the second to dQ and dK.
    early_scale: tl.tensor | None
    late_scale: tl.tensor


class RowTerms(NamedTuple):
    """What the backward pass needs of each query. Either tensors that broadcast, or vectors in shared memory."""

    anchor: tl.tensor  # the row maximum, times minus the step
    offset: tl.tensor  # -log2 of the row sum. -inf for a query that has no weights or does not exist


@triton.jit
def load_row_terms(stats: tl.tensor, index: tl.tensor, inside: tl.tensor, factors: Factors) -> RowTerms:
    row_max, row_sum = tl.load(stats + 2 * index, inside, other=0.0), tl.load(stats + 2 * index + 1, inside, other=0.0)
    return RowTerms(row_max * -factors.step, tl.where(row_sum == 0, float("-inf"), -tl.log2(row_sum)))


@triton.jit
def _exponent(scores: tl.tensor, terms: RowTerms, factors: Factors, across: tl.tensor) -> tl.tensor:
    """Of each weight, in two instructions. The first subtracts the maximum, and rounds only the difference.

    It also clamps, so that no rounding of a score can raise a weight above that of the maximum.
    """
    anchor = _in_registers(terms.anchor, across)
    if IS_INTERPRETED:
        below = scores * factors.step + anchor
        below = tl.where(below > 0, tl.minimum(below, 1.0), 0.0)
    else:
        FMA: tl.constexpr = "fma.rn.sat.f32 $0, $1, $2, $3;"
        below = tl.inline_asm_elementwise(FMA, "=f,f,f,f", (scores, factors.step, anchor), tl.float32, False, 1)
    return tl.fma(below, factors.span, _in_registers(terms.offset, across))


@triton.jit
def _in_registers(term: tl.tensor, across: tl.tensor) -> tl.tensor:
    """Each is loaded just before its use: both at once would spill."""
    return term if isinstance(term, tl.tensor) else term.load(across.type.layout)[None, :]


@triton.jit
def delta_of(
    out: tl.tensor,
    d_out: tl.tensor,
    terms: RowTerms,
    factors: Factors,
    d_lse: "tl.tensor | None",
    index: tl.tensor,
    inside: tl.tensor,
    tile: Tile,
) -> tuple[tl.tensor, tl.tensor]:
    """For the scores, times the early scale, and for the sink. The first is 0 in a row without weights."""
    has_weights = (terms.offset != float("-inf")) & (tile.sequence.keys.length > 0)
    delta = tl.where(has_weights, tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1), 0.0)
    for_sink = delta
    if d_lse is not None:
        # A broken sequence's sum is NaN, and it is left out. A loss that masks an lse of -inf still sends that NaN.
        for_sink -= tl.load(d_lse + index, inside & (terms.offset == terms.offset), other=0.0)
        delta = tl.where(has_weights, for_sink, 0.0)
    return delta if factors.early_scale is None else delta * factors.early_scale, for_sink


@triton.jit
def weigh_again(
    products: tl.tensor,
    terms: RowTerms,
    factors: Factors,
    scoring: Scoring,
    slope: tl.tensor,
    band: Band,
    row: tl.tensor,
    column: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    mods: "Mods | None",
    site: "Site | None",
    MASKS_ROWS: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights of a tile, and their sensitivity: each weight times the derivatives of its soft cap and its mod.

    Keys past the end, where they run down, have weights of at most 1 unless MASKS_ROWS is set.
    """
    capped = scale_and_cap(products, scoring)
    if mods is None:
        capped = mask(capped, band, row, column, down, across, MASKS_ROWS)
    scores = add_alibi(capped, scoring, slope, position(band, row) - column, down, across)
    if mods is not None:
        scores, mod_slope = _modify_again(scores, mods, site, band, row, column, down, across, MASKS_ROWS)
    weights = tl.exp2(_exponent(scores, terms, factors, across))
    sensitivity = weights
    if scoring.softcap is not None:
        tanh = capped * (1 / scoring.softcap)
        sensitivity *= tl.maximum(1 - tanh * tanh, 0.0)
    if mods is not None and mods.has_slope:
        sensitivity *= mod_slope
    return weights, sensitivity


@triton.jit
def _modify_again(
    scores: tl.tensor,
    mods: Mods,
    site: Site,
    band: Band,
    row: tl.tensor,
    column: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    MASKS_ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The masked logits, and the slope of the score function."""
    if mods.has_slope:
        # The masks branch, and go first so that only one number for each pair has to outlast them.
        # Rows past the end are masked too, since their slope may be NaN.
        scores = mask(hide(scores, mods, site, row, column, down, across), band, row, column, down, across, True)
        pairs = tile_pairs(mods, site.sequence, site.head, row, column, down, across)
        logits, mod_slope = mods.sloped(scores, pairs, mods.captured)
        is_hidden = scores == float("-inf")
        logits, mod_slope = tl.where(is_hidden, float("-inf"), logits), tl.where(is_hidden, 0.0, mod_slope)
    else:
        logits = modify(scores, mods, site, row, column, down, across)
        logits, mod_slope = mask(logits, band, row, column, down, across, MASKS_ROWS), 1.0
    return logits, mod_slope


@triton.jit
def drop(
    weights: tl.tensor, sensitivity: tl.tensor, is_kept: tl.tensor, mods: "Mods | None" = None
) -> tuple[tl.tensor, tl.tensor]:
    """The sign of the sensitivity remembers the mask for `score_gradient`, at no cost in registers.

    A mod's slope has a sign of its own. The weights then remember it, by being 0.
    """
    weights = tl.where(is_kept, weights, 0.0)
    if mods is None or not mods.has_slope:
        sensitivity = tl.where(is_kept, sensitivity, -sensitivity)
    return weights, sensitivity


@triton.jit
def score_gradient(
    sensitivity: tl.tensor,
    d_weights: tl.tensor,
    delta: tl.tensor,
    factors: Factors,
    dropout: "Dropout | None",
    mods: "Mods | None" = None,
    weights: "tl.tensor | None" = None,
) -> tl.tensor:
    """Times the early scale, which `delta` has already."""
    early_scale = 1.0 if factors.early_scale is None else factors.early_scale
    if dropout is not None and mods is not None and mods.has_slope:
        d_weights = tl.where(weights == 0, 0.0, d_weights * (dropout.gain * early_scale))
    elif dropout is not None:
        d_weights = tl.where(sensitivity > 0, d_weights * (dropout.gain * early_scale), 0.0)
        sensitivity = tl.abs(sensitivity)
    elif factors.early_scale is not None:
        d_weights *= early_scale
    return sensitivity * (d_weights - delta)
