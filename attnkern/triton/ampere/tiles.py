"""Tiles of 16-bit rows: their way into shared memory, their MMAs, and their way out of registers.

A tile is a tuple of one or two parts, whose widths are powers of two, so that a head dim of 96 or 192 is not padded.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from attnkern.triton._compat import gluon_names
from attnkern.triton.common.load_store import Pointers, row_offsets
from attnkern.triton.common.sequences import Span

_names = gluon_names()
_copy_to_shared, sync = _names.copy_to_shared, _names.sync_role
# Terms of a sum in one MMA. Given more at once, ptxas loads all of an operand first, and spills.
STEP = gl.constexpr(16)
_VECTOR = gl.constexpr(8)  # elements in 16 bytes


@gluon.constexpr_function
def part_widths(dim: int) -> tuple[int, ...]:
    width = max(32, 1 << (dim - 1).bit_length())
    return (width // 2, width // 4) if width >= 128 and 4 * dim <= 3 * width else (width,)


@gluon.constexpr_function
def mma_layout(warps_down: int, warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps_down, warps // warps_down], [16, 8])


@gluon.constexpr_function
def swizzled(width: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, 2 * width), 16)


@gluon.constexpr_function
def _row_layout(width: int, warps: int) -> gl.BlockedLayout:
    across = min(8, width // _VECTOR.value)  # threads: eight fill a line of the cache
    return gl.BlockedLayout([1, _VECTOR.value], [32 // across, across], [warps, 1], [1, 0])


@gluon.jit
def opaque(value: gl.tensor) -> gl.tensor:
    """The same int32. What follows from it is computed here, and holds no register from before the loop."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, is_pure=False, pack=1)


@gluon.jit
def new_tile(tensor: Pointers) -> gl.tuple:
    """In shared memory."""
    WIDTHS: gl.constexpr = part_widths(tensor.dim)
    DTYPE: gl.constexpr = tensor.base.dtype.element_ty
    parts: gl.tuple = ()
    for part in gl.static_range(len(WIDTHS)):
        parts += (gl.allocate_shared_memory(DTYPE, [tensor.block_rows, WIDTHS[part]], swizzled(WIDTHS[part])),)
    return parts


@gluon.jit
def copy_tile(tile: gl.tuple, tensor: Pointers, span: Span, head: gl.tensor, row: gl.tensor) -> None:
    """Starts the copies. Zeros stand in for what lies past the span or the head dim."""
    start = tensor.base + gl.multiple_of(row_offsets(tensor, span.batch, span.start + row, head), _VECTOR)
    stride = gl.cast(tensor.row_stride // _VECTOR * _VECTOR, gl.int64)
    for part in gl.static_range(len(tile)):
        _copy_part(tile[part], start, stride, span.length - row, part * tile[0].shape[1], tensor.dim)


@gluon.jit
def _copy_part(
    part: gl.shared_memory_descriptor,
    start: gl.tensor,
    stride: gl.tensor,
    rows: gl.tensor,
    FIRST_COLUMN: gl.constexpr,
    DIM: gl.constexpr,
) -> None:
    layout: gl.constexpr = _row_layout(part.shape[1], gl.num_warps())
    PASS: gl.constexpr = layout.threads_per_warp[0] * gl.num_warps()
    down = gl.arange(0, part.shape[0], gl.SliceLayout(1, layout))[:, None]
    across = FIRST_COLUMN + gl.arange(0, part.shape[1], gl.SliceLayout(0, layout))[None, :]
    # A thread's first row, and constants. It then keeps one address in registers, and not one for each of its rows.
    own, further = down & (PASS - 1), down & -PASS
    addresses = start + (own * stride + across) + further * stride
    _copy_to_shared(part, addresses, (own < rows - further) & (across < DIM), cache_modifier=".cg")


@gluon.jit
def copy_vector(vector: gl.shared_memory_descriptor, start: gl.tensor, exists: gl.tensor) -> None:
    """Of float32."""
    index = gl.arange(0, vector.shape[0], gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    _copy_to_shared(vector, start + index, exists, cache_modifier=".cg")


@gluon.jit
def store_tile(
    tensor: Pointers, span: Span, head: gl.tensor, row: gl.tensor, tile: gl.tuple, factor: gl.tensor
) -> None:
    """Times `factor`, which broadcasts."""
    for part in gl.static_range(len(tile)):
        _store_part(tensor, span, head, row, tile[part] * factor, part * tile[0].shape[1])


@gluon.jit
def _store_part(
    tensor: Pointers, span: Span, head: gl.tensor, row: gl.tensor, part: gl.tensor, FIRST_COLUMN: gl.constexpr
) -> None:
    layout: gl.constexpr = _row_layout(part.shape[1], gl.num_warps())
    rows = row + gl.arange(0, part.shape[0], gl.SliceLayout(1, layout))[:, None]
    across = FIRST_COLUMN + gl.arange(0, part.shape[1], gl.SliceLayout(0, layout))[None, :]
    addresses = tensor.base + row_offsets(tensor, span.batch, span.start + rows, head) + across
    values = gl.convert_layout(part.to(tensor.base.dtype.element_ty), layout)
    gl.store(addresses, values, (rows < span.length) & (across < tensor.dim))


@gluon.jit
def zeros(ROWS: gl.constexpr, columns: gl.tuple, LAYOUT: gl.constexpr) -> gl.tuple:
    """An accumulator with the parts of the tile `columns`."""
    return [gl.full([ROWS, part.shape[1]], 0, gl.float32, LAYOUT) for part in columns]


@gluon.jit
def in_steps(x: "gl.tensor | gl.shared_memory_descriptor") -> gl.tuple:
    """Its columns, STEP at a time. A tensor stays in its registers."""
    HALF: gl.constexpr = x.shape[1] // 2
    if HALF < STEP:
        return (x,)
    elif isinstance(x, gl.tensor):
        first, second = gl.split(x.reshape([x.shape[0], 2, HALF]).permute((0, 2, 1)))
        first = gl.convert_layout(first, x.type.layout, assert_trivial=True)
        return in_steps(first) + in_steps(gl.convert_layout(second, x.type.layout, assert_trivial=True))
    else:
        return in_steps(x.slice(0, HALF, dim=1)) + in_steps(x.slice(HALF, HALF, dim=1))


@gluon.jit
def _left_operand(x: "gl.tensor | gl.shared_memory_descriptor", LAYOUT: gl.constexpr) -> gl.tensor:
    """For an MMA whose result has that layout. One that is in registers stays where it is."""
    operand: gl.constexpr = gl.DotOperandLayout(0, LAYOUT, 2)
    return gl.convert_layout(x, operand, assert_trivial=True) if isinstance(x, gl.tensor) else x.load(operand)


@gluon.jit
def scores_mma(left: gl.tuple, right: gl.tuple, LAYOUT: gl.constexpr) -> gl.tensor:
    """`left @ right.T`. Columns are summed in rising order, so a score has the bits that `qk_mma` gives."""
    acc = gl.full([left[0].shape[0], right[0].shape[0]], 0, gl.float32, LAYOUT)
    for part in gl.static_range(len(left)):
        lefts, rights = in_steps(left[part]), in_steps(right[part])
        for step in gl.static_range(len(lefts)):
            rows = _left_operand(lefts[step], LAYOUT)
            acc = mma_v2(rows, rights[step].permute((1, 0)).load(gl.DotOperandLayout(1, LAYOUT, 2)), acc)
    return acc


@gluon.jit
def values_mma(weights: "gl.tensor | gl.shared_memory_descriptor", values: gl.tuple, acc: gl.tuple) -> gl.tuple:
    """`acc + weights @ values`."""
    steps = in_steps(weights)
    for step in gl.static_range(len(steps)):
        acc = values_step(steps[step], values, step, acc)
    return acc


@gluon.jit
def values_step(
    weights: "gl.tensor | gl.shared_memory_descriptor", values: gl.tuple, INDEX: gl.constexpr, acc: gl.tuple
) -> gl.tuple:
    """One of the steps of `values_mma`."""
    layout: gl.constexpr = acc[0].type.layout
    left = _left_operand(weights, layout)
    sums: gl.tuple = ()
    for part in gl.static_range(len(acc)):
        rows = values[part].slice(INDEX * left.shape[1], left.shape[1])
        sums += (mma_v2(left, rows.load(gl.DotOperandLayout(1, layout, 2)), acc[part]),)
    return sums
