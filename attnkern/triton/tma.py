"""Tensors in the form that the TMA unit takes: contiguous rows that start on 16-byte boundaries."""

from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor

from attnkern.problem import ALIGNMENT, has_aligned_strides


def can_address(tensor: Tensor) -> bool:
    return tensor.data_ptr() % ALIGNMENT == 0 and has_aligned_strides(tensor)


def readable(tensor: Tensor) -> Tensor:
    """`tensor` itself if TMA can address it, and otherwise a copy."""
    return tensor if can_address(tensor) else empty(tensor, *tensor.shape).copy_(tensor)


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
