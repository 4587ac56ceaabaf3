"""Where each packed sequence lies, whatever its offsets hold. Nothing here waits for the device.

The kernels make the same repair of bad offsets, in `triton/device/offsets.py`. The two must agree.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.problem import Problem


class Spans(NamedTuple):
    """Each field is `[sequences]`. The int64 spans are in order, inside their tensor, and do not overlap."""

    start_q: Tensor
    length_q: Tensor
    start_k: Tensor
    length_k: Tensor
    broken: Tensor  # whether any of the sequence's four offsets was repaired

    def broken_queries(self, seq_q: int) -> Tensor:
        """`[seq_q]`: whether each belongs to a broken sequence."""
        return self._broken_tokens(seq_q, self.start_q, self.length_q)

    def broken_keys(self, seq_k: int) -> Tensor:
        return self._broken_tokens(seq_k, self.start_k, self.length_k)

    def _broken_tokens(self, tokens: int, starts: Tensor, lengths: Tensor) -> Tensor:
        sequence, inside = locate(torch.arange(tokens, device=starts.device), starts, starts + lengths)
        return inside & self.broken[sequence]


def spans_of(problem: Problem) -> Spans:
    assert problem.cu_seqlens_q is not None and problem.cu_seqlens_k is not None
    start_q, length_q, broken_q = repaired(problem.cu_seqlens_q, problem.seq_q)
    start_k, length_k, broken_k = repaired(problem.cu_seqlens_k, problem.seq_k)
    return Spans(start_q, length_q, start_k, length_k, broken_q | broken_k)


def locate(tokens: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's sequence, or the nearest, and whether it lies inside it."""
    sequence = torch.searchsorted(ends, tokens, right=True).clamp_(max=ends.shape[0] - 1)
    return sequence, (tokens >= starts[0]) & (tokens < ends[-1])


def repaired(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence's start and length, and whether either of its offsets had to be moved."""
    rising = torch.cummax(offsets.long().clamp(0, tokens), 0).values
    moved = rising != offsets
    return rising[:-1], rising.diff(), moved[:-1] | moved[1:]
