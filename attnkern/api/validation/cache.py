"""Checks of the arguments that only `kvcache_attention` and `write_cache` have."""

import numbers

import torch
from torch import Tensor

from attnkern import _torch
from attnkern.api.validation.options import Descale, check_descale
from attnkern.api.validation.tensors import (
    INDEX_DTYPES,
    INPUT_DTYPES,
    broadcasts_to,
    check_axes,
    check_heads,
    check_page_table,
    check_per_sequence,
    check_qv,
    check_tensor,
    check_writable,
    fits_queries,
)
from attnkern.backend import Unsupported
from attnkern.problem import CacheWrite, NewTokens, Problem
from attnkern.semantics import dtypes

_NAMES = ("k_cache", "v_cache")


def checked_queries(q: Tensor, k_cache: Tensor, v_cache: Tensor, *, is_packed: bool, is_paged: bool) -> Tensor:
    """Checks the three against each other. Autocast may cast `q`, and never a cache."""
    check_axes("q", q, q, ("tokens", "heads", "dim") if is_packed else ("batch", "seq", "heads", "dim"))
    axes = ("pages", "page_size", "heads", "dim") if is_paged else ("batch", "capacity", "heads", "dim")
    check_axes("k_cache", k_cache, q, axes)
    check_axes("v_cache", v_cache, q, axes)
    q = _autocast_to(q, k_cache.dtype)
    if not fits_queries(k_cache, q):
        raise TypeError(f"k_cache has dtype {k_cache.dtype}; expected {q.dtype}, the dtype of q")
    if v_cache.dtype != k_cache.dtype:
        raise TypeError(f"v_cache has dtype {v_cache.dtype}; expected {k_cache.dtype}, the dtype of k_cache")
    check_heads(q, k_cache, v_cache, _NAMES, axes)
    if is_paged and k_cache.shape[1] == 0:
        raise ValueError("k_cache has page size 0; expected at least 1")
    return q


def checked_qv(qv: Tensor, q: Tensor, v_cache: Tensor, k_descale: Descale | None, v_descale: Descale | None) -> Tensor:
    has_tensor = isinstance(k_descale, Tensor) or isinstance(v_descale, Tensor)
    if not (k_descale is v_descale if has_tensor else k_descale == v_descale):
        raise ValueError("v_descale is not k_descale; expected one number or tensor for both, since qv is given")
    if isinstance(qv, Tensor):
        qv = _autocast_to(qv, q.dtype)
    check_qv(qv, q, v_cache)
    return qv


def check_requests(
    k_cache: Tensor, cache_seqlens: Tensor, cache_leftpad: Tensor | None, page_table: Tensor | None, requests: int
) -> None:
    check_per_sequence("cache_seqlens", cache_seqlens, k_cache, requests)
    if cache_leftpad is not None:
        check_per_sequence("cache_leftpad", cache_leftpad, k_cache, requests)
    if page_table is not None:
        check_page_table("page_table", page_table, k_cache, requests)
    elif k_cache.shape[0] != requests:
        raise ValueError(f"k_cache has batch size {k_cache.shape[0]}; expected {requests}, or a page_table")


def checked_splits(num_splits: int | None) -> int | None:
    if num_splits is None:
        return None
    if isinstance(num_splits, bool) or not isinstance(num_splits, numbers.Integral):
        raise TypeError(f"num_splits is {num_splits!r}; expected an integer or None")
    if num_splits < 1:
        raise ValueError(f"num_splits is {num_splits}; expected at least 1, or None to choose for the card")
    return min(int(num_splits), 1 << 30)


def checked_new_tokens(problem: Problem, k_new: Tensor | None, v_new: Tensor | None) -> NewTokens | None:
    if k_new is None and v_new is None:
        return None
    if k_new is None or v_new is None:
        raise ValueError(f"{'k_new' if k_new is None else 'v_new'} is None; expected both k_new and v_new, or neither")
    k_new = _checked_new("k_new", k_new, "k_cache", problem.k, problem, None)
    return NewTokens(k_new, _checked_new("v_new", v_new, "v_cache", problem.v, problem, k_new.shape[1]))


def _checked_new(name: str, new: Tensor, cache_name: str, cache: Tensor, problem: Problem, rows: int | None) -> Tensor:
    check_tensor(name, new, problem.q, INPUT_DTYPES)
    new = _storable(name, new, cache_name, cache)
    if rows is None:
        rows = new.shape[1] if new.ndim == 4 else problem.seq_q
    tokens = (problem.seq_q,) if problem.is_packed else (problem.batch, rows)
    if new.shape != (expected := (*tokens, *cache.shape[2:])):
        raise ValueError(f"{name} has shape {tuple(new.shape)}; expected {expected}")
    if any(stride == 0 and size > 1 for size, stride in zip(cache.shape, cache.stride(), strict=True)):
        raise ValueError(f"{cache_name} has strides {cache.stride()}; expected no expanded axis, since it is written")
    return new[None] if problem.is_packed else new


def _storable(name: str, new: Tensor, cache_name: str, cache: Tensor) -> Tensor:
    new = _autocast_to(new, cache.dtype)
    if new.dtype != cache.dtype and (
        cache.dtype not in dtypes.FP8_DTYPES or new.dtype in (*dtypes.FP8_DTYPES, torch.float64)
    ):
        raise TypeError(f"{name} has dtype {new.dtype}; expected {cache.dtype}, the dtype of {cache_name}")
    if new.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad; expected a detached tensor, since a cache passes no gradient")
    if _torch.has_dual_level() and _torch.has_tangent(new):
        raise Unsupported(f"{name} has a tangent, and a cache passes no gradient: detach it")
    return new


def checked_write(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    k_descale: Descale | None,
    v_descale: Descale | None,
) -> CacheWrite:
    check_tensor("k_cache", k_cache, dtypes=INPUT_DTYPES)
    if k_cache.ndim != 4:
        raise ValueError(f"k_cache has shape {tuple(k_cache.shape)}; expected [pages, page_size, kv_heads, dim]")
    check_tensor("v_cache", v_cache, k_cache, (k_cache.dtype,), "k_cache")
    if v_cache.shape[:-1] != k_cache.shape[:-1]:
        raise ValueError(f"v_cache has shape {tuple(v_cache.shape)}; expected that of k_cache, but for the head dim")
    check_tensor("slots", slots, k_cache, INDEX_DTYPES, "k_cache")
    if slots.ndim != 1:
        raise ValueError(f"slots has shape {tuple(slots.shape)}; expected [tokens]")
    k, k_tensor, k_number = _checked_rows("k", k, k_cache, slots.shape[0], k_descale)
    v, v_tensor, v_number = _checked_rows("v", v, v_cache, slots.shape[0], v_descale)
    return CacheWrite(k_cache, v_cache, k, v, slots, k_tensor, v_tensor, k_number, v_number)


def _checked_rows(
    name: str, rows: Tensor, cache: Tensor, tokens: int, descale: Descale | None
) -> tuple[Tensor, Tensor | None, float | None]:
    """With their descale as a tensor or as a number, if they are to be divided by one."""
    cache_name, descale_name, per_row = f"{name}_cache", f"{name}_descale", (tokens, cache.shape[2])
    check_writable(cache_name, cache)
    check_tensor(name, rows, cache, INPUT_DTYPES, "k_cache")
    if rows.shape != (expected := (*per_row, cache.shape[3])):
        raise ValueError(f"{name} has shape {tuple(rows.shape)}; expected [tokens, kv_heads, dim] = {expected}")
    rows = _storable(name, rows, cache_name, cache)
    if descale is not None:
        check_descale(descale_name, descale, cache, "k_cache")
    if isinstance(descale, Tensor) and not broadcasts_to(descale.shape, per_row):
        raise ValueError(
            f"{descale_name} has shape {tuple(descale.shape)}; expected one that broadcasts to "
            f"[tokens, kv_heads] = {per_row}"
        )
    if descale is None or rows.dtype == cache.dtype:
        return rows, None, None
    return (rows, descale.expand(per_row), None) if isinstance(descale, Tensor) else (rows, None, float(descale))


def _autocast_to(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Under autocast a norm or a rotary embedding leaves its result in float32, and a projection in 16 bits."""
    if tensor.dtype == dtype or not dtypes.is_autocast_on(tensor.device.type):
        return tensor
    is_castable = tensor.itemsize in (2, 4) and dtype.itemsize in (2, 4)
    return tensor.to(dtype) if is_castable else tensor
