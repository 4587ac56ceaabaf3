"""FlashAttention-3's calls without a cache. Those with `qv` run as if their keys were in one.

The options say whether the lse is returned: fp8 is faster without it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern.api.attention import attention, varlen_attention
from attnkern.api.kvcache import kvcache_attention
from attnkern.api.validation.options import longest
from attnkern.api.validation.tensors import check_offset_pair, check_per_sequence, checked_qkv
from attnkern.api.validation.values import check_side
from attnkern.compat.flash.forward_only import forward_only
from attnkern.compat.flash.options import Returned, in_chunks
from attnkern.semantics import dtypes
from attnkern.semantics.offsets import may_read


class Slots(NamedTuple):
    offsets: Tensor
    longest: int  # of the used parts
    used: Tensor | None


def cut_at_used(queries: Slots, keys: Slots, options: dict[str, Any]) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Makes three sequences of each: its used tokens, its unused queries, and its unused keys.

    The last two have one side empty, so they cost no products and get zeros for their output and their gradients.
    """
    (q_count, q_fits), (k_count, k_fits) = _used("seqused_q", queries), _used("seqused_k", keys)
    fits, q_ends, k_ends = q_fits & k_fits, queries.offsets[1:], keys.offsets[1:]
    # An offset of -1 gives NaN to the sequences on both sides of it, and these then hold the slot's queries alone.
    q_used, k_used = torch.where(fits, queries.offsets[:-1] + q_count, -1), keys.offsets[:-1] + k_count * fits
    cu_seqlens_q = torch.cat([queries.offsets[:1], torch.stack([q_used, q_ends, q_ends], 1).flatten()])
    cu_seqlens_k = torch.cat([keys.offsets[:1], torch.stack([k_used, k_used, k_ends], 1).flatten()])
    descales = {
        name: _for_three(name, options[name], q_ends.shape[0]) for name in ("q_descale", "k_descale", "v_descale")
    }
    return cu_seqlens_q, cu_seqlens_k, {**options, **descales}


def _used(name: str, slots: Slots) -> tuple[Tensor, Tensor]:
    """How many tokens of each slot are used, and whether it has that many."""
    sizes = slots.offsets.diff()
    used = sizes if slots.used is None else slots.used
    check_per_sequence(name, used, sizes, sizes.shape[0])
    fits = (used >= 0) & (used <= sizes)
    if may_read(used) and not fits.all():
        at = int((~fits).nonzero()[0])
        raise ValueError(f"{name} has {used[at]} at index {at}; expected 0 to {sizes[at]}, its slot")
    return used, fits


def _for_three(name: str, descale: Any, sequences: int) -> Any:
    if not (isinstance(descale, Tensor) and descale.ndim == 2):
        return descale
    if descale.shape[0] != sequences:
        raise ValueError(f"{name} has shape {tuple(descale.shape)}; expected a row for each of {sequences} sequences")
    return descale.repeat_interleave(3, 0)


def dense(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, chunk: int, options: dict[str, Any]) -> Returned:
    q, k, v = checked_qkv(q, k, v, ("batch", "seq", "heads", "dim"))

    def each(number: int) -> Tensor:
        return q.new_full((q.shape[0],), number, dtype=torch.int32)

    def attend() -> Returned:
        if qv is not None:
            return kvcache_attention(q, k, v, each(k.shape[1]), qv=qv, **in_chunks(options, chunk))
        shift = each(k.shape[1] - q.shape[1]) if chunk and k.shape[1] != q.shape[1] else None
        return attention(q, k, v, **in_chunks(options, chunk, shift))

    return _run(attend, q, k, v, qv)


def packed(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, queries: Slots, keys: Slots, chunk: int, options: dict[str, Any]
) -> Returned:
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

    def attend() -> Returned:
        if qv is None:
            shift = cu_k.diff() - cu_q.diff() if chunk else None
            return varlen_attention(q, k, v, cu_q, cu_k, most_q, most_k, **in_chunks(options, chunk, shift))
        # Each key is a page.
        width = longest("max_seqlen_k", keys.longest, k.shape[0])
        table = cu_k[:-1, None] + torch.arange(width, dtype=cu_k.dtype, device=k.device)
        lengths = torch.where(cu_q.diff() > 0, cu_k.diff(), 0)
        paging = {"page_table": table, "cu_seqlens_q": cu_q, "max_seqlen_q": most_q, **in_chunks(options, chunk)}
        return kvcache_attention(q, k[:, None], v[:, None], lengths, qv=qv, **paging)

    return _run(attend, q, k, v, qv)


def _run(attend: Callable[[], Returned], q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> Returned:
    if qv is not None:
        return forward_only("qv", (q, k, v, qv), attend)
    return forward_only("fp8", (q, k, v), attend) if k.dtype in dtypes.FP8_DTYPES else attend()
