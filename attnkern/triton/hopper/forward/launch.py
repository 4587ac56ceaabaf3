"""The tile schedule and the arguments of the Hopper forward kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern.problem import Problem, Result
from attnkern.triton.block_sparse.host import listed_mods
from attnkern.triton.config import tables
from attnkern.triton.hopper.descriptors import descriptors
from attnkern.triton.hopper.forward.kernel import hopper_forward
from attnkern.triton.hopper.forward.load_kv import COPY_BYTES, PIECE
from attnkern.triton.hopper.mma import WARPGROUP_ROWS
from attnkern.triton.runtime import tensors
from attnkern.triton.runtime.arguments import dropout_of, page_table_of, scoring_of
from attnkern.triton.runtime.launch import Card, Launch, Plan, register_limit
from attnkern.triton.runtime.tensors import column_parts, least_width, pointers_to
from attnkern.triton.scheduler.host import TileSchedule, schedule_gqa_tiles, schedule_tiles
from attnkern.triton.split_kv.launch import short_launches


def plan(problem: Problem, card: Card) -> Plan[Result]:
    settings = tables.hopper_settings(problem)
    tiling = tiling_of(problem, settings.consumers, settings.resident * card.sms)
    listed = listed_mods(problem, card, tiling.schedule, settings.consumers * WARPGROUP_ROWS.value, settings.keys)
    result = problem.new_result()
    is_fp8, least = problem.q.itemsize == 1, least_width(problem)
    widths, widths_v = column_parts(problem.dim, least), column_parts(problem.dim_v, least)
    if is_fp8 and widths_v == (256,):
        widths_v = (128, 128)  # Each part's MMA needs registers beside the whole accumulator.
    swizzle_v = PIECE.value if is_fp8 else 128
    warpgroups = settings.consumers + 1  # The producer counts as a whole one.
    registers = register_limit(4 * warpgroups * settings.resident)
    arguments = {
        **descriptors("q", problem.q, WARPGROUP_ROWS.value, widths, problem.is_packed),
        **_source("k", problem, problem.k, settings.keys, widths, 128),
        **_source("v", problem, problem.v, settings.keys, widths_v, swizzle_v),
        "table": page_table_of(problem),
        **result._asdict(),
        # Code for both would crowd three consumers out of the instruction cache.
        "lse": result.lse if problem.return_lse or result.stats is None else None,
        "out_heads": problem.heads,
        "scoring": scoring_of(problem, fp8_weights=is_fp8),
        "dropout": dropout_of(problem),
        "mods": listed.mods,
        **tiling.arguments,
        "DIM_V": problem.dim_v,
        "BLOCK_N": settings.keys,
        "CONSUMERS": settings.consumers,
        "QUERIES_IN_REGISTERS": settings.queries_in_registers,
        "LATE_ADDRESSES": _has_late_addresses(problem, settings.consumers),
        "CONSUMER_REGISTERS": (warpgroups * registers - settings.producer_registers) // settings.consumers // 8 * 8,
        "PRODUCER_REGISTERS": settings.producer_registers,
        "V_SWIZZLE": swizzle_v,
        "FP8_KEYS": problem.k.itemsize == 1,
        "PACKED": problem.is_packed,
        "num_warps": 4,
        "maxnreg": registers,
    }
    launch = Launch(hopper_forward, tiling.programs, arguments)
    launches = (*tiling.schedule.preparation, *listed.launches, launch, *short_launches(problem, card, result))
    return Plan(launches, lambda: result)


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
    pool = pointers_to(_in_whole_copies(tensor), keys, widths[0])
    return {name: pool, f"{name}_tail": None, f"{name.upper()}_WIDTHS": widths}


def _in_whole_copies(tensor: Tensor) -> Tensor:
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
    # Only the lists know what a tile costs under a mask. A producer of four warps would have to share each claim.
    has_queue = problem.has_mask and not problem.is_cached and problem.k.itemsize > 1
    # A lone consumer's tile has 64 rows already. Varlen metadata and block lists know only tiles of one head.
    pack_gqa = consumers > 1 and not (problem.is_packed or problem.is_cached or problem.has_mask)
    if pack_gqa:
        schedule = schedule_gqa_tiles(problem, rows, WARPGROUP_ROWS.value, resident)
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
