"""The rotary embedding of `flash_attn_with_kvcache`, as an op: one kernel, where PyTorch would launch a dozen."""

import math
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.api.validation.tensors import INPUT_DTYPES, check_tensor
from attnkern.dispatch.ops import define
from attnkern.reference.paged_kv import movable
from attnkern.semantics import dtypes
from attnkern.semantics.offsets import locate, may_read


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


_HAS_TRITON = find_spec("triton") is not None
_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, offsets: Tensor | None, step: int, interleaved: bool
) -> Tensor:
    """Turns pairs of the first columns of `x`, in at least float32, and rounds once. Nothing is validated.

    Args:
        x: `[batch, seq, heads, dim]`; with `offsets`, `[tokens, heads, dim]`.
        cos, sin: `[positions, pairs]`, with neither size 0. A position outside them gives NaN.
        starts: `[batch]`. Row `i` of sequence `b` has the position `starts[b] + step * i`.
        offsets: `[batch + 1]`, for at least one sequence.
        step: 0 or 1.
        interleaved: Column `2 * j` pairs with the next. Otherwise column `j` pairs with `j + pairs`.
    """
    return _op(x, cos, sin, starts, offsets, step, interleaved)


def _run(
    x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, offsets: Tensor | None, step: int, interleaved: bool
) -> Tensor:
    if offsets is None:
        return _rotate_rows(x, cos, sin, starts, step, interleaved)
    # This must stay inside the op: Inductor of torch 2.11 searches a slice from the start of its base.
    token = torch.arange(x.shape[0], device=x.device)
    sequence, _ = locate(token, offsets[:-1], offsets[1:].contiguous())
    positions = (starts - offsets[:-1])[sequence] + token if step else starts[sequence]
    return _rotate_rows(x[:, None], cos, sin, positions, 0, interleaved).view(x.shape).detach()


def _rotate_rows(x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, step: int, interleaved: bool) -> Tensor:
    fits = x.numel() > 0 and all(tensor.dtype in _KERNEL_DTYPES for tensor in (x, cos, sin))
    if not (fits and _HAS_TRITON and x.is_cuda):
        return rotate_in_torch(x, cos, sin, starts, step, interleaved)
    from attnkern.triton.kvcache import rotary as kernel

    return kernel.rotate(x, cos, sin, starts, step, interleaved)


_op = define("rotate", _run.__annotations__, _run, lambda x, *rest: x.new_empty(x.shape))


def rotate_in_torch(x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor, step: int, interleaved: bool) -> Tensor:
    wide = x.to(torch.float64 if x.dtype == torch.float64 else torch.float32, copy=True)
    rows, pairs = cos.shape
    positions = starts[:, None] + step * torch.arange(x.shape[1], device=x.device)
    nearest = positions.clamp(0, rows - 1)
    cosine, sine = (movable(table)[nearest].view(table.dtype).to(wide.dtype)[:, :, None] for table in (cos, sin))
    cosine = cosine.masked_fill((nearest != positions)[..., None, None], math.nan)

    turning = wide[..., : 2 * pairs]
    first, second = (turning[..., ::2], turning[..., 1::2]) if interleaved else turning.chunk(2, 3)
    first[:], second[:] = first * cosine - second * sine, first * sine + second * cosine
    return dtypes.cast(wide, x.dtype).contiguous()
