"""Chooses which packed sequences are padded to one length and run together."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern._torch import is_fake
from attnkern.problem import Problem
from attnkern.reference.parts import cut
from attnkern.spans import Spans

# Where lengths can be read, a sequence is padded by fewer tokens than this.
_LENGTH_STEP = 32


class Batch(NamedTuple):
    sequences: Tensor  # their indices
    seq_q: int
    seq_k: int


def can_read(tensor: Tensor) -> bool:
    """Whether its values can be read without waiting for a device."""
    return tensor.is_cpu and not is_fake(tensor)


def plan(problem: Problem, spans: Spans) -> tuple[Spans, list[Batch]]:
    """The spans with any more that are found broken, and batches that cover every sequence with work to do."""
    if can_read(spans.broken):
        alike = list(_of_similar_lengths(spans, 1 if _runs_alone(problem) else _LENGTH_STEP))
    else:
        too_long = (spans.length_q > problem.max_seqlen_q) | (spans.length_k > problem.max_seqlen_k)
        spans = spans._replace(broken=spans.broken | too_long)
        everything = torch.arange(problem.sequences, device=problem.q.device)
        alike = [Batch(everything, problem.max_seqlen_q, problem.max_seqlen_k)]
    return spans, [piece for batch in alike if batch.seq_q and batch.seq_k for piece in _bounded(batch, problem)]


def has_work(spans: Spans) -> Tensor:
    return (spans.length_q > 0) & (spans.length_k > 0) & ~spans.broken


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
    return (batch._replace(sequences=batch.sequences[some]) for some in cut(0, len(batch.sequences), fitting))
