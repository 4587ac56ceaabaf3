"""Launch settings of `split_kv`, and the number of splits."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from attnkern.backend import HeadDims
from attnkern.problem import Problem
from attnkern.triton.config import overrides
from attnkern.triton.config.tables import look_up
from attnkern.triton.runtime.launch import Card
from attnkern.triton.runtime.tensors import block_width
from attnkern.triton.split_kv.scheduler import MOST_SHARING, Splitting

_MOST_SPLITS = 128
_MOST_PROGRAMS = 2**31 - 1
# With `deterministic=True` nothing but a request's own length may decide.
_FIXED_SPLITS, _FIXED_LEAST_KEYS = 16, 512
# A batch that fills the card is split only so that one long request does not run on alone.
_LONG_WAVES, _LONG_LEAST_KEYS = 8, 8192
# Partial results take memory for every request, so a batch that may not need them splits only requests this small.
_FEW_ROWS = 16
# In a cache no longer than this, more splits or slots shared out take longer than they can save.
_SHORT_KEYS = 2048
LARGE_CARDS = ((9, 0), (10, 0))


class SplitSettings(NamedTuple):
    rows: int  # the most in a tile
    keys: int  # keys in a block
    warps: int
    stages: int
    resident: int  # programs whose registers must fit an SM


# 16-bit caches on cards with 227 KiB of shared memory for a program.
LARGE: Mapping[HeadDims, SplitSettings] = {
    (128, 128): SplitSettings(rows=64, keys=64, warps=4, stages=3, resident=2),
    (256, 256): SplitSettings(rows=64, keys=64, warps=4, stages=3, resident=2),
    (576, 512): SplitSettings(rows=32, keys=32, warps=8, stages=3, resident=1),
}
# The same where V is a view of K, and takes no shared memory of its own.
LARGE_LATENT: Mapping[HeadDims, SplitSettings] = {
    (256, 256): LARGE[256, 256],
    (576, 512): SplitSettings(rows=32, keys=64, warps=8, stages=3, resident=1),
}
# For a short, contiguous cache whose programs half fill the card: they then need no combine kernel, and end sooner.
LARGE_UNCUT: Mapping[HeadDims, SplitSettings] = {
    (128, 128): SplitSettings(rows=16, keys=128, warps=8, stages=3, resident=1),
}
LARGE_FP8: Mapping[HeadDims, SplitSettings] = {
    (128, 128): SplitSettings(rows=64, keys=128, warps=4, stages=3, resident=2),
    (256, 256): SplitSettings(rows=64, keys=64, warps=4, stages=3, resident=2),
    (576, 512): SplitSettings(rows=32, keys=32, warps=8, stages=3, resident=1),
}
# Other cards. Not tuned: sized for the 99 KiB that sm_86 gives a program.
SMALL: Mapping[HeadDims, SplitSettings] = {
    (128, 128): SplitSettings(rows=64, keys=64, warps=4, stages=3, resident=2),
    (256, 256): SplitSettings(rows=32, keys=32, warps=4, stages=2, resident=2),
    (576, 512): SplitSettings(rows=16, keys=16, warps=4, stages=2, resident=2),
}
FLOAT32: Mapping[HeadDims, SplitSettings] = {
    (256, 256): SplitSettings(rows=16, keys=16, warps=8, stages=2, resident=1),
    (576, 512): SplitSettings(rows=16, keys=16, warps=8, stages=1, resident=1),
}
overrides.register(
    "split.",
    LARGE=LARGE,
    LARGE_LATENT=LARGE_LATENT,
    LARGE_UNCUT=LARGE_UNCUT,
    LARGE_FP8=LARGE_FP8,
    SMALL=SMALL,
    FLOAT32=FLOAT32,
)


def settings_for(problem: Problem, card: Card, queries: int, shares_keys: bool) -> SplitSettings:
    """For requests of up to that many queries."""
    if problem.q.itemsize == 4:
        table = FLOAT32
    elif card.capability in LARGE_CARDS:
        wide = LARGE_UNCUT if _stays_unsplit(problem, card, queries) else LARGE_LATENT if shares_keys else LARGE
        table = LARGE_FP8 if problem.k.itemsize == 1 else wide
    else:
        table = SMALL
    settings = look_up(problem, table, capability=card.capability)
    # Tiles of another height use other instructions, which sum in another order.
    needed = problem.group if problem.deterministic else queries * problem.group
    return settings._replace(rows=min(settings.rows, block_width(needed)))


def _stays_unsplit(problem: Problem, card: Card, queries: int) -> bool:
    if card.capability not in LARGE_CARDS or problem.k.itemsize != 2:
        return False
    is_free = not (problem.deterministic or problem.num_splits or problem.is_packed)
    is_plain = problem.page_table is None and problem.mods is None and max(problem.score_dim, problem.dim_v) <= 128
    is_small = queries * problem.group <= _FEW_ROWS and problem.seq_k <= _SHORT_KEYS
    return is_free and is_plain and is_small and _splits_that_fill(card, problem.sequences * problem.kv_heads) == 2


def m_programs_for(problem: Problem, card: Card, settings: SplitSettings, queries: int) -> int:
    """How many programs share the rows of one KV head of a request."""
    tiles = math.ceil(queries * problem.group / settings.rows)
    if not problem.is_packed:
        return tiles
    # Every request gets as many as the longest, so they are kept to what fills the card, or a grid.
    fitting = _MOST_PROGRAMS // ((problem.sequences + 2) * problem.kv_heads * _MOST_SPLITS)
    return max(1, min(tiles, fitting, settings.resident * card.sms // problem.kv_heads))


def splitting_for(problem: Problem, card: Card, settings: SplitSettings, queries: int, m_programs: int) -> Splitting:
    all_tiles = problem.sequences + problem.batch * problem.seq_q * problem.group // settings.rows
    programs = min(problem.sequences * m_programs, all_tiles) * problem.kv_heads
    few = min(queries, max(1, _FEW_ROWS // problem.group))
    keys = problem.seq_k if problem.left is None else min(problem.seq_k, problem.left + problem.seq_q)
    if problem.deterministic:
        splits, least_keys = (problem.num_splits, 1) if problem.num_splits else (_FIXED_SPLITS, _FIXED_LEAST_KEYS)
        queries = few
    elif (
        splits := problem.num_splits or _usual_splits(problem, card, settings, queries, programs, keys)
    ) > 1 or problem.num_splits:
        least_keys, queries = 1, min(queries, problem.short_queries) if problem.is_packed else queries
    else:
        splits, least_keys, queries = max(1, _LONG_WAVES * card.sms // programs), _LONG_LEAST_KEYS, few
    if queries < problem.seq_q and not problem.is_packed:
        splits = 1
    least_blocks = math.ceil(least_keys / settings.keys)
    splits = min(splits, _MOST_SPLITS, math.ceil(keys / (least_blocks * settings.keys)))
    is_free = problem.is_cached and least_keys == 1 and not problem.num_splits
    shares = is_free and 1 < problem.sequences <= MOST_SHARING.value - 2 and keys > _SHORT_KEYS
    return Splitting(splits, least_blocks, queries, problem.sequences * (splits - 1) if shares else 0)


def _usual_splits(problem: Problem, card: Card, settings: SplitSettings, queries: int, programs: int, keys: int) -> int:
    if _stays_unsplit(problem, card, queries):
        return 1
    splits = _splits_that_fill(card, programs)
    # Alone on its SM, such a program cannot keep up with memory: it widens fp8 for many rows, or it
    # follows pages through a split that may be twice as long as the average.
    is_slow = (problem.k.itemsize == 1 and settings.rows > _FEW_ROWS) or (
        problem.page_table is not None and splits == 2
    )
    return max(splits, settings.resident * card.sms // programs) if is_slow and keys > _SHORT_KEYS else splits


def _splits_that_fill(card: Card, programs: int) -> int:
    """The fewest that keep four fifths of the SMs busy, with one program on each or else with two."""
    busy = 0.8 * card.sms
    if programs >= busy:
        return 1
    splits = card.sms // programs
    return splits if splits * programs >= busy else 2 * card.sms // programs
