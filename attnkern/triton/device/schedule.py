"""Which tile of queries a program works on at each of its steps.

Tiles are numbered head by head, so that programs that run together find the same K and V in the L2 cache. Under a
causal mask tiles differ in length, and two things let all programs end together. The early tiles are dealt in
pairs, a long one with a short one, so that all deals cost the same. The tiles of the last heads are dealt singly,
sorted from long to short, to the programs in order and then in reverse.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Schedule(NamedTuple):
    heads: tl.tensor
    all_heads: tl.tensor  # over the whole batch
    tiles_per_head: tl.tensor
    pairs: tl.tensor  # how many deals hold two tiles
    sorted_heads: tl.tensor  # the last of all heads


class Tile(NamedTuple):
    batch: tl.tensor
    head: tl.tensor
    row: tl.tensor


@triton.jit
def step_count(schedule: Schedule) -> tl.tensor:
    return _own_deals(schedule.all_heads * schedule.tiles_per_head - schedule.pairs) + _own_deals(schedule.pairs)


@triton.jit
def tile_at(schedule: Schedule, step: tl.tensor, ROWS: tl.constexpr) -> Tile:
    own_pairs = _own_deals(schedule.pairs)
    in_pair = step < 2 * own_pairs
    lap = tl.where(in_pair, step >> 1, step - own_pairs)
    deal = lap * tl.num_programs(0) + _seat(lap)
    return numbered_tile(schedule, tl.where(in_pair, 2 * deal + (step & 1), deal + schedule.pairs), ROWS)


@triton.jit
def numbered_tile(schedule: Schedule, number: tl.tensor, ROWS: tl.constexpr) -> Tile:
    last = schedule.tiles_per_head - 1
    early_heads = schedule.all_heads - schedule.sorted_heads
    first_sorted = early_heads * schedule.tiles_per_head
    if number < first_sorted:
        batch_head, rank = _divide(number, schedule.tiles_per_head)
        # An odd count leaves the middle tile over. Every second head then runs backwards, and two middles pair up.
        rank = tl.where((schedule.tiles_per_head & batch_head & 1) == 1, last - rank, rank)
        index = tl.where((rank & 1) == 1, rank >> 1, last - (rank >> 1))
    else:
        rank, batch_head = _divide(number - first_sorted, schedule.sorted_heads)
        batch_head += early_heads
        index = last - rank
    batch, head = _divide(batch_head, schedule.heads)
    return Tile(batch, head, index * ROWS)


@triton.jit
def _seat(lap: tl.tensor) -> tl.tensor:
    return tl.where((lap & 1) == 1, tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(0))


@triton.jit
def _own_deals(deals: tl.tensor) -> tl.tensor:
    """How many of the first `deals` go to this program."""
    laps, rest = _divide(deals, tl.num_programs(0))
    return laps + (_seat(laps) < rest).to(tl.int32)


@triton.jit
def _divide(dividend: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder. A GPU divides in software, and needs fewer instructions without signs."""
    quotient = (tl.cast(dividend, tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)
    return quotient, dividend - quotient * divisor
