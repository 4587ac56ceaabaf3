"""The MMAs of one warpgroup, issued to the tensor cores without waiting, and their operands.

They are named for the forward pass. The backward pass has the same two forms: A Bᵀ from shared memory, and a sum
of MMAs whose left side is in registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attnkern.triton._compat import SUMS_AS_A_TREE

WARPGROUP_ROWS = gl.constexpr(64)


@gluon.constexpr_function
def mma_layout(columns: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 256 // bits])


@gluon.constexpr_function
def operand_layout(mma_columns: int, bits: int = 16) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(operand_index=0, parent=mma_layout(mma_columns, bits), k_width=32 // bits)


@gluon.jit
def zeros(COLUMNS: gl.constexpr, BITS: gl.constexpr = 16) -> gl.tensor:
    return gl.zeros([WARPGROUP_ROWS, COLUMNS], gl.float32, mma_layout(COLUMNS, BITS))


@gluon.jit
def zero_accumulator(value_buffers: gl.tuple) -> gl.tuple:
    return [zeros(part.shape[-1]) for part in value_buffers]


@gluon.jit
def to_registers(queries: gl.tuple, BLOCK_N: gl.constexpr) -> gl.tuple:
    return [part.load(operand_layout(BLOCK_N, part.dtype.primitive_bitwidth)) for part in queries]


@gluon.jit
def narrow(weights: gl.tensor, like: gl.tensor) -> gl.tensor:
    """Rounds to 16 bits, two at a time. After a plain cast, ptxas may spend an instruction a pair to swap them."""
    PAIR: gl.constexpr = "bf16x2" if like.dtype == gl.bfloat16 else "f16x2"
    return gl.inline_asm_elementwise(
        f"cvt.rn.{PAIR}.f32 $0, $2, $1;", "=r,f,f", [weights], like.dtype, is_pure=True, pack=2
    )


@gluon.jit
def start_scores(queries: gl.tuple, keys: gl.tuple) -> gl.tensor:
    scores = zeros(keys[0].shape[0], keys[0].dtype.primitive_bitwidth)
    for part in gl.static_range(len(keys)):
        scores = warpgroup_mma(queries[part], keys[part].permute((1, 0)), scores, use_acc=part > 0, is_async=True)
    return scores


@gluon.jit
def start_values(weights: gl.tensor, values: gl.tuple, acc: gl.tuple, use_acc: gl.tensor = True) -> gl.tuple:
    started: gl.tuple = ()
    for part in gl.static_range(len(values)):
        operand = gl.convert_layout(weights, operand_layout(values[part].shape[1]), assert_trivial=True)
        started += (warpgroup_mma(operand, values[part], acc[part], use_acc=use_acc, is_async=True),)
    return started


@gluon.jit
def finish_scores(scores: gl.tensor, values_started_since: gl.tuple) -> gl.tensor:
    return warpgroup_mma_wait(len(values_started_since), deps=[scores])


@gluon.jit
def finish_values(started: gl.tuple, weights: gl.tensor, STARTED_SINCE: gl.constexpr = 0) -> gl.tuple:
    # The tensor cores read the weights from registers until they are done.
    deps = started + (weights,)  # noqa: RUF005 (Triton cannot unpack into a tuple)
    return warpgroup_mma_wait(STARTED_SINCE, deps=deps)[:-1]


@gluon.jit
def lane_sums(weights: gl.tensor) -> gl.tensor:
    """Four lanes share a row. Each sums its own columns: adding the four takes shuffles, and can wait for the end."""
    pairs = weights.reshape([WARPGROUP_ROWS, weights.shape[1] // 8, 4, 2])
    sums = _added_in_order(None, pairs.permute((0, 2, 3, 1))) if SUMS_AS_A_TREE else gl.sum(pairs, 1)
    return gl.sum(sums, 2)


@gluon.jit
def _added_in_order(total: gl.tensor | None, terms: gl.tensor) -> gl.tensor:
    """Along the last axis, which lies in one thread."""
    COUNT: gl.constexpr = terms.shape[3]
    if COUNT == 1:
        term = gl.sum(terms, 3)
        return term if total is None else total + gl.convert_layout(term, total.type.layout, assert_trivial=True)
    else:
        low, high = gl.split(terms.reshape([WARPGROUP_ROWS, 4, 2, 2, COUNT // 2]).permute((0, 1, 2, 4, 3)))
        return _added_in_order(_added_in_order(total, low), high)


@gluon.jit
def scale_rows(matrix: gl.tensor, factor: gl.tensor) -> gl.tensor:
    return matrix * by_row(factor, matrix)


@gluon.jit
def rescale_rows(matrix: gl.tensor, factor: gl.tensor) -> gl.tensor:
    """`scale_rows` for factors that are mostly 1. Long runs are limited by power, and an idle lane draws less."""
    UNLESS_ONE: gl.constexpr = "{ .reg .pred needed; setp.neu.f32 needed, $2, 1.0; @needed mul.f32 $0, $0, $2; }"
    factors = by_row(factor, matrix)
    return gl.inline_asm_elementwise(UNLESS_ONE, "=f,0,f", [matrix, factors], gl.float32, is_pure=True, pack=1)


@gluon.jit
def by_row(factor: gl.tensor, matrix: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factor, gl.SliceLayout(1, matrix.type.layout), assert_trivial=True)[:, None]
