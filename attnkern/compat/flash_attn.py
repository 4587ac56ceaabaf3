"""FlashAttention-2's functions: `from attnkern.compat.flash_attn import flash_attn_func`.

Their arguments, defaults and results are the original's. A row that sees no key has the lse `+inf`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from attnkern.api.attention import attention, varlen_attention
from attnkern.api.kvcache import kvcache_attention
from attnkern.api.validation.tensors import check_offset_pair, check_page_table
from attnkern.compat.flash import cache
from attnkern.compat.flash.forward_only import forward_only
from attnkern.compat.flash.options import Returned, WindowSize, bound, flag, plain, scoring, unstacked
from attnkern.compat.flash.rotary import Rotary
from attnkern.problem import capacity
from attnkern.semantics.offsets import has_values

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Returned:
    """`attention`. With `return_attn_probs`: the output, the lse, and an empty tensor for the weights."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic)
    out, lse = attention(q, k, v, return_lse=True, **options)
    return _returned(out, lse, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Returned:
    """`flash_attn_func` on `[batch, seq, 3, heads, dim]`."""
    q, k, v = unstacked("qkv", qkv, ("batch", "seq"), 3)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Returned:
    """`flash_attn_func` with `[batch, seq, 2, kv_heads, dim]` for `k` and `v`."""
    k, v = unstacked("kv", kv, ("batch", "seq"), 2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Returned:
    """`varlen_attention`. With `block_table`, `k` and `v` are pools of pages and there is no backward pass."""
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p, deterministic)
    options["return_lse"] = True
    most_q, most_k = bound("max_seqlen_q", max_seqlen_q, q), bound("max_seqlen_k", max_seqlen_k, k)
    if block_table is None:
        out, lse = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, most_q, most_k, **options)
    else:
        check_offset_pair(cu_seqlens_q, cu_seqlens_k, q)
        check_page_table("block_table", block_table, q, cu_seqlens_q.shape[0] - 1)
        options.update(page_table=block_table, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=most_q)
        out, lse = forward_only(
            "block_table", (q, k, v, alibi_slopes), lambda: kvcache_attention(q, k, v, cu_seqlens_k.diff(), **options)
        )
    return _returned(out, lse, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Returned:
    """`flash_attn_varlen_func` on `[tokens, 3, heads, dim]`."""
    q, k, v = unstacked("qkv", qkv, ("tokens",), 3)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Returned:
    """`flash_attn_varlen_func` with `[tokens, 2, kv_heads, dim]` for `k` and `v`."""
    k, v = unstacked("kv", kv, ("tokens",), 2)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Returned:
    """`kvcache_attention`, after a rotary embedding of `q` and `k`. The result never requires grad.

    Raises:
        RuntimeError: A request is longer than `block_table` allows. An eager call waits for the GPU to learn that.
    """
    options = _options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    with_lse = flag("return_softmax_lse", return_softmax_lse)
    queries, new = cache.Queries(q), cache.New(k, v)
    rotary = Rotary(rotary_cos, rotary_sin, flag("rotary_interleaved", rotary_interleaved))
    cached = cache.cache_of(
        queries, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table, "block_table"
    )
    cache.check_new(new, q, cached, rotary, has_lengths=cache_seqlens is not None)
    if block_table is not None:
        _check_room(cached, 0 if k is None else k.shape[1])
    out, lse = cache.attend(queries, cached, new, rotary, 0, num_splits, options)
    return (out, _with_positive_infinity(lse)) if with_lse else out


def _options(
    softmax_scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    alibi_slopes: Tensor | None,
    dropout_p: float = 0,
    deterministic: bool = False,
) -> dict[str, Any]:
    return {
        **scoring(softmax_scale, causal, window_size, softcap),
        "alibi_slopes": alibi_slopes,
        "dropout_p": plain(dropout_p),
        "deterministic": flag("deterministic", deterministic),
    }


def _returned(out: Tensor, lse: Tensor, return_attn_probs: bool) -> Returned:
    if not flag("return_attn_probs", return_attn_probs):
        return out
    return out, _with_positive_infinity(lse), out.new_empty(0)


def _with_positive_infinity(lse: Tensor) -> Tensor:
    return torch.where(lse == -math.inf, math.inf, lse)


def _check_room(cached: cache.Cache, new: int) -> None:
    if not (has_values(cached.lengths) and cached.lengths.numel()):
        return
    needed, room = int(cached.lengths.max()) + new, capacity(cached.k, cached.table)
    if needed > room:
        raise RuntimeError(f"block_table has room for {room} tokens a request; expected room for {needed}")
