"""What can be known about the steps of a Program before it runs, and spares instructions."""

import functools
import itertools
import operator
from collections.abc import Callable

import torch

from attnkern.mods.ir.derivative import with_slope
from attnkern.mods.ir.program import COMPARISONS, INPUTS, Program, Step
from attnkern.problem import Problem

Bounds = tuple[int, int]  # both inclusive

_LARGEST_INDEX = (1 << 29) - 1
# From 1 up to this, a divisor takes no useful scale out of the range of float32.
_LARGEST_DIVISOR = 2.0**20
_MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
}
_AXES = {"score": {"queries", "keys"}, "q_idx": {"queries"}, "row": {"queries"}, "kv_idx": {"keys"}}


def rank_of(program: Program, index: int) -> int:
    """Along how many axes of a tile a step varies."""
    return len({axis for name in program.depends[index] for axis in _AXES.get(name, ())})


@functools.lru_cache(512)
def bytes_loaded_per_pair(program: Program) -> int:
    """By the loads that vary along both axes of a tile."""
    loads = (index for index, step in enumerate(program.steps) if step.op == "load")
    return sum(program.steps[index].dtype.itemsize for index in loads if rank_of(program, index) == 2)


@functools.lru_cache(512)
def loads_by_key(program: Program | None) -> bool:
    """Whether a load varies from key to key."""
    steps = () if program is None else zip(program.steps, program.depends, strict=True)
    return any(step.op == "load" and not {"kv_idx", "score"}.isdisjoint(inputs) for step, inputs in steps)


@functools.lru_cache(512)
def holds_terms_by_key(program: Program | None) -> bool:
    """Whether it loads by key, or takes a key's remainder as a mask of an image does. Each takes a register a key."""
    steps = () if program is None else zip(program.steps, program.depends, strict=True)
    return loads_by_key(program) or any(step.op == "mod" and "kv_idx" in inputs for step, inputs in steps)


@functools.lru_cache(512)
def has_slope(score: Program | None) -> bool:
    """Whether the derivative of the new score by the old one is anything but 1."""
    if score is None:
        return False
    program = with_slope(score)
    slope = program.steps[program.results[1]]
    return (slope.op, slope.constant) != ("const", 1)


def divisor_in_scale(problem: Problem) -> float:
    """A constant by which the score function first divides, as a soft cap does, or 1. The scale does that for free."""
    if problem.mods is None or problem.mods.score is None or problem.q.dtype == torch.float32:
        return 1.0
    # These two come between the scale and the score function.
    return _first_divisor(problem.mods.score) if problem.softcap is None and problem.alibi_slopes is None else 1.0


@functools.lru_cache(512)
def _first_divisor(score: Program) -> float:
    steps = score.steps
    readers = [index for index, step in enumerate(steps) if any(steps[x].op == "score" for x in step.operands)]
    if len(readers) != 1 or readers[0] in feeding_a_jump(score):
        return 1.0
    divisor = divisor_of_score(score, readers[0])
    return divisor if divisor is not None and 1 < divisor < _LARGEST_DIVISOR else 1.0


def divisor_of_score(program: Program, index: int) -> float | None:
    """The constant, if that step is the score divided by one."""
    op, _, operands, _ = program.steps[index]
    if op == "div" and [program.steps[operand].op for operand in operands] == ["score", "const"]:
        return program.steps[operands[1]].constant
    return None


def never_negative(program: Program, is_cached: bool) -> frozenset[int]:
    """The integer steps that are at least 0 for every pair that exists."""
    bounds: list[Bounds] = []
    for step in program.steps:
        if step.dtype.is_floating_point or step.dtype == torch.bool:
            bounds.append((0, 1) if step.dtype == torch.bool else (-1 << 64, 1 << 64))
            continue
        info = torch.iinfo(step.dtype)
        found = _bounds(step, [bounds[operand] for operand in step.operands], is_cached)
        fits = found is not None and info.min <= found[0] and found[1] <= info.max
        bounds.append(found if found and fits else (info.min, info.max))
    return frozenset(index for index, (least, _) in enumerate(bounds) if least >= 0)


def _bounds(step: Step, operands: list[Bounds], is_cached: bool) -> Bounds | None:
    if step.op in INPUTS:
        # A request with more queries than keys has some at negative positions.
        return -_LARGEST_INDEX if step.op == "q_idx" and is_cached else 0, _LARGEST_INDEX
    if step.op in _MONOTONIC or (step.op == "floordiv" and operands[1][0] > 0):
        corners = list(itertools.starmap(_MONOTONIC.get(step.op, operator.floordiv), itertools.product(*operands)))
        return min(corners), max(corners)
    match step.op:
        case "const":
            return int(step.constant or 0), int(step.constant or 0)
        case "element":
            return operands[0][0], operands[1][1] - 1
        case "cast":
            return operands[0]
        case "abs":
            return 0, max(map(abs, operands[0]))
        case "mod" if operands[1][0] > 0:
            return 0, operands[1][1] - 1
        case "where":
            return min(operands[1][0], operands[2][0]), max(operands[1][1], operands[2][1])
    return None


def feeding_a_jump(program: Program) -> frozenset[int]:
    """The steps in which an error in the last bit could change a comparison or a whole number."""
    found: set[int] = set()
    for index, step in reversed(list(enumerate(program.steps))):
        jumps = step.op in (*COMPARISONS, "floor") or (step.op == "cast" and not step.dtype.is_floating_point)
        # A derivative tests the new score for -inf, which no rounding decides.
        is_against_infinity = any(program.steps[operand].constant == -torch.inf for operand in step.operands)
        if index in found or (jumps and not is_against_infinity):
            found.update(step.operands)
    return frozenset(found)
