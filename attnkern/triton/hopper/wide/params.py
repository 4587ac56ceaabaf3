"""What the roles share. Within a tile, all of them walk the key blocks from last to first."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.common.dropout import Dropout
from attnkern.triton.common.load_store import Pointers
from attnkern.triton.common.mods import KernelMods
from attnkern.triton.common.paged_kv import PageTable
from attnkern.triton.common.scoring import Scoring
from attnkern.triton.common.sequences import Rows, Tile, divide
from attnkern.triton.hopper.pipeline import Pipeline
from attnkern.triton.hopper.wide.key_indices import KeyIndices
from attnkern.triton.scheduler.device import Schedule
from attnkern.triton.scheduler.work import Work
from attnkern.triton.split_kv.combine import Results

BLOCK_N = gl.constexpr(64)


class Params(NamedTuple):
    """With `qv`, the scores are `qv · v + q · k`, so a block of V serves both MMAs and has two stages."""

    q: Pipeline  # one stage, with a part for each part of the keys, in the order of their MMAs
    work_tiles: Pipeline
    k: gl.tuple  # a Pipeline, or one for each half of the columns
    v: gl.tuple  # one for each half, and so for each consumer
    weights: gl.tuple  # a buffer for each run of keys, from the first consumer to the second
    factors: gl.shared_memory_descriptor  # likewise: each row's rescale, and last what turns its sum into the output
    q_pool: Pointers
    qv_pool: Pointers | None
    k_pool: Pointers | None  # None is TMA
    v_pool: Pointers | None
    table: PageTable | None
    indices: KeyIndices | None
    sequences: Work | None  # With `indices`, the real ones
    results: Results
    scoring: Scoring
    dropout: Dropout | None
    mods: KernelMods | None
    schedule: Schedule
    work: Work | None  # With Stream-K it takes the place of the schedule
    group: gl.tensor
    left: gl.tensor | None
    right: gl.tensor
    tile_heads: gl.constexpr  # A tile has each query in turn with so many heads: a whole group, or one
    is_latent: gl.constexpr  # whether there is a `qv`
    is_cached: gl.constexpr
    is_packed: gl.constexpr
    stream_k: gl.constexpr


@gluon.jit
def rows_of(params: Params, tile: Tile, down: gl.tensor) -> Rows:
    """The tile names the head and the query of its first row, from which `down` counts."""
    _, first_member = divide(tile.head, params.tile_heads)
    later, member = divide(first_member + down, params.tile_heads)
    query = tile.row + later
    inside = query < tile.sequence.queries.length if params.indices is None else later == 0
    return Rows(query, tile.head - first_member + member, inside)


@gluon.jit
def kv_head_of(params: Params, tile: Tile) -> gl.tensor:
    return divide(tile.head, params.group)[0]
