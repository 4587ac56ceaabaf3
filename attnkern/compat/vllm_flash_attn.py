"""vLLM's own FlashAttention function: `from attnkern.compat.vllm_flash_attn import flash_attn_varlen_func`.

Its arguments, defaults and results are those of `vllm.vllm_flash_attn` in release 0.36. It does not need vLLM.
"""

import math
from typing import Any

from torch import Tensor

from attnkern.api.kvcache import kvcache_attention
from attnkern.api.validation.tensors import check_axes
from attnkern.backend import Unsupported
from attnkern.compat.flash import uncached
from attnkern.compat.flash.options import Returned, WindowSize, bound, flag, integer, plain, scoring
from attnkern.compat.flash.uncached import Slots
from attnkern.semantics.dtypes import FP8_DTYPES

__all__ = ["flash_attn_varlen_func"]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: Tensor | None = None,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
) -> Returned:
    """`varlen_attention` with `cu_seqlens_k`, and otherwise `kvcache_attention` on `seqused_k` keys of each request.

    `scheduler_metadata` is a hint, and is not read. `fa_version` picks only that version's conventions for the lse.
    """
    _refuse(
        return_attn_probs=return_attn_probs or None,
        output_scale=output_scale,
        cp_world_size=None if cp_world_size == 1 else cp_world_size,
        cp_rank=cp_rank or None,
        cp_tot_seqused_k=cp_tot_seqused_k,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        aux_tensors=aux_tensors,
        aux_tensor_leading_dims=aux_tensor_leading_dims,
        dynamic_causal=dynamic_causal,
        gather_kv_indices=gather_kv_indices,
        gather_kv_valid_length=gather_kv_valid_length,
    )
    if fa_version not in (2, 3, 4):
        raise ValueError(f"fa_version is {fa_version!r}; expected 2, 3 or 4")
    check_axes("q", q, q, ("tokens", "heads", "dim"))
    with_lse, most_q = flag("return_softmax_lse", return_softmax_lse), bound("max_seqlen_q", max_seqlen_q, q)

    options = scoring(softmax_scale, causal, (-1, -1) if window_size is None else window_size, softcap)
    if softmax_scale is None and q_v is not None:
        # Unlike FlashAttention-3's own function, this one leaves the width of `q_v` out.
        options["scale"] = q.shape[-1] ** -0.5
    options.update(
        alibi_slopes=alibi_slopes,
        sinks=s_aux,
        dropout_p=plain(dropout_p),
        deterministic=flag("deterministic", deterministic),
        q_descale=_if_fp8(q, q_descale),
        k_descale=_if_fp8(k, k_descale),
        v_descale=_if_fp8(v, v_descale),
        out=out,
        return_lse=with_lse,
    )

    if cu_seqlens_k is not None:
        if block_table is not None:
            raise ValueError("cu_seqlens_k is given; expected None, since with block_table seqused_k has the lengths")
        keys = Slots(cu_seqlens_k, bound("max_seqlen_k", max_seqlen_k, k), seqused_k)
        results = uncached.packed(q, k, v, q_v, Slots(cu_seqlens_q, most_q, None), keys, 0, options)
    elif seqused_k is None:
        raise ValueError("seqused_k is None; expected the number of keys of each request, or cu_seqlens_k")
    else:
        options.update(page_table=block_table, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=most_q, qv=q_v)
        options["num_splits"] = splits if (splits := integer("num_splits", num_splits)) > 0 else None
        results = kvcache_attention(q, k, v, seqused_k, **options)

    if not with_lse:
        return results if out is None else out
    result, lse = results[0] if out is None else out, results[1]
    if fa_version == 2:
        lse = lse.masked_fill(lse == -math.inf, math.inf)
    return result, lse.mT if fa_version == 4 and q_v is not None else lse


def _refuse(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise Unsupported(f"{name} is given; attnkern's flash_attn_varlen_func takes only its default")


def _if_fp8(tensor: Tensor, descale: Tensor | None) -> Tensor | None:
    """vLLM passes a layer's descales whatever its dtype, and the original reads them only for fp8."""
    return descale if getattr(tensor, "dtype", None) in FP8_DTYPES else None
