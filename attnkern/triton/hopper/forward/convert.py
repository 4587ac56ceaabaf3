"""Rewrites a block of fp8 in shared memory into the form that the tensor cores need. The producer has few registers,
so it takes a piece at a time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.device.floats import widen
from attnkern.triton.hopper.hints import reinterpret
from attnkern.triton.hopper.ring import Ring, claim, tile_of, wait

# Columns of V that are transposed at a time. A slice of shared memory must hold whole rows of its swizzle.
PIECE = gl.constexpr(64)


@gluon.jit
def convert(landing: Ring, ring: Ring, ticket: gl.tensor) -> None:
    """The slot is still to be published."""
    wait(landing, ticket)
    claim(ring, ticket)
    sources, targets = tile_of(landing, ticket), tile_of(ring, ticket)
    for part in gl.static_range(len(sources)):
        if targets[part].dtype.is_fp8():
            _transpose(sources[part], targets[part])
        else:
            _widen(sources[part], targets[part])


@gluon.jit
def _widen(source: gl.shared_memory_descriptor, target: gl.shared_memory_descriptor) -> None:
    KEYS: gl.constexpr = source.shape[0]
    ROWS: gl.constexpr = min(KEYS, 4096 // source.shape[1])
    ACROSS: gl.constexpr = min(16, source.shape[1] // 8)
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    for row in gl.static_range(0, KEYS, ROWS):
        target.slice(row, ROWS).store(widen(source.slice(row, ROWS).load(layout), target.dtype))


@gluon.jit
def _transpose(source: gl.shared_memory_descriptor, target: gl.shared_memory_descriptor) -> None:
    """An fp8 product needs V with its keys side by side, and the hardware transposes only 16-bit pairs.

    Within each 16, keys and columns stay in the order in which that leaves them. `fp8.py` makes up for both.
    """
    KEYS: gl.constexpr = source.shape[0]
    WIDTH: gl.constexpr = source.shape[1]
    COLUMNS: gl.constexpr = min(PIECE, WIDTH)
    pairs = reinterpret(source, gl.int16, [KEYS, WIDTH // 2], gl.NVMMASharedLayout(COLUMNS, 16))
    for column in gl.static_range(0, WIDTH, COLUMNS):
        piece = pairs.slice(column // 2, COLUMNS // 2, dim=1).load(_transposed_pairs(KEYS, COLUMNS // 2))
        even, odd = gl.inline_asm_elementwise(
            "prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;",
            "=&r,=&r,r,r",
            [piece],
            (gl.int8, gl.int8),
            is_pure=True,
            pack=4,
        )
        values = gl.join(even, odd).reshape([KEYS // 16, 2, 4, 2, COLUMNS // 16, 8, 2]).permute((0, 2, 1, 3, 4, 6, 5))
        target.slice(column, COLUMNS, dim=1).store(values.reshape([KEYS, COLUMNS]).to(target.dtype, bitcast=True))


@gluon.constexpr_function
def _transposed_pairs(keys: int, pairs: int) -> gl.DistributedLinearLayout:
    """What a transposing ldmatrix gives. A thread's first four registers are four keys of one pair."""
    more_keys = ([1 << bit, 0] for bit in range(6, keys.bit_length() - 1))
    return gl.DistributedLinearLayout(
        reg_bases=[[1, 0], [8, 0], *([0, 1 << bit] for bit in range(3, pairs.bit_length() - 1)), *more_keys],
        lane_bases=[[2, 0], [4, 0], [0, 1], [0, 2], [0, 4]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[keys, pairs],
    )
