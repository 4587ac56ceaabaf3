"""What the roles share. All walk a tile's query heads, and for each head its blocks of queries from last to first.

Programs that start together therefore ask for the same queries at the same time, and find them in the L2 cache.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.device.dropout import Dropout
from attnkern.triton.device.gradient import Scales
from attnkern.triton.device.lists import listed_blocks
from attnkern.triton.device.masking import Band, seen_blocks, transposed
from attnkern.triton.device.mods import Mods
from attnkern.triton.device.schedule import Schedule, first_key, tile_in_sections, tile_with_last_section
from attnkern.triton.device.scoring import Scoring
from attnkern.triton.device.sequences import Sequence
from attnkern.triton.hopper.backward.queue import Queue
from attnkern.triton.hopper.backward.workspace import first_block
from attnkern.triton.hopper.ring import Ring
from attnkern.triton.hopper.stores import Target


class Workspace(NamedTuple):
    terms: gl.tensor  # descriptor
    dq_sum: gl.tensor  # descriptor
    turns: gl.tensor | None  # pointer; None lets tiles add their dQ in any order
    status: gl.tensor  # pointer
    first_head: gl.tensor  # of the round
    blocks_per_head: gl.tensor


class Work(NamedTuple):
    queue: Queue
    q: Ring
    k: Ring  # a ticket for each tile, as has V
    v: Ring
    d_out: Ring
    terms: gl.shared_memory_descriptor  # a slot for each of Q's
    d_scores: gl.shared_memory_descriptor  # [2 slots, 64 keys of each consumer, rows]
    dq: gl.shared_memory_descriptor  # a piece for each consumer
    dk: Target
    dv: Target
    workspace: Workspace
    scales: Scales
    scoring: Scoring
    dropout: Dropout | None
    mods: Mods | None
    schedule: Schedule
    last_heads: gl.tensor | None  # None if the last section is like the others
    group: gl.tensor
    splits: gl.tensor
    left: gl.tensor | None
    right: gl.tensor
    rows: gl.constexpr
    keys: gl.constexpr
    sums: gl.constexpr  # in a block of dQ
    pieces: gl.constexpr
    may_have_levels: gl.constexpr
    may_have_empty_rows: gl.constexpr
    in_series: gl.constexpr


class KeyTile(NamedTuple):
    sequence: Sequence
    head: gl.tensor  # of dK and dV, which have one for each split of a KV head
    key: gl.tensor
    band: Band  # transposed
    first: gl.tensor  # the half-open range of its blocks of queries in the band
    end: gl.tensor


@gluon.jit
def locate(work: Work, number: gl.tensor) -> KeyTile:
    if work.last_heads is None:
        tile = tile_in_sections(work.schedule, number, work.keys, work.workspace.first_head)
    else:
        tile = tile_with_last_section(work.schedule, number, work.keys, work.workspace.first_head, work.last_heads)
    sequence, key = tile.sequence, first_key(tile, work.keys)
    band = transposed(Band(sequence.queries.length, sequence.keys.length, work.left, work.right))
    first, end = seen_blocks(band, key, work.keys, work.rows)
    return KeyTile(sequence, tile.head, key, band, first, end)


@gluon.jit
def entries_of(work: Work, tile: KeyTile, head: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The half-open range of one query head's blocks, as entries for `block_at`."""
    first, end = tile.first, tile.end
    if work.mods is not None:
        first, end = listed_blocks(work.mods, tile.sequence, head, tile.band, tile.key, work.keys, work.rows)
    return first, end


@gluon.jit
def workspace_block(work: Work, tile: KeyTile, head: gl.tensor, block: gl.tensor) -> gl.tensor:
    """The number in the workspace of one of the sequence's blocks."""
    first_head, blocks_per_head = work.workspace.first_head, work.workspace.blocks_per_head
    return first_block(work.schedule, tile.sequence, head, work.group, first_head, blocks_per_head, work.rows) + block
