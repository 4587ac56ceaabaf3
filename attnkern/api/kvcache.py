"""The public functions for serving."""

from typing import Literal, Unpack, overload

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from attnkern import dispatch
from attnkern.api.validation import validate_cached
from attnkern.api.validation.blocks import BlockSize
from attnkern.api.validation.cache import checked_write
from attnkern.api.validation.options import Descale, Options, Window
from attnkern.dispatch import cache_writes
from attnkern.mods.ir.traced import MaskMod, ScoreMod


class _CacheOptions(Options, total=False):
    page_table: Tensor | None
    k_new: Tensor | None
    v_new: Tensor | None
    cu_seqlens_q: Tensor | None
    max_seqlen_q: int | None
    num_splits: int | None
    cache_leftpad: Tensor | None
    qv: Tensor | None


@overload
def kvcache_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_CacheOptions],
) -> Tensor: ...
@overload
def kvcache_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[_CacheOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def kvcache_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: bool = False,
    return_max_scores: Literal[True],
    **options: Unpack[_CacheOptions],
) -> tuple[Tensor, ...]: ...
@overload
def kvcache_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    return_lse: bool = False,
    return_max_scores: bool = False,
    **options: Unpack[_CacheOptions],
) -> Tensor | tuple[Tensor, ...]: ...
@dispatch.replayed
def kvcache_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor,
    *,
    page_table: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    num_splits: int | None = None,
    cache_leftpad: Tensor | None = None,
    qv: Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    mask_mod: MaskMod | None = None,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    key_indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_size: BlockSize = (128, 128),
    dropout_p: float = 0,
    q_descale: Descale | None = None,
    k_descale: Descale | None = None,
    v_descale: Descale | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    deterministic: bool = False,
    invariant: bool = False,
    return_lse: bool = False,
    return_max_scores: bool = False,
    variant: str | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """`attention` of each request's queries to the keys in its cache, after new keys and values are written there.

    A request's queries are its last tokens: query `i` sits at `p = i + seq_k - seq_q`, where `seq_k` counts the
    cached tokens and the new ones. There are no gradients and no dropout.

    Args:
        q: `[batch, seq_q, heads, dim]`; with `cu_seqlens_q`, `[tokens, heads, dim]`.
        k_cache: `[batch, capacity, kv_heads, dim]`; with `page_table`, `[pages, page_size, kv_heads, dim]`.
        v_cache: The same, with `dim_v`. It may be a view of `k_cache`.
        cache_seqlens: `[batch]`, int32 or int64: the tokens cached before `k_new`. It is not modified.
        page_table: `[batch, max_pages]`, int32 or int64. Token `j` is in page `page_table[b, j // page_size]`.
        k_new: `[batch, seq_new, kv_heads, dim]`; with `cu_seqlens_q`, `[tokens, kv_heads, dim]`, packed like `q`. It is
            written after the cached tokens. For an fp8 cache it may be wider, and is then divided by `k_descale`.
        v_new: The same for `v_cache`. Give both or neither.
        cu_seqlens_q: `[batch + 1]` offsets that give each request its own number of queries.
        max_seqlen_q: At least the queries of any one request; all the tokens by default. It guides the launch.
        num_splits: The most splits of a request's keys. By default the lengths and the card decide.
        cache_leftpad: `[batch]`, int32 or int64: how many of a request's first slots hold no key, and are never read.
            Lengths and positions still count them.
        qv: Like `q`, with `dim_v`. Its product with each value is added to that of `q` and the key, as in MLA with
            separate caches. `scale` is then `(dim + dim_v) ** -0.5` by default. For fp8, `k_descale` and
            `v_descale` must be the same number or the same tensor.
        deterministic: A request's result is bit-equal whatever else is in the batch.

    The other options are those of `attention`. A mod's `q_idx` is `p`, so a `block_mask` has the cache's capacity for
    both its lengths. `bias` has a row for each query `i`, and a column for each token of that capacity.
    `key_indices` has the leading axes of `q`, and holds positions in the request, whichever pages they are in.
    `block_indices` has blocks of the queries `i`, and holds blocks of those positions.

    Returns:
        What `attention` returns or, with `cu_seqlens_q`, what `varlen_attention` does.

    Raises:
        TypeError, ValueError: An argument is malformed. Lengths, offsets and page ids on a GPU are read only if
            `ATTNKERN_CHECK=1`; otherwise a request with a bad one gives NaN.
        Unsupported: The named variant, or with no name every variant, cannot run this problem.
    """
    call = validate_cached(
        q,
        k_cache,
        v_cache,
        cache_seqlens,
        page_table=page_table,
        k_new=k_new,
        v_new=v_new,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        num_splits=num_splits,
        cache_leftpad=cache_leftpad,
        qv=qv,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        bias=bias,
        sinks=sinks,
        mask_mod=mask_mod,
        score_mod=score_mod,
        block_mask=block_mask,
        key_indices=key_indices,
        block_indices=block_indices,
        block_size=block_size,
        dropout_p=dropout_p,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        out_dtype=out_dtype,
        out=out,
        deterministic=deterministic,
        invariant=invariant,
        return_lse=return_lse,
        return_max_scores=return_max_scores,
    )
    return dispatch.run(call, variant)


@dispatch.replayed
def write_cache(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    *,
    k_descale: Descale | None = None,
    v_descale: Descale | None = None,
) -> None:
    """Writes each token's key and value to its slot of a cache, in one launch and without waiting for the GPU.

    Args:
        k_cache: `[pages, page_size, kv_heads, dim]`, with any strides.
        v_cache: The same, with `dim_v`.
        k: `[tokens, kv_heads, dim]`, in the dtype of the cache. For an fp8 cache it may be wider.
        v: The same for `v_cache`.
        slots: `[tokens]`, int32 or int64, each `page * page_size + offset`. One outside the pool, such as -1, is
            skipped.
        k_descale, v_descale: What a wider token is divided by for an fp8 cache: a number, or float32 with one element,
            `[kv_heads]` or `[tokens, kv_heads]`.

    Raises:
        TypeError, ValueError: An argument is malformed.
    """
    cache_writes.write(checked_write(k_cache, v_cache, k, v, slots, k_descale, v_descale))
