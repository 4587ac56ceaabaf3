"""Attention within the sequences that `cu_seq_lens_q` and `cu_seq_lens_k` mark in a model's rows."""

from typing import Any

import torch
from torch import Tensor

from attnkern import varlen_attention
from attnkern.api.validation.options import Options
from attnkern.mods.ir.traced import MaskMod


def can_run_packed(options: Options) -> bool:
    """A float bias, a `BlockMask` and indices are laid out by rows, and a packed call would read them by sequences."""
    bias, lists = options.get("bias"), map(options.get, ("block_mask", "key_indices", "block_indices"))
    return all(given is None for given in lists) and (bias is None or not bias.is_floating_point())


def attend_packed(q: Tensor, k: Tensor, v: Tensor, options: Options, keywords: dict[str, Any]) -> Tensor:
    """The offsets count through the rows of `[batch, seq, heads, dim]` tensors, one row after another."""
    starts_q, starts_k = _offsets("cu_seq_lens_q", keywords, q), _offsets("cu_seq_lens_k", keywords, q)
    kept, mask_mod = options.pop("bias", None), options.pop("mask_mod", None)
    if kept is not None:
        mask_mod = also_kept(mask_mod, kept)
    if mask_mod is not None:
        options["mask_mod"] = _within_sequences(mask_mod, starts_q, starts_k, q, k)
    longest_q, longest_k = _bound(keywords.get("max_length_q"), q), _bound(keywords.get("max_length_k"), k)
    packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    return varlen_attention(*packed, starts_q, starts_k, longest_q, longest_k, **options).unflatten(0, q.shape[:2])


def keep_within_sequences(q: Tensor, k: Tensor, options: Options, keywords: dict[str, Any]) -> None:
    """Adds the offsets to the options of a call on whole rows, as a mod."""
    of_query, of_key = _sequence_ids("cu_seq_lens_q", keywords, q), _sequence_ids("cu_seq_lens_k", keywords, k)

    def same(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return of_query[b, q_idx] == of_key[b, kv_idx]

    if options.get("block_mask") is not None:
        # A `BlockMask` takes the place of `mask_mod`.
        options["score_mod"] = lambda score, *place: torch.where(same(*place), score, -torch.inf)
    elif (mask_mod := options.get("mask_mod")) is not None:
        options["mask_mod"] = lambda *place: same(*place) & mask_mod(*place)
    else:
        options["mask_mod"] = same


def also_kept(mask_mod: MaskMod | None, kept: Tensor) -> MaskMod:
    """A 4-D boolean mask as part of a mod. Its axes of size 1 broadcast."""
    if mask_mod is None:
        return lambda b, h, q_idx, kv_idx: kept[b, h, q_idx, kv_idx]
    return lambda b, h, q_idx, kv_idx: kept[b, h, q_idx, kv_idx] & mask_mod(b, h, q_idx, kv_idx)


def _offsets(name: str, keywords: dict[str, Any], q: Tensor) -> Tensor:
    offsets = keywords.get(name)
    if not isinstance(offsets, Tensor):
        raise TypeError(
            f"{name} is a {type(offsets).__name__}; expected a tensor for both of cu_seq_lens_q and cu_seq_lens_k"
        )
    return offsets.to(q.device)


def _sequence_ids(name: str, keywords: dict[str, Any], rows: Tensor) -> Tensor:
    tokens = torch.arange(rows.shape[0] * rows.shape[1], device=rows.device).view(rows.shape[:2])
    return torch.searchsorted(_offsets(name, keywords, rows).long(), tokens, right=True, out_int32=True)


def _bound(longest: int | Tensor | None, rows: Tensor) -> int:
    """Any upper bound will do, and reading a tensor would wait for the device."""
    return rows.shape[0] * rows.shape[1] if longest is None or isinstance(longest, Tensor) else longest


def _within_sequences(mask_mod: MaskMod, starts_q: Tensor, starts_k: Tensor, q: Tensor, k: Tensor) -> MaskMod:
    """The model's mod counts from the start of a row, and a packed call from the start of a sequence."""
    if q.shape[0] == 1:
        return lambda s, h, q_idx, kv_idx: mask_mod(s.new_zeros(()), h, starts_q[s] + q_idx, starts_k[s] + kv_idx)
    seq_q, seq_k = starts_q.new_full((), q.shape[1]), starts_k.new_full((), k.shape[1])

    def in_rows(s: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        row = starts_q[s] // seq_q
        return mask_mod(row, h, starts_q[s] - row * seq_q + q_idx, starts_k[s] - row * seq_k + kv_idx)

    return in_rows
