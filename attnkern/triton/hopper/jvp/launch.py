"""The tile schedule and the arguments of the Hopper kernel of forward mode, and the calls that it leaves to another."""

from typing import Any

import torch

from attnkern.problem import DualResult, Problem, Tangents
from attnkern.triton import portable
from attnkern.triton.block_sparse.host import listed_mods
from attnkern.triton.codegen.analysis import has_slope
from attnkern.triton.config import tables
from attnkern.triton.hopper.descriptors import descriptors
from attnkern.triton.hopper.forward.launch import tiling_of
from attnkern.triton.hopper.jvp.kernel import CONSUMERS, hopper_jvp
from attnkern.triton.hopper.mma import WARPGROUP_ROWS
from attnkern.triton.runtime.arguments import scoring_of
from attnkern.triton.runtime.launch import Card, Launch, Plan, register_limit
from attnkern.triton.runtime.tensors import column_parts


def plan(problem: Problem, tangents: Tangents, card: Card) -> Plan[DualResult]:
    if not _fits(problem):
        return portable.plan_jvp(problem, tangents, card, use_tma=True, persistent=False)
    if tangents.q is None and tangents.k is None:
        tangents = tangents._replace(q=torch.zeros(problem.q.shape, dtype=problem.q.dtype, device=problem.q.device))
    settings, result = tables.look_up(problem, tables.HOPPER_JVP), problem.new_dual_result()
    consumers, rows = CONSUMERS.value, WARPGROUP_ROWS.value
    schedule, _, scheduled = tiling_of(problem, consumers, card.sms)
    listed = listed_mods(problem, card, schedule, consumers * rows, settings.keys)
    registers = register_limit(4 * (consumers + 1))
    arguments = {
        **_with_tangent(problem, tangents, "q", rows),
        **_with_tangent(problem, tangents, "k", settings.keys),
        **_with_tangent(problem, tangents, "v", settings.keys),
        **result._asdict(),
        "out_heads": problem.heads,
        "scale": problem.scale,
        "scoring": scoring_of(problem),
        "mods": listed.mods,
        **{name: value for name, value in scheduled.items() if name != "spread"},
        "DIM_V": problem.dim_v,
        "BLOCK_N": settings.keys,
        "CONSUMER_REGISTERS": ((consumers + 1) * registers - settings.producer_registers) // consumers // 8 * 8,
        "PRODUCER_REGISTERS": settings.producer_registers,
        "num_warps": 4,
        "maxnreg": registers,
    }
    launch = Launch(hopper_jvp, min(schedule.programs, card.sms), arguments)
    return Plan((*schedule.preparation, *listed.launches, launch), lambda: result)


def _fits(problem: Problem) -> bool:
    """It has no registers for more. The soft cap's derivative is taken from the logits, so nothing may follow it."""
    score = None if problem.mods is None else problem.mods.score
    follows_cap = problem.softcap is not None and (score is not None or problem.alibi_slopes is not None)
    is_narrow = max(problem.dim, problem.dim_v) <= min(max(tables.HOPPER_JVP))
    return is_narrow and not (problem.dropout_p or follows_cap or has_slope(score))


def _with_tangent(problem: Problem, tangents: Tangents, name: str, rows: int) -> dict[str, Any]:
    primal, tangent = getattr(problem, name), getattr(tangents, name)
    form = (rows, column_parts(primal.shape[3]), problem.is_packed)
    absent = dict.fromkeys((f"t_{name}", f"t_{name}_tail"))
    return descriptors(name, primal, *form) | (absent if tangent is None else descriptors(f"t_{name}", tangent, *form))
