"""`flash_attn.bert_padding`: from a padded batch to packed tokens, and back. Unpadding waits for the device."""

import torch
from torch import Tensor
from torch.nn import functional

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """The other rows are 0."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens, their places in the flat batch, their offsets, the longest length, and each row's used tokens.

    The masks are `[batch, seq]`. A token of `unused_mask` gets a slot, and does not count as used.
    """
    _check_mask("attention_mask", attention_mask, hidden_states)
    is_used = attention_mask != 0
    has_slot = is_used if unused_mask is None else is_used | (unused_mask != 0)
    return *_packed(hidden_states, has_slot, has_slot.sum(1)), is_used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of `attention_mask_in_length` lists the lengths of the samples in that row, and then zeros."""
    lengths = attention_mask_in_length
    _check_mask("attention_mask_in_length", lengths, hidden_states)
    has_slot = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, has_slot, lengths[lengths != 0])


def _packed(hidden_states: Tensor, has_slot: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices, lengths = has_slot.flatten().nonzero().squeeze(1), functional.pad(lengths, (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    if mask.shape != hidden_states.shape[:2]:
        expected = tuple(hidden_states.shape[:2])
        raise ValueError(f"{name} has shape {tuple(mask.shape)}; expected [batch, seq] = {expected}")
