"""Launch settings, as checked-in tables: tuning at run time would let noise pick the kernel.

A problem takes the first row whose head dims are at least its own. A card's file in `tuned/` may replace that row.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from attnkern.backend import HeadDims
from attnkern.problem import Problem
from attnkern.triton._compat import HOISTS_AND_SPILLS
from attnkern.triton.codegen.analysis import bytes_loaded_per_pair, has_slope, holds_terms_by_key, loads_by_key
from attnkern.triton.codegen.loops import has_loop, rolled
from attnkern.triton.common.mma import SLICE
from attnkern.triton.config import overrides
from attnkern.triton.runtime.launch import Card
from attnkern.triton.runtime.tensors import block_width

Settings = TypeVar("Settings")


class HopperSettings(NamedTuple):
    keys: int  # keys in a block
    queries_in_registers: bool  # spares the scores' MMA half of its reads from shared memory
    consumers: int = 2  # warpgroups, each with 64 queries of a tile
    producer_registers: int = 24  # of each thread. The consumers share the rest
    resident: int = 1  # programs on an SM


HOPPER: Mapping[HeadDims, HopperSettings] = {
    (128, 128): HopperSettings(keys=128, queries_in_registers=True),
    (192, 128): HopperSettings(keys=128, queries_in_registers=False),
    (192, 192): HopperSettings(keys=64, queries_in_registers=True),
    (256, 256): HopperSettings(keys=64, queries_in_registers=False),
}
# Tried first when the first and last query average LONG_ROW_KEYS keys. At a small head dim the softmax is the limit,
# and a third consumer hides more of it. But three copies of the code miss the instruction cache at each new tile.
HOPPER_LONG: Mapping[HeadDims, HopperSettings] = {
    (64, 64): HopperSettings(keys=128, queries_in_registers=False, consumers=3, producer_registers=32),
}
LONG_ROW_KEYS = 1280
# A row is also long if every query sees this many keys, and three consumers pad the queries no more than two.
EVEN_ROW_KEYS = 768
# Tried first on up to SHORT_KEYS keys, where a call is mostly waiting for its first and last bytes. Small programs have
# less to load before they start, and one computes while another waits.
HOPPER_SHORT: Mapping[HeadDims, HopperSettings] = {
    (64, 64): HopperSettings(keys=64, queries_in_registers=True, consumers=1, resident=3),
    (128, 128): HopperSettings(keys=64, queries_in_registers=True, consumers=1, resident=2),
}
SHORT_KEYS = 256
# A call on up to twice SHORT_KEYS is also short if its mean keys for a query, times the head dim, are at most this.
_SHORT_ROW_NUMBERS = 192 * 128
_SHORT_DOCUMENTS_KEYS = 2048
# A producer that gathers or widens needs more registers, and leaves none for a third consumer.
HOPPER_CACHED: Mapping[HeadDims, HopperSettings] = {
    (128, 128): HopperSettings(keys=128, queries_in_registers=True, producer_registers=56),
    (192, 128): HopperSettings(keys=128, queries_in_registers=False, producer_registers=56),
    (256, 256): HopperSettings(keys=64, queries_in_registers=False, producer_registers=56),
}
# Tried first with Stream-K, if each head of every request fits one consumer. Two programs start their tiles in turn.
HOPPER_FEW_ROWS: Mapping[HeadDims, HopperSettings] = {
    (128, 128): HopperSettings(keys=64, queries_in_registers=True, consumers=1, producer_registers=56, resident=2),
}
HOPPER_FP8: Mapping[HeadDims, HopperSettings] = {
    (96, 96): HopperSettings(keys=128, queries_in_registers=True, producer_registers=56),
    (256, 128): HopperSettings(keys=128, queries_in_registers=False, producer_registers=40),
    (256, 256): HopperSettings(keys=128, queries_in_registers=False, producer_registers=40),
}
# The same without a cache, where the producer does not gather. Tried first.
HOPPER_FP8_DENSE: Mapping[HeadDims, HopperSettings] = {
    (96, 96): HOPPER_FP8[96, 96],
    (128, 128): HopperSettings(keys=128, queries_in_registers=False),
}
# Tried before those on long rows, if the weights take no exponentials. A consumer then mostly waits for its own MMAs.
HOPPER_FP8_LONG: Mapping[HeadDims, HopperSettings] = {
    (128, 128): HopperSettings(keys=128, queries_in_registers=False, consumers=3, producer_registers=32),
}
# 16-bit queries on fp8 keys and values, which are in shared memory in both forms.
HOPPER_WIDENING: Mapping[HeadDims, HopperSettings] = {
    (128, 128): HopperSettings(keys=128, queries_in_registers=False, producer_registers=56),
    (192, 192): HopperSettings(keys=64, queries_in_registers=False, producer_registers=56),
    (256, 256): HopperSettings(keys=32, queries_in_registers=False, producer_registers=56),
}


def hopper_settings(problem: Problem, *, stream_k: bool = False) -> HopperSettings:
    settings = _hopper_row(problem, stream_k)
    if (mods := problem.mods) is not None and any(map(holds_terms_by_key, (mods.score, mods.mask))):
        # Without those registers, such terms come from memory a few at a time.
        settings = settings._replace(queries_in_registers=False)
    if problem.dropout_p and problem.q.itemsize == 2 and problem.dim > 64:
        # The hashes need those registers more.
        settings = settings._replace(queries_in_registers=False)
    if problem.q.itemsize == 1 and problem.dim_v > 128 and mods is not None:
        # The plain kernel fills both registers and shared memory.
        return settings._replace(keys=64)
    if problem.k.itemsize == 2 and _loops_over_keys(problem):
        # A loop holds a sum for each pair and an address for each key. 128 keys spill, and take 7 times as long.
        return settings._replace(keys=min(settings.keys, 64))
    return settings


def has_linear_weights(problem: Problem, stream_k: bool) -> bool:
    """Those of `hopper/forward/linear_weights.py`, which give no exact sum. Beside a gather they gain nothing."""
    needs_sum = problem.return_lse or problem.sinks is not None or problem.dropout_p > 0
    return problem.q.itemsize == 1 and not (needs_sum or stream_k or problem.is_cached)


def is_in_series(problem: Problem, settings: HopperSettings, stream_k: bool) -> bool:
    """Whether a consumer of fp8 lacks the registers for the results of both MMAs at once."""
    if max(problem.dim_v, settings.keys) > 128 or settings.consumers > 2:
        return True
    if problem.dim_v <= 64:
        return False
    if has_linear_weights(problem, stream_k):
        return problem.mods is not None or problem.alibi_slopes is not None
    # Exponentials gain more from taking turns than a few spills cost.
    return (mods := problem.mods) is not None and any(map(holds_terms_by_key, (mods.score, mods.mask)))


def mods_load_tiles(problem: Problem) -> bool:
    return _loaded_bytes(problem) > 0 or _loops_over_keys(problem)


def _loops_over_keys(problem: Problem) -> bool:
    """Whether a mod may reduce a row for each key."""
    programs = () if problem.mods is None else (problem.mods.score, problem.mods.mask)
    return any(program is not None and loads_by_key(program) and has_loop(rolled(program)) for program in programs)


def _hopper_row(problem: Problem, stream_k: bool) -> HopperSettings:
    gathers = stream_k or problem.is_cached
    if problem.q.itemsize == 1:
        if gathers:
            return look_up(problem, HOPPER_FP8)
        is_plain = has_linear_weights(problem, stream_k) and problem.mods is None and not problem.changes_scores
        is_long = is_plain and sum(problem.keys_seen_at_ends) >= 2 * LONG_ROW_KEYS
        return look_up(problem, HOPPER_FP8_LONG if is_long else {}, HOPPER_FP8_DENSE, HOPPER_FP8)
    if problem.k.itemsize == 1:
        return look_up(problem, HOPPER_WIDENING)
    if stream_k and problem.longest_q <= problem.short_queries:
        return look_up(problem, HOPPER_FEW_ROWS, HOPPER_CACHED)
    if gathers:
        return look_up(problem, HOPPER_CACHED)
    if (settings := _fitted_to_grid(problem)) is not None:
        return settings
    if (settings := _lone_with_mods(problem)) is not None:
        return settings
    # ALiBi and dropout make three consumers slower than two. Mods may too, or make them spill.
    if problem.alibi_slopes is not None or problem.dropout_p or problem.mods is not None:
        return look_up(problem, HOPPER)
    if problem.softcap is not None and problem.dim_v > 48:
        # Three would spill in every block, and take nearly twice as long.
        return look_up(problem, HOPPER)
    if _is_short(problem):
        return look_up(problem, HOPPER_SHORT, HOPPER)
    return look_up(problem, HOPPER_LONG, HOPPER) if _has_long_rows(problem) else look_up(problem, HOPPER)


def _fitted_to_grid(problem: Problem) -> HopperSettings | None:
    """A tile computes every block of a grid that it overlaps. Without a function, neighbours may share none."""
    if (mods := problem.mods) is None or (grid := mods.grid) is None or mods.mask is not None:
        return None
    if grid.rows % 64 or grid.keys % 64:
        return None
    # A lone consumer has no registers for more.
    if grid.rows % 128 and not (problem.changes_scores or problem.dropout_p):
        settings = look_up(problem, HOPPER_SHORT, HOPPER)
    else:
        settings = look_up(problem, HOPPER)
    return settings._replace(keys=64) if grid.keys % settings.keys else settings


def _lone_with_mods(problem: Problem) -> HopperSettings | None:
    """Where a call with mods is faster as two programs on an SM, each with one consumer."""
    if (mods := problem.mods) is None or mods.grid is not None or problem.alibi_slopes is not None or problem.dropout_p:
        return None
    programs = [program for program in (mods.mask, mods.score) if program is not None]
    if any(map(bytes_loaded_per_pair, programs)) or loads_by_key(mods.score) or _loops_over_keys(problem):
        return None
    # A mask that looks its keys up mostly divides a row into documents, which are shorter than the row.
    has_documents = loads_by_key(mods.mask) and problem.seq_k <= _SHORT_DOCUMENTS_KEYS and not problem.is_packed
    settings = look_up(problem, HOPPER_SHORT, HOPPER)
    if _is_short(problem) or has_documents:
        # A third program on an SM would leave a mod no registers.
        return settings._replace(resident=min(settings.resident, 2))
    # At a small head dim a term for each score makes the softmax the limit, and taking turns only delays it.
    only_adds = mods.mask is None and problem.softcap is None and not has_slope(mods.score)
    if only_adds and max(problem.dim, problem.dim_v) <= 64 and not problem.is_packed:
        return settings._replace(keys=128, resident=2)
    return None


def _is_short(problem: Problem) -> bool:
    """Smaller blocks round differently, so the size of the batch has no say. Nor do a packed sequence's neighbours."""
    if problem.is_packed or problem.softcap is not None or problem.seq_k > 2 * SHORT_KEYS:
        return False
    return problem.seq_k <= SHORT_KEYS or sum(problem.keys_seen_at_ends) // 2 * problem.dim <= _SHORT_ROW_NUMBERS


def _has_long_rows(problem: Problem) -> bool:
    ends, fits_three = problem.keys_seen_at_ends, not problem.is_packed and -problem.seq_q % 192 <= -problem.seq_q % 128
    return sum(ends) >= 2 * LONG_ROW_KEYS or (fits_three and min(ends) >= EVEN_ROW_KEYS)


class HopperBackwardSettings(NamedTuple):
    columns: int  # to which the head dim of Q and K is padded
    columns_v: int
    rows: int  # queries in a block
    keys: int  # keys in a tile
    d_out_stages: int = 2
    in_series: bool = False  # With 128 keys, one MMA's result in registers at a time leaves room for dK and dV
    keys_in_registers: bool = False  # spares the scores' MMA half of its reads from shared memory


HOPPER_BACKWARD: Mapping[HeadDims, HopperBackwardSettings] = {
    (16, 16): HopperBackwardSettings(16, 16, rows=128, keys=128),
    (32, 32): HopperBackwardSettings(32, 32, rows=128, keys=128),
    (64, 64): HopperBackwardSettings(64, 64, rows=128, keys=128),
    (96, 96): HopperBackwardSettings(96, 96, rows=64, keys=128, keys_in_registers=not HOISTS_AND_SPILLS.value),
    (128, 128): HopperBackwardSettings(128, 128, rows=64, keys=128),
    (192, 128): HopperBackwardSettings(192, 128, rows=64, keys=128, in_series=True),
    (192, 192): HopperBackwardSettings(192, 192, rows=64, keys=64, keys_in_registers=True),
    (256, 256): HopperBackwardSettings(256, 256, rows=64, keys=64, d_out_stages=1),
}


def hopper_backward_settings(problem: Problem) -> HopperBackwardSettings:
    settings = look_up(problem, HOPPER_BACKWARD)
    if problem.mods is not None or problem.alibi_slopes is not None or settings.in_series:
        # A mod or ALiBi may need those registers. In series, the compiled loop may overwrite them.
        settings = settings._replace(keys_in_registers=False)
    if mods_load_tiles(problem):
        # Beside the tile that a mod loads or sums, two results would make ptxas serialise every MMA.
        return settings._replace(rows=64, in_series=settings.in_series or settings.columns in (96, 128))
    # A curved score keeps a second number for each weight, and dropout its hashes: 128 queries would spill.
    is_curved = problem.softcap is not None or (problem.mods is not None and has_slope(problem.mods.score))
    return settings._replace(rows=64) if is_curved or problem.dropout_p else settings


# Two accumulators and two blocks of scores fill the registers. Wider heads go to the portable kernel.
HOPPER_JVP: Mapping[HeadDims, HopperSettings] = {
    (64, 64): HopperSettings(keys=128, queries_in_registers=False),
    (128, 128): HopperSettings(keys=64, queries_in_registers=False),
}


class PortableSettings(NamedTuple):
    rows: int  # queries in a tile
    keys: int  # keys in a block
    warps: int
    stages: int  # blocks of K and V in shared memory
    resident: int  # programs that fit on an SM


# 16-bit inputs on sm_90.
PORTABLE_SM90: Mapping[HeadDims, PortableSettings] = {
    (64, 64): PortableSettings(rows=64, keys=64, warps=4, stages=3, resident=3),
    (128, 128): PortableSettings(rows=64, keys=64, warps=4, stages=3, resident=2),
    (256, 256): PortableSettings(rows=128, keys=64, warps=8, stages=2, resident=1),
    (576, 512): PortableSettings(rows=64, keys=32, warps=8, stages=2, resident=1),
}
# The same for a persistent launch, whose output needs shared memory of its own while the next tile loads.
PERSISTENT_SM90: Mapping[HeadDims, PortableSettings] = {
    (64, 64): PortableSettings(rows=64, keys=64, warps=4, stages=3, resident=3),
    (128, 128): PortableSettings(rows=128, keys=64, warps=8, stages=3, resident=1),
    (256, 256): PortableSettings(rows=128, keys=32, warps=8, stages=3, resident=1),
    (576, 512): PortableSettings(rows=64, keys=16, warps=8, stages=2, resident=1),
}
# fp8 queries on sm_90, persistent or not. Each block's MMA takes a second accumulator.
FP8_SM90: Mapping[HeadDims, PortableSettings] = {
    (128, 128): PortableSettings(rows=64, keys=64, warps=4, stages=3, resident=2),
    (256, 256): PortableSettings(rows=64, keys=64, warps=8, stages=2, resident=1),
    (576, 512): PortableSettings(rows=32, keys=32, warps=8, stages=2, resident=1),
}
# 16-bit inputs on any other card. Chosen for `mma.sync`, within the 99 KiB of shared memory that sm_86 gives a program.
PORTABLE_OTHER: Mapping[HeadDims, PortableSettings] = {
    (64, 64): PortableSettings(rows=128, keys=64, warps=4, stages=3, resident=2),
    (128, 128): PortableSettings(rows=128, keys=32, warps=4, stages=3, resident=1),
    (256, 256): PortableSettings(rows=64, keys=32, warps=4, stages=2, resident=1),
    (576, 512): PortableSettings(rows=32, keys=16, warps=8, stages=2, resident=1),
}
# float32 inputs on any card. A program waits for each of its MMAs, so two small ones beat a large one.
PORTABLE_FLOAT32: Mapping[HeadDims, PortableSettings] = {
    (64, 64): PortableSettings(rows=64, keys=64, warps=4, stages=2, resident=2),
    (256, 256): PortableSettings(rows=64, keys=64, warps=4, stages=3, resident=2),
    (576, 512): PortableSettings(rows=64, keys=64, warps=4, stages=3, resident=2),
}


def portable_settings(problem: Problem, card: Card, *, persistent: bool) -> PortableSettings:
    settings = _portable_row(problem, card, persistent)
    if problem.mods is None:
        return settings
    if problem.q.element_size() == 4 and _loaded_bytes(problem) <= 4:
        return settings  # These rows leave that much room.
    if settings == PERSISTENT_SM90[256, 256]:
        # It fills shared memory, and what a mod loads may need some to change its layout.
        settings = settings._replace(stages=2)
    return _with_room_for_loads(settings, problem)


def _portable_row(problem: Problem, card: Card, persistent: bool) -> PortableSettings:
    if problem.q.element_size() == 4:
        row = look_up(problem, PORTABLE_FLOAT32, capability=card.capability)
        # With one slice of Q and K, its stages are held beside those of V.
        is_tight = problem.dim <= SLICE.value < problem.dim_v and card.capability != (9, 0)
        return row._replace(stages=min(row.stages, 2 if problem.dim_v <= 2 * SLICE.value else 1)) if is_tight else row
    if card.capability != (9, 0):
        row = look_up(problem, PORTABLE_OTHER, capability=card.capability)
        # An fp8 MMA sums over 32 keys at a time.
        return row._replace(keys=max(row.keys, 32)) if problem.q.element_size() == 1 else row
    if problem.q.element_size() == 1:
        return look_up(problem, FP8_SM90)
    return look_up(problem, PERSISTENT_SM90 if persistent else PORTABLE_SM90)


class BackwardSettings(NamedTuple):
    for_queries: PortableSettings  # a program owns `rows` queries, and steps through the keys
    for_keys: PortableSettings  # it owns `keys` keys, and steps through the queries


BACKWARD_SM90: Mapping[HeadDims, BackwardSettings] = {
    (64, 64): BackwardSettings(
        for_queries=PortableSettings(rows=64, keys=64, warps=4, stages=3, resident=3),
        for_keys=PortableSettings(rows=32, keys=128, warps=4, stages=3, resident=2),
    ),
    (128, 128): BackwardSettings(
        for_queries=PortableSettings(rows=128, keys=64, warps=8, stages=3, resident=1),
        for_keys=PortableSettings(rows=64, keys=64, warps=4, stages=2, resident=2),
    ),
    (256, 256): BackwardSettings(
        for_queries=PortableSettings(rows=64, keys=32, warps=4, stages=2, resident=1),
        for_keys=PortableSettings(rows=32, keys=64, warps=8, stages=2, resident=1),
    ),
}
BACKWARD_OTHER: Mapping[HeadDims, BackwardSettings] = {
    (128, 128): BackwardSettings(
        for_queries=PortableSettings(rows=64, keys=64, warps=4, stages=2, resident=1),
        for_keys=PortableSettings(rows=64, keys=64, warps=4, stages=2, resident=1),
    ),
    (256, 256): BackwardSettings(
        for_queries=PortableSettings(rows=32, keys=16, warps=4, stages=2, resident=1),
        for_keys=PortableSettings(rows=16, keys=32, warps=4, stages=2, resident=1),
    ),
}
BACKWARD_FLOAT32: Mapping[HeadDims, BackwardSettings] = {
    (64, 64): BackwardSettings(
        for_queries=PortableSettings(rows=64, keys=32, warps=4, stages=2, resident=2),
        for_keys=PortableSettings(rows=32, keys=64, warps=4, stages=2, resident=2),
    ),
}


def portable_backward_settings(problem: Problem, card: Card) -> BackwardSettings:
    if problem.q.element_size() == 4:
        table = BACKWARD_FLOAT32
    else:
        table = BACKWARD_SM90 if card.capability == (9, 0) else BACKWARD_OTHER
    row = look_up(problem, table, capability=card.capability)
    row = row._replace(for_keys=_within_tensor_memory(row.for_keys, problem, card))
    return row if problem.mods is None else BackwardSettings(*(_with_room_for_loads(own, problem) for own in row))


class ScoreSettings(NamedTuple):
    rows: int  # queries in a block of P and dS
    keys: int
    step: int  # columns of the head dim at a time
    warps: int
    stages: int
    resident: int


class GradientSettings(NamedTuple):
    width: int  # columns of dQ, dK or dV in a tile
    step: int  # queries or keys at a time
    warps: int
    stages: int


class WideBackwardSettings(NamedTuple):
    for_scores: ScoreSettings
    for_gradients: GradientSettings


WIDE_BACKWARD_SM90: Mapping[HeadDims, WideBackwardSettings] = {
    (384, 384): WideBackwardSettings(
        ScoreSettings(rows=128, keys=128, step=64, warps=8, stages=4, resident=1),
        GradientSettings(width=128, step=64, warps=4, stages=3),
    ),
    (576, 512): WideBackwardSettings(
        ScoreSettings(rows=128, keys=128, step=64, warps=8, stages=4, resident=1),
        GradientSettings(width=256, step=64, warps=8, stages=4),
    ),
}
WIDE_BACKWARD_OTHER: Mapping[HeadDims, WideBackwardSettings] = {
    (576, 512): WideBackwardSettings(
        ScoreSettings(rows=128, keys=128, step=32, warps=8, stages=4, resident=1),
        GradientSettings(width=128, step=32, warps=8, stages=4),
    ),
}
WIDE_BACKWARD_FLOAT32: Mapping[HeadDims, WideBackwardSettings] = {
    (576, 512): WideBackwardSettings(
        ScoreSettings(rows=64, keys=64, step=64, warps=4, stages=2, resident=3),
        GradientSettings(width=64, step=64, warps=4, stages=2),
    ),
}


def is_wide(problem: Problem) -> bool:
    """Whether a tile of dK and dV, or of an output and its tangent, would overflow a program's registers."""
    return max(problem.dim, problem.dim_v) > 256


def is_sliced(problem: Problem) -> bool:
    """Whether whole rows of float32, in three parts each, would overflow a program's registers."""
    return problem.q.element_size() == 4 and max(problem.dim, problem.dim_v) > SLICE.value


def score_step(problem: Problem, step: int) -> int:
    """Columns at a time. float32 takes a slice, whatever the settings say, so that a score keeps its bits."""
    if problem.q.element_size() == 4:
        return min(SLICE.value, block_width(max(problem.dim, problem.dim_v)))
    return step


def wide_backward_settings(problem: Problem, card: Card) -> WideBackwardSettings:
    if problem.q.element_size() == 4:
        table = WIDE_BACKWARD_FLOAT32
    else:
        table = WIDE_BACKWARD_SM90 if card.capability == (9, 0) else WIDE_BACKWARD_OTHER
    row = look_up(problem, table, capability=card.capability)
    scores = row.for_scores._replace(step=score_step(problem, row.for_scores.step))
    if problem.q.element_size() == 4 and card.capability < (9, 0):
        # mma.sync takes the parts of both operands from registers.
        scores = scores._replace(resident=min(scores.resident, 2))
    return row._replace(for_scores=scores)


# The portable kernel of forward mode, which holds twice the tiles of a forward pass.
JVP_SM90: Mapping[HeadDims, PortableSettings] = {
    (64, 64): PortableSettings(rows=64, keys=64, warps=4, stages=2, resident=2),
    (128, 128): PortableSettings(rows=128, keys=64, warps=8, stages=2, resident=1),
    (256, 256): PortableSettings(rows=32, keys=32, warps=4, stages=2, resident=2),
}
JVP_OTHER: Mapping[HeadDims, PortableSettings] = {
    (128, 128): PortableSettings(rows=64, keys=32, warps=4, stages=2, resident=1),
    (256, 256): PortableSettings(rows=32, keys=16, warps=4, stages=2, resident=1),
}
JVP_FLOAT32: Mapping[HeadDims, PortableSettings] = {
    (64, 64): PortableSettings(rows=64, keys=32, warps=4, stages=2, resident=2),
    (128, 128): PortableSettings(rows=16, keys=32, warps=4, stages=2, resident=2),
    (256, 256): PortableSettings(rows=16, keys=32, warps=4, stages=1, resident=2),
}


def portable_jvp_settings(problem: Problem, card: Card) -> PortableSettings:
    table = JVP_FLOAT32 if problem.q.element_size() == 4 else JVP_SM90 if card.capability == (9, 0) else JVP_OTHER
    return _with_room_for_loads(_within_tensor_memory(look_up(problem, table), problem, card), problem)


def _within_tensor_memory(settings: PortableSettings, problem: Problem, card: Card) -> PortableSettings:
    """On sm_100 the parts of four float32 products overflow it. MMAs of fewer than 64 rows do not use it."""
    if problem.q.element_size() == 4 and card.capability[0] in (10, 11):
        return settings._replace(rows=min(settings.rows, 32), keys=min(settings.keys, 32))
    return settings


def _with_room_for_loads(settings: PortableSettings, problem: Problem) -> PortableSettings:
    return settings._replace(stages=stages_beside_loads(settings.stages, problem))


def stages_beside_loads(stages: int, problem: Problem) -> int:
    """Triton fetches a score function's tiles ahead too. One of float32 fits in the place of a stage of K and V."""
    loaded = _loaded_bytes(problem)
    return (max(1, stages - 1) if loaded <= 4 else 1) if loaded else stages


def captured_gradient_settings(problem: Problem, card: Card) -> PortableSettings:
    if is_wide(problem) or is_sliced(problem):
        return PortableSettings(rows=64, keys=64, warps=16 // problem.q.element_size(), stages=2, resident=1)
    return portable_backward_settings(problem, card).for_queries._replace(stages=1)


def _loaded_bytes(problem: Problem) -> int:
    """That the score function, or a bias, loads for each pair."""
    return 0 if problem.mods is None or problem.mods.score is None else bytes_loaded_per_pair(problem.mods.score)


def look_up(problem: Problem, *tables: Mapping[HeadDims, Settings], capability: tuple[int, int] = (9, 0)) -> Settings:
    """A table that serves other cards than sm_90 needs the `capability`."""
    dim, dim_v = problem.score_dim, problem.dim_v
    table, dims = next((table, dims) for table in tables for dims in table if dim <= dims[0] and dim_v <= dims[1])
    # The sweep tries none of these, and the room that they need was fitted to the tables' own rows.
    if problem.mods is not None or problem.dropout_p or problem.invariant:
        return table[dims]
    return overrides.settings_of(table, dims, capability)


overrides.register(
    HOPPER=HOPPER,
    HOPPER_LONG=HOPPER_LONG,
    HOPPER_SHORT=HOPPER_SHORT,
    HOPPER_CACHED=HOPPER_CACHED,
    HOPPER_FEW_ROWS=HOPPER_FEW_ROWS,
    HOPPER_FP8=HOPPER_FP8,
    HOPPER_FP8_DENSE=HOPPER_FP8_DENSE,
    HOPPER_FP8_LONG=HOPPER_FP8_LONG,
    HOPPER_WIDENING=HOPPER_WIDENING,
    HOPPER_BACKWARD=HOPPER_BACKWARD,
    PORTABLE_SM90=PORTABLE_SM90,
    PERSISTENT_SM90=PERSISTENT_SM90,
    FP8_SM90=FP8_SM90,
    PORTABLE_OTHER=PORTABLE_OTHER,
    PORTABLE_FLOAT32=PORTABLE_FLOAT32,
    BACKWARD_SM90=BACKWARD_SM90,
    BACKWARD_OTHER=BACKWARD_OTHER,
    BACKWARD_FLOAT32=BACKWARD_FLOAT32,
    WIDE_BACKWARD_SM90=WIDE_BACKWARD_SM90,
    WIDE_BACKWARD_OTHER=WIDE_BACKWARD_OTHER,
    WIDE_BACKWARD_FLOAT32=WIDE_BACKWARD_FLOAT32,
)
