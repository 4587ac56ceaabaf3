"""What the roles share. All of them walk the same tiles, and within a tile the key blocks from last to first."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.device.masking import Band, key_blocks
from attnkern.triton.device.schedule import Schedule, Tile, tile_at
from attnkern.triton.device.scoring import Scoring
from attnkern.triton.hopper.products import WARPGROUP_ROWS
from attnkern.triton.hopper.ring import Ring
from attnkern.triton.hopper.versions import not_hoisted


class Work(NamedTuple):
    q: Ring  # a slot for each consumer
    k: Ring
    v: Ring
    out: gl.tensor  # pointer to contiguous [batch, seq_q, heads, dim_v]
    lse: gl.tensor  # pointer to contiguous [batch, heads, seq_q]
    scoring: Scoring
    schedule: Schedule
    band: Band
    group: gl.tensor
    dim_v: gl.constexpr
    keys: gl.constexpr
    consumers: gl.constexpr
    queries_in_registers: gl.constexpr


@gluon.jit
def locate(work: Work, step: gl.tensor) -> tuple[Tile, gl.tensor, gl.tensor]:
    """The tile of this step, and the half-open range of its key blocks."""
    ROWS: gl.constexpr = work.consumers * WARPGROUP_ROWS
    batch, head, row = tile_at(work.schedule, step, ROWS)
    # Spare consumers go before row 0 and not after the last row, where causal tiles are the longest.
    needed = gl.cdiv(not_hoisted(work.band.seq_q), WARPGROUP_ROWS)
    row -= work.schedule.tiles_per_head * ROWS - needed * WARPGROUP_ROWS
    first, end = key_blocks(work.band, row, ROWS, work.keys)
    return Tile(batch, head, row), first, end
