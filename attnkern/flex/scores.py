"""Factories of score mods. A number is compiled into the kernel; a tensor is its argument, whatever it holds."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnkern.flex.masks import of_query

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def noop() -> ScoreMod:
    """Leaves every score as it is."""

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score

    return score_mod


def rel() -> ScoreMod:
    """Adds how far the key lies behind the query."""

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + (q_idx - kv_idx)

    return score_mod


def head_bias(step: float | Tensor = 2.0) -> ScoreMod:
    """Adds `step` times the head's index. That moves the lse and the share of a sink, but no other weight."""

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + step * h

    return score_mod


def scaled(scale: float | Tensor) -> ScoreMod:
    """Multiplies every score by `scale`."""

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score * scale

    return score_mod


def softcap(cap: float | Tensor) -> ScoreMod:
    """Squeezes the scores between `-cap` and `cap`."""
    if not isinstance(cap, Tensor) and not 0 < cap < math.inf:
        raise ValueError(f"cap is {cap}; expected a positive, finite number")

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    return score_mod


def alibi(slopes: Tensor, shift: Tensor | None = None) -> ScoreMod:
    """Takes off the distance times a slope. `slopes` is `[heads]`, `[batch, heads]` or `[batch, heads, seq_q]`.

    Query `i` sits at `i + shift` among the keys, and `shift` is a scalar or `[seq_q]`.
    """
    if not isinstance(slopes, Tensor):
        raise TypeError(f"slopes is {slopes!r}; expected a tensor, such as that of alibi_slopes(heads)")
    if not 1 <= slopes.ndim <= 3:
        raise ValueError(f"slopes has shape {tuple(slopes.shape)}; expected one to three axes")

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        slope = slopes[h] if slopes.ndim == 1 else slopes[b, h] if slopes.ndim == 2 else slopes[b, h, q_idx]
        position = q_idx if shift is None else q_idx + of_query(shift, q_idx)
        return score - slope * torch.abs(position - kv_idx)

    return score_mod


def alibi_slopes(heads: int, device: torch.device | str | None = None) -> Tensor:
    """Head `h` gets `2 ** (-8 * (h + 1) / heads)`."""
    if heads < 1:
        raise ValueError(f"heads is {heads}; expected at least 1")
    return torch.exp2(torch.arange(1, heads + 1, dtype=torch.float32, device=device) * (-8 / heads))


def chain(mods: Sequence[ScoreMod]) -> ScoreMod:
    """Applies `mods` in order."""

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        for mod in mods:
            score = mod(score, b, h, q_idx, kv_idx)
        return score

    return score_mod
