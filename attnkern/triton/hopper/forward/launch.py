"""The tile schedule and the arguments of the Hopper forward kernel."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern.problem import Problem, Result
from attnkern.triton.block_sparse.host import listed_mods
from attnkern.triton.codegen.functions import mods_of
from attnkern.triton.config import invariant, tables
from attnkern.triton.hopper.bias.host import loaded
from attnkern.triton.hopper.bias.settings import forward_settings
from attnkern.triton.hopper.descriptors import descriptors
from attnkern.triton.hopper.forward.kernel import hopper_forward
from attnkern.triton.hopper.forward.load_kv import COPY_BYTES, PIECE, STAGES
from attnkern.triton.hopper.mma import WARPGROUP_ROWS
from attnkern.triton.runtime import tensors
from attnkern.triton.runtime.arguments import dropout_of, of_keys, page_table_of, scoring_of
from attnkern.triton.runtime.launch import Card, Launch, Plan, register_limit
from attnkern.triton.runtime.tensors import column_parts, least_width, pointers_to
from attnkern.triton.scheduler.host import SCHEDULE_PARAMETERS, TileSchedule, schedule_gqa_tiles, schedule_tiles
from attnkern.triton.scheduler.layout import Kernel, layout_for
from attnkern.triton.split_kv.launch import combine_launches, short_launches

# Outside a cache, a call has few queries if it has this many times as many keys, and rows for at most so many waves.
_FEW_QUERIES, _FEW_WAVES = 4, 2
# Splits take about as long to write and combine as a tile does over so many keys.
_SPLIT_KEYS = 1024
# Of an SM, for tiles. Barriers and changes of layout take the rest.
_SHARED_BYTES = 224 << 10


def plan(problem: Problem, card: Card) -> Plan[Result]:
    result = problem.new_result()
    launches = (_with_stream_k if uses_stream_k(problem, card) else _with_whole_tiles)(problem, card, result)
    return Plan(launches, lambda: result)


def uses_stream_k(problem: Problem, card: Card) -> bool:
    """Wherever whole tiles may leave SMs idle. Otherwise those are faster, with fewer heads in L2 at a time."""
    # Block lists and dropout's mask know only whole tiles of one head, and splits would depend on the batch.
    if problem.has_mask or problem.dropout_p or problem.has_fixed_splits:
        return False
    if problem.is_cached and (problem.is_packed or problem.seq_q <= problem.short_queries):
        return True
    if problem.seq_k < 2 * _SPLIT_KEYS or (problem.seq_k < _FEW_QUERIES * problem.seq_q and not problem.is_cached):
        return False
    rows, heads = WARPGROUP_ROWS.value, problem.batch * problem.kv_heads
    if problem.is_packed:
        return problem.seq_q * problem.heads < _FEW_WAVES * 2 * rows * card.sms
    whole_tiles = heads * math.ceil(math.ceil(problem.seq_q / rows) * problem.group / 2)
    if problem.is_cached and problem.batch > 1 and 2 * whole_tiles < problem.batch * card.sms:
        return True  # One request may have most of the keys.
    keys = problem.keys_seen_at_ends[1]
    share = heads * math.ceil(problem.seq_q * problem.group / (2 * rows)) * keys // card.sms + _SPLIT_KEYS
    # Stream-K takes about a tenth longer over a key.
    return 11 * share < 10 * math.ceil(whole_tiles / card.sms) * keys


def _with_whole_tiles(problem: Problem, card: Card, result: Result) -> tuple[Launch, ...]:
    settings, bias = forward_settings(problem)
    settings = invariant.hopper_settings(problem, card, settings, stream_k=False)
    rows = settings.consumers * WARPGROUP_ROWS.value
    problem, bias_source, scans = loaded(problem, bias, rows, settings.keys, settings.keys)
    tiling = tiling_of(problem, settings.consumers, settings.resident * card.sms)
    waits = tiling.arguments["HAS_QUEUE"]
    listed = listed_mods(problem, card, tiling.schedule, rows, settings.keys, marks_only=bias is not None, waits=waits)
    arguments = {
        **descriptors("q", problem.q, WARPGROUP_ROWS.value, _widths(problem), problem.is_packed),
        **dict.fromkeys(("strided_out", "work", "Q_WIDTHS")),
        "mods": listed.mods,
        "bias": bias_source,
        "bias_options": bias and bias.options(by_head=True),
        "launch_pdl": listed.overlaps,
        **tiling.arguments,
    }
    launch = _launch(problem, card, settings, result, tiling.programs, arguments)
    return *scans, *tiling.schedule.preparation, *listed.launches, launch, *short_launches(problem, card, result)


def _with_stream_k(problem: Problem, card: Card, result: Result) -> tuple[Launch, ...]:
    settings = invariant.hopper_settings(problem, card, tables.hopper_settings(problem, stream_k=True), stream_k=True)
    rows, is_lone = settings.consumers * WARPGROUP_ROWS.value, settings.consumers == 1
    kernel = Kernel(
        rows,
        settings.keys,
        settings.resident,
        enough=settings.resident,
        gang=4 * settings.resident,
        least_blocks=2,
        overhead_blocks=4 if is_lone else 3,
        start_blocks=8 if is_lone else 4,
        combine_blocks=8 if is_lone else 4,
        # The second consumer stands by, but not in fp8.
        half_cost=1 if is_lone or problem.q.itemsize == 1 else 0.75,
        gathers=problem.is_cached,
    )
    layout = layout_for(problem, card, kernel)
    widths = _widths(problem)
    arguments = {
        "q": pointers_to(in_whole_copies(problem.q), WARPGROUP_ROWS.value, widths[0]),
        "q_tail": None,
        "Q_WIDTHS": widths,
        "strided_out": pointers_to(result.out, WARPGROUP_ROWS.value, widths[0]),
        "work": layout.work,
        "mods": mods_of(problem),
        **dict.fromkeys(SCHEDULE_PARAMETERS, 0),
        **{name: getattr(problem, name) for name in ("seq_q", "seq_k", "group", "left")},
        "right": problem.seq_q if problem.right is None else problem.right,
        **dict.fromkeys(("metadata", "spread", "bias", "bias_options")),
        **dict.fromkeys(("HAS_QUEUE", "PACK_GQA"), False),
    }
    launch = _launch(problem, card, settings, result, layout.programs, arguments)
    return launch, *combine_launches(problem, card, result, layout)


def _widths(problem: Problem) -> tuple[int, ...]:
    return column_parts(problem.dim, least_width(problem))


def _launch(
    problem: Problem,
    card: Card,
    settings: tables.HopperSettings,
    result: Result,
    programs: int,
    scheduled: dict[str, Any],
) -> Launch:
    is_fp8, least = problem.q.itemsize == 1, least_width(problem)
    widths, widths_v = _widths(problem), column_parts(problem.dim_v, least)
    if is_fp8 and widths_v == (256 if settings.consumers < 3 else 128,):
        widths_v = 2 * (widths_v[0] // 2,)  # Each part's MMA needs registers beside the whole accumulator.
    swizzle_v = PIECE.value if is_fp8 else 128
    warpgroups = settings.consumers + 1  # The producer counts as a whole one.
    registers = register_limit(4 * warpgroups * settings.resident)
    arguments = {
        **_source("k", problem, problem.k, settings.keys, widths, 128),
        **_source("v", problem, problem.v, settings.keys, widths_v, swizzle_v),
        "table": page_table_of(problem),
        **result._asdict(),
        "lse": result.lse if _stores_lse(problem, settings.consumers) else None,
        "out_heads": problem.heads,
        "scoring": scoring_of(problem, fp8_weights=is_fp8),
        "dropout": dropout_of(problem),
        **scheduled,
        "totals": _totals(problem, settings, programs, widths_v),
        "CHUNK": invariant.chunk_blocks(problem, card),
        **invariant.compile_options(problem),
        "DIM_V": problem.dim_v,
        "BLOCK_N": settings.keys,
        "CONSUMERS": settings.consumers,
        "QUERIES_IN_REGISTERS": settings.queries_in_registers,
        "LATE_ADDRESSES": _has_late_addresses(problem, settings.consumers),
        "LAGS": scheduled["work"] is None and _lags(problem, settings.consumers),
        "LINEAR_WEIGHTS": tables.has_linear_weights(problem, stream_k=scheduled["work"] is not None),
        "IN_SERIES": is_fp8 and tables.is_in_series(problem, settings, stream_k=scheduled["work"] is not None),
        "CONSUMER_REGISTERS": (warpgroups * registers - settings.producer_registers) // settings.consumers // 8 * 8,
        "PRODUCER_REGISTERS": settings.producer_registers,
        "V_SWIZZLE": swizzle_v,
        "FP8_KEYS": problem.k.itemsize == 1,
        "PACKED": problem.is_packed,
        "num_warps": 4,
        "maxnreg": registers,
    }
    return Launch(hopper_forward, programs, arguments)


def _totals(
    problem: Problem, settings: tables.HopperSettings, programs: int, widths_v: tuple[int, ...]
) -> Tensor | None:
    """Room for the sums of `chunks.py`, if shared memory has none."""
    if not problem.invariant:
        return None
    rows, dim, dim_v = settings.consumers * WARPGROUP_ROWS.value, sum(_widths(problem)), sum(widths_v)
    loaded = (rows * dim + STAGES.value * settings.keys * (dim + dim_v)) * problem.q.itemsize
    if settings.resident * (loaded + rows * dim_v * torch.float32.itemsize) <= _SHARED_BYTES:
        return None
    return problem.q.new_empty(programs * rows * len(widths_v) * widths_v[0], dtype=torch.float32)


def _stores_lse(problem: Problem, consumers: int) -> bool:
    """Beside another result, its code would crowd three consumers out of the instruction cache.

    With two, max scores cost less beside it than in its place, where ptxas orders the loop differently.
    """
    return problem.return_lse or not (problem.return_stats or (problem.return_max_scores and consumers > 2))


def _lags(problem: Problem, consumers: int) -> bool:
    """A lone consumer's rows are too short to gain, fp8 weights have no range to spare, and some mods no registers."""
    is_plain = not (problem.dropout_p or problem.is_cached or problem.invariant or tables.mods_load_tiles(problem))
    return is_plain and consumers > 1 and problem.k.itemsize > 1


def _has_late_addresses(problem: Problem, consumers: int) -> bool:
    """With the registers that this frees, ptxas moves more of the softmax before the wait for the values' MMA.

    That is slower where the scores take so long that the MMA has ended by then, and for a lone consumer.
    """
    return consumers > 1 and not problem.changes_scores


def _source(
    name: str, problem: Problem, tensor: Tensor, keys: int, widths: tuple[int, ...], swizzle: int
) -> dict[str, Any]:
    if not problem.is_cached:
        return {**descriptors(name, tensor, keys, widths, problem.is_packed, swizzle), f"{name.upper()}_WIDTHS": None}
    pool = of_keys(problem, pointers_to(in_whole_copies(tensor), keys, widths[0]))
    return {name: pool, f"{name}_tail": None, f"{name.upper()}_WIDTHS": widths}


def in_whole_copies(tensor: Tensor) -> Tensor:
    """`tensor` itself if its rows are whole, aligned copies of the gather, and otherwise one padded with zeros."""
    padding = -tensor.shape[3] % (COPY_BYTES.value // tensor.itemsize)
    if not padding and tensors.can_address(tensor):
        return tensor
    padded = torch.zeros((*tensor.shape[:3], tensor.shape[3] + padding), dtype=tensor.dtype, device=tensor.device)
    padded[..., : tensor.shape[3]] = tensor
    return padded


class Tiling(NamedTuple):
    schedule: TileSchedule
    programs: int
    arguments: dict[str, Any]  # the schedule's among them


def tiling_of(problem: Problem, consumers: int, resident: int) -> Tiling:
    rows = consumers * WARPGROUP_ROWS.value
    # Only the device knows what a tile costs under a mask, or in packed sequences.
    has_queue = (problem.has_mask or problem.is_packed) and not problem.is_cached
    # A lone consumer's tile has 64 rows already. Varlen metadata and block lists know only tiles of one head.
    pack_gqa = consumers > 1 and not (problem.is_packed or problem.is_cached or problem.has_mask)
    if pack_gqa:
        schedule = schedule_gqa_tiles(problem, rows, WARPGROUP_ROWS.value, resident)
    elif has_queue and problem.has_mask and problem.mods is not None and problem.mods.mask is None:
        # Under a grid alone, tiles read their keys in no common order. Sections of half the heads stay in the L2 cache.
        schedule = schedule_tiles(problem, rows, math.ceil(resident / 2), "sections")
    else:
        schedule = schedule_tiles(problem, rows, resident, "sections" if has_queue else "pairs")
    # Consumers of fp8 cannot stand by, and widened keys would be widened again for each copy.
    spread = _spread(schedule, consumers, resident) if pack_gqa and problem.k.itemsize > 1 else None
    programs = min(schedule.programs + (spread or 0) * (consumers - 1), resident)
    switches = {"spread": spread, "HAS_QUEUE": has_queue, "PACK_GQA": pack_gqa}
    return Tiling(schedule, programs, schedule.arguments | switches)


def _spread(schedule: TileSchedule, consumers: int, resident: int) -> int:
    """The tiles of the last wave, if there is an idle program for each of their consumers, and otherwise 0."""
    waves, rest = divmod(schedule.tiles, resident)
    # Where tiles are sorted, a program that has none in the last wave has had longer ones before.
    others_are_idle = not waves or not schedule.arguments["sorted_heads"]
    return rest if others_are_idle and rest * consumers <= resident else 0
