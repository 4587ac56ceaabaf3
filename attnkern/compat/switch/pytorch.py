"""PyTorch's attention functions on ours. They raise Unsupported for what they leave to the originals."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from attnkern.api.attention import attention, problem_of
from attnkern.api.kvcache import kvcache_attention
from attnkern.api.validation.tensors import check_axes
from attnkern.backend import Unsupported
from attnkern.compat import flash_attn, flash_attn_3
from attnkern.compat.flash.forward_only import forward_only
from attnkern.compat.flash.options import Returned, WindowSize, scoring
from attnkern.compat.sdpa import is_causal_bias, scaled_dot_product_attention
from attnkern.mods.ir.traced import ScoreMod
from attnkern.semantics.dtypes import autocast_input

__all__ = ["flex_attention", "scaled_dot_product_attention", "taking_causal_bias", "varlen_attn"]


def taking_causal_bias(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A CausalBias knows SDPA only by its place in `torch.nn.functional`. Elsewhere it is read as a float mask."""

    def call(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **options: Any) -> Tensor:
        if isinstance(attn_mask, Tensor) and is_causal_bias(attn_mask):
            bias: Any = attn_mask
            diagonal = 0 if bias.variant.name == "UPPER_LEFT" else bias.seq_len_kv - bias.seq_len_q
            attn_mask = query.new_ones((bias.seq_len_q, bias.seq_len_kv), dtype=torch.bool).tril(diagonal)
        return original(query, key, value, attn_mask, *rest, **options)

    return call


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Returned:
    """`torch.nn.attention.flex_attention.flex_attention`. Its `kernel_options` are hints for other kernels."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_axes(name, tensor, query, ("batch", "heads", "seq", "dim"))
    if not enable_gqa and key.shape[1] != query.shape[1]:
        raise ValueError("key has other heads than query; expected as many, or enable_gqa=True")
    if return_aux is not None and return_lse:
        raise ValueError("return_lse is True beside return_aux; expected False")
    q, k, v = (autocast_input(tensor).transpose(1, 2) for tensor in (query, key, value))
    if block_mask is not None and k.shape[0] == v.shape[0] == 1:
        k, v = k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
    options: dict[str, Any] = {"score_mod": score_mod, "block_mask": block_mask, "scale": scale}
    # Dynamo never sees a traced mod.
    if not torch.compiler.is_compiling():
        mods = problem_of(q, k, v, **options).mods
        if mods is not None and mods.opaque is not None:
            raise Unsupported(mods.opaque.reason)
    wants_max = return_aux is not None and bool(return_aux.max_scores)
    out, lse, *max_scores = attention(q, k, v, return_lse=True, return_max_scores=wants_max, **options)
    out = out.transpose(1, 2).contiguous() if query.is_contiguous() else out.transpose(1, 2)
    if return_aux is not None:
        return out, AuxOutput(lse if return_aux.lse else None, *max_scores)
    return (out, lse) if return_lse else out


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Any,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: WindowSize = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Returned:
    """`torch.nn.attention.varlen.varlen_attn`. As in torch 2.11, grouped heads need no `enable_gqa`."""
    if num_splits is not None:
        raise Unsupported("num_splits asks for the original's order of summation")
    packed = (query, key, value, cu_seq_q, cu_seq_k, max_q, max_k)
    options: dict[str, Any] = {"softmax_scale": scale, "window_size": window_size, "return_attn_probs": True}
    if seqused_k is None:
        out, lse, _ = flash_attn.flash_attn_varlen_func(*packed, block_table=block_table, **options)
    elif block_table is None:
        out, lse = flash_attn_3.flash_attn_varlen_func(*packed, seqused_k=seqused_k, **options)
    else:
        paged = scoring(scale, False, window_size, 0)
        paged.update(page_table=block_table, cu_seqlens_q=cu_seq_q, max_seqlen_q=max_q)
        out, lse = forward_only(
            "block_table", packed[:3], lambda: kvcache_attention(query, key, value, seqused_k, return_lse=True, **paged)
        )
    return (out, lse) if return_aux is not None and return_aux.lse else out
