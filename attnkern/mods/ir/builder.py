"""Writes a Program with Python's operators. Nothing here promotes: a number takes the dtype of the value beside it."""

import math
from collections.abc import Sequence

import torch

from attnkern.mods.ir.program import COMPARISONS, Number, Program, Step

# The operand that leaves the other one as it is.
_NEUTRAL = {"add": 0, "mul": 1, "or": 0}


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of this one are computed."""
    if dtype == torch.bool or dtype.itemsize >= 4:
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int32


class Builder:
    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._known: dict[str, Value] = {}

    def step(
        self, op: str, dtype: torch.dtype, operands: Sequence["Value"] = (), constant: Number | None = None
    ) -> "Value":
        step = Step(op, dtype, tuple(operand.index for operand in operands), constant)
        # Unlike the numbers, their reprs tell 0.0 from -0.0 and take NaN for itself.
        if (name := repr(step)) not in self._known:
            self._known[name] = Value(self, len(self._steps), step)
            self._steps.append(step)
        return self._known[name]

    def const(self, number: Number, dtype: torch.dtype) -> "Value":
        if widened(dtype) != dtype:
            return self.step("cast", dtype, [self.const(number, widened(dtype))])
        if dtype == torch.bool:
            number = bool(number)
        elif dtype.is_floating_point:
            overflows = abs(number) > torch.finfo(dtype).max
            number = math.copysign(math.inf, number) if overflows else float(number)
        else:
            half = 1 << (8 * dtype.itemsize - 1)
            number = (int(number) + half) % (2 * half) - half
        return self.step("const", dtype, constant=number)

    def copy(self, program: Program) -> list["Value"]:
        """A value for each of its steps."""
        values: list[Value] = []
        for op, dtype, operands, constant in program.steps:
            values.append(self.step(op, dtype, [values[operand] for operand in operands], constant))
        return values

    def program(self, *results: "Value") -> Program:
        return Program.of(self._steps, [result.index for result in results])


class Value:
    def __init__(self, builder: Builder, index: int, step: Step) -> None:
        self.builder, self.index, self.op, self.dtype = builder, index, step.op, step.dtype
        self.number = step.constant if step.op == "const" else None

    def like(self, other: "Operand") -> "Value":
        return other if isinstance(other, Value) else self.builder.const(other, self.dtype)

    def to(self, dtype: torch.dtype) -> "Value":
        if dtype == self.dtype:
            return self
        if self.number is not None and not self.dtype.is_floating_point:
            return self.builder.const(self.number, dtype)
        # Back ends then need only the casts between a narrow dtype and its wide one.
        if widened(self.dtype) not in (self.dtype, dtype):
            return self.to(widened(self.dtype)).to(dtype)
        if widened(dtype) not in (dtype, self.dtype):
            return self.to(widened(dtype)).to(dtype)
        return self.builder.step("cast", dtype, [self])

    def apply(self, op: str, *others: "Operand") -> "Value":
        operands = [self, *map(self.like, others)]
        assert all(operand.dtype == self.dtype for operand in operands)
        neutral = (True if self.dtype == torch.bool else -1) if op == "and" else _NEUTRAL.get(op)
        if neutral is not None:
            for kept, dropped in (operands, reversed(operands)):
                if dropped.number == neutral:
                    return kept
        return self.builder.step(op, torch.bool if op in COMPARISONS else self.dtype, operands)

    def where(self, if_true: "Operand", if_false: "Operand") -> "Value":
        """At least one of the two is a Value."""
        typed = if_true if isinstance(if_true, Value) else if_false
        assert isinstance(typed, Value)
        if_true, if_false = typed.like(if_true), typed.like(if_false)
        if self.number is not None or if_true is if_false:
            return if_true if self.number else if_false
        return self.builder.step("where", typed.dtype, [self, if_true, if_false])

    def __add__(self, other: "Operand") -> "Value":
        return self.apply("add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.apply("sub", other)

    def __rsub__(self, other: Number) -> "Value":
        return self.like(other) - self

    def __mul__(self, other: "Operand") -> "Value":
        return self.apply("mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.apply("div", other)

    def __rtruediv__(self, other: Number) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self.apply("neg") if self.number is None else self.like(-self.number)

    def __abs__(self) -> "Value":
        return self.apply("abs")

    def __and__(self, other: "Operand") -> "Value":
        return self.apply("and", other)

    def __or__(self, other: "Operand") -> "Value":
        return self.apply("or", other)

    def __xor__(self, other: "Operand") -> "Value":
        return self.apply("xor", other)

    def __invert__(self) -> "Value":
        return self.apply("not")

    def __lt__(self, other: "Operand") -> "Value":
        return self.apply("lt", other)

    def __le__(self, other: "Operand") -> "Value":
        return self.apply("le", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self.like(other) < self

    def __ge__(self, other: "Operand") -> "Value":
        return self.like(other) <= self

    def eq(self, other: "Operand") -> "Value":
        return self.apply("eq", other)

    def ne(self, other: "Operand") -> "Value":
        return self.apply("ne", other)


Operand = Value | Number
