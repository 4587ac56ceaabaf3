"""Which tokens of a cache each request uses, whatever its length and pages hold. Nothing here waits for the device.

The kernels judge a request in the same way, in `triton/device/cache.py`. The two must agree.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.problem import Problem
from attnkern.spans import repaired


class Requests(NamedTuple):
    """Each field is `[requests]`. Positions are int64, and count from the start of the request."""

    start_q: Tensor  # its first row in packed queries, and otherwise 0
    length_q: Tensor
    new: Tensor  # how many of its last keys this call writes
    first_key: Tensor  # the first that any of its queries sees
    end_key: Tensor
    fits: Tensor  # whether its offsets and padding are sound, and its length with the new keys lies within the cache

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
