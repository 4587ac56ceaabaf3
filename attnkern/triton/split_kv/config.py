"""Launch settings of `split_kv`."""

from collections.abc import Mapping
from typing import NamedTuple

from attnkern.backend import HeadDims
from attnkern.problem import Problem
from attnkern.triton.codegen.analysis import loads_by_key
from attnkern.triton.config import invariant, overrides
from attnkern.triton.config.tables import look_up, stages_beside_loads
from attnkern.triton.runtime.launch import Card
from attnkern.triton.runtime.tensors import block_width
from attnkern.triton.scheduler.layout import Kernel, equal_splits

LARGE_CARDS = ((9, 0), (10, 0))
_INVARIANT_ROWS = 32
# With fewer blocks for each SM, a call with mods loses more to further splits than a second program saves.
_BLOCKS_FOR_TWO = 15


class SplitSettings(NamedTuple):
    rows: int  # the most in a tile
    keys: int  # keys in a block
    warps: int
    stages: int
    resident: int  # programs whose registers must fit an SM


# 16-bit caches on cards with 227 KiB of shared memory for a program.
LARGE: Mapping[HeadDims, SplitSettings] = {
    (64, 64): SplitSettings(rows=64, keys=128, warps=4, stages=3, resident=2),
    (128, 128): SplitSettings(rows=64, keys=64, warps=4, stages=3, resident=2),
    (256, 256): SplitSettings(rows=64, keys=32, warps=4, stages=3, resident=2),
    (576, 512): SplitSettings(rows=32, keys=32, warps=8, stages=3, resident=1),
}
# The same where V is a view of K, and takes no shared memory of its own.
LARGE_LATENT: Mapping[HeadDims, SplitSettings] = {
    (256, 256): LARGE[128, 128],
    (576, 512): SplitSettings(rows=32, keys=64, warps=8, stages=3, resident=1),
}
# For a contiguous cache with about one tile for each SM. One such program keeps up with memory, so none need be split.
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
    (256, 256): SplitSettings(rows=16, keys=32, warps=4, stages=2, resident=2),
    (576, 512): SplitSettings(rows=16, keys=32, warps=4, stages=1, resident=1),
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
    if problem.invariant:
        return _invariant_settings(problem, card, queries)
    if problem.q.itemsize == 4:
        table = FLOAT32
    elif card.capability in LARGE_CARDS:
        wide = LARGE_UNCUT if _has_a_tile_an_sm(problem, card, queries) else LARGE_LATENT if shares_keys else LARGE
        table = LARGE_FP8 if problem.k.itemsize == 1 else wide
    else:
        table = SMALL
    settings = look_up(problem, table, capability=card.capability)
    if problem.mods is not None and loads_by_key(problem.mods.mask):
        # Once a load has a number for each thread, Triton moves the softmax to its layout, which takes twice as long.
        settings = settings._replace(keys=min(settings.keys, 16 * settings.warps))
    if problem.mods is not None and problem.mods.score is not None:
        # What a score function loads is fetched ahead too, and would not fit beside larger blocks.
        settings = settings._replace(keys=min(settings.keys, 64))
        if table is SMALL and card.capability != (8, 0):
            settings = settings._replace(stages=stages_beside_loads(settings.stages, problem))
    # Tiles of another height use other instructions, which sum in another order.
    needed = problem.group if problem.deterministic else queries * problem.group
    return settings._replace(rows=min(settings.rows, block_width(needed)))


def _invariant_settings(problem: Problem, card: Card, queries: int) -> SplitSettings:
    own, uncut = invariant.settings_of(problem, card), LARGE_UNCUT[128, 128]
    if own.keys == uncut.keys and _fits_one_program_an_sm(problem, card, queries):
        # No split is shorter than a chunk, so what counts is how soon one program gets through it.
        return uncut
    rows = min(_INVARIANT_ROWS, block_width(queries * problem.group))
    return SplitSettings(rows, own.keys, 4, own.split_stages, own.split_resident)


def kernel_for(problem: Problem, card: Card, settings: SplitSettings) -> Kernel:
    # Such a program takes nearly twice as long over a block, and alone on its SM cannot keep up with memory.
    is_slow = problem.k.itemsize == 1 or problem.page_table is not None
    return Kernel(
        settings.rows,
        settings.keys,
        settings.resident,
        enough=settings.resident if is_slow or problem.invariant or _waits_for_mods(problem, card, settings) else 1,
        gang=8,
        least_blocks=1,
        overhead_blocks=3,
        start_blocks=4 if is_slow else 8,
        combine_blocks=6 if is_slow else 10,
    )


def _waits_for_mods(problem: Problem, card: Card, settings: SplitSettings) -> bool:
    """Whether a second program on each SM should hide the time that a mod takes."""
    if problem.mods is None or not 0 < (heads := problem.sequences * problem.kv_heads) <= card.sms:
        return False
    return heads * problem.keys_seen_at_ends[1] >= _BLOCKS_FOR_TWO * settings.keys * card.sms


def _has_a_tile_an_sm(problem: Problem, card: Card, queries: int) -> bool:
    # Other blocks sum in another order, so with `deterministic=True` the batch has no say.
    if problem.deterministic or not _fits_one_program_an_sm(problem, card, queries):
        return False
    return equal_splits(problem.sequences * problem.kv_heads, card.sms, 2 * card.sms) == 1


def _fits_one_program_an_sm(problem: Problem, card: Card, queries: int) -> bool:
    """Of `LARGE_UNCUT`."""
    is_plain = problem.page_table is None and problem.mods is None
    fits = max(problem.score_dim, problem.dim_v) <= 128 and queries * problem.group <= LARGE_UNCUT[128, 128].rows
    return is_plain and fits and 0 < problem.sequences * problem.kv_heads <= card.sms
