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
