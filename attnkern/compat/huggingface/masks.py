"""Finds the cheapest form of a model's mask. It runs once in a forward pass for each kind of layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attnkern import Unsupported
from attnkern.api import invariance
from attnkern.api.validation.options import Window
from attnkern.compat.huggingface.record import Mask
from attnkern.mods.ir.traced import MaskMod


def describe(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskMod = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    *,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    config: Any = None,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **unused: Any,
) -> Mask | None:
    """The mask function. `mask_function` and the 2-D `attention_mask` count tokens from the start of the text.

    There the first query is token `q_offset`, and the first key is token `kv_offset`.
    """
    if isinstance(attention_mask, Mask):
        # With a static cache, `generate` makes the mask and the model then asks again.
        return attention_mask
    if invariance.is_on and kv_offset != 0:
        raise Unsupported(
            "invariant=True needs each key at its position, and this cache has dropped those left of the window: "
            "pass past_key_values=DynamicCache()"
        )
    if isinstance(q_offset, Tensor):
        # It is a static cache's own counter, which the first layer advances.
        q_offset = q_offset.clone()
    device = torch.device(device)
    # Eager attention's mask ignores further rows.
    attention_mask = None if attention_mask is None else attention_mask[:batch_size]
    arguments = (batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask)
    dense = partial(masking_utils.eager_mask, *arguments, dtype=dtype, use_vmap=use_vmap, device=device)
    mask = partial(Mask, torch.Size((batch_size, 1, q_length, kv_length)), dtype, device, dense)

    if mask_function is masking_utils.bidirectional_mask_function:
        kept = _kept_unless_all(attention_mask, kv_offset, kv_length)
        # Eager attention gets None here too, and some models take another path if there is a mask.
        return None if kept is None and allow_is_bidirectional_skip else mask(kept=kept)

    is_causal = mask_function is masking_utils.causal_mask_function
    if not isinstance(q_offset, Tensor):
        keys = q_offset + q_length - kv_offset
        window = _sliding_window(config, local_size, allow_is_causal_skip, allow_is_bidirectional_skip)
        # A step of decoding that may not skip its mask may be compiled, so it must look like every other step.
        is_band = (is_causal and (allow_is_causal_skip or q_length > 1)) or window is not None
        causal = is_causal or allow_is_causal_skip
        if is_band and (keys == kv_length or (causal and 0 < keys < kv_length)):
            kept = _kept_unless_all(attention_mask, kv_offset, keys)
            spans = _spans(kept, batch_size) if causal and kept is not None else None
            packs = invariance.is_on and causal and kept is not None and spans is None and q_length == keys
            band = partial(mask, keys=None if keys == kv_length else keys, causal=causal, window=window, kept=kept)
            return band(spans=spans, offsets=_offsets(kept, batch_size) if packs else None)

    has_counter = is_causal and isinstance(q_offset, Tensor)
    if q_length == 1 and not has_counter:
        # One row is small, and as a tensor it needs no kernel of its own for each pattern.
        row = masking_utils.sdpa_mask(*arguments, allow_is_causal_skip=False, use_vmap=use_vmap, device=device)
        return mask(kept=row.contiguous())

    mask_mod = _shifted(mask_function, q_offset, kv_offset, device)
    if is_causal and isinstance(q_offset, Tensor):
        filled = (q_offset + (q_length - kv_offset)).repeat(batch_size)
        return mask(kept=_kept(attention_mask, kv_offset, kv_length), mask_mod=mask_mod, filled=filled)
    return mask(kept=_kept_unless_all(attention_mask, kv_offset, kv_length), mask_mod=mask_mod)


def _sliding_window(config: Any, size: int | None, is_plain_causal: bool, is_plain_both_ways: bool) -> Window | None:
    """transformers allows a skip only if nothing is laid over the pattern. Its `local_size` may also be a chunk's."""
    if size is None or size != getattr(config, "sliding_window", None):
        return None
    if is_plain_causal and size != getattr(config, "attention_chunk_size", None):
        return size - 1, 0
    return (size, size) if is_plain_both_ways else None


def _kept(attention_mask: Tensor | None, first: int, keys: int) -> Tensor | None:
    if attention_mask is None:
        return None
    kept = attention_mask[:, first : first + keys].bool()
    # This also copies: a view at another alignment would compile another kernel.
    return torch.cat([kept, kept.new_zeros(kept.shape[0], keys - kept.shape[1])], dim=1)[:, None, None]


def _kept_unless_all(attention_mask: Tensor | None, first: int, keys: int) -> Tensor | None:
    """Tokenizers give a mask even where nothing is padded. One wait for the device spares every layer a mod."""
    if attention_mask is not None and not is_tracing(attention_mask):
        given = attention_mask[:, first : first + keys]
        if given.shape[1] == keys and given.all():
            return None
    return _kept(attention_mask, first, keys)


def _spans(kept: Tensor, batch_size: int) -> tuple[Tensor, Tensor] | None:
    """`generate` pads on the left. As a cache's `cache_leftpad`, that needs no mod, and its keys are never read."""
    if torch.is_grad_enabled() or is_tracing(kept) or len(kept) != batch_size:
        return None
    keys = kept.shape[-1]
    padding = ~kept.view(batch_size, keys)
    if (padding[:, 1:] > padding[:, :-1]).any():
        return None
    counts = padding.sum(1)
    return counts, torch.full_like(counts, keys)


def _offsets(kept: Any, batch_size: int) -> tuple[Tensor, Tensor] | None:
    """An invariant call takes no mod. A row without holes runs packed, after its padding's queries and keys."""
    if is_tracing(kept) or len(kept) != batch_size:
        return None
    rows = kept.view(batch_size, -1)
    if ((rows[:, 1:] > rows[:, :-1]).sum(1) + rows[:, 0] > 1).any():
        return None
    starts = rows.int().argmax(1) + torch.arange(batch_size, device=rows.device) * rows.shape[1]
    ends = functional.pad(starts + rows.sum(1), (1, 0))
    of_queries, of_keys = (torch.stack([ends[:-1], cut, starts], 1).flatten() for cut in (starts, ends[:-1]))
    return torch.cat([of_queries, ends[-1:]]), torch.cat([of_keys, ends[-1:]])


def _shifted(mask_function: MaskMod, q_offset: int | Tensor, kv_offset: int, device: torch.device) -> MaskMod:
    if not isinstance(q_offset, Tensor):
        if q_offset == 0 and kv_offset == 0:
            return mask_function
        # A Python number in a mod would compile a kernel for each of its values.
        q_offset = torch.full((), q_offset, device=device)
    first_query, first_key = q_offset.int(), torch.full((), kv_offset, dtype=torch.int32, device=device)
    return lambda b, h, q_idx, kv_idx: mask_function(b, h, q_idx + first_query, kv_idx + first_key)
