"""`flash_attn_with_kvcache`, with the arguments of both versions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern.api.kvcache import kvcache_attention
from attnkern.api.validation.tensors import check_axes, check_offsets, check_page_table, check_per_sequence
from attnkern.api.validation.values import check_side
from attnkern.compat.flash.forward_only import without_gradients
from attnkern.compat.flash.options import in_chunks, integer
from attnkern.compat.flash.rotary import Rotary, rotated
from attnkern.problem import capacity
from attnkern.semantics.offsets import may_read, repaired


class Queries(NamedTuple):
    q: Tensor
    offsets: Tensor | None = None  # if packed


class New(NamedTuple):
    k: Tensor | None
    v: Tensor | None
    offsets: Tensor | None = None


class Cache(NamedTuple):
    """With one row of the table, or else of `k` and `v`, for each request."""

    k: Tensor
    v: Tensor
    lengths: Tensor
    table: Tensor | None
    leftpad: Tensor | None


def cache_of(
    queries: Queries,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    table: Tensor | None,
    table_name: str,
) -> Cache:
    requests = _requests("q", "cu_seqlens_q", queries.q, queries.offsets, queries.q)
    for name, tensor in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_axes(name, tensor, queries.q, ("batch or pages", "tokens", "heads", "dim"))
    if table is not None:
        check_page_table(table_name, table, k_cache, requests if cache_batch_idx is None else None)
    if cache_batch_idx is not None:
        table = _chosen_rows(cache_batch_idx, k_cache, table, requests)
    elif table is None and v_cache.shape[0] == k_cache.shape[0] > requests:
        k_cache, v_cache = k_cache[:requests], v_cache[:requests]
    if not isinstance(cache_seqlens, Tensor):
        length = capacity(k_cache, table) if cache_seqlens is None else integer("cache_seqlens", cache_seqlens)
        if not 0 <= length < 2**31:
            raise ValueError(f"cache_seqlens is {length}; expected 0 to {capacity(k_cache, table)}")
        cache_seqlens = k_cache.new_full((requests,), length, dtype=torch.int32)
    check_per_sequence("cache_seqlens", cache_seqlens, k_cache, requests)
    if cache_leftpad is not None:
        check_per_sequence("cache_leftpad", cache_leftpad, k_cache, requests)
    return Cache(k_cache, v_cache, cache_seqlens, table, cache_leftpad)


def check_new(new: New, q: Tensor, cache: Cache, rotary: Rotary, *, has_lengths: bool) -> None:
    if rotary.seqlens is not None:
        check_per_sequence("rotary_seqlens", rotary.seqlens, q, cache.lengths.shape[0])
    if (new.k is None) != (new.v is None):
        raise ValueError(f"{'k' if new.k is None else 'v'} is None; expected both k and v, or neither")
    if new.k is None:
        for name, value in (("rotary_cos", rotary.cos), ("rotary_sin", rotary.sin), ("cu_seqlens_k_new", new.offsets)):
            if value is not None:
                raise ValueError(f"{name} is given; expected None, since there are no new k and v")
    elif not has_lengths:
        raise ValueError("cache_seqlens is None; expected the lengths after which k and v are written")
    elif (requests := _requests("k", "cu_seqlens_k_new", new.k, new.offsets, q)) != cache.lengths.shape[0]:
        raise ValueError(f"k is for {requests} requests; expected {cache.lengths.shape[0]}, as q is")
    elif new.offsets is not None and may_read(new.offsets):
        check_side("k_new", new.offsets, new.k.shape[0], new.k.shape[0])


def attend(
    queries: Queries, cache: Cache, new: New, rotary: Rotary, chunk: int, num_splits: int, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    return without_gradients(lambda: _attend(queries, cache, new, rotary, chunk, num_splits, options))


def _attend(
    queries: Queries, cache: Cache, new: New, rotary: Rotary, chunk: int, num_splits: int, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    q, k, v, lengths = queries.q, new.k, new.v, cache.lengths
    shift = -cache.leftpad if chunk and cache.leftpad is not None else None
    options = in_chunks(options, chunk, shift, shift)
    if k is not None and v is not None:
        if rotary.cos is not None or rotary.sin is not None:
            is_masked = options["causal"] or options["window"] is not None
            q = rotated("q", q, queries.offsets, rotary, lengths, is_consecutive=is_masked)
            k = rotated("k", k, new.offsets, rotary, lengths, is_consecutive=True)
        if new.offsets is not queries.offsets:
            lengths, k, v = _append(cache, k, v, new.offsets, q.dtype, options), None, None
    return kvcache_attention(
        q,
        cache.k,
        cache.v,
        lengths,
        page_table=cache.table,
        k_new=k,
        v_new=v,
        cu_seqlens_q=queries.offsets,
        num_splits=num_splits if isinstance(num_splits, int) and num_splits > 0 else None,
        cache_leftpad=cache.leftpad,
        return_lse=True,
        **options,
    )


def _append(
    cache: Cache, k: Tensor, v: Tensor, offsets: Tensor | None, dtype: torch.dtype, options: dict[str, Any]
) -> Tensor:
    """Writes tokens that are not divided like the queries, by a call without query heads.

    Returns the new lengths. That of a request which could not be written is still bad, so that it gives NaN.
    """
    no_queries = k.new_empty((*k.shape[:-2], 0, k.shape[-1]), dtype=dtype)
    writing: dict[str, Any] = {name: options.get(name) for name in ("k_descale", "v_descale")}
    writing.update(page_table=cache.table, k_new=k, v_new=v, cu_seqlens_q=offsets, cache_leftpad=cache.leftpad)
    # Without a window, a check of the table would also ask for the pages of the old tokens.
    kvcache_attention(no_queries, cache.k, cache.v, cache.lengths, window=(0, 0), **writing)
    if offsets is None:
        return torch.where(cache.lengths < 0, -1, cache.lengths + k.shape[1])
    _, counts, is_invalid = repaired(offsets, k.shape[0])
    return torch.where(is_invalid | (cache.lengths < 0), -1, cache.lengths + counts)


def _requests(name: str, offsets_name: str, tokens: Tensor, offsets: Tensor | None, q: Tensor) -> int:
    if offsets is None:
        check_axes(name, tokens, q, ("batch", "seq", "heads", "dim"))
        return tokens.shape[0]
    check_axes(name, tokens, q, ("tokens", "heads", "dim"))
    check_offsets(offsets_name, offsets, q)
    return offsets.shape[0] - 1


def _chosen_rows(index: Tensor, k_cache: Tensor, table: Tensor | None, requests: int) -> Tensor:
    """A contiguous cache is a pool with one page in each row. A bad index names no page, and so gives NaN."""
    check_per_sequence("cache_batch_idx", index, k_cache, requests)
    rows = (k_cache if table is None else table).shape[0]
    if may_read(index) and (bad := index[(index < 0) | (index >= rows)]).numel():
        raise ValueError(f"cache_batch_idx holds {bad[0]}; expected 0 to {rows - 1}")
    if table is None:
        return index[:, None]
    nearest = index.clamp(0, rows - 1)
    return torch.where((nearest == index)[:, None], table[nearest], -1)
