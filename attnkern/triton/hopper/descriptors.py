"""A tensor as the Gluon kernels take it: one TMA descriptor for each part of its head dim."""

import functools

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from attnkern.triton._compat import DescriptorError
from attnkern.triton.runtime import tensors


def descriptors(
    name: str, tensor: Tensor, rows: int, widths: tuple[int, ...], is_packed: bool, swizzle: int = 128
) -> dict[str, TensorDescriptor | None]:
    """The kernel's two arguments for one tensor. Triton cannot launch with descriptors inside a tuple."""
    tensor = tensors.readable(tensor)
    shape, strides = tensors.shape_and_strides(tensor, is_packed)
    main, *tail = (descriptor_of(tensor, shape, strides, tensors.box(shape, rows, width), swizzle) for width in widths)
    return {name: main, f"{name}_tail": tail[0] if tail else None}


def unswizzled(tensor: Tensor, block: list[int]) -> TensorDescriptor:
    return descriptor_of(tensor, list(tensor.shape), list(tensor.stride()), block, swizzle=0)


def descriptor_of(
    tensor: Tensor, shape: list[int], strides: list[int], block: list[int], swizzle: int
) -> TensorDescriptor:
    try:
        layout = _layout(block[-1], 8 * tensor.itemsize, len(block), swizzle)
        return TensorDescriptor(tensor, shape, strides, block, layout)
    except (AttributeError, TypeError) as error:
        raise DescriptorError from error


@gluon.jit
def parts(main: gl.tensor, tail: "gl.tensor | None") -> gl.tuple:
    return (main,) if tail is None else (main, tail)


@gluon.constexpr_function
def shared_layout(row: int, bits: int, rank: int, swizzle: int, transposed: bool = False) -> gl.NVMMASharedLayout:
    """For rows of that many numbers, with a swizzle of at most that many bytes."""
    return gl.NVMMASharedLayout(min(swizzle, row * bits // 8), bits, rank, transposed)


_layout = functools.cache(shared_layout.fn)
