"""MMAs and conversions whose form depends on the formats of Q, K and V."""

import triton
import triton.language as tl

from attnkern.triton._compat import IS_INTERPRETED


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
    queries: tl.tensor, keys: tl.tensor, acc: "tl.tensor | None" = None, IS_PARTIAL: tl.constexpr = False
) -> tl.tensor:
    """A score has the same bits in every kernel, and with the two operands swapped. The backward pass relies on it."""
    if IS_INTERPRETED:
        # NumPy's order of summation depends on the shapes and strides. So a sum is rounded only once it is whole.
        scores = tl.dot(queries.to(tl.float64), keys.to(tl.float64).T, out_dtype=tl.float64)
        scores = scores if acc is None else scores + acc
        return scores if IS_PARTIAL else scores.to(tl.float32)
    else:
        # "ieee" matters only to float32 inputs, which Triton would otherwise round to TF32.
        return tl.dot(queries, widen(keys, queries.dtype).T, acc, input_precision="ieee")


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
            acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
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
