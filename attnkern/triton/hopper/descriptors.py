"""A tensor as the Gluon kernels take it: one TMA descriptor for each part of its head dim."""

import functools

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from attnkern.triton import tma
from attnkern.triton.launch import column_parts


def descriptors(
    name: str, tensor: Tensor, rows: int, columns: int, is_packed: bool
) -> dict[str, TensorDescriptor | None]:
    """The kernel's two arguments for one tensor. Triton cannot launch with descriptors inside a tuple."""
    tensor = tma.readable(tensor)
    shape, strides = tma.shape_and_strides(tensor, is_packed)
    main, *tail = (
        TensorDescriptor(tensor, shape, strides, tma.box(shape, rows, width), _layout(width, len(shape)))
        for width in column_parts(columns)
    )
    return {name: main, f"{name}_tail": tail[0] if tail else None}


@gluon.jit
def parts(main: gl.tensor, tail: "gl.tensor | None") -> gl.tuple:
    return (main,) if tail is None else (main, tail)


@functools.cache
def _layout(width: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=min(128, 2 * width), element_bitwidth=16, rank=rank)
