"""The rounding term of each gradient: the error that any flash backward pass may make.

With weights P and dS = P * (dP - delta), such a pass

- recomputes P from float32 scores and float32 statistics, with a tanh good to 11 bits if the inputs have 16;
- takes delta = rowsum(dO * O) - d_lse from the rounded output;
- rounds P and dS to the dtype before dV = P'dO, dQ = dS K and dK = dS'Q;
- may round each query head's part of dK and dV before it sums them.

So an error does not shrink where terms cancel: dq is 0 with one key, and its error is not. A size here is that of the
terms, and the error allowed is `unit` times the size.

The gradient of a tensor that a mod reads is a sum of dS, each times a factor that only autograd knows. Its size is
what autograd returns for random dS of the size of their errors.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_FLOAT32 = torch.finfo(torch.float32)
# The largest of so many normal draws is rarely below half a deviation, and the unit has room for that.
_DRAWS = 8


class Step(NamedTuple):
    """Some rows of the forward pass, as `[batch, heads, seq, dim]` with a copy of k and v for each query head."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor  # -inf where there are none
    hidden: Tensor  # broadcasts to the weights
    tanh: Tensor | None
    weights: Tensor  # before dropout
    dropout: Tensor | None  # what multiplies each weight
    out: Tensor
    lse: Tensor
    d_out: Tensor
    d_lse: Tensor | None
    logits: Tensor
    slopes: Tensor | None  # of a score mod, without their signs
    captured: Sequence[Tensor]  # the leaves from which the logits were computed, besides q and k


class _Sum:
    """The size of a sum of products. Their errors may add up like a random walk, or all be alike."""

    def __init__(self, like: Tensor, *shape: int) -> None:
        self._squares, self._alike, self._exact = like.new_zeros((3, *shape), dtype=torch.float64)

    def add(self, place: tuple[slice, ...], sizes: Tensor, factors: Tensor, exact: Tensor) -> None:
        self._squares[place] += sizes.square() @ factors.square()
        self._alike[place] += sizes @ factors
        self._exact[place] += exact

    def size(self) -> Tensor:
        """The largest along the last axis, which is kept."""
        return self._squares.sqrt().maximum(self._alike.abs()).maximum(self._exact.abs()).amax(-1, keepdim=True)


class Rounding:
    """Gathers the sizes of dq, dk, dv and d_sinks from the steps of a float64 pass."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scale: float, softcap: float | None
    ) -> None:
        (batch, seq_q, heads, dim), (_, seq_k, kv_heads, dim_v) = q.shape, v.shape
        self._dtype, self._scale, self._softcap, self._group = q.dtype, abs(scale), softcap, heads // kv_heads
        self._sink_eps = 0.0 if sinks is None else torch.finfo(sinks.dtype).eps
        self._tanh_eps = 2**-11 if q.dtype.itemsize == 2 else 4 * _FLOAT32.eps
        # Roundings in float32: a few for exp and the scale, and a random walk along each sum.
        steps = 16 + math.sqrt(dim) + math.sqrt(seq_k) + math.sqrt(seq_q * self._group)
        # P or dS is rounded to the dtype once, and so is the gradient.
        self.unit = 2 * torch.finfo(q.dtype).eps + steps * _FLOAT32.eps
        self._dq = _Sum(q, batch, heads, seq_q, dim)
        self._dk = _Sum(q, batch, heads, seq_k, dim)
        self._dv = _Sum(q, batch, heads, seq_k, dim_v)
        self._d_sinks = _Sum(q, heads, 1, dim_v)
        self._generator = torch.Generator(q.device).manual_seed(0)
        self._draws: dict[int, Tensor] = {}  # for each captured tensor

    def underflow(self, dtype: torch.dtype) -> float:
        """The size below which a number of this dtype, or one that came from a float32 exp, loses precision."""
        return max(torch.finfo(dtype).tiny, _FLOAT32.tiny / _FLOAT32.eps)

    @torch.no_grad()
    def add(self, step: Step, gradients: Sequence[Tensor], some: slice, rows: slice) -> None:
        dq, dk, dv, d_sinks = gradients
        growth = self._growth(step)
        d_weights = step.d_out @ step.v.mT
        if step.dropout is not None:
            d_weights *= step.dropout
        delta, delta_size = self._delta(step, d_weights)
        weights = step.weights * growth
        floor = ~step.hidden * weights.new_tensor(self.underflow(self._dtype))

        d_scores = d_weights.sub_(delta).abs_().add_(delta_size).mul_(weights)
        if step.captured:
            self._draw(step, d_scores.maximum(floor), weights * delta_size)
        if step.slopes is not None:
            d_scores *= step.slopes + 2 * self._tanh_eps / self.unit
        if step.tanh is not None:
            d_scores *= 1 + 2 * self._tanh_eps / self.unit - step.tanh.square()
        # The scale may be applied before dS is rounded, or after.
        d_scores = d_scores.mul_(self._scale).maximum(floor * max(1, self._scale))
        kept = (weights if step.dropout is None else weights * step.dropout).maximum(floor)
        most = growth.amax(2, keepdim=True)
        self._dq.add((some, slice(None), rows), d_scores, step.k, dq * growth)
        self._dk.add((some,), d_scores.mT, step.q, dk * most)
        self._dv.add((some,), kept.mT, step.d_out, dv * most)

        sink_weights = (step.sinks[:, None] - step.lse).exp().nan_to_num(nan=0)[..., None]
        terms = (sink_weights * growth * (delta.abs() + delta_size)).transpose(0, 1).flatten(1)[:, None]
        # Rows with equal outputs make equal errors, which add up as far as their d_out agree.
        directions = step.d_out / _norm(step.d_out).clamp(min=_FLOAT32.tiny) * math.sqrt(step.d_out.shape[3])
        directions = directions.masked_fill(_norm(step.d_out) == 0, 1).transpose(0, 1).flatten(1, 2)
        self._d_sinks.add((slice(None),), terms, directions, d_sinks[:, None, None])

    def _draw(self, step: Step, of_each_pair: Tensor, shared_by_a_row: Tensor) -> None:
        def normal(like: Tensor) -> Tensor:
            return torch.randn(like.shape, generator=self._generator, device=like.device, dtype=like.dtype)

        for draw in range(_DRAWS):
            errors = of_each_pair * normal(of_each_pair) + shared_by_a_row * normal(step.lse[..., None])
            sums = torch.autograd.grad(step.logits, step.captured, errors, retain_graph=True, materialize_grads=True)
            for index, part in enumerate(sums):
                self._draws.setdefault(index, part.new_zeros(_DRAWS, *part.shape))[draw] += part

    def captured_sizes(self) -> list[Tensor]:
        return [draws.abs().amax(0) for draws in self._draws.values()]

    def _growth(self, step: Step) -> Tensor:
        """How many units the relative error of a row's weights is. It is the absolute error of their logarithms."""
        scores = self._scale * _norm(step.q) * _norm(step.k).amax(2, keepdim=True)
        if step.slopes is not None:
            scores = scores * step.slopes.amax(3, keepdim=True).clamp(min=1)
        error = 4 * _FLOAT32.eps * (scores + step.lse[..., None].abs().nan_to_num(posinf=0))
        if self._softcap is not None:
            error += self._tanh_eps * scores.clamp(max=self._softcap) + 2 * _FLOAT32.eps * self._softcap
        return 1 + error / self.unit

    def _delta(self, step: Step, d_weights: Tensor) -> tuple[Tensor, Tensor]:
        """delta, and the size of the error that all of a row's dP - delta share."""
        terms = step.d_out * step.out
        delta = terms.sum(3, keepdim=True)
        # The forward pass rounds the output, and the weights that made it.
        size = delta.abs().maximum(_norm(terms)).maximum(_norm(step.weights * d_weights))
        # dP and delta are float32 sums of the same products in different orders.
        products = _norm(step.d_out) * _norm(step.v).amax(2, keepdim=True)
        size += 4 * _FLOAT32.eps / self.unit * products
        return delta if step.d_lse is None else delta - step.d_lse[..., None], size

    def sizes(self, exact: Sequence[Tensor | None]) -> list[Tensor]:
        """One for each gradient in `exact`, to which it broadcasts."""
        dk, dv = (total.size().unflatten(1, (-1, self._group)).norm(dim=2) for total in (self._dk, self._dv))
        sizes = []
        for size, gradient in zip((self._dq.size(), dk, dv), exact, strict=False):
            assert gradient is not None
            sizes.append(size.transpose(1, 2).maximum(gradient.abs().amax(3, keepdim=True)))
        if (d_sinks := exact[3]) is not None:
            sizes.append(self._d_sinks.size().flatten() + self._sink_eps / self.unit * d_sinks.abs())
        return sizes


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dim=3, keepdim=True)
