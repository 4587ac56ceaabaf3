"""Which keys `key_indices` gives each query, whatever its entries hold.

An entry counts from the start of the query's sequence, and is padding if the sequence has no such key. The kernels must
judge alike, in `triton/portable/key_indices/gather.py` and `triton/hopper/wide/key_indices.py`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.problem import Problem
from attnkern.semantics.offsets import exceeds_mods, locate, may_read, requests_of, spans_of


class Queries(NamedTuple):
    """Each field is `[batch * seq_q]`. A token that is invalid, or outside every sequence, has no keys."""

    sequence: Tensor
    row: Tensor  # from the start of the sequence
    position: Tensor  # among its keys
    start_k: Tensor  # the row of packed keys at which the sequence starts, and otherwise 0
    first_key: Tensor
    end_key: Tensor
    invalid: Tensor


def queries_of(problem: Problem) -> Queries:
    """The Problem is not empty."""
    token = torch.arange(problem.batch * problem.seq_q, device=problem.q.device)
    zeros = token.new_zeros(problem.sequences)
    start_k, first_key = zeros, zeros
    if problem.is_cached:
        start_q, length_q, _, first_key, end_key, fits = requests_of(problem)
        invalid = ~fits | exceeds_mods(problem, length_q, end_key)
    elif problem.is_packed:
        start_q, length_q, start_k, end_key, invalid = spans_of(problem)
    else:
        length_q, end_key, invalid = zeros + problem.seq_q, zeros + problem.seq_k, zeros.bool()
    if not problem.is_packed:
        start_q = torch.arange(problem.batch, device=token.device) * problem.seq_q
    sequence, inside = locate(token, start_q, start_q + length_q)
    row, invalid = token - start_q[sequence], inside & invalid[sequence]
    position, end_key = row + (end_key - length_q)[sequence], end_key[sequence] * (inside & ~invalid)
    return Queries(sequence, row, position, start_k[sequence], first_key[sequence], end_key, invalid)


def check_distinct(problem: Problem) -> None:
    """Does nothing where it would have to wait for a GPU unasked. A repeated key then counts twice."""
    if (indices := problem.key_indices) is None or problem.is_empty or not may_read(indices):
        return
    ordered = (indices[:, :, :1] if indices.stride(2) == 0 else indices).sort().values
    keys, end = ordered[..., 1:], queries_of(problem).end_key.view(problem.batch, problem.seq_q, 1, 1)
    if (repeated := (keys == ordered[..., :-1]) & (keys >= 0) & (keys < end)).any():
        place = tuple(repeated.nonzero()[0].tolist())
        row = place[1:3] if problem.is_packed else place[:3]
        raise ValueError(f"key_indices repeats {keys[place]} in row {row}; expected each key at most once")
