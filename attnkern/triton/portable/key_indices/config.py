"""Launch settings of the kernels for chosen keys."""

from collections.abc import Mapping
from typing import NamedTuple

from attnkern.backend import HeadDims
from attnkern.problem import Problem
from attnkern.triton.common.mma import SLICE
from attnkern.triton.config.tables import look_up
from attnkern.triton.runtime.launch import Card
from attnkern.triton.runtime.tensors import block_width
from attnkern.triton.split_kv.config import LARGE_CARDS


class ForwardSettings(NamedTuple):
    rows: int  # the most heads in a tile
    keys: int  # keys in a block
    warps: int
    stages: int


# 16-bit queries on cards with 227 KiB of shared memory for a program.
LARGE: Mapping[HeadDims, ForwardSettings] = {
    (128, 128): ForwardSettings(rows=64, keys=64, warps=4, stages=3),
    (256, 256): ForwardSettings(rows=64, keys=32, warps=4, stages=3),
    (576, 512): ForwardSettings(rows=32, keys=32, warps=8, stages=2),
}
# Where V is a view of K, and takes no shared memory of its own. Only sm_90: sm_100 keeps further copies there.
LARGE_LATENT: Mapping[HeadDims, ForwardSettings] = {
    (256, 256): LARGE[128, 128],
    (576, 512): ForwardSettings(rows=64, keys=64, warps=8, stages=2),
}
# Other cards. Not tuned: sized for the 99 KiB that sm_86 gives a program.
SMALL: Mapping[HeadDims, ForwardSettings] = {
    (128, 128): ForwardSettings(rows=64, keys=64, warps=4, stages=2),
    (256, 256): ForwardSettings(rows=32, keys=32, warps=4, stages=2),
    (576, 512): ForwardSettings(rows=16, keys=16, warps=4, stages=2),
}
FLOAT32: Mapping[HeadDims, ForwardSettings] = {
    (256, 256): ForwardSettings(rows=16, keys=32, warps=4, stages=2),
    (576, 512): ForwardSettings(rows=16, keys=16, warps=4, stages=1),
}


def forward_settings(problem: Problem, card: Card, shares_keys: bool) -> ForwardSettings:
    if problem.q.itemsize == 4:
        table = FLOAT32
    elif card.capability not in LARGE_CARDS or problem.mods is not None:
        # What mods load is fetched ahead too.
        table = SMALL
    else:
        table = LARGE_LATENT if shares_keys and problem.k.itemsize == 2 and card.capability == (9, 0) else LARGE
    settings = look_up(problem, table)
    return settings._replace(rows=min(settings.rows, block_width(problem.group)))


class Product(NamedTuple):
    """The tile of one kernel of the backward pass. Each sums over one of the three sides, so any head dim fits."""

    rows: int  # the most heads
    keys: int
    columns: int  # of the head dim
    warps: int
    stages: int


class BackwardSettings(NamedTuple):
    weights: Product
    queries: Product
    keys: Product


BACKWARD_LARGE = BackwardSettings(
    weights=Product(rows=64, keys=128, columns=64, warps=4, stages=3),
    queries=Product(rows=128, keys=64, columns=256, warps=8, stages=3),
    keys=Product(rows=128, keys=64, columns=128, warps=4, stages=3),
)
# Other cards, and groups of up to 32 heads.
BACKWARD_SMALL = BackwardSettings(
    weights=Product(rows=64, keys=64, columns=64, warps=4, stages=2),
    queries=Product(rows=64, keys=64, columns=128, warps=4, stages=3),
    keys=Product(rows=128, keys=64, columns=64, warps=4, stages=2),
)
BACKWARD_FLOAT32 = BackwardSettings(
    weights=Product(rows=32, keys=32, columns=SLICE.value, warps=4, stages=2),
    queries=Product(rows=32, keys=16, columns=64, warps=4, stages=2),
    keys=Product(rows=32, keys=32, columns=64, warps=4, stages=2),
)
# What the 50 MiB of an H100's L2 cache keep of the sums of dK, while the workspace streams through.
CACHED_SUM_BYTES = 40 << 20


def sums_fit_the_cache(problem: Problem) -> bool:
    """Of one sequence. Atomics on sums that do not are half as fast."""
    keys = problem.max_seqlen_k if problem.is_packed else problem.seq_k
    return keys * problem.kv_heads * max(problem.dim, problem.dim_v) * 4 <= CACHED_SUM_BYTES


def backward_settings(problem: Problem, card: Card) -> BackwardSettings:
    if problem.q.itemsize == 4:
        settings = BACKWARD_FLOAT32
    else:
        settings = BACKWARD_LARGE if card.capability in LARGE_CARDS and problem.group > 32 else BACKWARD_SMALL
    if problem.mods is not None and problem.q.itemsize == 2:
        # Mods need registers of their own.
        settings = settings._replace(weights=BACKWARD_SMALL.weights._replace(warps=8))
    return BackwardSettings(*(each._replace(rows=min(each.rows, block_width(problem.group))) for each in settings))
