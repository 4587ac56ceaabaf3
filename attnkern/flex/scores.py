"""Score mods. They capture tensors rather than numbers, so a new value compiles nothing."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnkern.flex.masks import of_query

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def scaled(scale: Tensor) -> ScoreMod:
    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score * scale

    return score_mod


def softcap(cap: Tensor) -> ScoreMod:
    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    return score_mod


def alibi(slopes: Tensor, shift: Tensor) -> ScoreMod:
    """`slopes` is `[heads]`, `[batch, heads]` or `[batch, heads, seq_q]`.

    Query `i` sits at `i + shift` among the keys, and `shift` is a scalar or `[seq_q]`.
    """

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        slope = slopes[h] if slopes.ndim == 1 else slopes[b, h] if slopes.ndim == 2 else slopes[b, h, q_idx]
        return score - slope * torch.abs(q_idx + of_query(shift, q_idx) - kv_idx)

    return score_mod


def chain(mods: Sequence[ScoreMod]) -> ScoreMod:
    """Applies `mods` in order."""

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        for mod in mods:
            score = mod(score, b, h, q_idx, kv_idx)
        return score

    return score_mod
