"""Products of float32 tiles on tensor cores, as exact as float32 arithmetic.

A float32 is the sum of three bfloat16 parts, which have its range. Six of the nine products of parts reach the last
bit of a result. Three TF32 products would take as long and keep two bits fewer, and wgmma cannot transpose TF32.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton._compat import IS_INTERPRETED
from attnkern.triton.common.primitives import from_bfloat16, to_bfloat16

_LOWEST = tl.constexpr(-3.4028234663852886e38)


class Parts(NamedTuple):
    high: tl.tensor
    middle: tl.tensor
    low: tl.tensor


@triton.jit
def parts_of(x: tl.tensor) -> Parts:
    """Their sum is exact from 2**-110 up, and within 2**-134 below. The smaller two of an infinity are NaN."""
    # Cut off, since the largest numbers would round to infinity.
    high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    middle = to_bfloat16(x - high)
    return Parts(to_bfloat16(high), middle, to_bfloat16(x - high - from_bfloat16(middle)))


@triton.jit
def transposed_parts(x: Parts) -> Parts:
    return Parts(x.high.T, x.middle.T, x.low.T)


@triton.jit
def split_product(a: Parts, b: Parts, SWAPPED: tl.constexpr = False) -> tl.tensor:
    """`a @ b`. With SWAPPED it has the bits of `(b.T @ a.T).T`.

    A tensor core truncates its running sum. So the small terms come first, and a longer sum is the caller's to keep.
    """
    small = _both_ways(a.high, b.low, a.low, b.high, _dot(a.middle, b.middle, None), SWAPPED)
    small = _both_ways(a.high, b.middle, a.middle, b.high, small, SWAPPED)
    # This drops a NaN. The product of the high parts is then infinite or NaN, as that of the numbers is.
    return _dot(a.high, b.high, tl.where(small == small, small, 0.0) if IS_INTERPRETED else tl.maximum(small, _LOWEST))


@triton.jit
def _both_ways(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, acc: tl.tensor, SWAPPED: tl.constexpr
) -> tl.tensor:
    return _dot(a, b, _dot(c, d, acc)) if SWAPPED else _dot(c, d, _dot(a, b, acc))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: "tl.tensor | None") -> tl.tensor:
    if IS_INTERPRETED:
        a, b = from_bfloat16(a), from_bfloat16(b)
    return tl.dot(a, b, acc)
