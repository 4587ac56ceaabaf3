"""FlashAttention-3's calls without a cache. Those with MLA's shapes run as if their keys were in one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkern import fp8
from attnkern.api import attention, varlen_attention
from attnkern.compat.flash.chunks import in_chunks
from attnkern.compat.flash.forward_only import forward_only
from attnkern.compat.flash.slots import Slots, cut_at_used
from attnkern.kvcache import kvcache_attention
from attnkern.validation.options import longest
from attnkern.validation.tensors import check_offset_pair, checked_qkv
from attnkern.validation.values import check_side, may_read

# Wider values fit only the kernel for caches.
_WIDEST_TRAINED = 256

Result = tuple[Tensor, Tensor]


def dense(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, chunk: int, options: dict[str, Any]) -> Result:
    q, k, v = checked_qkv(q, k, v, ("batch", "seq", "heads", "dim"))

    def each(number: int) -> Tensor:
        return q.new_full((q.shape[0],), number, dtype=torch.int32)

    def attend() -> Result:
        if _is_latent(v, qv):
            return kvcache_attention(q, k, v, each(k.shape[1]), qv=qv, return_lse=True, **in_chunks(options, chunk))
        shift = each(k.shape[1] - q.shape[1]) if chunk and k.shape[1] != q.shape[1] else None
        return attention(q, k, v, return_lse=True, **in_chunks(options, chunk, shift))

    return _run(attend, q, k, v, qv)


def packed(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, queries: Slots, keys: Slots, chunk: int, options: dict[str, Any]
) -> Result:
    q, k, v = checked_qkv(q, k, v, ("tokens", "heads", "dim"))
    cu_q, cu_k = queries.offsets, keys.offsets
    check_offset_pair(cu_q, cu_k, q)
    # The caller's bounds need not cover the unused tokens.
    most_q = queries.longest if queries.used is None else q.shape[0]
    most_k = keys.longest if keys.used is None else k.shape[0]
    if may_read(cu_q):
        # Later checks would speak of offsets and tables that the caller never saw.
        check_side("q", cu_q, q.shape[0], most_q)
        check_side("k", cu_k, k.shape[0], most_k)
    if queries.used is not None or keys.used is not None:
        cu_q, cu_k, options = cut_at_used(queries, keys, options)

    def attend() -> Result:
        if not _is_latent(v, qv):
            shift = cu_k.diff() - cu_q.diff() if chunk else None
            return varlen_attention(
                q, k, v, cu_q, cu_k, most_q, most_k, return_lse=True, **in_chunks(options, chunk, shift)
            )
        # Each key is a page.
        width = longest("max_seqlen_k", keys.longest, k.shape[0])
        table = cu_k[:-1, None] + torch.arange(width, dtype=cu_k.dtype, device=k.device)
        lengths = torch.where(cu_q.diff() > 0, cu_k.diff(), 0)
        paging = {"page_table": table, "cu_seqlens_q": cu_q, "max_seqlen_q": most_q, **in_chunks(options, chunk)}
        return kvcache_attention(q, k[:, None], v[:, None], lengths, qv=qv, return_lse=True, **paging)

    return _run(attend, q, k, v, qv)


def _is_latent(v: Tensor, qv: Tensor | None) -> bool:
    return qv is not None or v.shape[-1] > _WIDEST_TRAINED


def _run(attend: Callable[[], Result], q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> Result:
    if _is_latent(v, qv):
        return forward_only(f"v wider than {_WIDEST_TRAINED}" if qv is None else "qv", (q, k, v, qv), attend)
    return forward_only("fp8", (q, k, v), attend) if k.dtype in fp8.DTYPES else attend()
