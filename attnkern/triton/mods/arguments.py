"""The `Mods` that a kernel takes."""

import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl

from attnkern.mods.derivative import with_slope
from attnkern.mods.grids import with_grid_in_mask
from attnkern.mods.program import Program
from attnkern.mods.traced import TracedMods
from attnkern.problem import Problem
from attnkern.triton.device.mods import Mods
from attnkern.triton.mods.analysis import divisor_in_scale, has_slope
from attnkern.triton.mods.captured import arguments_of, form_of
from attnkern.triton.mods.clauses import clauses_of
from attnkern.triton.mods.functions import mask_function, score_function
from attnkern.triton.mods.source import Context

ABSENT = tl.constexpr(False)


class Lowered(NamedTuple):
    mods: Mods  # without lists
    traced: TracedMods  # whose mask is right for every pair, with or without a BlockMask
    context: Context


def mods_of(problem: Problem) -> Mods | None:
    """For a forward kernel that reads no block lists, and whose tiles may hold any queries."""
    return None if problem.mods is None else lower(problem).mods


def lower(problem: Problem, rows: int = 0, keys: int = 0, *, keys_down: bool = False) -> Lowered:
    """For blocks of `rows` queries and `keys` keys that start at multiples of those."""
    assert problem.mods is not None
    traced = with_grid_in_mask(problem.mods)
    biases = _biases(traced.score) | _biases(traced.mask)
    forms = tuple(form_of(tensor, slot in biases) for slot, tensor in enumerate(traced.tensors))
    # Positions in a cache start anywhere.
    tile = (0, 0) if problem.is_cached else (rows, keys)
    context = Context(forms, problem.is_cached, problem.q.dtype != torch.float32, divisor_in_scale(problem), *tile)
    constants = _constants(traced.score, traced.mask, context, keys_down)
    return Lowered(Mods(arguments_of(traced.tensors) or ABSENT, ABSENT, *constants), traced, context)


@functools.lru_cache(512)
def _biases(program: Program | None) -> frozenset[int]:
    steps = () if program is None else program.steps
    loads = (step for step in steps if step.op == "load")
    return frozenset(int(load.constant or 0) for load in loads if any(steps[x].op == "row" for x in load.operands))


@functools.lru_cache(512)
def _constants(score: Program | None, mask: Program | None, context: Context, keys_down: bool) -> tuple[Any, ...]:
    # The functions are not wrapped as constexprs: Triton's cache on disk would then know them by name alone.
    functions = (
        ABSENT if score is None else score_function(score, context),
        score_function(with_slope(score), context) if score is not None and has_slope(score) else ABSENT,
        ABSENT if mask is None else mask_function(mask, context),
    )
    clauses = 0 if mask is None else len(clauses_of(mask))
    switches = (score is not None, has_slope(score), mask is not None, clauses, context.is_cached, keys_down)
    return (*functions, *map(tl.constexpr, switches))
