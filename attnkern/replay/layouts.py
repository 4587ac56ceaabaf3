"""The shape and strides that PyTorch gives the result of a step, computed from sizes that may vary.

Each rule takes the layout of the step's tensor, and then its other arguments. It gives None for what it does not cover.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Layout(NamedTuple):
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any = 0  # from the tensor of which it is a view, in elements

    def is_contiguous(self) -> bool:
        return 0 in self.shape or _is_dense(self.shape, self.strides)


def _is_dense(shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    """The stride is asked about first, so that a batch of one takes the same replay as any other."""
    expected = contiguous(shape).strides
    return all(stride == wanted or size == 1 for size, stride, wanted in zip(shape, strides, expected, strict=True))


def contiguous(shape: Sequence[Any]) -> Layout:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.append(strides[-1] * (size or 1))
    return Layout(tuple(shape), tuple(reversed(strides)) if shape else ())


def _shape(sizes: Sequence[Any]) -> Sequence[Any]:
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


def _new(_: Layout | None, *sizes: Any, dtype: Any = None, device: Any = None) -> Layout:
    return contiguous(_shape(sizes))


def _new_full(_: Layout | None, shape: Sequence[Any], value: Any, *, dtype: Any = None) -> Layout:
    return contiguous(shape)


def _as_strided(_: Layout | None, shape: Sequence[Any], strides: Sequence[Any]) -> Layout:
    return Layout(tuple(shape), tuple(strides))


def _same(layout: Layout) -> Layout:
    return Layout(layout.shape, layout.strides)


def _converted(layout: Layout, dtype: Any = torch.float32) -> Layout | None:
    """A copy keeps the strides of a tensor without gaps."""
    axes = sorted(zip(layout.strides, layout.shape, strict=True), reverse=True)
    is_dense = _is_dense([size for _, size in axes], [stride for stride, _ in axes])
    return _same(layout) if isinstance(dtype, torch.dtype) and is_dense else None


def _transposed(layout: Layout, first: int, second: int) -> Layout:
    shape, strides = list(layout.shape), list(layout.strides)
    for numbers in (shape, strides):
        numbers[first], numbers[second] = numbers[second], numbers[first]
    return Layout(tuple(shape), tuple(strides))


def _flattened(layout: Layout, first: int, last: int) -> Layout | None:
    shape = layout.shape
    if not 0 <= first < last or 0 in shape or layout.strides[-1] != 1 or not layout.is_contiguous():
        return None
    return contiguous((*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


def _expanded(layout: Layout, *sizes: Any) -> Layout:
    shape, added = list(_shape(sizes)), len(_shape(sizes)) - len(layout.shape)
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape) if layout.shape else 0)):
        if axis >= added:
            size, stride = layout.shape[axis - added], layout.strides[axis - added]
        else:
            size, stride = 1, shape[axis + 1] * strides[axis + 1]
        if shape[axis] == -1:
            shape[axis] = size
        strides[axis] = stride if size == shape[axis] else 0
    return Layout(tuple(shape), tuple(strides))


def _indexed(layout: Layout, key: Any) -> Layout | None:
    items = key if isinstance(key, tuple) else (key,)
    shape, strides, offset, axis = list(layout.shape), list(layout.strides), 0, 0
    for item in items:
        if item is Ellipsis:
            axis += len(layout.shape) - sum(isinstance(each, slice) for each in items)
            continue
        if item is None:
            strides.insert(axis, shape[axis] * strides[axis] if axis < len(shape) else 1)
            shape.insert(axis, 1)
        elif isinstance(item, slice) and item.step is None:
            start, stop = 0 if item.start is None else item.start, shape[axis] if item.stop is None else item.stop
            if not 0 <= start <= stop <= shape[axis]:
                return None
            shape[axis], offset = stop - start, offset + (0 if item.start is None else start * strides[axis])
        else:
            return None
        axis += 1
    return Layout(tuple(shape), tuple(strides), offset)


# These need not know the layout of their tensor.
FROM_ARGUMENTS: dict[str, Callable[..., Layout]] = {
    "new_empty": _new,
    "new_zeros": _new,
    "new_full": _new_full,
    "zeros": _new,
    "as_strided": _as_strided,
}
FROM_LAYOUT: dict[str, Callable[..., Layout | None]] = {
    "__getitem__": _indexed,
    "contiguous": lambda layout: contiguous(layout.shape),
    "detach": _same,
    "expand": _expanded,
    "flatten": _flattened,
    "float": _converted,
    "to": _converted,
    "transpose": _transposed,
}
