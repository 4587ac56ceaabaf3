"""A tensor as the Gluon kernels take it: one TMA descriptor for each part of its head dim."""

import functools

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from attnkern.triton import tma


def descriptors(
    name: str, tensor: Tensor, rows: int, widths: tuple[int, ...], is_packed: bool, swizzle: int = 128
) -> dict[str, TensorDescriptor | None]:
    """The kernel's two arguments for one tensor. Triton cannot launch with descriptors inside a tuple."""
    tensor = tma.readable(tensor)
    shape, strides = tma.shape_and_strides(tensor, is_packed)
    main, *tail = (
        TensorDescriptor(
            tensor,
            shape,
            strides,
            tma.box(shape, rows, width),
            _layout(width, 8 * tensor.itemsize, len(shape), swizzle),
        )
        for width in widths
    )
    return {name: main, f"{name}_tail": tail[0] if tail else None}


@gluon.jit
def parts(main: gl.tensor, tail: "gl.tensor | None") -> gl.tuple:
    return (main,) if tail is None else (main, tail)


@gluon.constexpr_function
def shared_layout(row: int, bits: int, rank: int, swizzle: int, transposed: bool = False) -> gl.NVMMASharedLayout:
    """For rows of that many numbers, with a swizzle of at most that many bytes."""
    return gl.NVMMASharedLayout(min(swizzle, row * bits // 8), bits, rank, transposed)


_layout = functools.cache(shared_layout.fn)
