"""MMAs and conversions whose form depends on the formats of Q, K and V."""

import triton
import triton.language as tl

from attnkern.triton._compat import IS_INTERPRETED
from attnkern.triton.common.split_product import parts_of, split_product, transposed_parts

# A float32 score is the sum of its slices of this many columns. No kernel may step through a head dim by fewer.
SLICE = tl.constexpr(64)


@triton.jit
def widen(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Exact. A GPU converts fp8 to float16 only, and from there to bfloat16 far faster by way of float32."""
    if x.dtype != DTYPE:
        x = x.to(tl.float16)
        if not DTYPE.is_fp16():
            x = x.to(tl.float32).to(DTYPE)
    return x


@triton.jit
def float16_magnitude(x: tl.tensor) -> tl.tensor:
    """For each row, a power of two by which it can be divided to fit float16, its small numbers too."""
    largest = tl.maximum(tl.max(tl.abs(x.to(tl.float32)), 1), 2.0**-100)
    return (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-14


@triton.jit
def qk_mma(
    queries: tl.tensor,
    keys: tl.tensor,
    acc: "tl.tensor | None" = None,
    IS_PARTIAL: tl.constexpr = False,
    SWAPPED: tl.constexpr = False,  # The first operand is the keys
) -> tl.tensor:
    """A score has the same bits in every kernel, SWAPPED or not. The backward pass relies on it. Also for dO·Vᵀ."""
    if IS_INTERPRETED:
        # NumPy's order of summation depends on the shapes and strides. So a sum is rounded only once it is whole.
        scores = tl.dot(queries.to(tl.float64), keys.to(tl.float64).T, out_dtype=tl.float64)
        scores = scores if acc is None else scores + acc
        return scores if IS_PARTIAL else scores.to(tl.float32)
    elif queries.dtype.is_fp32():
        return sliced_product(queries, widen(keys, tl.float32), acc, SWAPPED)
    else:
        return tl.dot(queries, widen(keys, queries.dtype).T, acc)


@triton.jit
def sliced_product(a: tl.tensor, b: tl.tensor, acc: "tl.tensor | None", SWAPPED: tl.constexpr) -> tl.tensor:
    """`acc + a @ b.T` in float32, a SLICE at a time."""
    if a.shape[1] > SLICE:
        a_left, a_right = _halves(a)
        b_left, b_right = _halves(b)
        return sliced_product(a_right, b_right, sliced_product(a_left, b_left, acc, SWAPPED), SWAPPED)
    else:
        product = split_product(parts_of(a), transposed_parts(parts_of(b)), SWAPPED)
        return product if acc is None else acc + product


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def mma(a: tl.tensor, b: tl.tensor, acc: "tl.tensor | None" = None) -> tl.tensor:
    """`acc + a @ b`. The interpreter multiplies float32 as it is, which takes it a tenth of the steps."""
    if a.dtype.is_fp32() and not IS_INTERPRETED:
        product = split_product(parts_of(a), parts_of(b))
        return product if acc is None else acc + product
    else:
        return tl.dot(a, b, acc)


@triton.jit
def pv_mma(
    weights: tl.tensor, values: tl.tensor, acc: tl.tensor, rescale: tl.tensor, QUERIES: tl.constexpr
) -> tl.tensor:
    """`acc * rescale + weights @ values`, with operands as wide as the dtype of the QUERIES."""
    if QUERIES.is_fp8():
        # An fp8 MMA keeps about 13 bits of its running sum, so each block is summed alone and then added.
        acc = tl.dot(weights.to(tl.float8e4nv), values, acc * rescale[:, None], max_num_imprecise_acc=values.shape[0])
    else:
        if values.dtype.is_fp8():
            if QUERIES.is_fp32() or weights.shape[0] >= 64:
                values = widen(values, tl.float32 if QUERIES.is_fp32() else tl.float16)
            else:
                values = _widen_where_loaded(values)
        if IS_INTERPRETED:
            product = tl.dot(weights.to(values.dtype).to(tl.float64), values.to(tl.float64), out_dtype=tl.float64)
            acc = acc * rescale[:, None] + product.to(tl.float32)
        else:
            acc = mma(weights.to(values.dtype), values, acc * rescale[:, None])
    return acc


@triton.jit
def _widen_where_loaded(x: tl.tensor) -> tl.tensor:
    """To float16. Under 64 rows V is transposed in registers, and after a plain cast that goes a byte at a time."""
    PAIR: tl.constexpr = "e4m3x2" if x.dtype.is_fp8e4nv() else "e5m2x2"
    return tl.inline_asm_elementwise(
        f"{{ .reg .b16 a, b; mov.b32 {{a, b}}, $2; cvt.rn.f16x2.{PAIR} $0, a; cvt.rn.f16x2.{PAIR} $1, b; }}",
        "=r,=r,r",
        [x.to(tl.int8, bitcast=True)],
        tl.float16,
        is_pure=False,
        pack=4,
    )
