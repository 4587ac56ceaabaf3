"""Packed sequences that use only the start of their slots: FlashAttention-3's `seqused_q` and `seqused_k`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern.validation.tensors import check_per_sequence
from attnkern.validation.values import may_read


class Slots(NamedTuple):
    offsets: Tensor
    longest: int  # of the used parts
    used: Tensor | None


def cut_at_used(queries: Slots, keys: Slots, options: dict[str, Any]) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Makes three sequences of each: its used tokens, its unused queries, and its unused keys.

    The last two have one side empty, so they cost no products and get zeros for their output and their gradients.
    """
    q_used, q_ends = _ends("seqused_q", queries)
    k_used, k_ends = _ends("seqused_k", keys)
    cu_seqlens_q = torch.cat([queries.offsets[:1], torch.stack([q_used, q_ends, q_ends], 1).flatten()])
    cu_seqlens_k = torch.cat([keys.offsets[:1], torch.stack([k_used, k_used, k_ends], 1).flatten()])
    descales = {
        name: _for_three(name, options[name], q_ends.shape[0]) for name in ("q_descale", "k_descale", "v_descale")
    }
    return cu_seqlens_q, cu_seqlens_k, {**options, **descales}


def _ends(name: str, slots: Slots) -> tuple[Tensor, Tensor]:
    """Where the used tokens of each slot end, and where the slot does."""
    starts, ends, used = slots.offsets[:-1], slots.offsets[1:], slots.used
    if used is None:
        return ends, ends
    check_per_sequence(name, used, ends, ends.shape[0])
    if may_read(used) and (bad := ((used < 0) | (used > ends - starts)).nonzero()).numel():
        at = int(bad[0])
        raise ValueError(f"{name} has {used[at]} at index {at}; expected 0 to {ends[at] - starts[at]}, its slot")
    return starts + used, ends


def _for_three(name: str, descale: Any, sequences: int) -> Any:
    if not (isinstance(descale, Tensor) and descale.ndim == 2):
        return descale
    if descale.shape[0] != sequences:
        raise ValueError(f"{name} has shape {tuple(descale.shape)}; expected a row for each of {sequences} sequences")
    return descale.repeat_interleave(3, 0)
