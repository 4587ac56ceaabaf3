"""A tensor as the portable kernels take it: through a TMA descriptor, or through pointers."""

import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attnkern.triton import tma
from attnkern.triton.device.tiles import Pointers, Source
from attnkern.triton.launch import block_width


def source_of(tensor: Tensor, rows: int, *, use_tma: bool, is_packed: bool, least: int = 16) -> Source:
    width = block_width(tensor.shape[3], least)
    if use_tma:
        tensor = tma.readable(tensor)
        shape, strides = tma.shape_and_strides(tensor, is_packed)
        return TensorDescriptor(tensor, shape, strides, tma.box(shape, rows, width))
    return pointers_to(tensor, rows, width)


def pointers_to(tensor: Tensor, rows: int, width: int) -> Pointers:
    batch_stride, row_stride, head_stride, dim_stride = tensor.stride()
    multiple = 8 if (batch_stride | row_stride | head_stride) % 8 == 0 else 1
    constants = map(tl.constexpr, (tensor.shape[3], multiple, rows, width))
    return Pointers(tensor, batch_stride, row_stride, head_stride, dim_stride, *constants)


def new_target(like: Tensor, shape: tuple[int, ...], *, use_tma: bool) -> Tensor:
    """An empty result that `source_of` will not copy. It may be a view of wider rows."""
    return tma.empty(like, *shape) if use_tma else like.new_empty(shape)
