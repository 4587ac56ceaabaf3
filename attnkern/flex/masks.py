"""Mask mods. They capture tensors rather than numbers, so a new value compiles nothing."""

from collections.abc import Callable

from torch import Tensor

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def band(lowest: Tensor, highest: Tensor) -> MaskMod:
    """Keeps the diagonals from `lowest` to `highest`, inclusive. Diagonal `d` is where `kv_idx - q_idx == d`.

    Each is a scalar, or `[seq_q]` where every query has its own.
    """

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx >= q_idx + of_query(lowest, q_idx)) & (kv_idx <= q_idx + of_query(highest, q_idx))

    return mask_mod


def of_query(values: Tensor, q_idx: Tensor) -> Tensor:
    return values if values.ndim == 0 else values[q_idx]
