"""Packed sequences as one long one, in which each query sees its own range of keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.flex.blocks import Ranges
from attnkern.problem import Problem
from attnkern.spans import Spans, locate, spans_of


class Places(NamedTuple):
    """Each is int32 `[seq_q]`: where the query is in its sequence, and where that sequence's keys start."""

    sequence: Tensor
    row: Tensor
    first_key: Tensor


class Documents(NamedTuple):
    spans: Spans
    ranges: Ranges
    sequence: Tensor  # [seq_q]: that of each query, or the nearest if it is outside them all
    shift: Tensor  # [seq_q]: query `i` sits at `i + shift[i]` among the packed keys
    broken: Tensor  # [seq_q]: whether the query is in a broken sequence

    @classmethod
    def of(cls, problem: Problem) -> "Documents":
        spans = spans_of(problem)
        queries = torch.arange(problem.seq_q, device=problem.q.device)
        end_q, end_k = spans.start_q + spans.length_q, spans.start_k + spans.length_k
        sequence, inside = locate(queries, spans.start_q, end_q)
        first_key, end_key, shift = spans.start_k[sequence], end_k[sequence], (end_k - end_q)[sequence]
        position = queries + shift
        start = first_key if problem.left is None else (position - problem.left).clamp(first_key, end_key)
        stop = end_key if problem.right is None else (position + (problem.right + 1)).clamp(first_key, end_key)
        # A query outside every sequence gets an empty range, at the end that keeps the ranges in order.
        nowhere = torch.where(queries < spans.start_q[0], first_key, end_key)
        start, stop = (torch.where(inside, end, nowhere).int() for end in (start, stop))
        return cls(spans, Ranges(start, stop, problem.seq_k), sequence, shift.int(), inside & spans.broken[sequence])

    def diagonals(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest that each query sees."""
        start, stop, _ = self.ranges
        queries = torch.arange(start.shape[0], dtype=torch.int32, device=start.device)
        return start - queries, stop - queries - 1

    def places(self) -> Places:
        row = torch.arange(self.sequence.shape[0], device=self.sequence.device) - self.spans.start_q[self.sequence]
        return Places(self.sequence.int(), row.int(), self.spans.start_k[self.sequence].int())
