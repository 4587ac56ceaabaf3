"""What the roles share. All of them walk the same tiles, and within a tile the key blocks from last to first."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.device.cache import PageTable
from attnkern.triton.device.dropout import Dropout
from attnkern.triton.device.lists import listed_blocks
from attnkern.triton.device.masking import Band
from attnkern.triton.device.mods import Mods
from attnkern.triton.device.schedule import Schedule, Tile, in_cache, step_count, tile_at, tile_count, tile_in_sections
from attnkern.triton.device.scoring import Scoring
from attnkern.triton.hopper.forward.feed import Feed
from attnkern.triton.hopper.products import WARPGROUP_ROWS
from attnkern.triton.hopper.queue import Queue, claim, receive
from attnkern.triton.hopper.ring import Ring
from attnkern.triton.hopper.stores import Target
from attnkern.triton.hopper.versions import not_hoisted


class Work(NamedTuple):
    q: Ring  # a slot for each consumer, and in fp8 two
    k: Ring
    v: Ring
    k_feed: Feed
    v_feed: Feed
    table: PageTable | None
    out: Target
    lse: gl.tensor  # pointer to contiguous [batch, heads, seq_q]
    scoring: Scoring
    dropout: Dropout | None
    mods: Mods | None
    schedule: Schedule
    queue: Queue | None  # None if each program's tiles are fixed in advance
    group: gl.tensor
    left: gl.tensor | None
    right: gl.tensor
    keys: gl.constexpr
    consumers: gl.constexpr
    queries_in_registers: gl.constexpr
    is_fp8: gl.constexpr  # of the products
    is_packed: gl.constexpr


@gluon.jit
def places(work: Work) -> tuple[gl.tensor, gl.tensor]:
    """Of this program's first tile, and past its last. With a queue a place is a tile's number, and else a step."""
    if work.queue is None:
        first, end = gl.to_tensor(0), step_count(work.schedule)
    else:
        first, end = gl.program_id(0), tile_count(work.schedule)
    return first, end


@gluon.jit
def next_place(work: Work, step: gl.tensor, end: gl.tensor, IS_PRODUCER: gl.constexpr) -> gl.tensor:
    if work.queue is None:
        place = step + 1
    elif IS_PRODUCER:
        claims = claim(work.queue, step)
        # Every tile is followed by one claim. The last of them leaves the count ready for the next launch.
        gl.store(work.queue.claimed, 0, claims == end - 1)
        place = gl.num_programs(0) + claims
    else:
        place = gl.num_programs(0) + receive(work.queue, step, WARPS=4)
    return place


@gluon.jit
def locate(work: Work, place: gl.tensor) -> tuple[Tile, gl.tensor, gl.tensor]:
    """The tile at that place, and the half-open range of its key blocks, as entries for `block_at`."""
    ROWS: gl.constexpr = work.consumers * WARPGROUP_ROWS
    if work.queue is None:
        tile = tile_at(work.schedule, place, ROWS, PERSISTENT=True)
    else:
        tile = tile_in_sections(work.schedule, place, ROWS)
    sequence, head, row = tile if work.k_feed.pool is None else in_cache(tile, work.is_packed)
    if work.mods is None or not work.mods.has_mask:
        # Spare consumers go before row 0 and not after the last row, where causal tiles are the longest.
        needed = gl.cdiv(not_hoisted(sequence.queries.length).to(gl.uint32), WARPGROUP_ROWS)
        row -= ((work.consumers - 1) * needed % work.consumers).to(gl.int32) * WARPGROUP_ROWS
    band = Band(sequence.queries.length, sequence.keys.length, work.left, work.right)
    first, end = listed_blocks(work.mods, sequence, head, band, row, ROWS, work.keys, AT_LEAST=1)
    return Tile(sequence, head, row), first, end
