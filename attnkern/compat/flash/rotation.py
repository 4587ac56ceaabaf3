"""The rotary embedding of `flash_attn_with_kvcache`."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.rotary import rotate
from attnkern.validation.tensors import INPUT_DTYPES, check_tensor
from attnkern.validation.values import may_read


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    seqlens: Tensor | None = None  # the position of each request's first new token, if it is not its length


def rotated(
    name: str, x: Tensor, offsets: Tensor | None, rotary: Rotary, lengths: Tensor, *, is_consecutive: bool
) -> Tensor:
    """`x` is packed if it has `offsets`. Unless they are consecutive, a request's tokens share one position."""
    cos, sin = _checked_tables(rotary, x)
    starts, step = lengths if rotary.seqlens is None else rotary.seqlens, int(is_consecutive)
    if starts.shape[0] == 0:
        return x
    if may_read(starts):
        _check_positions(
            name, starts, torch.full_like(starts, x.shape[1]) if offsets is None else offsets.diff(), step, cos
        )
    return rotate(x, cos, sin, starts, offsets, step, rotary.interleaved)


def _checked_tables(rotary: Rotary, x: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = rotary.cos, rotary.sin
    check_tensor("rotary_cos", cos, x, INPUT_DTYPES)
    check_tensor("rotary_sin", sin, x, INPUT_DTYPES)
    assert cos is not None and sin is not None
    if cos.ndim != 2 or cos.numel() == 0 or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"rotary_cos has shape {tuple(cos.shape)}; expected [positions, pairs], with 1 to {x.shape[-1] // 2} pairs"
        )
    if sin.shape != cos.shape:
        raise ValueError(f"rotary_sin has shape {tuple(sin.shape)}; expected {tuple(cos.shape)}, as rotary_cos has")
    return cos, sin


def _check_positions(name: str, starts: Tensor, counts: Tensor, step: int, cos: Tensor) -> None:
    for ends in (starts, starts + step * (counts - 1)):
        if (outside := ends[(counts > 0) & ((ends < 0) | (ends >= cos.shape[0]))]).numel():
            raise ValueError(f"rotary_cos has {cos.shape[0]} rows; expected one for position {outside[0]} of {name}")
