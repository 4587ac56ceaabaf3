"""A rotary embedding in plain PyTorch."""

import math

import torch
from torch import Tensor

from attnkern import fp8
from attnkern.reference.pool import movable


def rotate(x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, step: int, interleaved: bool) -> Tensor:
    wide = x.to(torch.float64 if x.dtype == torch.float64 else torch.float32, copy=True)
    rows, pairs = cos.shape
    positions = starts[:, None] + step * torch.arange(x.shape[1], device=x.device)
    nearest = positions.clamp(0, rows - 1)
    cosine, sine = (movable(table)[nearest].view(table.dtype).to(wide.dtype)[:, :, None] for table in (cos, sin))
    cosine = cosine.masked_fill((nearest != positions)[..., None, None], math.nan)

    turning = wide[..., : 2 * pairs]
    first, second = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, 3)
    first[:], second[:] = first * cosine - second * sine, first * sine + second * cosine
    return fp8.cast(wide, x.dtype).contiguous()
