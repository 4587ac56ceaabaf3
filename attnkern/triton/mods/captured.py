"""Captured tensors as kernel arguments, and the little about them that is compiled in."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from attnkern.triton.device.primitives import disguise

_VECTOR_BYTES = 16


class Form(NamedTuple):
    axes: int
    has_runs: bool  # whether the last stride is 1
    is_huge: bool  # whether offsets need 64 bits
    multiple: int  # divides the last size and the other strides


def form_of(tensor: Tensor, is_bias: bool) -> Form:
    """Only a bias is read in vectors where its rows allow, since that compiles again for sizes that do not."""
    shape, strides = tensor.shape, tensor.stride()
    has_runs = bool(shape) and (strides[-1] == 1 or shape[-1] == 1)
    span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    vector = _VECTOR_BYTES // tensor.itemsize
    is_aligned = is_bias and has_runs and all(number % vector == 0 for number in (shape[-1], *_strides(tensor)[:-1]))
    return Form(len(shape), has_runs, max(span + 1, tensor.numel()) >= 1 << 31, vector if is_aligned else 1)


def arguments_of(tensors: Sequence[Tensor]) -> tuple[Tensor | int, ...]:
    """One flat tuple: Triton spends time at each launch on every tuple inside another."""
    arguments: list[Tensor | int] = []
    for tensor in tensors:
        arguments.append(tensor)
        for size, stride in zip(tensor.shape, _strides(tensor), strict=True):
            arguments += disguise(size), disguise(stride)
    return tuple(arguments)


def pointer_at(forms: Sequence[Form], slot: int) -> int:
    """The place of a tensor among the arguments. The size and stride of each axis follow it."""
    return sum(1 + 2 * form.axes for form in forms[:slot])


def _strides(tensor: Tensor) -> list[int]:
    return [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
