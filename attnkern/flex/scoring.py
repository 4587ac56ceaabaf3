"""The options that change scores, as one score mod and its derivative."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.flex import scores

# Takes a score mod's arguments, then the gradient of its result, and gives that of its score.
Derivative = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class Scoring(NamedTuple):
    scale: Tensor | None  # None is the default scale, which needs no score mod
    softcap: Tensor | None
    slopes: Tensor | None  # this and the shift are as in `scores.alibi`
    shift: Tensor | None


def kernel_scale(scoring: Scoring, dim: int) -> float:
    """What FlexAttention multiplies by before the score mod. It is compiled in."""
    return dim**-0.5 if scoring.scale is None else 1.0


def score_mod(scoring: Scoring) -> scores.ScoreMod:
    mods = []
    if scoring.scale is not None:
        mods.append(scores.scaled(scoring.scale))
    if scoring.softcap is not None:
        mods.append(scores.softcap(scoring.softcap))
    if scoring.slopes is not None and scoring.shift is not None:
        mods.append(scores.alibi(scoring.slopes, scoring.shift))
    return scores.chain(mods)


def derivative(scoring: Scoring) -> Derivative:
    """Written out, because autograd is switched off inside an op. ALiBi only adds, so it has no part here."""
    scale, cap = scoring.scale, scoring.softcap

    def d_score(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor, gradient: Tensor) -> Tensor:
        if cap is not None:
            tanh = torch.tanh((score if scale is None else score * scale) / cap)
            gradient = gradient * (1 - tanh * tanh)
        return gradient if scale is None else gradient * scale

    return d_score
