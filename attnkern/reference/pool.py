"""Where a cache keeps each token, and how a padded batch of requests reads it."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.problem import Problem


def movable(tensor: Tensor) -> Tensor:
    """A view that can be indexed, selected from and zeroed. Not every device does that to fp8, so it is bytes."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def table_of(problem: Problem) -> Tensor:
    """`[requests, max_pages]`. A contiguous cache is a pool with one page for each request."""
    if problem.page_table is not None:
        return problem.page_table
    return torch.arange(problem.sequences, device=problem.k.device)[:, None]


def places(cache: Tensor, table: Tensor, request: Tensor, position: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's page and slot, which always lie in the cache, and whether the table named that page."""
    pages, page_size = cache.shape[:2]
    named = table[request, (position // page_size).clamp_(0, table.shape[1] - 1)].long()
    page = named.clamp(0, pages - 1)
    return page, position % page_size, page == named


class Pool(NamedTuple):
    """The keys and values of a padded batch, left in their cache."""

    k: Tensor  # [pages, page_size, kv_heads, dim]
    v: Tensor
    table: Tensor  # of all the requests
    request: Tensor  # [batch]
    origin: Tensor  # [batch]: the position in the request at which its padded keys start. It may be negative

    def part(self, batches: slice, kv_heads: slice) -> "Pool":
        k, v = self.k[:, :, kv_heads], self.v[:, :, kv_heads]
        return Pool(k, v, self.table, self.request[batches], self.origin[batches])

    def gather(self, cache: Tensor, keys: slice, padding: Tensor) -> Tensor:
        """`[batch, keys, kv_heads, dim]`. The padding is zeroed, since a weight of zero would not stop a NaN."""
        index = torch.arange(keys.start, keys.stop, device=cache.device)
        page, slot, _ = places(cache, self.table, self.request[:, None], self.origin[:, None] + index)
        is_padding = index < padding[:, None]
        return movable(cache)[page, slot].masked_fill_(is_padding[:, :, None, None], 0).view(cache.dtype)
