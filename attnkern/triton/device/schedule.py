"""Which tile of queries a program works on at each of its steps."""

from typing import NamedTuple

import triton
import triton.language as tl


class Schedule(NamedTuple):
    """Tiles are numbered head by head, so that programs that run together find the same K and V in the L2 cache."""

    heads: tl.tensor
    tiles_per_head: tl.tensor
    tiles: tl.tensor
    paired: tl.tensor  # 1 when tiles are dealt in twos, a long one with a short one, so that all deals cost the same


class Tile(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    row: tl.tensor


@triton.jit
def step_count(schedule: Schedule) -> tl.tensor:
    hand = 1 << schedule.paired
    per_round = hand * tl.num_programs(0)
    in_last_round = schedule.tiles % per_round - hand * tl.program_id(0)
    return schedule.tiles // per_round * hand + tl.minimum(tl.maximum(in_last_round, 0), hand)


@triton.jit
def tile_at(schedule: Schedule, step: tl.tensor, ROWS: tl.constexpr) -> Tile:
    paired = schedule.paired
    number = (((step >> paired) * tl.num_programs(0) + tl.program_id(0)) << paired) + (step & paired)
    batch_head = number // schedule.tiles_per_head
    rank = number - batch_head * schedule.tiles_per_head
    last = schedule.tiles_per_head - 1
    # An odd count leaves the middle tile over. Every second head then runs backwards, and two middles make a pair.
    rank = tl.where((paired & schedule.tiles_per_head & batch_head) == 1, last - rank, rank)
    # The last rows go first: under a causal mask they are the longest.
    index = tl.where((rank & paired) == 1, rank >> 1, last - (rank >> paired))
    batch = batch_head // schedule.heads
    return Tile(batch, batch_head - batch * schedule.heads, index * ROWS)
