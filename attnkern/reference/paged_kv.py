"""Where a cache keeps each token: reading it for a padded batch, and writing new tokens to it."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.problem import CacheWrite, NewTokens, Problem
from attnkern.semantics import dtypes
from attnkern.semantics.offsets import locate, requests_of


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


def append(problem: Problem, new: NewTokens) -> None:
    if new.k.numel() == 0 or problem.k.numel() == 0 or problem.seq_k == 0 or problem.sequences == 0:
        return
    token = torch.arange(new.k.shape[0] * problem.seq_new, device=new.k.device)
    request, position, has_room = _destinations(problem, token)
    page, slot, has_page = places(problem.k, table_of(problem), request, position)
    is_written = has_room & has_page
    token = _substitutes(token, is_written)
    request, page, slot, is_written = (x[token] for x in (request, page, slot, is_written))
    for cache, tokens, descale in ((problem.k, new.k, problem.k_descale), (problem.v, new.v, problem.v_descale)):
        rows = movable(tokens)[token // problem.seq_new, token % problem.seq_new]
        if tokens.dtype != cache.dtype:
            rows = movable(_quantised(rows, None if descale is None else descale[request], cache.dtype))
        _store(cache, page, slot, rows, is_written)


def write_slots(write: CacheWrite) -> None:
    pages, page_size = write.k_cache.shape[:2]
    slots = write.slots.long()
    token = _substitutes(torch.arange(slots.shape[0], device=slots.device), (slots >= 0) & (slots < pages * page_size))
    nearest = slots[token].clamp(0, pages * page_size - 1)
    for cache, tokens, descale, number in (
        (write.k_cache, write.k, write.k_descale, write.k_descale_number),
        (write.v_cache, write.v, write.v_descale, write.v_descale_number),
    ):
        if tokens.dtype != cache.dtype:
            descale = descale if number is None else tokens.new_full((1, 1), number, dtype=torch.float32)
            tokens = _quantised(tokens, descale, cache.dtype)
        _store(cache, nearest // page_size, nearest % page_size, movable(tokens)[token], nearest == slots[token])


def _substitutes(token: Tensor, is_written: Tensor) -> Tensor:
    """An indexed write has no mask, so a token that must be skipped repeats the write of one that must not."""
    return torch.where(is_written, token, (token * is_written).amax())


def _store(cache: Tensor, page: Tensor, slot: Tensor, rows: Tensor, is_written: Tensor) -> None:
    """Where all must be skipped, one slot is given back what it holds."""
    slots = movable(cache)
    slots[page, slot] = torch.where(is_written[:, None, None], rows, slots[page, slot])


def _destinations(problem: Problem, token: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's request, its position there, and whether it belongs to a request that fits."""
    requests = requests_of(problem)
    if problem.is_packed:
        request, inside = locate(token, requests.start_q, requests.start_q + requests.length_q)
        index, has_room = token - requests.start_q[request], inside & requests.fits[request]
    else:
        request, index = token // problem.seq_new, token % problem.seq_new
        has_room = requests.fits[request]
    return request, (requests.end_key - requests.new)[request] + index, has_room


def _quantised(rows: Tensor, descale: Tensor | None, dtype: torch.dtype) -> Tensor:
    rows = rows.float()
    if descale is not None:
        rows = (rows / descale[..., None]).masked_fill_(descale[..., None] == 0, 0)
    return dtypes.cast(rows, dtype)
