"""Where each packed sequence lies, whatever its offsets hold. Nothing here waits for the device."""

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


def spans_of(problem: Problem) -> Spans:
    assert problem.cu_seqlens_q is not None and problem.cu_seqlens_k is not None
    start_q, length_q, broken_q = _repaired(problem.cu_seqlens_q, problem.seq_q)
    start_k, length_k, broken_k = _repaired(problem.cu_seqlens_k, problem.seq_k)
    return Spans(start_q, length_q, start_k, length_k, broken_q | broken_k)


def _repaired(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    rising = torch.cummax(offsets.long().clamp(0, tokens), 0).values
    moved = rising != offsets
    return rising[:-1], rising.diff(), moved[:-1] | moved[1:]
