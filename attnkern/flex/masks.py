"""Mask mods. They capture tensors rather than numbers, so a new value compiles nothing."""

from collections.abc import Callable

from torch import Tensor

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def band(lowest: Tensor, highest: Tensor) -> MaskMod:
    """Keeps the diagonals from `lowest` to `highest`, inclusive. Diagonal `d` is where `kv_idx - q_idx == d`."""

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx >= q_idx + lowest) & (kv_idx <= q_idx + highest)

    return mask_mod
