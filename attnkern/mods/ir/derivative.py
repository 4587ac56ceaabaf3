"""Derivatives of a score Program, as Programs.

They are carried forward from the score or from one load. A `where` then selects between two derivatives, so a NaN in
the branch that it does not take goes nowhere. Nor does an infinite slope that follows a branch without a derivative.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from attnkern.mods.ir.builder import Builder, Value
from attnkern.mods.ir.program import FOREIGN, Program

# From an operand and the result, the derivative of the result.
_SLOPES: dict[str, Callable[[Value, Value], Value]] = {
    "abs": lambda x, y: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "sqrt": lambda x, y: 0.5 / y,
    "exp": lambda x, y: y,
    "exp2": lambda x, y: y * math.log(2),
    "log": lambda x, y: 1 / x,
    "log2": lambda x, y: (1 / math.log(2)) / x,
    "sin": lambda x, y: x.apply("cos"),
    "cos": lambda x, y: -x.apply("sin"),
    "tanh": lambda x, y: 1 - y * y,
    "erf": lambda x, y: (-(x * x)).apply("exp") * (2 / math.sqrt(math.pi)),
}
# Their slopes are infinite at a point, such as the one at which a clamp before them stops.
_HAVE_POLES = ("sqrt", "log", "log2", "div")
_BOUNDED = ("score", "tanh", "sin", "cos", "erf")
_KEEP_FINITE = ("cast", "add", "sub", "mul", "neg", "abs", "min", "max", "where", "floor", "detach")


class Share(NamedTuple):
    """What one load adds to the gradient of its tensor: the logit's gradient times a factor, for each pair seen."""

    slot: int
    factor: int  # a position among the Program's results
    indices: tuple[int, ...]  # likewise, for each axis. They are still to be wrapped and clamped


@functools.lru_cache(maxsize=256)
def with_slope(score: Program) -> Program:
    """Its results are the new score, and the derivative of that by the old one."""
    builder = Builder()
    values = builder.copy(score)
    source = next((index for index, step in enumerate(score.steps) if step.op == "score"), None)
    result = values[score.results[0]]
    slope = None if source is None else _derivative(score, values, source)
    return builder.program(result, result.like(0) if slope is None else slope)


@functools.lru_cache(maxsize=256)
def load_gradients(score: Program, wanted: tuple[int, ...]) -> tuple[Program, tuple[Share, ...]]:
    """A Program whose first result is the new score, and the shares of the `wanted` tensors among its others."""
    builder = Builder()
    values = builder.copy(score)
    results, shares = [values[score.results[0]]], []
    for index, step in enumerate(score.steps):
        if step.op == "load" and step.constant in wanted and (factor := _derivative(score, values, index)):
            first = len(results)
            results += [factor, *(values[operand] for operand in step.operands)]
            shares.append(Share(int(step.constant), first, tuple(range(first + 1, len(results)))))
    return builder.program(*results), tuple(shares)


def _derivative(score: Program, values: list[Value], source: int) -> Value | None:
    """Of the result by step `source`, in the result's dtype. None where it is always 0."""
    result = values[score.results[0]]
    tangents, selected = {source: result.like(1)}, set[int]()
    for index, step in enumerate(score.steps):
        given = [tangents.get(operand) for operand in step.operands]
        if step.dtype.is_floating_point and any(given) and step.op not in ("floor", "detach"):
            operands = [values[operand] for operand in step.operands]
            if step.op in ("where", "min", "max") or not selected.isdisjoint(step.operands):
                selected.add(index)
            may_be_cut = [operand in selected for operand in step.operands]
            tangents[index] = _tangent(values[index], operands, given, may_be_cut, result.dtype)
    tangent = tangents.get(score.results[0])
    if tangent is None or tangent.number is not None or _is_finite(score):
        return tangent
    # A logit of -inf weighs 0, which would not stop the infinite slope that it may have.
    return result.eq(-math.inf).where(0, tangent)


def _tangent(
    y: Value, operands: list[Value], given: list[Value | None], may_be_cut: list[bool], dtype: torch.dtype
) -> Value:
    """`may_be_cut` says of each given tangent whether a selection may have made it 0."""
    zero = y.builder.const(0, dtype)
    first, last = given[0] or zero, given[-1] or zero
    match y.op:
        case "cast":
            return first
        case "neg":
            return -first
        case "add":
            return first + last
        case "sub":
            return first + -last
        case "where":
            return operands[0].where(given[1] or zero, last)
        case "min" | "max":
            a, b = operands if y.op == "min" else reversed(operands)
            return a.eq(b).where((first + last) * 0.5, (a < b).where(first, last))
        case "mul":
            factors = operands[::-1]
        case "div":
            inverse = 1 / operands[1] if not operands[1].number else y.like(1 / operands[1].number)
            factors = [inverse, -y * inverse]
        case op if op in FOREIGN:
            factors = [y.builder.step(f"{op}/{index}", dtype, operands) for index in range(len(operands))]
        case _:
            factors = [_SLOPES[y.op](operands[0], y)]
    total = zero
    for tangent, factor, is_cut in zip(given, factors, may_be_cut, strict=True):
        if tangent is not None:
            term = _times(tangent, factor.to(dtype))
            has_pole = (y.op in _HAVE_POLES or y.op in FOREIGN) and factor.number is None
            total += tangent.eq(0).where(0, term) if is_cut and has_pole else term
    return total


def _times(a: Value, b: Value) -> Value:
    return a * b if a.number is None or b.number is None else a.like(a.number * b.number)


def _is_finite(score: Program) -> bool:
    """Whether the result of a finite score is sure to be finite, short of an overflow."""
    finite: list[bool] = []
    for op, dtype, operands, constant in score.steps:
        if op == "const":
            finite.append(math.isfinite(constant or 0))
        elif op == "div":
            finite.append(finite[operands[0]] and score.steps[operands[1]].op == "const")
        else:
            inherits = op in _KEEP_FINITE and all(finite[operand] for operand in operands)
            finite.append(inherits or op in _BOUNDED or not dtype.is_floating_point)
    return finite[score.results[0]]
