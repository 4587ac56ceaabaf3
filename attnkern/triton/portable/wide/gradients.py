"""The kernel that turns a round's workspace into dV = Pᵀ·dO, dK = dSᵀ·Q and dQ = dS·K.

A program sums WIDTH columns of one tile of one of them. All three share a launch, so that the many short programs
fill in behind the few long ones.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.load_store import Pointers, Source, add_tile, load_tile, store_tile
from attnkern.triton.common.mask import Band, seen_blocks, transposed
from attnkern.triton.common.mma import mma
from attnkern.triton.common.sequences import Span, divide
from attnkern.triton.portable.wide.workspace import (
    ROUND_PARAMETERS,
    Round,
    block_of,
    numbered_tile,
    slot_of,
    stored_blocks,
)

# Steps whose marks are read at a time, and then held as the bits of one number.
_MARKS = tl.constexpr(64)


class Walk(NamedTuple):
    """The blocks that one program sums over: a tile's slots in order, or one slot of each of some tiles."""

    count: tl.tensor
    tile: tl.tensor  # the number of the first
    block: tl.tensor  # of keys: the first, or the only one
    kv_head: tl.tensor
    band: Band
    # Read only in a walk over tiles, which goes backwards.
    stride: tl.tensor
    origin: tl.tensor  # the number of the sequence's first tile in this KV head


@triton.jit(do_not_specialize=(*ROUND_PARAMETERS, "left", "right", "splits", "first_program"))
def wide_gradients(
    q: "Source",
    k: "Source",
    d_out: "Source",
    weights: "Source",  # STEP rows of a slot at a time
    d_scores: "Source",  # likewise
    d_scores_by_column: "Source",  # STEP columns
    marks: "tl.tensor | None",
    dq: Pointers,
    dk: Pointers,  # With ADDS, float32 sums that have a head for each split
    dv: Pointers,
    first_blocks: "tl.tensor | None",
    scale: tl.tensor,
    gain: tl.tensor,  # of dropout
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    slots: tl.tensor,
    longest_k: tl.tensor,
    blocks: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    metadata: "tl.tensor | None",
    key_metadata: "tl.tensor | None",
    left: "tl.tensor | None",
    right: tl.tensor,
    splits: tl.tensor,  # programs that take the tiles of a key block in turn
    first_program: tl.tensor,  # Those of dQ are numbered first, but the longer kind should start first
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    round_ = Round(first_tile, end_tile, slots, longest_k, blocks, heads, group, seq_q, seq_k)
    PARTS: tl.constexpr = (dk.dim + WIDTH - 1) // WIDTH
    PARTS_V: tl.constexpr = (dv.dim + WIDTH - 1) // WIDTH
    program, query_programs = (tl.program_id(0) + first_program) % tl.num_programs(0), (end_tile - first_tile) * PARTS
    if program < query_programs:
        number, column = end_tile - 1 - program // PARTS, program % PARTS * WIDTH
        tile, exists = numbered_tile(round_, metadata, number, BLOCK_M)
        if exists:
            sequence, head, row = tile
            band = Band(sequence.queries.length, sequence.keys.length, left, right)
            first, end = stored_blocks(round_, band, row, BLOCK_M, BLOCK_N)
            walk = Walk(end - first, number, first, head // group, band, 0, 0)
            acc = _sum(
                d_scores_by_column, k, sequence.keys, column, round_, walk, marks, BLOCK_M, BLOCK_N, STEP, WIDTH, False
            )
            store_tile(dq, sequence.queries, head, row, acc * (scale * sequence.poison), None, column)
    else:
        # The first key blocks of all the round's KV heads come first, since the most queries see them.
        rest, part = divide(program - query_programs, PARTS + PARTS_V)
        rest, split = divide(rest, splits)
        first_group = first_tile // (blocks * group)
        block, later = divide(rest, (end_tile - 1) // (blocks * group) + 1 - first_group)
        batch, kv_head = divide(first_group + later, heads // group)
        sequence, key, exists = block_of(round_, key_metadata, heads // group, batch, block, BLOCK_N)
        band = Band(sequence.queries.length, sequence.keys.length, left, right)
        origin = (first_group + later) * blocks * group
        if first_blocks is not None:
            origin += tl.load(first_blocks + sequence.number + 1, band.seq_q > 0, other=0) * group
        first, end = seen_blocks(transposed(band), key, BLOCK_N, BLOCK_M)
        last = tl.minimum(origin + end * group, end_tile) - 1 - split
        count = (last - tl.maximum(origin + first * group, first_tile) + splits) // splits
        count = tl.where(band.seq_k <= longest_k, tl.maximum(count, 0), 0)
        # Sums start from zero, so only a NaN has to be added without a term.
        if exists & ((count > 0) | (sequence.poison != 1) | (not ADDS)):
            walk = Walk(count, last, key // BLOCK_N, kv_head, band, splits, origin)
            queries, head = sequence.queries, kv_head * splits + split
            if part < PARTS:
                column = part * WIDTH
                acc = _sum(d_scores, q, queries, column, round_, walk, marks, BLOCK_M, BLOCK_N, STEP, WIDTH, True)
                _write(dk, sequence.keys, head, key, acc * (scale * sequence.poison), column, ADDS)
            # After an `else` Triton would merge the two equal endings, and keep both loops' buffers at once.
            if part >= PARTS:
                column = (part - PARTS) * WIDTH
                acc = _sum(weights, d_out, queries, column, round_, walk, marks, BLOCK_M, BLOCK_N, STEP, WIDTH, True)
                _write(dv, sequence.keys, head, key, acc * (gain * sequence.poison), column, ADDS)


@triton.jit
def _sum(
    stored: "Source",
    factor: "Source",
    span: Span,
    column: tl.tensor,
    round_: Round,
    walk: Walk,
    marks: "tl.tensor | None",
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    OVER_TILES: tl.constexpr,
) -> tl.tensor:
    """Of the stored blocks of a walk, each times its rows of `factor`. With marks, of those that were written."""
    STEPS: tl.constexpr = (BLOCK_M if OVER_TILES else BLOCK_N) // STEP
    acc = tl.zeros([BLOCK_N if OVER_TILES else BLOCK_M, WIDTH], tl.float32)
    for run in range(1 if marks is None else tl.cdiv(walk.count * STEPS, _MARKS)):
        count, bits = walk.count * STEPS, 0
        if marks is not None:
            lanes = tl.arange(0, _MARKS)
            indices = (run * _MARKS + lanes) // STEPS
            their_slots = _place(round_, walk, indices, BLOCK_M, BLOCK_N, OVER_TILES)[0]
            is_written = tl.load(marks + their_slots, indices < walk.count, other=0) == round_.end_tile
            count = tl.sum(is_written.to(tl.int32))
            bits = tl.sum(is_written.to(tl.uint64) << lanes.to(tl.uint64))
        for turn in range(count):
            step = tl.cast(turn, tl.int32)
            if marks is not None:
                lowest, bits = _pop_lowest(bits)
                step = run * _MARKS + lowest
            slot, head, row = _place(round_, walk, step // STEPS, BLOCK_M, BLOCK_N, OVER_TILES)
            within = step % STEPS * STEP
            if OVER_TILES:
                block = load_tile(stored, Span(slot, 0, BLOCK_M), 0, within).T
            else:
                block = load_tile(stored, Span(slot, 0, BLOCK_M), 0, 0, None, within)
            acc = mma(block, load_tile(factor, span, head, row + within, None, column), acc)
    return acc


@triton.jit
def _place(
    round_: Round, walk: Walk, index: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, OVER_TILES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The slot of a walk's `index`-th block, and the head and first row that it is multiplied by."""
    if OVER_TILES:
        # All programs then start on the same queries, and find them in the L2 cache.
        number = walk.tile - index * walk.stride
        block, member = divide(number - walk.origin, round_.group)
        head, row = walk.kv_head * round_.group + member, block * BLOCK_M
        slot = slot_of(round_, number, walk.block - seen_blocks(walk.band, row, BLOCK_M, BLOCK_N)[0])
    else:
        slot, head, row = slot_of(round_, walk.tile, index), walk.kv_head, (walk.block + index) * BLOCK_N
    return slot, head, row


@triton.jit
def _pop_lowest(bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The place of the lowest bit that is set, read from a float's exponent, and the other bits."""
    rest = bits & (bits - 1)
    return ((bits ^ rest).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127, rest


@triton.jit
def _write(
    target: Pointers,
    span: Span,
    head: tl.tensor,
    row: tl.tensor,
    tile: tl.tensor,
    column: tl.tensor,
    ADDS: tl.constexpr,
) -> None:
    if ADDS:
        add_tile(target, span, head, row, tile, column)
    else:
        store_tile(target, span, head, row, tile, None, column)
