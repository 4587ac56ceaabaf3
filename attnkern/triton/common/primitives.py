"""What the functions that are written from Programs call, where Triton's own operation means something else."""

import triton
import triton.language as tl

from attnkern.triton._compat import IS_INTERPRETED, VECTORISES_TILES


def encode_int(number: int) -> int:
    """Never 1 or a multiple of 16, for which Triton compiles again whenever an integer is inside a tuple."""
    return 4 * number + 2


@triton.jit
def decode_int(encoded: tl.tensor, DTYPE: tl.constexpr = tl.int32) -> tl.tensor:
    return (encoded >> 2).to(DTYPE)


@triton.jit
def unsigned(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint64 if x.dtype.is_int64() else tl.uint32)


@triton.jit
def wrap_index(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """A negative index counts from the end, and one that is still outside is clamped."""
    return tl.where(index < 0, tl.maximum(index + size, 0), tl.minimum(index, size - 1)).to(size.dtype)


@triton.jit
def clamp_index(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """In one instruction, for an index that is negative only in the padding of a tile."""
    return tl.minimum(unsigned(index), unsigned(size - 1)).to(size.dtype)


@triton.jit
def load_run(start: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """`start[clamp_index(index, size)]`. Neighbours keep neighbouring addresses, and so need no arithmetic each."""
    return tl.load(start + index, unsigned(index) < unsigned(size), other=tl.load(start + (size - 1)))


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    b = tl.where(b == 0, 1, b)
    return a // b - _is_rounded_up(a % b, b).to(a.dtype)


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    b = tl.where(b == 0, 1, b)
    return a % b + tl.where(_is_rounded_up(a % b, b), b, 0)


@triton.jit
def _is_rounded_up(rest: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Triton rounds a quotient towards zero."""
    return tl.where(divisor < 0, rest > 0, rest < 0)


@triton.jit
def fast_log2(x: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED:
        y = tl.log2(x)
    else:
        y = tl.inline_asm_elementwise("lg2.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    return y


@triton.jit
def to_bfloat16(x: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED:
        # Its own cast does not round to nearest.
        bits = x.to(tl.int32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        y = (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        y = x.to(tl.bfloat16)
    return y


@triton.jit
def from_bfloat16(x: tl.tensor) -> tl.tensor:
    """Unlike a cast, this is exact in the interpreter too."""
    return (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def settled(x: tl.tensor) -> tl.tensor:
    """The same float32. From 3.7 on, Triton would compute it again as one vector for a mask's branch, and spill."""
    if VECTORISES_TILES:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    return x
