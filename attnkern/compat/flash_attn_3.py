"""FlashAttention-3's functions: `from attnkern.compat.flash_attn_3 import flash_attn_func`.

Their arguments, defaults and results are the original's. `pack_gqa`, `sm_margin`, `scheduler_metadata` and, without a
cache, `num_splits` are tuning hints: any value is taken, and the kernels make their own choice.
"""

import math
from typing import Any

import torch
from torch import Tensor

from attnkern.api.merge import merge_attention
from attnkern.api.validation.tensors import INDEX_DTYPES, INPUT_DTYPES, check_axes, check_tensor
from attnkern.compat.flash import cache, uncached
from attnkern.compat.flash.options import Returned, WindowSize, bound, chunk_size, flag, integer, scoring, unstacked
from attnkern.compat.flash.rotary import Rotary
from attnkern.compat.flash.uncached import Slots
from attnkern.semantics import dtypes

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Returned:
    """`attention`. With `return_attn_probs`: the output and the lse."""
    options = _options(softmax_scale, causal, window_size, softcap, (q_descale, k_descale, v_descale), deterministic)
    options["return_lse"] = flag("return_attn_probs", return_attn_probs)
    return _returned(uncached.dense(q, k, v, qv, chunk_size(attention_chunk), options), k)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Returned:
    """`flash_attn_func` on `[batch, seq, 3, heads, dim]`, or on `[batch, seq, num_heads_q + 2 * kv_heads, dim]`."""
    if getattr(qkv, "ndim", None) == 4:
        q, k, v = _split_by_heads(qkv, integer("num_heads_q", num_heads_q))
    else:
        q, k, v = unstacked("qkv", qkv, ("batch", "seq"), 3)
        if num_heads_q is not None and num_heads_q != q.shape[2]:
            raise ValueError(f"num_heads_q is {num_heads_q!r}; expected None, or the {q.shape[2]} heads of qkv")
    options = _options(softmax_scale, causal, window_size, softcap, (q_descale, k_descale, v_descale), deterministic)
    options["return_lse"] = flag("return_attn_probs", return_attn_probs)
    return _returned(uncached.dense(q, k, v, None, chunk_size(attention_chunk), options), k)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Returned:
    """`varlen_attention` on the first `seqused_q` and `seqused_k` tokens of each sequence. The others give zeros."""
    options = _options(softmax_scale, causal, window_size, softcap, (q_descale, k_descale, v_descale), deterministic)
    queries = Slots(cu_seqlens_q, bound("max_seqlen_q", max_seqlen_q, q), seqused_q)
    keys = Slots(cu_seqlens_k, bound("max_seqlen_k", max_seqlen_k, k), seqused_k)
    options["return_lse"] = flag("return_attn_probs", return_attn_probs)
    return _returned(uncached.packed(q, k, v, qv, queries, keys, chunk_size(attention_chunk), options), k)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Returned:
    """`kvcache_attention`, after a rotary embedding of `q` and `k`. The result never requires grad."""
    options = _options(softmax_scale, causal, window_size, softcap, (q_descale, k_descale, v_descale))
    with_lse = flag("return_softmax_lse", return_softmax_lse)
    options["qv"] = qv
    most_q = None if max_seqlen_q is None else bound("max_seqlen_q", max_seqlen_q, q)
    options["max_seqlen_q"] = None if cu_seqlens_q is None else most_q
    queries, new = cache.Queries(q, cu_seqlens_q), cache.New(k, v, cu_seqlens_k_new)
    rotary = Rotary(rotary_cos, rotary_sin, flag("rotary_interleaved", rotary_interleaved), rotary_seqlens)
    cached = cache.cache_of(
        queries, k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table, "page_table"
    )
    cache.check_new(new, q, cached, rotary, has_lengths=cache_seqlens is not None)
    out, lse = cache.attend(queries, cached, new, rotary, chunk_size(attention_chunk), num_splits, options)
    return _returned((out, lse), k_cache) if with_lse else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`merge_attention` of `[splits, batch, seq, heads, dim]` outputs. Here an lse ends in `[batch, seq, heads]`."""
    check_axes("out_partial", out_partial, out_partial, ("splits", "batch", "seq", "heads", "dim"))
    check_tensor("lse_partial", lse_partial, out_partial)
    if lse_partial.shape != (expected := tuple(out_partial.shape[:-1])):
        raise ValueError(f"lse_partial has shape {tuple(lse_partial.shape)}; expected {expected}")
    if out_dtype is not None and out_dtype not in INPUT_DTYPES:
        raise TypeError(f"out_dtype is {out_dtype!r}; expected a floating-point torch.dtype, or None")
    if out is not None:
        check_tensor("out", out, out_partial, INPUT_DTYPES if out_dtype is None else (out_dtype,))
        if out.shape != (expected := tuple(out_partial.shape[1:])):
            raise ValueError(f"out has shape {tuple(out.shape)}; expected {expected}")
    merged, lse = merge_attention(out_partial.float() if out_partial.itemsize == 2 else out_partial, lse_partial.mT)
    if out is None:
        return dtypes.cast(merged, out_dtype or out_partial.dtype), lse.mT
    return out.copy_(dtypes.cast(merged, out.dtype)), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor. The kernels share out their work as they run, and need no plan made ahead."""
    check_tensor("cache_seqlens", cache_seqlens, dtypes=INDEX_DTYPES)
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _options(
    softmax_scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    descales: tuple[Tensor | None, Tensor | None, Tensor | None],
    deterministic: bool = False,
) -> dict[str, Any]:
    options = scoring(softmax_scale, causal, window_size, softcap)
    options["q_descale"], options["k_descale"], options["v_descale"] = descales
    return {**options, "deterministic": flag("deterministic", deterministic)}


def _returned(results: Returned, k: Tensor) -> Returned:
    if not isinstance(results, tuple):
        return results
    out, lse = results
    # A row that sees no key has the lse -inf, but the original gives +inf if the whole call has none.
    return out, torch.full_like(lse, math.inf) if k.shape[-3] == 0 else lse


def _split_by_heads(qkv: Tensor, heads: int) -> tuple[Tensor, ...]:
    check_axes("qkv", qkv, qkv, ("batch", "seq", "heads", "dim"))
    rest = qkv.shape[2] - heads
    if heads < 1 or rest < 2 or rest % 2:
        raise ValueError(f"num_heads_q is {heads}; expected it to leave k and v equal shares of {qkv.shape[2]} heads")
    return qkv.split([heads, rest // 2, rest // 2], 2)
