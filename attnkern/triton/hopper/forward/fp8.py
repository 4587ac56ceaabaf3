"""The two products on fp8 tensor cores. They take V as `convert.py` leaves it, shuffled within each 16 of both axes."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attnkern.triton.hopper.products import WARPGROUP_ROWS, finish_values, operand_layout, zeros


@gluon.jit
def pack_weights(weights: gl.tensor) -> gl.tensor:
    """Rounds each four to e4m3, into the int32 of the first. Bytes that cross a loop's end would be taken apart."""
    KEYS: gl.constexpr = weights.shape[1]
    # A thread holds keys 0, 1, 8 and 9 of a result, and must hold 0 to 3 of an operand. V's keys are moved to suit.
    weights = weights.reshape([WARPGROUP_ROWS, KEYS // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))
    weights = gl.convert_layout(weights.reshape([WARPGROUP_ROWS, KEYS]), operand_layout(KEYS, 8), assert_trivial=True)
    return gl.inline_asm_elementwise(
        """{ .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $5, $4; cvt.rn.satfinite.e4m3x2.f32 high, $7, $6;
        mov.b32 $0, {low, high}; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0; }""",
        "=r,=r,=r,=r,f,f,f,f",
        [weights],
        gl.int32,
        is_pure=True,
        pack=4,
    )


@gluon.jit
def maxima(scores: gl.tensor) -> gl.tensor:
    """A column. Each thread follows several maxima in a row at once, or each step would wait for the one before."""
    several = gl.max(scores.reshape([WARPGROUP_ROWS, scores.shape[1] // 16, 16]), 1)
    return gl.convert_layout(gl.max(several, 1), gl.SliceLayout(1, scores.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def start_values(packed_weights: gl.tensor, values: gl.tuple) -> gl.tuple:
    """An fp8 product keeps about 13 bits of its running sum, so each block is summed alone and then added."""
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [packed_weights], gl.int8, True, pack=4)
    started: gl.tuple = ()
    for part in gl.static_range(len(values)):
        started += (_start_part(weights.to(gl.float8e4nv, bitcast=True), values[part]),)
    return started


@gluon.jit
def add_values(started: gl.tuple, packed_weights: gl.tensor, acc: gl.tuple, decay: gl.tensor) -> gl.tuple:
    products = finish_values(started, packed_weights)
    sums: gl.tuple = ()
    for part in gl.static_range(len(acc)):
        sums += (gl.fma(*_terms(acc[part], decay, products[part])),)
    return sums


@gluon.jit
def add_values_now(packed_weights: gl.tensor, values: gl.tuple, acc: gl.tuple, decay: gl.tensor) -> gl.tuple:
    """A part at a time, which takes the fewest registers."""
    sums: gl.tuple = ()
    for part in gl.static_range(len(acc)):
        product = warpgroup_mma_wait(0, deps=start_values(packed_weights, (values[part],)))
        # Not pure, or the compiler would put it off until after the next product.
        terms = _terms(acc[part], decay, product)
        sums += (gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", terms, gl.float32, False, 1),)
    return sums


@gluon.jit
def _start_part(weights: gl.tensor, values: gl.shared_memory_descriptor) -> gl.tensor:
    COLUMNS: gl.constexpr = values.shape[1]
    weights = gl.convert_layout(weights, operand_layout(COLUMNS, 8), assert_trivial=True)
    return warpgroup_mma(weights, values, zeros(COLUMNS, 8), use_acc=False, is_async=True)


@gluon.jit
def _terms(acc: gl.tensor, decay: gl.tensor, product: gl.tensor) -> gl.tuple:
    decay = gl.convert_layout(decay, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
    return acc, decay, gl.convert_layout(product, acc.type.layout, assert_trivial=True)


@gluon.jit
def in_order(part: gl.tensor) -> gl.tensor:
    """Puts the columns of a result back in their places, which leaves a thread four in a row."""
    COLUMNS: gl.constexpr = part.shape[1]
    return part.reshape([WARPGROUP_ROWS, COLUMNS // 16, 2, 8]).permute((0, 1, 3, 2)).reshape([WARPGROUP_ROWS, COLUMNS])
