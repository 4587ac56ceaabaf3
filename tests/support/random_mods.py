"""Mods composed at random from small parts. A seed always gives the same program."""

import operator
import random
from dataclasses import dataclass

import torch

from tests.support.mods import Mods


@dataclass(frozen=True)
class Composed:
    seed: int

    @property
    def __name__(self):
        return f"composed{self.seed}"

    def __call__(self, extent):
        composer = _Composer(random.Random(self.seed), extent)
        mask, score = composer.mask(depth=2), composer.score(steps=3)
        return Mods({"mask_mod": mask, "score_mod": score}, composer.tensors)


class _Composer:
    def __init__(self, draws, extent):
        self._draws, self._extent, self.tensors = draws, extent, {}

    def mask(self, depth):
        if depth == 0:
            return self._comparison()
        first, second = self.mask(depth - 1), self.mask(self._draws.randrange(depth))
        join = self._draws.choice([operator.and_, operator.or_, operator.xor, lambda x, y: x | ~y, torch.eq])
        return lambda *pair: join(first(*pair), second(*pair))

    def score(self, steps):
        if steps == 0:
            return lambda score, *pair: score
        inner, outer = self.score(steps - 1), self._draws.choice([self._curve, self._term, self._factor, self._fork])()
        return lambda score, *pair: outer(inner(score, *pair), *pair)

    def _comparison(self):
        size = self._draws.choice([3, 16, 50, 64, 129, 200])
        kind = self._draws.randrange(7)
        if kind == 0:
            ids = self._keep(self._extent.document_ids())
            return lambda b, h, q, k: ids[b, q] == ids[b, k]
        if kind == 1:
            ends = self._keep(self._extent.integers(0, self._extent.seq_k + 1, self._extent.heads).long())
            return lambda b, h, q, k: k < ends[h]
        return [
            lambda b, h, q, k: q + size >= k,
            lambda b, h, q, k: (q - k).abs() <= size,
            lambda b, h, q, k: q // size == k // size,
            # Both of these round down, also below zero.
            lambda b, h, q, k: (q - k) // size % 3 != 1,
            lambda b, h, q, k: ((k >> 5) + h + b) & 1 == 0,
        ][kind - 2]

    def _curve(self):
        """Each has a continuous slope, so that rounding a score cannot change its gradient by much."""
        curve = self._draws.choice(
            [
                lambda x: 4 * torch.tanh(x / 3),
                lambda x: x * torch.sigmoid(x),
                lambda x: torch.sqrt(1 + x * x) - x / 2,
                lambda x: torch.log(2 + x**2),
                lambda x: x / (1 + x.abs()) * 3,
                lambda x: x + torch.sin(x) / 2,
                lambda x: 2 * torch.erf(x / 2) - torch.exp(-x * x),
            ]
        )
        return lambda score, *pair: curve(score)

    def _term(self):
        value = self._value()
        return lambda score, *pair: score + value(*pair)

    def _factor(self):
        value = self._value()
        return lambda score, *pair: score * (1 + torch.tanh(value(*pair)) / 2)

    def _fork(self):
        condition, curve, term = self._comparison(), self._curve(), self._term()
        return lambda score, *pair: torch.where(condition(*pair), curve(score, *pair), term(score, *pair))

    def _value(self):
        """Of about unit size, and independent of the score."""
        extent = self._extent
        shape, index = self._draws.choice(
            [
                (None, None),
                ((), lambda b, h, q, k: ()),
                ((extent.heads,), lambda b, h, q, k: h),
                ((extent.sequences, extent.positions), lambda b, h, q, k: (b, k)),
                ((extent.positions,), lambda b, h, q, k: -1 - q),
                ((extent.heads, 9), lambda b, h, q, k: (h, (q - k) % 9)),
                ((7, 5), lambda b, h, q, k: (q % 7, k // 3 % 5)),
            ]
        )
        if shape is None:
            return lambda b, h, q, k: (k - q) / 100 * torch.exp2(-h.float())
        tensor = self._keep(extent.normal(*shape).requires_grad_(self._draws.random() < 0.7))
        return lambda *pair: tensor[index(*pair)]

    def _keep(self, tensor):
        self.tensors[f"captured{len(self.tensors)}"] = tensor
        return tensor
