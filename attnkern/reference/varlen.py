"""Packed sequences and caches: those of similar lengths are padded, run as a dense batch, and copied back.

No product then mixes two sequences, so a NaN stays in its own.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern.problem import Problem, Result
from attnkern.reference import passes
from attnkern.reference.paged_kv import Pool, movable, table_of
from attnkern.reference.passes import TokenGradients
from attnkern.reference.tiles import Padding, indexed, slices
from attnkern.semantics.offsets import Spans, can_read, exceeds_mods, requests_of, spans_of

# Where lengths can be read, a sequence is padded by fewer tokens than this.
_LENGTH_STEP = 32


class Batch(NamedTuple):
    sequences: Tensor  # their indices
    seq_q: int
    seq_k: int


def plan_batches(problem: Problem, spans: Spans) -> tuple[Spans, list[Batch]]:
    """The spans with any more that are found invalid, and batches that cover every sequence with work to do."""
    if can_read(spans.invalid):
        alike = list(_of_similar_lengths(spans, 1 if _runs_alone(problem) else _LENGTH_STEP))
    else:
        too_long = (spans.length_q > problem.max_seqlen_q) | (spans.length_k > problem.max_seqlen_k)
        spans = spans._replace(invalid=spans.invalid | too_long)
        everything = torch.arange(problem.sequences, device=problem.q.device)
        alike = [Batch(everything, problem.max_seqlen_q, problem.max_seqlen_k)]
    return spans, [piece for batch in alike if batch.seq_q and batch.seq_k for piece in _bounded(batch, problem)]


def has_work(spans: Spans) -> Tensor:
    return (spans.length_q > 0) & (spans.length_k > 0) & ~spans.invalid


def _runs_alone(problem: Problem) -> bool:
    """How a product is summed depends on its shape, so that must not depend on the other requests."""
    return problem.is_cached and problem.deterministic


def _of_similar_lengths(spans: Spans, step: int) -> Iterator[Batch]:
    lengths_q, lengths_k = spans.length_q.tolist(), spans.length_k.tolist()
    buckets = defaultdict(list)
    for index in has_work(spans).nonzero().flatten().tolist():
        buckets[lengths_q[index] // step, lengths_k[index] // step].append(index)
    for members in buckets.values():
        sequences = spans.length_q.new_tensor(members)
        yield Batch(sequences, int(spans.length_q[sequences].max()), int(spans.length_k[sequences].max()))


def _bounded(batch: Batch, problem: Problem) -> Iterator[Batch]:
    """Pieces whose padded copies have no more tokens than the inputs, which keeps memory linear."""
    fitting = problem.seq_q // batch.seq_q
    if not problem.is_cached:  # a cache is not copied
        fitting = min(fitting, problem.seq_k // batch.seq_k)
    fitting = 1 if _runs_alone(problem) else max(1, fitting)
    return (batch._replace(sequences=batch.sequences[some]) for some in slices(0, len(batch.sequences), fitting))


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


# The slots of a batch's queries, and its padded result.
BatchResult = tuple[_Slots, Result]


def attend_packed(problem: Problem) -> Result:
    spans, batches = plan_batches(problem, spans_of(problem))
    return assemble(problem, spans, (_attend_batch(problem, spans, batch) for batch in batches))


def assemble(problem: Problem, spans: Spans, results: Iterable[BatchResult]) -> Result:
    """A query that is in none of the results sees no key, or is invalid."""
    whole = passes.attend_to_nothing(problem)
    targets = [_with_spare_row(tensor) for tensor in _by_token(whole)]
    for queries, dense in results:
        for source, target in zip(_by_token(dense), targets, strict=True):
            queries.scatter(source, target)
    invalid = spans.invalid_queries(problem.seq_q)[None]
    for tensor, target in zip(_by_token(whole), targets, strict=True):
        tensor.copy_(_fill(target[:, :-1], invalid, math.nan))
    return whole


def _by_token(result: Result) -> list[Tensor]:
    """Views that have the tokens on their second axis."""
    return [result.out, *(tensor.mT for tensor in (result.lse, result.max_scores) if tensor is not None)]


def differentiate_packed(
    problem: Problem, d_out: Tensor, d_lse: Tensor | None, captured_sums: Sequence[Tensor]
) -> TokenGradients:
    spans, batches = plan_batches(problem, spans_of(problem))
    gradients = [_with_spare_row(gradient) for gradient in passes.gradients_without_keys(problem, d_lse)]
    for batch in batches:
        dense, padding, queries, keys = padded(problem, spans, batch)
        dense_d_lse = None if d_lse is None else queries.gather(d_lse.mT).mT
        dense_gradients = passes.differentiate_dense(dense, queries.gather(d_out), dense_d_lse, captured_sums, padding)
        for slots, gradient, packed in zip((queries, keys, keys, queries), dense_gradients, gradients, strict=True):
            slots.scatter(gradient, packed)
    d_q, d_k, d_v, d_sinks = (gradient[:, :-1] for gradient in gradients)
    invalid_q, invalid_k = spans.invalid_queries(problem.seq_q)[None], spans.invalid_keys(problem.seq_k)[None]
    d_q, d_k, d_v = (
        _fill(gradient.new_empty(gradient.shape).copy_(gradient), invalid, math.nan)
        for gradient, invalid in ((d_q, invalid_q), (d_k, invalid_k), (d_v, invalid_k))
    )
    # Every sequence shares the sinks, so an invalid one adds nothing to them.
    return TokenGradients(d_q, d_k, d_v, _fill(d_sinks, invalid_q, 0))


def padded_queries(problem: Problem, spans: Spans, batch: Batch) -> tuple[Problem, Padding, _Slots]:
    """The batch as a dense Problem, but for `k` and `v`, and its slots. A sequence without work is all padding."""
    its = Spans(*(field[batch.sequences] for field in spans))
    is_busy = has_work(its)
    padding = Padding(batch.sequences, batch.seq_q - its.length_q * is_busy, batch.seq_k - its.length_k * is_busy)
    queries = _slots(its.start_q, padding.queries, batch.seq_q)
    dense = indexed(problem, batch.sequences, slice(None), slice(None))
    return dense._replace(q=queries.gather(problem.q), cu_seqlens_q=None, cu_seqlens_k=None), padding, queries


def padded(problem: Problem, spans: Spans, batch: Batch) -> tuple[Problem, Padding, _Slots, _Slots]:
    """The batch as a dense Problem, and the slots of its queries and keys."""
    dense, padding, queries = padded_queries(problem, spans, batch)
    keys = _slots(spans.start_k[batch.sequences], padding.keys, batch.seq_k)
    return dense._replace(k=keys.gather(problem.k), v=keys.gather(problem.v)), padding, queries, keys


def _attend_batch(problem: Problem, spans: Spans, batch: Batch) -> BatchResult:
    dense, padding, queries, _ = padded(problem, spans, batch)
    return queries, passes.attend_dense(dense, padding)


def _slots(start: Tensor, padding: Tensor, seq: int) -> _Slots:
    index = torch.arange(seq, device=start.device) - padding[:, None]
    return _Slots((start[:, None] + index).masked_fill_(index < 0, -1), index < 0)


def _with_spare_row(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor[:, :1]], 1)


def _fill(tensor: Tensor, tokens: Tensor, value: float) -> Tensor:
    """In place. `tokens` is a mask over the first two axes."""
    return tensor.masked_fill_(tokens.view(*tokens.shape, *[1] * (tensor.ndim - 2)), value)


def attend_cached(problem: Problem) -> Result:
    """The Problem may be empty: a cache without room still has requests that can be invalid."""
    if problem.q.numel() == 0 or problem.sequences == 0:
        return passes.attend_to_nothing(problem)
    if problem.qv is not None:
        q, k = torch.cat([problem.q, problem.qv], 3), torch.cat([problem.k, problem.v], 3)
        problem = problem._replace(q=q, k=k, qv=None)
    flat = _with_packed_queries(problem)
    spans = _spans(problem)
    spans, batches = (spans, []) if problem.is_empty else plan_batches(flat, spans)
    out, *by_row = assemble(flat, spans, (_attend_requests(flat, spans, batch) for batch in batches))
    rows = (problem.batch, problem.seq_q)
    unpacked: list[Any] = [
        None if x is None else problem.new_lse().copy_(x[0].unflatten(1, rows).transpose(0, 1)) for x in by_row
    ]
    # Autograd forbids a change in place to a view that an op returns.
    return Result(out[0].unflatten(0, rows).detach(), *unpacked)


def _with_packed_queries(problem: Problem) -> Problem:
    most_keys = problem.seq_k if problem.left is None else min(problem.seq_k, problem.left + problem.longest_q)
    if problem.is_packed:
        return problem._replace(max_seqlen_k=most_keys)
    return problem._replace(
        q=problem.q.flatten(0, 1)[None],
        cu_seqlens_q=_dense_offsets(problem),
        max_seqlen_q=problem.seq_q,
        max_seqlen_k=most_keys,
    )


def _spans(problem: Problem) -> Spans:
    """Unlike those of packed keys, the spans of these count from the start of each request."""
    requests = requests_of(problem)
    invalid = ~requests.fits | exceeds_mods(problem, requests.length_q, requests.end_key)
    if problem.page_table is not None:
        invalid |= requests.bad_pages(problem).any(1)
    start_q = requests.start_q if problem.is_packed else _dense_offsets(problem)[:-1]
    return Spans(start_q, requests.length_q, requests.first_key, requests.end_key - requests.first_key, invalid)


def _dense_offsets(problem: Problem) -> Tensor:
    return torch.arange(problem.batch + 1, device=problem.q.device) * problem.seq_q


def _attend_requests(problem: Problem, spans: Spans, batch: Batch) -> BatchResult:
    dense, padding, queries = padded_queries(problem, spans, batch)
    origin = spans.start_k[batch.sequences] - padding.keys
    pool = Pool(problem.k, problem.v, table_of(problem), batch.sequences, origin)
    # These give the tiles their shapes, and are never read.
    k, v = (x.new_empty(()).expand(dense.batch, batch.seq_k, *x.shape[2:]) for x in (problem.k, problem.v))
    dense = dense._replace(k=k, v=v, cache_seqlens=None, page_table=None)
    return queries, passes.attend_dense(dense, padding, pool)
