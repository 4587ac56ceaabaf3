"""What the roles share. Within a tile, all of them walk the key blocks from last to first, unless it is invariant."""

from typing import NamedTuple

from triton.experimental.gluon import language as gl

from attnkern.triton.common.dropout import Dropout
from attnkern.triton.common.load_store import Pointers
from attnkern.triton.common.mods import KernelMods
from attnkern.triton.common.paged_kv import PageTable
from attnkern.triton.common.scoring import Scoring
from attnkern.triton.hopper.bias.device import Bias
from attnkern.triton.hopper.forward.load_kv import Source
from attnkern.triton.hopper.pipeline import Pipeline
from attnkern.triton.hopper.store import Target
from attnkern.triton.scheduler.device import Schedule
from attnkern.triton.scheduler.work import Work


class Params(NamedTuple):
    q: Pipeline  # a stage for each consumer, or two where fp8 consumers take turns
    q_pool: Pointers | None  # None is TMA
    work_tiles: Pipeline
    k: Pipeline
    v: Pipeline
    k_source: Source
    v_source: Source
    table: PageTable | None
    out: Target
    strided_out: Pointers | None  # the same tensor, with Stream-K
    lse: gl.tensor | None  # pointer to contiguous [batch, heads, seq_q]
    stats: gl.tensor | None
    max_scores: gl.tensor | None
    scoring: Scoring
    dropout: Dropout | None
    mods: KernelMods | None
    bias: Bias | None  # With one, the mods only have block lists
    schedule: Schedule
    work: Work | None  # With Stream-K it takes the place of the schedule, of which only the lengths are read
    totals: gl.tuple | gl.tensor  # see `chunks.py`: buffers, or a pointer
    summands: gl.tuple  # one buffer where fp8 takes `linear_weights.py`, and otherwise none
    spread: gl.tensor | None  # a count of the last tiles: see `scheduler.py`
    group: gl.tensor
    left: gl.tensor | None
    right: gl.tensor
    block_n: gl.constexpr
    consumers: gl.constexpr
    queries_in_registers: gl.constexpr
    late_addresses: gl.constexpr  # of the output: computed as a tile is written, and not kept through its loop
    lags: gl.constexpr  # the row max: see `anchor.py`
    is_fp8: gl.constexpr  # of the MMAs
    in_series: gl.constexpr  # see `mainloop_fp8.py`
    is_packed: gl.constexpr
    has_queue: gl.constexpr  # Without one, each program's tiles are fixed in advance
    pack_gqa: gl.constexpr  # see `scheduler.warpgroup_tile`
    stream_k: gl.constexpr
    chunk: gl.constexpr  # 0 unless the call is invariant
    spills_totals: gl.constexpr  # to global memory
    warms_up: gl.constexpr  # see `mainloop._start`
