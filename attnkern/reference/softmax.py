"""The online softmax, which both passes use to take a weighted mean over the keys."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.reference.tile import QueryTile


class Softmax(NamedTuple):
    """Each field is `[batch, heads, rows, 1]`. Their sum, the lse, would lose `total` beside a huge `top`."""

    top: Tensor  # the largest logit; -inf in a row that has none
    total: Tensor  # the sum of exp(logit - top); 1 in a row that has none

    def weights(self, logits: Tensor) -> Tensor:
        """In place."""
        return logits.sub_(_finite(self.top)).exp_().div_(self.total)

    def stats(self) -> Tensor:
        return torch.cat((self.top, self.total.masked_fill(self.top == -math.inf, 0)), 3)


def sink_logits(tile: QueryTile) -> Tensor:
    """For each row; -inf where there is no sink. Never +inf, which could not be subtracted from itself."""
    logits = tile.q.new_full((*tile.q.shape[:3], 1), -math.inf)
    if tile.problem.sinks is not None:
        logits.copy_(tile.problem.sinks[:, None, None]).clamp_(max=torch.finfo(tile.dtype).max)
    return logits


def weighted_mean(
    tile: QueryTile, weighted_sum: Callable[[Tensor, slice], Tensor], width: int
) -> tuple[Tensor, Softmax]:
    """`weighted_sum(weights, keys)` gives `[batch, heads, rows, width]`, and may overwrite the weights."""
    # The sink is the first logit that every row meets. With none, its weight vanishes at the first key.
    top = sink_logits(tile)
    total = torch.ones_like(top)
    accumulated = top.new_zeros((*top.shape[:3], width))
    for keys in tile.key_tiles():
        logits = tile.to_logits(tile.scores(keys), keys)
        old_top, top = top, torch.maximum(top, logits.amax(3, keepdim=True))
        finite_top = _finite(top)
        weights, decay = logits.sub_(finite_top).exp_(), (old_top - finite_top).exp_()
        total.mul_(decay).add_(weights.sum(3, keepdim=True))
        if (factors := tile.dropout_factors(keys)) is not None:
            weights.mul_(factors)
        accumulated.mul_(decay).add_(weighted_sum(weights, keys))
    total.masked_fill_(total == 0, 1)
    return accumulated.div_(total), Softmax(top, total)


def _finite(top: Tensor) -> Tensor:
    return top.masked_fill(top == -math.inf, 0)
