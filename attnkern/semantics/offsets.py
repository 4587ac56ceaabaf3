"""Where each packed sequence, or each request of a cache, lies, whatever its offsets, length and pages hold.

Nothing here waits for a GPU unasked. The kernels must judge alike, in `triton/common/sequences.py` and `paged_kv.py`.
"""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern import _torch
from attnkern.problem import CHECK_VARIABLE, Problem


class Spans(NamedTuple):
    """Each field is `[sequences]`. The int64 spans are in order, inside their tensor, and do not overlap."""

    start_q: Tensor
    length_q: Tensor
    start_k: Tensor
    length_k: Tensor
    invalid: Tensor  # whether any of the sequence's four offsets was repaired, or a mod's tensor is too short for it

    def invalid_queries(self, seq_q: int) -> Tensor:
        """`[seq_q]`: whether each belongs to an invalid sequence."""
        return self._invalid_tokens(seq_q, self.start_q, self.length_q)

    def invalid_keys(self, seq_k: int) -> Tensor:
        return self._invalid_tokens(seq_k, self.start_k, self.length_k)

    def _invalid_tokens(self, tokens: int, starts: Tensor, lengths: Tensor) -> Tensor:
        sequence, inside = locate(torch.arange(tokens, device=starts.device), starts, starts + lengths)
        return inside & self.invalid[sequence]


def spans_of(problem: Problem) -> Spans:
    assert problem.cu_seqlens_q is not None and problem.cu_seqlens_k is not None
    start_q, length_q, invalid_q = repaired(problem.cu_seqlens_q, problem.seq_q)
    start_k, length_k, invalid_k = repaired(problem.cu_seqlens_k, problem.seq_k)
    invalid = invalid_q | invalid_k
    if problem.mods is not None:
        invalid |= exceeds_mods(problem, length_q, length_k)
    return Spans(start_q, length_q, start_k, length_k, invalid)


def covered_lengths(problem: Problem) -> tuple[int, int]:
    """The most queries and keys of a sequence for which no mod would index past the end of a tensor."""
    most = {"row": problem.seq_q, "q_idx": max(problem.seq_q, problem.seq_k), "kv_idx": problem.seq_k}
    if (mods := problem.mods) is not None:
        for shape, axis, name in mods.direct_indices():
            if name in most and shape[axis] != 1:
                most[name] = min(most[name], shape[axis])
        if (grid := mods.grid) is not None:
            most[grid.query_input] = min(most[grid.query_input], grid.kinds.shape[2] * grid.rows)
            most["kv_idx"] = min(most["kv_idx"], grid.kinds.shape[3] * grid.keys)
    if problem.is_cached:
        return most["row"], min(most["q_idx"], most["kv_idx"])
    return min(most["row"], most["q_idx"]), most["kv_idx"]


def exceeds_mods(problem: Problem, queries: Tensor, keys: Tensor) -> Tensor:
    most_queries, most_keys = covered_lengths(problem)
    return ((queries > most_queries) & (keys > 0)) | ((keys > most_keys) & (queries > 0))


def index_ends(problem: Problem) -> dict[str, int]:
    """One more than the largest value of each input of a mod, where that is known without waiting for a GPU."""
    ends = {"b": problem.sequences, "h": problem.heads}
    if problem.cache_seqlens is not None and may_read(problem.cache_seqlens):
        requests = requests_of(problem)
        return ends | dict.fromkeys(("q_idx", "kv_idx"), int((requests.end_key * (requests.length_q > 0)).max()))
    if problem.cu_seqlens_k is not None and may_read(problem.cu_seqlens_k):
        spans = spans_of(problem)
        is_busy = (spans.length_q > 0) & (spans.length_k > 0)
        return ends | {"q_idx": int((spans.length_q * is_busy).max()), "kv_idx": int((spans.length_k * is_busy).max())}
    return ends if problem.is_packed or problem.is_cached else ends | {"q_idx": problem.seq_q, "kv_idx": problem.seq_k}


def locate(tokens: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's sequence, or the nearest, and whether it lies inside it."""
    sequence = torch.searchsorted(ends, tokens, right=True).clamp_(max=ends.shape[0] - 1)
    return sequence, (tokens >= starts[0]) & (tokens < ends[-1])


def repaired(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence's start and length, and whether either of its offsets had to be moved."""
    rising = torch.cummax(offsets.long().clamp(0, tokens), 0).values
    moved = rising != offsets
    return rising[:-1], rising.diff(), moved[:-1] | moved[1:]


class Requests(NamedTuple):
    """Each field is `[requests]`. Positions are int64, and count from the start of the request."""

    start_q: Tensor  # its first row in packed queries, and otherwise 0
    length_q: Tensor
    new: Tensor  # how many of its last keys this call writes
    first_key: Tensor  # the first that any of its queries sees
    end_key: Tensor
    fits: Tensor  # whether its offsets and padding are valid, and its length with the new keys lies within the cache

    def bad_pages(self, problem: Problem) -> Tensor:
        """`[requests, max_pages]`: the entries that a query needs and that name no page. The rest may be anything."""
        assert problem.page_table is not None
        pages, page_size = problem.k.shape[:2]
        starts = torch.arange(problem.page_table.shape[1], device=self.fits.device) * page_size
        seen = torch.maximum(starts, self.first_key[:, None]) < torch.minimum(starts + page_size, self.end_key[:, None])
        return seen & ((problem.page_table < 0) | (problem.page_table >= pages))


def requests_of(problem: Problem) -> Requests:
    """A request that does not fit has no keys."""
    assert problem.cache_seqlens is not None
    cached = problem.cache_seqlens.long()
    if problem.cu_seqlens_q is None:
        start_q, length_q, new = (torch.full_like(cached, count) for count in (0, problem.seq_q, problem.seq_new))
        moved = torch.zeros_like(cached, dtype=torch.bool)
    else:
        start_q, length_q, moved = repaired(problem.cu_seqlens_q, problem.seq_q)
        new = length_q if problem.seq_new else torch.zeros_like(cached)
    fits = ~moved & (cached >= 0) & (cached <= problem.seq_k - new)
    if problem.cache_leftpad is not None:
        fits &= problem.cache_leftpad >= 0
    end = torch.where(fits, cached + new, 0)
    first_seen = torch.zeros_like(end) if problem.left is None else end - length_q - problem.left
    if problem.cache_leftpad is not None:
        first_seen = torch.maximum(first_seen, torch.minimum(problem.cache_leftpad, end))
    first_seen = torch.where(length_q > 0, first_seen, end)
    return Requests(start_q, length_q, new, first_seen.clamp_(min=0), end, fits)


def can_read(tensor: Tensor) -> bool:
    """Whether its values can be read without waiting for a device."""
    return tensor.is_cpu and not _torch.is_fake(tensor)


def may_read(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return (tensor.is_cpu or os.environ.get(CHECK_VARIABLE) == "1") and has_values(tensor)


def has_values(tensor: Tensor) -> bool:
    """Whether they can be read at all, if need be by waiting for a GPU."""
    if torch.compiler.is_compiling():
        return False
    if _torch.is_under_make_fx() or _torch.is_under_transform():
        return False
    capturing = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (capturing or tensor.is_meta or _torch.is_fake(tensor))
