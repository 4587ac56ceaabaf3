"""A rotary embedding without gradients, as an op: one kernel on a GPU, where PyTorch would launch a dozen."""

from importlib.util import find_spec

import torch
from torch import Tensor

from attnkern.dispatch.ops import define
from attnkern.reference import rotary as reference
from attnkern.spans import locate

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
        return reference.rotate(x, cos, sin, starts, step, interleaved)
    from attnkern.triton import rotary as kernel

    return kernel.rotate(x, cos, sin, starts, step, interleaved)


_op = define("rotate", _run.__annotations__, _run, lambda x, *rest: x.new_empty(x.shape))
