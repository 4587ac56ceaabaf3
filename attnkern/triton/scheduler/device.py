"""Which tile a program works on at each of its steps.

Tiles are numbered head by head, so that programs that run together find the same K and V in the L2 cache. Under a
causal mask tiles differ in length, and two things let all programs end together. The early tiles form jobs of
two, a long one with a short one, so that all jobs cost the same. The tiles of the last heads go singly,
sorted from long to short, to the programs in order and then in reverse.

Packed sequences come one after the other, the longest first, as their metadata lists them. So do the requests of a
cache.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.sequences import Sequence, Span, Tile, dense_sequence, divide
from attnkern.triton.scheduler.varlen import PAIRS, TILES, look_up


class Schedule(NamedTuple):
    heads: tl.tensor
    all_heads: tl.tensor  # over the whole batch
    tiles_per_head: tl.tensor
    pairs: tl.tensor  # how many jobs hold two tiles
    sorted_heads: tl.tensor  # the last of all heads
    seq_q: tl.tensor
    seq_k: tl.tensor
    metadata: tl.tensor | None  # pointer. It overrides the three fields before the lengths


@triton.jit
def tile_count(schedule: Schedule) -> tl.tensor:
    return _counts(schedule)[0]


@triton.jit
def is_spare(schedule: Schedule) -> tl.tensor:
    """The host does not know packed lengths, and launches programs for as many tiles as there could be."""
    return False if schedule.metadata is None else tl.program_id(0) >= tile_count(schedule)


@triton.jit
def step_count(schedule: Schedule, extra_numbers: tl.tensor = 0) -> tl.tensor:
    """Of a persistent program, if so many numbers follow those of the tiles."""
    tiles, pairs = _counts(schedule)
    return _own_jobs(tiles + extra_numbers - pairs) + _own_jobs(pairs)


@triton.jit
def tile_at(schedule: Schedule, step: tl.tensor, BLOCK_M: tl.constexpr, PERSISTENT: tl.constexpr) -> Tile:
    return tile_in_pairs(schedule, number_at(schedule, step) if PERSISTENT else tl.program_id(0), BLOCK_M)


@triton.jit
def number_at(schedule: Schedule, step: tl.tensor) -> tl.tensor:
    """Of a persistent program's tile."""
    _, pairs = _counts(schedule)
    own_pairs = _own_jobs(pairs)
    in_pair = step < 2 * own_pairs
    wave = tl.where(in_pair, step >> 1, step - own_pairs)
    job = wave * tl.num_programs(0) + _position_in(wave)
    return tl.where(in_pair, 2 * job + (step & 1), job + pairs)


@triton.jit
def tile_in_pairs(schedule: Schedule, number: tl.tensor, BLOCK_M: tl.constexpr) -> Tile:
    """The numbers up to `tile_count` give every tile once, whichever order the schedule was made for."""
    return _numbered_tile(schedule, number, BLOCK_M, _place_in_pairs, 0)


@triton.jit
def tile_in_sections(schedule: Schedule, number: tl.tensor, BLOCK_M: tl.constexpr, first_head: tl.tensor = 0) -> Tile:
    """For tiles that go to whichever program is free: all heads are sorted, in sections of `sorted_heads`.

    Without varlen metadata, `all_heads` may be a part of the batch's heads that starts at `first_head`.
    """
    return _numbered_tile(schedule, number, BLOCK_M, _place_in_sections, first_head)


@triton.jit
def tile_with_last_section(
    schedule: Schedule, number: tl.tensor, BLOCK_M: tl.constexpr, first_head: tl.tensor, last_heads: tl.tensor
) -> Tile:
    """As `tile_in_sections` without varlen metadata, but the last section has `last_heads`."""
    early_heads = schedule.all_heads - last_heads
    is_last = number >= early_heads * schedule.tiles_per_head
    passed = tl.where(is_last, early_heads, 0)
    batch_head, index = _place_in_sections(
        number - passed * schedule.tiles_per_head,
        tl.where(is_last, last_heads, early_heads),
        schedule.tiles_per_head,
        tl.where(is_last, last_heads, schedule.sorted_heads),
    )
    batch, head = divide(first_head + passed + batch_head, schedule.heads)
    return Tile(dense_sequence(batch, schedule.seq_q, schedule.seq_k), head, index * BLOCK_M)


@triton.jit
def in_cache(tile: Tile, IS_PACKED: tl.constexpr) -> Tile:
    """Varlen metadata puts every sequence in a batch of one. In a cache it has its own entry, as do dense queries."""
    number, queries, keys, poison = tile.sequence
    queries = Span(queries.batch if IS_PACKED else number, queries.start, queries.length)
    return Tile(Sequence(number, queries, Span(number, keys.start, keys.length), poison), tile.head, tile.row)


@triton.jit
def first_key(tile: Tile, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Tiles of keys count from the end, because the first keys are the ones that the most queries see."""
    return (tl.cdiv(tile.sequence.keys.length, BLOCK_N) - 1) * BLOCK_N - tile.row


@triton.jit
def first_block(
    schedule: Schedule,
    sequence: Sequence,
    head: tl.tensor,
    group: tl.tensor,
    first_head: tl.tensor,
    blocks_per_head: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tl.tensor:
    """Of a query head, in a padded buffer. A head of the schedule, such as `first_head`, stands for a `group`."""
    if schedule.metadata is None:
        block = ((sequence.number * schedule.heads - first_head) * group + head) * blocks_per_head
    else:
        # Each sequence moves the rest on by a block, which leaves room for its last one without a running sum.
        block = head * blocks_per_head + sequence.queries.start // BLOCK_M + sequence.number + 1
    return block


@triton.jit
def _numbered_tile(
    schedule: Schedule, number: tl.tensor, BLOCK_M: tl.constexpr, place: tl.constexpr, first_head: tl.tensor
) -> Tile:
    if schedule.metadata is None:
        batch_head, index = place(number, schedule.all_heads, schedule.tiles_per_head, schedule.sorted_heads)
        batch, head = divide(first_head + batch_head, schedule.heads)
        sequence = dense_sequence(batch, schedule.seq_q, schedule.seq_k)
    else:
        sequence, numbering = look_up(schedule.metadata, number)
        head, index = place(
            number - numbering.first_tile, schedule.heads, numbering.tiles_per_head, numbering.sorted_heads
        )
    return Tile(sequence, head, index * BLOCK_M)


@triton.jit
def _place_in_pairs(
    number: tl.tensor, heads: tl.tensor, tiles_per_head: tl.tensor, sorted_heads: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    last = tiles_per_head - 1
    early_heads = heads - sorted_heads
    first_sorted = early_heads * tiles_per_head
    if number < first_sorted:
        head, rank = divide(number, tiles_per_head)
        # An odd count leaves the middle tile over. Every second head then runs backwards, and two middles pair up.
        rank = tl.where((tiles_per_head & head & 1) == 1, last - rank, rank)
        index = tl.where((rank & 1) == 1, rank >> 1, last - (rank >> 1))
    else:
        rank, head = divide(number - first_sorted, sorted_heads)
        head += early_heads
        index = last - rank
    return head, index


@triton.jit
def _place_in_sections(
    number: tl.tensor, heads: tl.tensor, tiles_per_head: tl.tensor, sorted_heads: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    # Counted from the end, so that the short section is the first.
    section, within = divide(heads * tiles_per_head - 1 - number, sorted_heads * tiles_per_head)
    heads_so_far = heads - section * sorted_heads
    index, from_last = divide(within, tl.minimum(sorted_heads, heads_so_far))
    return heads_so_far - 1 - from_last, index


@triton.jit
def _counts(schedule: Schedule) -> tuple[tl.tensor, tl.tensor]:
    """Of tiles, and of pairs."""
    if schedule.metadata is None:
        tiles, pairs = schedule.all_heads * schedule.tiles_per_head, schedule.pairs
    else:
        tiles, pairs = tl.load(schedule.metadata + TILES), tl.load(schedule.metadata + PAIRS)
    return tiles, pairs


@triton.jit
def _position_in(wave: tl.tensor) -> tl.tensor:
    return tl.where((wave & 1) == 1, tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(0))


@triton.jit
def _own_jobs(jobs: tl.tensor) -> tl.tensor:
    """How many of the first `jobs` go to this program."""
    waves, rest = divide(jobs, tl.num_programs(0))
    return waves + (_position_in(waves) < rest).to(tl.int32)
