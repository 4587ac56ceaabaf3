"""A tensor as a kernel takes it: through pointers, or through a TMA descriptor.

TMA needs contiguous rows that start on 16-byte boundaries.
"""

import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from attnkern.problem import ALIGNMENT, Problem, has_aligned_strides
from attnkern.triton.common.load_store import Pointers, Source


def can_address(tensor: Tensor) -> bool:
    return tensor.data_ptr() % ALIGNMENT == 0 and has_aligned_strides(tensor)


def readable(tensor: Tensor) -> Tensor:
    """`tensor` itself if TMA can address it, and otherwise a copy."""
    return tensor if can_address(tensor) else empty(tensor, *tensor.shape).copy_(tensor)


def starts_with(k: Tensor, v: Tensor) -> bool:
    """Whether V is a view of the first columns of K, as in MLA."""
    return v.data_ptr() == k.data_ptr() and v.stride() == k.stride() and v.shape[3] <= k.shape[3]


def empty(like: Tensor, batch: int, seq: int, heads: int, dim: int) -> Tensor:
    """It is contiguous unless its rows had to be padded."""
    padding = -dim % (ALIGNMENT // like.element_size())
    padded = like.new_empty((batch, seq, heads, dim + padding))
    return padded[..., :dim] if padding else padded


def shape_and_strides(tensor: Tensor, is_packed: bool) -> tuple[list[int], list[int]]:
    """As `[batch, heads, seq, dim]`, so that a tile is the last two axes. An axis of one may have had any stride.

    Packed tensors have two axes in place of the batch, by which TMA checks rows against the end of any sequence.
    """
    batch, seq, heads, dim = tensor.shape
    batch_stride, row_stride, head_stride, _ = tensor.stride()
    outer = ((batch, batch_stride), (heads, head_stride), (seq, row_stride))
    shape, strides = [batch, heads, seq, dim], [*(ALIGNMENT if size == 1 else stride for size, stride in outer), 1]
    if is_packed:
        ragged = create_ragged_descriptor(tensor.as_strided(shape[1:], strides[1:]), [1, 1, 1], ragged_dim=1)
        return ragged.shape, ragged.strides
    return shape, strides


def box(shape: list[int], rows: int, width: int) -> list[int]:
    return [1] * (len(shape) - 2) + [rows, width]


def source_of(
    tensor: Tensor, rows: int, *, use_tma: bool, is_packed: bool, least: int = 16, width: int | None = None
) -> Source:
    """A tile holds whole rows, unless it is given a `width`."""
    width = width or block_width(tensor.shape[3], least)
    if use_tma:
        tensor = readable(tensor)
        shape, strides = shape_and_strides(tensor, is_packed)
        return TensorDescriptor(tensor, shape, strides, box(shape, rows, width))
    return pointers_to(tensor, rows, width)


def pointers_to(tensor: Tensor, rows: int, width: int) -> Pointers:
    batch_stride, row_stride, head_stride, dim_stride = tensor.stride()
    # An axis of one may have any stride.
    is_aligned = (batch_stride | row_stride | head_stride) % 8 == 0 or all(
        stride % 8 == 0 or size == 1 for size, stride in zip(tensor.shape[:3], tensor.stride()[:3], strict=True)
    )
    multiple = 8 if is_aligned else 1
    constants = map(tl.constexpr, (tensor.shape[3], multiple, rows, width))
    return Pointers(tensor, batch_stride, row_stride, head_stride, dim_stride, *constants)


def new_target(like: Tensor, shape: tuple[int, ...], *, use_tma: bool) -> Tensor:
    """An empty result that `source_of` will not copy. It may be a view of wider rows."""
    return empty(like, *shape) if use_tma else like.new_empty(shape)


def block_width(dim: int, least: int = 16) -> int:
    """The narrowest power of two that holds a head dim and that the tensor cores take."""
    # A constant of the kernel, even in a recording that leaves the head dim open.
    return int(max(least, 1 << (dim - 1).bit_length()))


def column_parts(columns: int, least: int = 16) -> tuple[int, ...]:
    """The one or two powers of two that cover the columns with the least padding."""
    main = block_width(columns, least) // 2
    tail = block_width(columns - main, least)
    return (main, tail) if main >= 64 and tail < main else (2 * main,)


def least_width(problem: Problem) -> int:
    """A step of the tensor cores takes 32 bytes of a row."""
    return 32 if problem.k.itemsize == 1 else 16
