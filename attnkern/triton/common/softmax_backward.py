"""The softmax backwards: its weights computed again from the statistics, and the gradient of its scores.

With weights P, their gradient dP = dO Vᵀ and delta = rowsum(dO ∘ O) - dLSE, the scores' gradient is P ∘ (dP - delta).
A tile may have its queries down and its keys across, or the reverse, with the band transposed to match.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.dropout import Dropout
from attnkern.triton.common.mask import Band, is_on_edge, mask_edge, position
from attnkern.triton.common.mods import KernelMods, Site, hide, modify, tile_pairs
from attnkern.triton.common.scoring import Scoring, add_alibi, scale_and_cap
from attnkern.triton.common.sequences import Tile
from attnkern.triton.common.softmax import LOG2_E

# Of the row maxima that are folded into an offset. It is then good to 4e-5, far within a weight's rounding to 16 bits.
LARGEST_FOLDED = tl.constexpr(512.0)


class Scales(NamedTuple):
    """Their product is the scale."""

    early: tl.tensor | None  # applied before dS is rounded. None is 1
    late: tl.tensor  # applied to dQ and dK, once they are summed


class RowTerms(NamedTuple):
    """Per query: a score weighs `2 ** ((score - row_max) * unit * log2(e) + offset)`.

    Each is a tensor that broadcasts, or a vector in shared memory, which is loaded just before its use.
    """

    row_max: tl.tensor
    offset: tl.tensor  # -inf for a query that has no weights or does not exist


@triton.jit
def load_row_terms(
    stats: tl.tensor, index: tl.tensor, inside: tl.tensor, unit: tl.tensor, LIMIT: tl.constexpr = 0.0
) -> RowTerms:
    """A row maximum that is small enough is folded into the offset, and `row_max` is then 0."""
    row_max, row_sum = tl.load(stats + 2 * index, inside, other=0.0), tl.load(stats + 2 * index + 1, inside, other=0.0)
    row_max = tl.where(row_sum == 0, 0.0, row_max)
    exponent = row_max * (unit * LOG2_E)
    is_folded = tl.abs(exponent) < LIMIT
    offset = -tl.log2(row_sum) - tl.where(is_folded, exponent, 0.0)
    return RowTerms(tl.where(is_folded, 0.0, row_max), tl.where(row_sum == 0, float("-inf"), offset))


@triton.jit
def delta_of(
    out: tl.tensor,
    d_out: tl.tensor,
    terms: RowTerms,
    scales: Scales,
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
        # An invalid sequence's sum is NaN, and it is left out. A loss that masks an lse of -inf still sends that NaN.
        for_sink -= tl.load(d_lse + index, inside & (terms.offset == terms.offset), other=0.0)
        delta = tl.where(has_weights, for_sink, 0.0)
    return delta if scales.early is None else delta * scales.early, for_sink


@triton.jit
def weigh_again(
    qk: tl.tensor,
    terms: RowTerms,
    scoring: Scoring,
    slope: tl.tensor,
    band: Band,
    row: tl.tensor,
    column: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    mods: "KernelMods | None",
    site: Site,
    subtracts_max: tl.tensor,
    on_edge: "tl.tensor | None" = None,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights of a tile, and their sensitivity: each weight times the derivatives of its soft cap and its mod.

    `subtracts_max` may be a constant. It is False only if every `row_max` is 0. If it is not a constant,
    `on_edge` must be given, and true wherever it is.
    """
    tile = (row, column, down, across)
    HAS_SLOPE: tl.constexpr = mods is not None and mods.has_slope
    MASKS_FIRST: tl.constexpr = mods is None and (scoring.softcap is not None or scoring.slopes is not None)
    if on_edge is None:
        on_edge = is_on_edge(band, row, column, qk.shape[0], qk.shape[1])
    capped = scale_and_cap(qk, scoring)
    if MASKS_FIRST and on_edge:
        capped = mask_edge(capped, band, *tile)
    scores = add_alibi(capped, scoring, slope, position(band, row) - column, down, across)
    if mods is not None and HAS_SLOPE:
        # The masks branch, and go first so that only one number for each pair has to outlast them.
        scores = _mask_rows(hide(scores, mods, site, *tile), band, row, down)
        if on_edge:
            scores = mask_edge(scores, band, *tile)
        is_hidden = scores == float("-inf")
        scores, mod_slope = mods.sloped(scores, tile_pairs(mods, site.sequence, site.head, *tile), mods.captured)
        scores, mod_slope = tl.where(is_hidden, float("-inf"), scores), tl.where(is_hidden, 0.0, mod_slope)
    elif mods is not None:
        scores = modify(scores, mods, site, *tile)
        scores = _mask_rows(scores, band, row, down) if mods.has_score else scores
    # Where it can, the subtraction shares the mask's branch: even one that is not taken costs a block 1 to 2%.
    SHARES_BRANCH: tl.constexpr = isinstance(subtracts_max, tl.tensor) and not (MASKS_FIRST or HAS_SLOPE)
    if not (MASKS_FIRST or HAS_SLOPE) and on_edge:
        scores = mask_edge(scores, band, *tile)
        if SHARES_BRANCH and subtracts_max:
            scores -= _in_registers(terms.row_max, across)
    if not SHARES_BRANCH and subtracts_max:
        scores -= _in_registers(terms.row_max, across)
    exponent = tl.fma(scores, scoring.unit * LOG2_E, _in_registers(terms.offset, across))
    # No weight is above 1, whatever the rounding. The mask covers the columns past the end, and this the rows.
    ceiling = tl.where(down < band.seq_q - row, 0.0, float("-inf"))
    weights = tl.exp2(tl.minimum(exponent, ceiling[:, None], tl.PropagateNan.ALL))
    sensitivity = weights
    if scoring.softcap is not None:
        tanh = capped * (1 / scoring.softcap)
        sensitivity *= tl.maximum(1 - tanh * tanh, 0.0)
    if HAS_SLOPE:
        sensitivity *= mod_slope
    return weights, sensitivity


@triton.jit
def _in_registers(term: tl.tensor, across: tl.tensor) -> tl.tensor:
    return term if isinstance(term, tl.tensor) else term.load(across.type.layout)[None, :]


@triton.jit
def _mask_rows(scores: tl.tensor, band: Band, row: tl.tensor, down: tl.tensor) -> tl.tensor:
    """Those past the end, since the ceiling would let through the NaN that a score function may give them."""
    if band.seq_q - row < scores.shape[0]:
        scores = tl.where((down < band.seq_q - row)[:, None], scores, float("-inf"))
    return scores


@triton.jit
def drop(
    weights: tl.tensor, sensitivity: tl.tensor, is_kept: tl.tensor, mods: "KernelMods | None" = None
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
    scales: Scales,
    dropout: "Dropout | None",
    mods: "KernelMods | None" = None,
    weights: "tl.tensor | None" = None,
) -> tl.tensor:
    """Times the early scale, which `delta` has already."""
    early_scale = 1.0 if scales.early is None else scales.early
    if dropout is not None and mods is not None and mods.has_slope:
        d_weights = tl.where(weights == 0, 0.0, d_weights * (dropout.gain * early_scale))
    elif dropout is not None:
        d_weights = tl.where(sensitivity > 0, d_weights * (dropout.gain * early_scale), 0.0)
        sensitivity = tl.abs(sensitivity)
    elif scales.early is not None:
        d_weights *= early_scale
    return sensitivity * (d_weights - delta)
