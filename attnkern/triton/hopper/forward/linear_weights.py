"""e4m3 weights without exponentials.

The byte of an e4m3 number is, within half a step, 8 times its logarithm plus 56. So a score that is scaled and rounded
to a whole number is the byte of its weight (Schraudolph, 1999). That adds a sixth to the error of rounding a weight.
An MMA with a constant sums those very weights, which is right for the output, but too coarse for an lse.

Below 2**-14 of the largest weight the rule fails. So each block has an anchor of its own, its largest score, and the
sums so far are rescaled to it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.common.softmax import LOG2_E, Exponent
from attnkern.triton.hopper.descriptors import shared_layout
from attnkern.triton.hopper.intrinsics import any_above

# The narrowest MMA.
SUM_COLUMNS = gl.constexpr(8)
_AN_EIGHTH = gl.constexpr(0x20)
# The anchor's byte rounds to 120, which is 256. The rest centres the error of the others.
_ANCHOR_BYTE = gl.constexpr(119.55)
# The bits of a subnormal float16 count these, and converting to it also clamps at 0 and keeps NaN.
_STEP = gl.constexpr(2.0**-24)
# In powers of two: how far an anchor may lie below the row max, and the largest logit that one fma subtracts well.
_DEPTH, _LARGEST_FOLDED = gl.constexpr(16.0), gl.constexpr(1024.0)


@gluon.jit
def allocate_summands(BLOCK_N: gl.constexpr) -> gl.shared_memory_descriptor:
    """A further part of V. The columns of its product add up to the row sum."""
    layout: gl.constexpr = gl.BlockedLayout([4, 1], [16, 2], [1, 4], [0, 1])
    # As bits: ptxas 12.8 would convert only half of a constant's copies.
    value = gl.full([BLOCK_N, SUM_COLUMNS], _AN_EIGHTH, gl.int8, layout).to(gl.float8e4nv, bitcast=True)
    return gl.allocate_shared_memory(gl.float8e4nv, value.shape, shared_layout(BLOCK_N, 8, 2, 128, True), value)


@gluon.jit
def update_anchor(
    scores: gl.tensor, block_max: gl.tensor, anchor: gl.tensor, row_max: gl.tensor, unit: gl.tensor
) -> tuple[gl.tensor, gl.tensor, gl.tensor, Exponent, gl.tensor]:
    """The scores, anchor and row max, the terms for `linear_bytes`, and the factor that rescales the sums so far."""
    row_max, rate = gl.maximum(row_max, block_max), unit * LOG2_E
    new_anchor = gl.maximum(block_max, row_max - _DEPTH * _inverse(rate))
    origin = gl.where(new_anchor == float("-inf"), 0.0, new_anchor)
    rescale, size = gl.exp2((anchor - origin) * rate), gl.abs(origin * rate)
    if any_above(size, gl.full_like(size, _LARGEST_FOLDED)):
        large = gl.where(size > _LARGEST_FOLDED, origin, 0.0)
        scores, origin = scores - large[:, None], origin - large
    slope = gl.zeros_like(origin) + rate * (8 * _STEP)
    return scores, new_anchor, row_max, Exponent(slope, gl.fma(-origin, slope, _ANCHOR_BYTE * _STEP)), rescale


@gluon.jit
def linear_bytes(steps: gl.tensor) -> gl.tensor:
    """Each four, in the int32 of the first."""
    return gl.inline_asm_elementwise(
        """{ .reg .b32 low, high;
        cvt.rn.relu.f16x2.f32 low, $5, $4; cvt.rn.relu.f16x2.f32 high, $7, $6;
        prmt.b32 $0, low, high, 0x6420; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; }""",
        "=r,=r,=r,=r,f,f,f,f",
        [steps],
        gl.int32,
        is_pure=True,
        pack=4,
    )


@gluon.jit
def _inverse(x: gl.tensor) -> gl.tensor:
    """A division would put ten instructions between the max and the weights."""
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True, pack=1)
