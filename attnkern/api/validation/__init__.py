"""Turns a caller's arguments into a Call, or says which of them is wrong."""

from typing import Any

from torch import Tensor

from attnkern.api.validation import cache
from attnkern.api.validation.blocks import BLOCK_SIZE, BlockSize
from attnkern.api.validation.mods import with_mods
from attnkern.api.validation.options import OPTIONS, dtype_of_out, longest, with_options
from attnkern.api.validation.tensors import check_offset_pair, check_offsets, checked_key_indices, checked_qkv
from attnkern.api.validation.values import check_values
from attnkern.problem import Call, capacity

_PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
_CACHING = ("cache_seqlens", "page_table", "k_new", "v_new", "num_splits", "cache_leftpad", "qv")


def validate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    mask_mod: Any = None,
    score_mod: Any = None,
    block_mask: Any = None,
    block_indices: Tensor | None = None,
    block_size: BlockSize = BLOCK_SIZE,
    **options: Any,
) -> Call:
    q, k, v = checked_qkv(q, k, v, ("batch", "seq", "heads", "dim"))
    if options.get("key_indices") is not None:
        options["key_indices"] = checked_key_indices(options["key_indices"], q, k)
    if out is not None:
        options["out_dtype"] = dtype_of_out(out, q, v, options.get("out_dtype"))
    problem = with_options(q, k, v, q.shape[0], k.shape[1], **options)
    check_values(problem)
    return with_mods(problem, None, bias, mask_mod, score_mod, block_mask, block_indices, block_size, out)


def validate_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    mask_mod: Any = None,
    score_mod: Any = None,
    block_mask: Any = None,
    block_indices: Tensor | None = None,
    block_size: BlockSize = BLOCK_SIZE,
    **options: Any,
) -> Call:
    q, k, v = checked_qkv(q, k, v, ("tokens", "heads", "dim"))
    check_offset_pair(cu_seqlens_q, cu_seqlens_k, q)
    if options.get("key_indices") is not None:
        options["key_indices"] = checked_key_indices(options["key_indices"], q, k)
    if out is not None:
        options["out_dtype"] = dtype_of_out(out, q, v, options.get("out_dtype"))
    dense = with_options(q[None], k[None], v[None], cu_seqlens_q.shape[0] - 1, k.shape[0], **options)
    problem = dense._replace(
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=longest("max_seqlen_q", max_seqlen_q, q.shape[0]),
        max_seqlen_k=longest("max_seqlen_k", max_seqlen_k, k.shape[0]),
    )
    check_values(problem)
    return with_mods(
        problem, (max_seqlen_q, max_seqlen_k), bias, mask_mod, score_mod, block_mask, block_indices, block_size, out
    )


def validate_cached(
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
    out: Tensor | None = None,
    bias: Tensor | None = None,
    mask_mod: Any = None,
    score_mod: Any = None,
    block_mask: Any = None,
    block_indices: Tensor | None = None,
    block_size: BlockSize = BLOCK_SIZE,
    **options: Any,
) -> Call:
    q = cache.checked_queries(q, k_cache, v_cache, is_packed=cu_seqlens_q is not None, is_paged=page_table is not None)
    if qv is not None:
        qv = cache.checked_qv(qv, q, v_cache, options.get("k_descale"), options.get("v_descale"))
        if options.get("scale") is None:
            options["scale"] = (q.shape[-1] + qv.shape[-1]) ** -0.5
    if options.get("key_indices") is not None:
        options["key_indices"] = checked_key_indices(options["key_indices"], q, k_cache)
    if out is not None:
        options["out_dtype"] = dtype_of_out(out, q, v_cache, options.get("out_dtype"))
    given_q = max_seqlen_q
    if cu_seqlens_q is None:
        if max_seqlen_q is not None:
            raise ValueError(f"max_seqlen_q is {max_seqlen_q!r}; expected None, since there is no cu_seqlens_q")
        requests, max_seqlen_q = q.shape[0], 0
    else:
        check_offsets("cu_seqlens_q", cu_seqlens_q, q)
        max_seqlen_q = q.shape[0] if max_seqlen_q is None else longest("max_seqlen_q", max_seqlen_q, q.shape[0])
        requests, q, qv = cu_seqlens_q.shape[0] - 1, q[None], None if qv is None else qv[None]
    cache.check_requests(k_cache, cache_seqlens, cache_leftpad, page_table, requests)
    problem = with_options(q, k_cache, v_cache, requests, capacity(k_cache, page_table), **options)._replace(
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        cache_seqlens=cache_seqlens,
        page_table=page_table,
        num_splits=cache.checked_splits(num_splits),
        cache_leftpad=cache_leftpad,
        qv=qv,
    )
    if problem.dropout_p:
        raise ValueError(f"dropout_p is {problem.dropout_p}; expected 0, since a cache has no dropout")
    if (new := cache.checked_new_tokens(problem, k_new, v_new)) is not None:
        problem = problem._replace(seq_new=new.k.shape[1])
    check_values(problem)
    lengths = None if given_q is None else (given_q, problem.seq_k)
    new = new if problem.seq_new else None
    return with_mods(problem, lengths, bias, mask_mod, score_mod, block_mask, block_indices, block_size, out, new)


def validate_either(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Call:
    """For keywords that no public signature has checked. Those that are not None tell which function is meant."""
    parts, caching = ({name: arguments.pop(name, None) for name in names} for names in (_PACKING, _CACHING))
    for name in arguments:
        if name not in OPTIONS:
            raise TypeError(f"{name} is an unknown keyword; expected one of {', '.join(OPTIONS + _PACKING + _CACHING)}")
    if any(part is not None for part in caching.values()):
        for name in ("cu_seqlens_k", "max_seqlen_k"):
            if parts.pop(name) is not None:
                raise TypeError(f"{name} is given; expected None, since cache_seqlens holds the lengths of a cache")
        return validate_cached(q, k, v, **caching, **parts, **arguments)
    missing = [name for name, part in parts.items() if part is None]
    if len(missing) == len(_PACKING):
        return validate(q, k, v, **arguments)
    if missing:
        raise TypeError(f"{missing[0]} is None or left out; expected all of {', '.join(_PACKING)}, or none of them")
    return validate_packed(q, k, v, **parts, **arguments)
