"""What the roles share. All walk a tile's query heads, and for each head its blocks of queries from last to first.

Programs that start together therefore ask for the same queries at the same time, and find them in the L2 cache.
"""

from typing import NamedTuple

from triton.experimental.gluon import language as gl

from attnkern.triton.common.dropout import Dropout
from attnkern.triton.common.mods import KernelMods
from attnkern.triton.common.scoring import Scoring
from attnkern.triton.common.softmax_backward import Scales
from attnkern.triton.hopper.bias.device import Bias
from attnkern.triton.hopper.bias.gradient import BiasGradient
from attnkern.triton.hopper.pipeline import Pipeline
from attnkern.triton.hopper.store import Target
from attnkern.triton.scheduler.device import Schedule


class Queue(NamedTuple):
    status: gl.tensor  # pointer
    number: gl.shared_memory_descriptor  # of this program's next tile, above a bit for each mark
    full: gl.shared_memory_descriptor
    threads: gl.tensor  # of all the roles. The producer is one warp


class Workspace(NamedTuple):
    terms: gl.tensor  # descriptor
    dq_sum: gl.tensor  # descriptor
    semaphores: gl.tensor | None  # pointer; None if no tile waits for another
    first_head: gl.tensor  # of the round
    blocks_per_head: gl.tensor


class Finish(NamedTuple):
    """What the last tile of keys that a block sees needs to finish the block's dQ."""

    dq: gl.tensor  # descriptor
    places: gl.shared_memory_descriptor  # for each consumer, where its tile comes among those of the next piece
    loaded: gl.shared_memory_descriptor  # an mbarrier for each dQ reducer


class Mailbox(NamedTuple):
    """From the dQ reducers to the warp that releases semaphores."""

    block: gl.shared_memory_descriptor  # its number in the workspace
    full: gl.shared_memory_descriptor  # mbarriers
    free: gl.shared_memory_descriptor


class Params(NamedTuple):
    queue: Queue
    q: Pipeline
    k: Pipeline  # an iteration for each tile, as has V
    v: Pipeline
    d_out: Pipeline
    terms: gl.shared_memory_descriptor  # a stage for each of Q's
    d_scores: gl.shared_memory_descriptor  # [2 stages, keys, rows]
    sensitivity: gl.shared_memory_descriptor | None  # see `by_gradient.py`
    dq: gl.shared_memory_descriptor  # a piece for each consumer
    dk: Target
    dv: Target
    workspace: Workspace
    finish: Finish | None  # None leaves that to a kernel of its own
    mailbox: Mailbox | None  # None if the reducers release their own, or there are none
    scales: Scales
    scoring: Scoring
    dropout: Dropout | None
    mods: KernelMods | None
    bias: Bias | None  # With one, the mods only have block lists
    d_bias: BiasGradient | None
    schedule: Schedule
    last_heads: gl.tensor | None  # None if the last section is like the others
    group: gl.tensor
    splits: gl.tensor
    left: gl.tensor | None
    right: gl.tensor
    block_m: gl.constexpr
    block_n: gl.constexpr
    sums: gl.constexpr  # in a block of dQ
    pieces: gl.constexpr
    panels: gl.constexpr  # pieces side by side in a block
    may_subtract_max: gl.constexpr
    always_subtracts: gl.constexpr  # If not, it does so behind a branch
    may_have_empty_rows: gl.constexpr
    in_series: gl.constexpr
    keys_in_registers: gl.constexpr
    deterministic: gl.constexpr
