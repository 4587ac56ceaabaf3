"""The mods of one tile of scores, `[batch, heads, rows, keys]`, and their part in its derivatives."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnkern.mods.ir.derivative import load_gradients, with_slope
from attnkern.mods.ir.program import evaluate, inside
from attnkern.mods.ir.traced import FULL, PARTIAL, ScoreMod, TracedMods
from attnkern.mods.trace import opaque
from attnkern.semantics.offsets import can_read

_INDICES = ("b", "h", "q_idx", "kv_idx")
# A table up to this size may get millions of terms an element, which float32 would round away.
_SMALL_TABLE = 1 << 20


class TileMods:
    """`place` holds every input of a Program but the score, with four axes each."""

    def __init__(self, mods: TracedMods, place: dict[str, Tensor]) -> None:
        self.mods, self.place = mods, place
        self._indices = [place[name] for name in _INDICES]
        self._score_mod = None if mods.opaque is None else mods.opaque.score_mod

    def hidden(self) -> Tensor:
        mods = self.mods
        # The rows that pad a packed sequence have no index, so a mod may give them anything.
        is_query = self.place["row"] >= 0
        seen = torch.ones_like(is_query) if mods.mask is None else evaluate(mods.mask, mods.tensors, self.place)[0]
        if mods.opaque is not None and mods.opaque.mask_mod is not None:
            seen = seen & opaque.mapped(mods.opaque.mask_mod, *self._indices)
        if (grid := mods.grid) is not None:
            b, h, _, kv_idx = self._indices
            block = (b, h, self.place[grid.query_input] // grid.rows, kv_idx // grid.keys)
            kind = grid.kinds[inside(block, grid.kinds.shape)]
            seen = (kind == FULL) | ((kind == PARTIAL) & seen)
        return ~(seen & is_query)

    def changed(self, scores: Tensor) -> Tensor:
        scores = self._after_program(scores)
        return scores if self._score_mod is None else opaque.mapped(self._score_mod, scores, *self._indices)

    def pull_back(self, scores: Tensor, d_logits: Tensor, is_unseen: Tensor, sums: Sequence[Tensor]) -> Tensor:
        """The gradient of the scores that `changed` was given. Adds to `sums`, which are those of `new_sums`."""
        mods, inputs = self.mods, {**self.place, "score": scores}
        d_logits = d_logits.masked_fill(is_unseen, 0)
        if self._score_mod is not None:
            d_logits = self._through_callable(self._after_program(scores), d_logits, is_unseen, sums)
        if mods.score is None:
            return d_logits
        if mods.wanted:
            program, shares = load_gradients(mods.score, mods.wanted)
            results = evaluate(program, mods.tensors, inputs)
            for slot, factor, indices in shares:
                terms = (d_logits * results[factor]).masked_fill_(is_unseen, 0)
                _add_at(sums[mods.wanted.index(slot)], [results[index] for index in indices], terms)
        return (d_logits * evaluate(with_slope(mods.score), mods.tensors, inputs)[1]).masked_fill_(is_unseen, 0)

    def push_forward(self, scores: Tensor, t_scores: Tensor, t_captured: Sequence[Tensor]) -> Tensor:
        """The tangent of `changed(scores)`, given those of the scores and of the `wanted` tensors."""
        mods, inputs = self.mods, {**self.place, "score": scores}
        if mods.score is None:
            return t_scores
        t_logits = t_scores * evaluate(with_slope(mods.score), mods.tensors, inputs)[1]
        program, shares = load_gradients(mods.score, mods.wanted)
        results = evaluate(program, mods.tensors, inputs) if shares else ()
        for slot, factor, indices in shares:
            tangent = t_captured[mods.wanted.index(slot)]
            t_logits += results[factor] * tangent[inside([results[index] for index in indices], tangent.shape)]
        return t_logits

    def _after_program(self, scores: Tensor) -> Tensor:
        if self.mods.score is None:
            return scores
        return evaluate(self.mods.score, self.mods.tensors, {**self.place, "score": scores})[0].expand_as(scores)

    def _through_callable(self, scores: Tensor, d_logits: Tensor, is_unseen: Tensor, sums: Sequence[Tensor]) -> Tensor:
        assert self._score_mod is not None and self.mods.opaque is not None
        learned = self.mods.opaque.learned
        d_scores, *d_learned = _gradients(self._score_mod, [scores, *self._indices], learned, d_logits)
        if learned and not (can_read(scores) and all(gradient.isfinite().all() for gradient in d_learned)):
            # A gradient of 0 would not stop the NaN of a hidden pair, so each repeats a pair that is seen.
            seen = is_unseen.flatten().byte().argmin(0, keepdim=True)
            inputs = [torch.where(is_unseen, x.expand_as(scores).flatten()[seen], x) for x in (scores, *self._indices)]
            _, *d_learned = _gradients(self._score_mod, inputs, learned, d_logits)
            d_learned = [gradient.masked_fill(is_unseen.all(), 0) for gradient in d_learned]
        for total, gradient in zip(sums[len(self.mods.wanted) :], d_learned, strict=True):
            total += gradient
        return d_scores.masked_fill(is_unseen, 0)


def differentiated(mods: TracedMods | None) -> list[Tensor]:
    """The tensors whose gradients are `Gradients.captured`."""
    if mods is None:
        return []
    return [*(mods.tensors[slot] for slot in mods.wanted), *(() if mods.opaque is None else mods.opaque.learned)]


def new_sums(mods: TracedMods | None) -> list[Tensor]:
    def zeros(x: Tensor) -> Tensor:
        is_double = x.dtype == torch.float64 or ((x.is_cpu or x.is_cuda) and x.numel() <= _SMALL_TABLE)
        return x.new_zeros(x.shape, dtype=torch.float64 if is_double else torch.float32)

    return [zeros(tensor) for tensor in differentiated(mods)]


def _add_at(total: Tensor, indices: list[Tensor], terms: Tensor) -> None:
    offset = torch.zeros((1,) * terms.ndim, dtype=torch.int64, device=terms.device)
    for index, stride in zip(inside(indices, total.shape), total.stride(), strict=True):
        offset = offset + index.long() * stride
    terms = terms.to(torch.promote_types(terms.dtype, total.dtype)).sum_to_size(offset.shape).to(total.dtype)
    # On its device each of these adds in a fixed order, and the other does not.
    if total.is_cpu:
        total.view(-1).index_add_(0, offset.flatten(), terms.flatten())
    else:
        total.view(-1).index_put_((offset.flatten(),), terms.flatten(), accumulate=True)


def _gradients(score_mod: ScoreMod, inputs: list[Tensor], learned: Sequence[Tensor], d_logits: Tensor) -> list[Tensor]:
    """Of the scores, and of each learned tensor. Stand-ins keep autograd out of the graph that made those."""
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in (inputs[0], *learned)]
        watched = opaque.Watch(learned, leaves[1:]).around(score_mod)
        logits = opaque.mapped(watched, leaves[0], *inputs[1:]).to(d_logits.dtype).expand_as(d_logits)
        if not logits.requires_grad:
            return [torch.zeros_like(leaf) for leaf in leaves]
        # A tensor that is handed straight to an autograd.Function gets no stand-in.
        found = torch.autograd.grad(logits, [*leaves, *learned], d_logits, materialize_grads=True)
    return [found[0], *(a + b for a, b in zip(found[1 : len(leaves)], found[len(leaves) :], strict=True))]
