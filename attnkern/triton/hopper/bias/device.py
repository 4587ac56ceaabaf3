"""Brings a bias to shared memory by TMA, and applies it to a consumer's dot products.

Its blocks come and go with those of a pipeline of two stages: K in the forward pass, and Q in the backward pass.
So it needs no named barriers, of which none are left. Each consumer has a box of its own in each stage.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnkern.triton.common.mods import KernelMods
from attnkern.triton.common.primitives import decode_int
from attnkern.triton.common.sequences import Tile, dense_sequence, divide
from attnkern.triton.hopper.intrinsics import reinterpret, tma_load
from attnkern.triton.hopper.pipeline import allocate_barriers, allocate_buffer, stage_of

STAGES = gl.constexpr(2)


class BiasOptions(NamedTuple):
    scale: gl.tensor  # of the dot products, before a float bias is added
    batch: gl.tensor  # Encoded. How many sequences go through a head before the next head starts; 1 is the usual order


class Bias(NamedTuple):
    descriptor: gl.tensor  # of `[batch or 1, heads or 1, seq_q or 1, seq_k]`. A boolean one has bytes
    boxes: gl.shared_memory_descriptor  # by stage, and then by consumer
    full: gl.shared_memory_descriptor
    options: BiasOptions


@gluon.jit
def allocate_bias(descriptor: gl.tensor, options: BiasOptions, BOXES: gl.constexpr) -> Bias:
    return Bias(descriptor, allocate_buffer(descriptor, STAGES * BOXES), allocate_barriers(STAGES, BOXES), options)


@gluon.jit
def by_head(bias: "Bias | None", tile: Tile, heads: gl.tensor) -> Tile:
    """Another tile, so that sequences that share a bias run together, and find it and its sums in the L2 cache."""
    if bias is not None:
        sequence, batch = tile.sequence, decode_int(bias.options.batch)
        head, number = divide(sequence.number * heads + tile.head, batch)
        head, number = gl.where(batch > 1, head, tile.head), gl.where(batch > 1, number, sequence.number)
        tile = Tile(dense_sequence(number, sequence.queries.length, sequence.keys.length), head, tile.row)
    return tile


@gluon.jit
def load_box(bias: Bias, iteration: gl.tensor, box: gl.tensor, tile: Tile, key: gl.tensor, is_read: gl.tensor) -> None:
    """Called for every box, once the stage is free."""
    stage, shape = stage_of(bias.full, iteration), bias.descriptor.shape
    full = bias.full.index(stage)
    if is_read:
        row = 0 if bias.boxes.shape[-2] == 1 else tile.row
        corner = [gl.minimum(tile.sequence.number, shape[0] - 1), gl.minimum(tile.head, shape[1] - 1), row, key]
        mbarrier.expect(full, bias.descriptor.block_type.nbytes)
        tma_load(bias.descriptor, corner, full, bias.boxes.index(stage * (bias.boxes.shape[0] // STAGES) + box))
    else:
        mbarrier.arrive(full)


@gluon.jit
def is_read(mods: "KernelMods | None", clauses: gl.tensor) -> gl.tensor:
    """Block lists mark the blocks in which the bias changes anything."""
    return True if mods is None else clauses != 0


@gluon.jit
def apply_bias(
    bias: "Bias | None",
    qk: gl.tensor,
    iteration: gl.tensor,
    is_read: gl.tensor,
    CONSUMER: gl.constexpr,
    KEYS_DOWN: gl.constexpr,
) -> gl.tensor:
    """A float bias also applies the scale, with one rounding as in a Program, so that both give the same bits."""
    if bias is not None:
        IS_BOOLEAN: gl.constexpr = bias.boxes.dtype == gl.uint8
        if is_read:
            values = _read_box(bias, qk, iteration, CONSUMER, KEYS_DOWN)
            if IS_BOOLEAN:
                qk = gl.where(values != 0, qk, float("-inf"))
            else:
                qk = gl.fma(qk, bias.options.scale, _widened(values))
        elif not IS_BOOLEAN:
            qk *= bias.options.scale
    return qk


@gluon.jit
def _widened(values: gl.tensor) -> gl.tensor:
    """A plain cast takes two instructions for the upper bfloat16 of a register."""
    if values.dtype == gl.bfloat16:
        PAIR: gl.constexpr = "{ .reg .b32 both; mov.b32 both, $2; shl.b32 $0, both, 16; and.b32 $1, both, -65536; }"
        return gl.inline_asm_elementwise(PAIR, "=f,=f,r", [values], gl.float32, is_pure=True, pack=2)
    else:
        return values.to(gl.float32)


@gluon.jit
def _read_box(
    bias: Bias, like: gl.tensor, iteration: gl.tensor, CONSUMER: gl.constexpr, KEYS_DOWN: gl.constexpr
) -> gl.tensor:
    BOXES: gl.constexpr = bias.boxes.shape[0] // STAGES
    ROWS: gl.constexpr = bias.boxes.shape[-2]
    KEYS: gl.constexpr = bias.boxes.shape[-1]
    stage = stage_of(bias.full, iteration)
    mbarrier.wait(bias.full.index(stage), (iteration >> 1) & 1)
    box = bias.boxes.index(stage * BOXES + CONSUMER % BOXES)
    if ROWS == 1:
        AXIS: gl.constexpr = 1 if KEYS_DOWN else 0
        row = reinterpret(box, box.dtype, [KEYS], gl.SwizzledSharedLayout(1, 1, 1, [0])).slice(0, like.shape[1 - AXIS])
        return gl.expand_dims(row.load(gl.SliceLayout(AXIS, like.type.layout)), AXIS)
    elif KEYS_DOWN:
        return box.reshape([ROWS, KEYS]).permute((1, 0)).load(like.type.layout)
    else:
        return box.reshape([ROWS, KEYS]).load(like.type.layout)
