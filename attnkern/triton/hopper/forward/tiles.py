"""Which tiles a program works on. Its producer finds them, and tells the consumers in `notes.py`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.device.lists import CLAIMED, listed_blocks
from attnkern.triton.device.masking import Band, seen_blocks
from attnkern.triton.device.schedule import (
    Schedule,
    Tile,
    divide,
    in_cache,
    number_at,
    step_count,
    tile_count,
    tile_in_pairs,
    tile_in_sections,
)
from attnkern.triton.hopper.forward.work import Work
from attnkern.triton.hopper.hints import opaque
from attnkern.triton.hopper.products import WARPGROUP_ROWS

ALL_CONSUMERS = gl.constexpr(-1)


@gluon.jit
def places(work: Work) -> tuple[gl.tensor, gl.tensor]:
    """Of this program's first tile, and past its last. With a queue a place is a tile's number, and else a step."""
    if work.has_queue:
        first, end = gl.program_id(0), tile_count(work.schedule)
    else:
        copies = 0 if work.spread is None else work.spread * (work.consumers - 1)
        first, end = gl.to_tensor(0), step_count(work.schedule, copies)
    return first, end


@gluon.jit
def next_place(work: Work, step: gl.tensor, end: gl.tensor) -> gl.tensor:
    if work.has_queue:
        claimed = work.mods.lists.base + CLAIMED  # type: ignore[union-attr]
        claims = gl.atomic_add(claimed, 1, sem="relaxed")
        # Every tile is followed by one claim. The last of them leaves the count ready for the next launch.
        gl.store(claimed, 0, claims == end - 1)
        place = gl.num_programs(0) + claims
    else:
        place = step + 1
    return place


@gluon.jit
def locate(work: Work, place: gl.tensor) -> tuple[Tile, gl.tensor]:
    """The tile at that place, and the only consumer that computes in it, or ALL_CONSUMERS."""
    ROWS: gl.constexpr = work.consumers * WARPGROUP_ROWS
    # The producer has time to work everything out for each tile, and no registers in which to keep it.
    schedule = Schedule(*[opaque(size) for size in work.schedule[:-1]], work.schedule.directory)  # type: ignore[call-arg]
    consumer = ALL_CONSUMERS
    if work.has_queue:
        tile = tile_in_sections(schedule, place, ROWS)
    else:
        number = number_at(schedule, place)
        if work.spread is not None:
            number, consumer = _original(number, tile_count(schedule), work.spread, work.consumers)
        tile = tile_in_pairs(schedule, number, ROWS)
    sequence, head, row = tile if work.k_feed.pool is None else in_cache(tile, work.is_packed)
    if work.mods is None or not work.mods.has_mask:
        # Spare consumers go before row 0 and not after the last row, where causal tiles are the longest.
        needed = gl.cdiv(sequence.queries.length.to(gl.uint32), WARPGROUP_ROWS)
        if work.joins_heads:
            head, needed = head * work.group, needed * work.group.to(gl.uint32)
        row -= ((work.consumers - 1) * needed % work.consumers).to(gl.int32) * WARPGROUP_ROWS
    return Tile(sequence, head, row), consumer


@gluon.jit
def blocks_of(work: Work, tile: Tile) -> tuple[gl.tensor, gl.tensor]:
    """The half-open range of its key blocks, as entries for `block_at`."""
    ROWS: gl.constexpr = work.consumers * WARPGROUP_ROWS
    sequence, head, row = tile
    band = Band(sequence.queries.length, sequence.keys.length, work.left, work.right)
    if work.joins_heads:
        first, _ = seen_blocks(band, strip_of(work, tile, 0).row, WARPGROUP_ROWS, work.keys)
        _, end = seen_blocks(band, strip_of(work, tile, work.consumers - 1).row, WARPGROUP_ROWS, work.keys, AT_LEAST=1)
    else:
        first, end = listed_blocks(work.mods, sequence, head, band, row, ROWS, work.keys, AT_LEAST=1)
    return first, end


@gluon.jit
def strip_of(work: Work, tile: Tile, consumer: gl.tensor) -> Tile:
    """A consumer's 64 rows of a tile.

    Where heads are joined, a tile names the first head of a group, and its row counts the first strip of every head,
    then the second, and so on. A group then has one tile that is partly empty, and not one for each head.
    """
    head, row = tile.head, tile.row + consumer * WARPGROUP_ROWS
    if work.joins_heads:
        # Up to two spare strips lie before row 0, and `divide` knows no signs. The shift counts in strips.
        strip, member = divide((row >> 6) + 2 * work.group, opaque(work.group))
        head, row = head + member, (strip - 2) * WARPGROUP_ROWS
    return Tile(tile.sequence, head, row)


@gluon.jit
def _original(
    number: gl.tensor, tiles: gl.tensor, spread: gl.tensor, CONSUMERS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The number of a tile that may be a copy, and the consumer for which it was dealt.

    The last `spread` tiles are dealt once for each consumer, which then has a multiprocessor's tensor cores to itself.
    The copies are numbered after all the tiles, so each is the last of its program.
    """
    copy = number - tiles
    consumer = gl.where(copy < 0, gl.where(copy < -spread, ALL_CONSUMERS, 0), 1 + copy % (CONSUMERS - 1))
    return gl.where(copy < 0, number, tiles - 1 - copy // (CONSUMERS - 1)), consumer
