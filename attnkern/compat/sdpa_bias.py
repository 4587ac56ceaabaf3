"""Additive masks as PyTorch's users write them, with -1e9 or `finfo.min` for a hidden key."""

import torch
from torch import Tensor

from attnkern.mods.traced import ScoreMod


def levelling(bias: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *, top_left: bool = False) -> ScoreMod | None:
    """A score_mod that takes from each row the largest value of the 4-D `bias` that it sees, or None if none is needed.

    The backward pass gets the weights from a float32 lse. Beside -1e9 that has no room for the log of the number of
    keys, so a row with nothing larger would weigh each key 1. Subtracting after the bias is added keeps the rounding of
    that sum, and so the result, as PyTorch has it.
    """
    if bias is None or not bias.is_floating_point() or bias.numel() == 0:
        return None
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (bias, q, k, v))):
        return None
    largest = _largest_up_to_diagonal(bias.detach()) if top_left else bias.detach().amax(-1)
    level = largest.nan_to_num(0, 0, 0)

    def levelled(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        # Indices are clamped, which broadcasts the axes of size 1.
        return score - level[b, h, q_idx]

    return levelled


def _largest_up_to_diagonal(bias: Tensor) -> Tensor:
    rows, keys = bias.shape[-2:]
    if rows == 1:
        return bias[:, :, 0].cummax(-1).values
    is_later = torch.arange(keys, device=bias.device) > torch.arange(rows, device=bias.device)[:, None]
    return bias.masked_fill(is_later, -torch.inf).amax(-1)
