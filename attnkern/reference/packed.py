"""Both passes over packed sequences: each batch of them is padded, run as a dense one, and copied back.

No product then mixes two sequences, so a NaN stays in its own.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.problem import Problem
from attnkern.reference import backward, batching, empty, forward
from attnkern.reference.backward import TokenGradients
from attnkern.reference.parts import Padding, indexed
from attnkern.reference.pool import movable
from attnkern.spans import Spans, spans_of


class _Slots(NamedTuple):
    """Which token each slot of a padded batch holds. Both fields are `[batch, seq]`."""

    token: Tensor  # -1 in the padding
    is_padding: Tensor

    def gather(self, packed: Tensor) -> Tensor:
        """From `[1, tokens, ...]` to `[batch, seq, ...]`, with zeros in the padding."""
        return _fill(movable(packed)[0, self.token], self.is_padding, 0).view(packed.dtype)

    def scatter(self, padded: Tensor, packed: Tensor) -> None:
        """Each token is written once. The padding lands in the spare row that `packed` must have at its end."""
        packed[0, self.token] = padded


# The slots of a batch's queries, and its padded output and lse.
BatchResult = tuple[_Slots, Tensor, Tensor]


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    spans, batches = batching.plan(problem, spans_of(problem))
    return assemble(problem, spans, (_attend(problem, spans, batch) for batch in batches))


def assemble(problem: Problem, spans: Spans, results: Iterable[BatchResult]) -> tuple[Tensor, Tensor]:
    """A query that is in none of the results sees no key, or is broken."""
    out, lse = empty.attend(problem)
    out, lse = _with_spare_row(out), _with_spare_row(lse.mT)
    for queries, dense_out, dense_lse in results:
        queries.scatter(dense_out, out)
        queries.scatter(dense_lse.mT, lse)
    broken = spans.broken_queries(problem.seq_q)[None]
    out, lse = (_fill(tensor[:, :-1], broken, math.nan) for tensor in (out, lse))
    return problem.new_out().copy_(out), problem.new_lse().copy_(lse.mT)


def differentiate(
    problem: Problem, d_out: Tensor, d_lse: Tensor | None, captured_sums: Sequence[Tensor]
) -> TokenGradients:
    spans, batches = batching.plan(problem, spans_of(problem))
    gradients = [_with_spare_row(gradient) for gradient in empty.token_gradients(problem, d_lse)]
    for batch in batches:
        dense, padding, queries, keys = _padded(problem, spans, batch)
        dense_d_lse = None if d_lse is None else queries.gather(d_lse.mT).mT
        dense_gradients = backward.differentiate(dense, queries.gather(d_out), dense_d_lse, captured_sums, padding)
        for slots, padded, packed in zip((queries, keys, keys, queries), dense_gradients, gradients, strict=True):
            slots.scatter(padded, packed)
    d_q, d_k, d_v, d_sinks = (gradient[:, :-1] for gradient in gradients)
    broken_q, broken_k = spans.broken_queries(problem.seq_q)[None], spans.broken_keys(problem.seq_k)[None]
    d_q, d_k, d_v = (
        _fill(gradient.new_empty(gradient.shape).copy_(gradient), broken, math.nan)
        for gradient, broken in ((d_q, broken_q), (d_k, broken_k), (d_v, broken_k))
    )
    # Every sequence shares the sinks, so a broken one adds nothing to them.
    return TokenGradients(d_q, d_k, d_v, _fill(d_sinks, broken_q, 0))


def padded_queries(problem: Problem, spans: Spans, batch: batching.Batch) -> tuple[Problem, Padding, _Slots]:
    """The batch as a dense Problem, but for `k` and `v`, and its slots. A sequence without work is all padding."""
    its = Spans(*(field[batch.sequences] for field in spans))
    has_work = batching.has_work(its)
    padding = Padding(batch.sequences, batch.seq_q - its.length_q * has_work, batch.seq_k - its.length_k * has_work)
    queries = _slots(its.start_q, padding.queries, batch.seq_q)
    dense = indexed(problem, batch.sequences, slice(None), slice(None))
    return dense._replace(q=queries.gather(problem.q), cu_seqlens_q=None, cu_seqlens_k=None), padding, queries


def _padded(problem: Problem, spans: Spans, batch: batching.Batch) -> tuple[Problem, Padding, _Slots, _Slots]:
    """The batch as a dense Problem, and the slots of its queries and keys."""
    dense, padding, queries = padded_queries(problem, spans, batch)
    keys = _slots(spans.start_k[batch.sequences], padding.keys, batch.seq_k)
    return dense._replace(k=keys.gather(problem.k), v=keys.gather(problem.v)), padding, queries, keys


def _attend(problem: Problem, spans: Spans, batch: batching.Batch) -> BatchResult:
    dense, padding, queries, _ = _padded(problem, spans, batch)
    return queries, *forward.attend(dense, padding)[:2]


def _slots(start: Tensor, padding: Tensor, seq: int) -> _Slots:
    index = torch.arange(seq, device=start.device) - padding[:, None]
    return _Slots((start[:, None] + index).masked_fill_(index < 0, -1), index < 0)


def _with_spare_row(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor[:, :1]], 1)


def _fill(tensor: Tensor, tokens: Tensor, value: float) -> Tensor:
    """In place. `tokens` is a mask over the first two axes."""
    return tensor.masked_fill_(tokens.view(*tokens.shape, *[1] * (tensor.ndim - 2)), value)
