"""Where a block of P and dS lies in the workspace, and how a call is cut into rounds that fit it.

A *tile* is some queries of one head. Tiles are numbered by batch, KV head, block of queries and member of the group,
so those that see a block of keys are neighbours. A round is a range of these numbers. Each of its tiles has `slots`
blocks of the workspace, for the key blocks of its band in order.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.problem import Problem
from attnkern.triton.common.mask import Band, seen_blocks
from attnkern.triton.common.sequences import Sequence, Tile, dense_sequence, divide
from attnkern.triton.scheduler.varlen import TILES, look_up

MOST_BYTES = 512 << 20
# Triton would compile again for a value of 1 and for multiples of 16.
ROUND_PARAMETERS = ("first_tile", "end_tile", "slots", "longest_k", "blocks", "heads", "group", "seq_q", "seq_k")


class Round(NamedTuple):
    first_tile: tl.tensor
    end_tile: tl.tensor
    slots: tl.tensor
    longest_k: tl.tensor  # A packed sequence with more keys does not fit the slots, and is left to `too_long.py`
    blocks: tl.tensor  # of queries, in one head of the batch. If it is packed, the most that there can be
    heads: tl.tensor
    group: tl.tensor
    seq_q: tl.tensor
    seq_k: tl.tensor


@triton.jit
def block_of(
    round_: Round,
    metadata: "tl.tensor | None",
    heads: tl.tensor,
    batch: tl.tensor,
    block: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """The sequence of a block of queries or keys, its first row there, and whether it exists.

    Packed blocks are in the order of the `metadata`, which lists each once for every one of its `heads`.
    """
    if metadata is None:
        sequence, exists = dense_sequence(batch, round_.seq_q, round_.seq_k), block >= 0
    else:
        exists = block * heads < tl.load(metadata + TILES)
        sequence, numbering = look_up(metadata, tl.where(exists, block * heads, 0))
        block -= numbering.first_tile // heads
    return sequence, block * BLOCK, exists


@triton.jit
def numbered_tile(
    round_: Round, metadata: "tl.tensor | None", number: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[Tile, tl.tensor]:
    """Also whether it exists."""
    rest, member = divide(number, round_.group)
    batch_head, block = divide(rest, round_.blocks)
    batch, head = divide(batch_head * round_.group + member, round_.heads)
    sequence, row, exists = block_of(round_, metadata, round_.heads, batch, block, BLOCK_M)
    return Tile(sequence, head, row), exists


@triton.jit
def stored_blocks(
    round_: Round, band: Band, row: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The half-open range of key blocks that a tile has slots for."""
    first, end = seen_blocks(band, row, BLOCK_M, BLOCK_N)
    return first, tl.where(band.seq_k <= round_.longest_k, end, first)


@triton.jit
def slot_of(round_: Round, number: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Of a tile's `index`-th block, in the whole workspace."""
    return (number - round_.first_tile) * round_.slots + index


def slots_for(problem: Problem, rows: int, keys: int) -> tuple[int, int]:
    """Of each tile, and the most keys of a sequence for which they are enough."""
    slots = max(1, math.ceil((problem.max_seqlen_k if problem.is_packed else problem.seq_k) / keys))
    if problem.left is not None and problem.right is not None:
        in_window = math.ceil((problem.left + rows - 1 + problem.right) / keys) + 1
        if in_window <= slots:
            return in_window, problem.seq_k
    return slots, slots * keys


def tiles_in_a_round(problem: Problem, tiles_of_a_group: int, tile_bytes: int, sms: int) -> int:
    """Whole groups if one fits, so that no dK or dV is summed over rounds."""
    # A program of dQ walks all keys of its tile. Long rows need enough of those, but get no more memory than Q and O.
    affordable = problem.batch * problem.seq_q * problem.heads * (problem.dim + problem.dim_v) * problem.q.itemsize
    most = max(1, MOST_BYTES // tile_bytes, min(sms // 2, affordable // tile_bytes))
    if most < tiles_of_a_group:
        return most
    groups = problem.batch * problem.kv_heads
    return tiles_of_a_group * math.ceil(groups / math.ceil(groups / (most // tiles_of_a_group)))
