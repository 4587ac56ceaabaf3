"""The softmax backwards: its weights computed again from the lse, and the gradient of its scores.

With weights P, their gradient dP = dO Vᵀ and delta = rowsum(dO ∘ O) - dLSE, the scores' gradient is P ∘ (dP - delta).
A tile may have its queries down and its keys across, or the reverse, with the band transposed to match.
"""

import triton
import triton.language as tl

from attnkern.triton.device.dropout import Dropout
from attnkern.triton.device.masking import Band, mask, position
from attnkern.triton.device.mods import Mods, Site, hide, modify, tile_pairs
from attnkern.triton.device.schedule import Tile
from attnkern.triton.device.scoring import Scoring, add_alibi, scale_and_cap
from attnkern.triton.device.softmax import LOG2_E


@triton.jit
def load_offset(lse: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """A weight is `2 ** (logit * log2(e) + offset)`. It is -inf for a query that sees no key or does not exist."""
    offset = tl.load(lse + index, inside, other=float("-inf")) * -LOG2_E
    # From 2**25 up, rounding alone could wipe out the largest weight. It is rounded up instead, and then capped at 1.
    raised = offset * tl.where(offset > 0, 1 + 2.0**-21, 1 - 2.0**-21)
    return tl.where(offset == float("inf"), float("-inf"), tl.where(tl.abs(offset) < 2.0**25, offset, raised))


@triton.jit
def delta_of(
    out: tl.tensor,
    d_out: tl.tensor,
    lse: tl.tensor,
    d_lse: "tl.tensor | None",
    index: tl.tensor,
    inside: tl.tensor,
    tile: Tile,
) -> tl.tensor:
    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
    # Tokens outside the packed sequences may hold anything.
    delta = tl.where(tile.sequence.keys.length > 0, delta, 0.0)
    if d_lse is not None:
        # A loss that masks an lse of -inf still sends it NaN. A broken sequence's lse is NaN, and is left out too.
        has_weights = tl.load(lse + index, inside, other=float("-inf")) > float("-inf")
        delta -= tl.load(d_lse + index, has_weights, other=0.0)
    return delta


@triton.jit
def weigh_again(
    products: tl.tensor,
    offset: tl.tensor,
    scoring: Scoring,
    slope: tl.tensor,
    band: Band,
    row: tl.tensor,
    column: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    mods: "Mods | None" = None,
    site: "Site | None" = None,
) -> tuple[tl.tensor, tl.tensor]:
    """The weights of a tile, and their sensitivity: each weight times the derivatives of its soft cap and its mod."""
    capped = scale_and_cap(products, scoring)
    if mods is None:
        capped = mask(capped, band, row, column, down, across)
    scores = add_alibi(capped, scoring, slope, position(band, row) - column, down, across)
    if mods is not None:
        scores, mod_slope = _modify_again(scores, mods, site, band, row, column, down, across)
    exponent = tl.fma(scores, scoring.unit * LOG2_E, offset)
    # No weight is above 1, whatever the rounding. The mask covers the columns past the end, and this the rows.
    ceiling = tl.where(down < band.seq_q - row, 0.0, float("-inf"))
    weights = tl.exp2(tl.minimum(exponent, ceiling[:, None], tl.PropagateNan.ALL))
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
) -> tuple[tl.tensor, tl.tensor]:
    """The masked logits, and the slope of the score function."""
    if mods.has_slope:
        # The masks branch, and go first so that only one number for each pair has to outlast them.
        scores = _mask_all(hide(scores, mods, site, row, column, down, across), mods, band, row, column, down, across)
        pairs = tile_pairs(mods, site.sequence, site.head, row, column, down, across)
        logits, mod_slope = mods.sloped(scores, pairs, mods.captured)
        is_hidden = scores == float("-inf")
        logits, mod_slope = tl.where(is_hidden, float("-inf"), logits), tl.where(is_hidden, 0.0, mod_slope)
    else:
        logits = modify(scores, mods, site, row, column, down, across)
        logits, mod_slope = _mask_all(logits, mods, band, row, column, down, across), 1.0
    return logits, mod_slope


@triton.jit
def _mask_all(
    scores: tl.tensor, mods: Mods, band: Band, row: tl.tensor, column: tl.tensor, down: tl.tensor, across: tl.tensor
) -> tl.tensor:
    """Also the rows past the end, since a ceiling would let through the NaN that a score function may give them."""
    if mods.has_score and band.seq_q - row < scores.shape[0]:
        scores = tl.where((down < band.seq_q - row)[:, None], scores, float("-inf"))
    return mask(scores, band, row, column, down, across)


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
    dropout: "Dropout | None",
    mods: "Mods | None" = None,
    weights: "tl.tensor | None" = None,
) -> tl.tensor:
    """For the scaled scores: dQ and dK take the scale once they are summed."""
    if dropout is not None and mods is not None and mods.has_slope:
        d_weights = tl.where(weights == 0, 0.0, d_weights * dropout.gain)
    elif dropout is not None:
        d_weights = tl.where(sensitivity > 0, d_weights * dropout.gain, 0.0)
        sensitivity = tl.abs(sensitivity)
    return sensitivity * (d_weights - delta)
