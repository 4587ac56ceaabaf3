"""Sizes that vary from call to call, as checks and plans see them while a call is recorded.

A `Size` acts as its number. Its arithmetic becomes lines of the replay, and whatever gives a plain answer, such as a
comparison, becomes a guard that the answer is the same. It is no `int`, so nothing can read it unnoticed.
"""

import math
import numbers
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple


class Line(NamedTuple):
    variable: str | None  # None if the line is needed even where nothing reads its result
    text: str


class Arithmetic:
    """What one recording has computed from its sizes. A guard that fails returns its number."""

    def __init__(self) -> None:
        self.is_open = True
        self.lines: list[Line] = []
        self._results: dict[str, Size] = {}
        self._guards: set[str] = set()
        self._last_indexed: list[tuple[int, object]] = []  # lines, and the instructions that asked for them

    def computed(self, expression: str, value: Any) -> "Size":
        if expression not in self._results:
            size = self._results[expression] = Size(self, f"size{len(self._results)}", value)
            self.lines.append(Line(size.variable, f"{size.variable} = {expression}"))
        return self._results[expression]

    def guard(self, condition: str) -> None:
        if condition not in self._guards:
            self._guards.add(condition)
            self._add_guard(condition)

    def guard_index(self, size: "Size", caller: FrameType) -> None:
        self._last_indexed.append((len(self.lines), _instruction(caller)))
        self._add_guard(f"{size.variable} == {size.value}")

    def drop_index_guards(self, caller: FrameType) -> None:
        """PyTorch tries `__index__` on a shape to see if it is one. It discards the answer, and calls the recorder."""
        while self._last_indexed and self._last_indexed[-1] == (len(self.lines) - 1, _instruction(caller)):
            del self._last_indexed[-1], self.lines[-1]
        self._last_indexed.clear()

    def _add_guard(self, condition: str) -> None:
        self.lines.append(Line(None, f"if not {condition}: return {len(self.lines)}"))


def _instruction(frame: FrameType) -> object:
    return id(frame), frame.f_code, frame.f_lasti


@numbers.Integral.register
class Size:
    """Once its recording has ended, or holds only for these sizes, its results are plain numbers."""

    __slots__ = ("arithmetic", "value", "variable")

    def __init__(self, arithmetic: Arithmetic, variable: str, value: Any) -> None:
        self.arithmetic, self.variable, self.value = arithmetic, variable, value

    def pinned(self) -> Any:
        """The number itself. The replay then serves only calls in which it is the same."""
        _compared("{} == {}", operator.eq, self, self.value)
        return self.value

    def __index__(self) -> int:
        index = operator.index(self.value)
        if self.arithmetic.is_open:
            self.arithmetic.guard_index(self, sys._getframe(1))
        return index

    def __int__(self) -> int:
        return pinned(_computed("int({})", int, self))

    def __float__(self) -> float:
        return float(self.pinned())

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __bool__(self) -> bool:
        return _compared("{} != {}", operator.ne, self, 0)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __repr__(self) -> str:
        return repr(self.pinned())

    def __format__(self, specification: str) -> str:
        return format(self.pinned(), specification)


def pinned(number: Any) -> Any:
    return number.pinned() if type(number) is Size else number


# What the lines may name besides Python's builtins.
SCOPE = {"ceil": math.ceil, "floor": math.floor, "inf": math.inf, "nan": math.nan}
_NUMBERS = (Size, int, float, bool)
# Templates that give their other operand.
_IDENTITIES = {("{} + {}", 0, 0), ("{} + {}", 1, 0), ("{} * {}", 0, 1), ("{} * {}", 1, 1), ("{} - {}", 1, 0)}


def _evaluated(
    template: str, function: Callable[..., Any], operands: tuple[Any, ...]
) -> tuple[Arithmetic | None, str, Any]:
    arithmetic, words, values = None, [], []
    for operand in operands:
        values.append(operand.value if type(operand) is Size else operand)
        if type(operand) is Size and operand.arithmetic.is_open:
            arithmetic = operand.arithmetic
            words.append(operand.variable)
        else:
            words.append(f"({values[-1]!r})")
    return arithmetic, template.format(*words), function(*values)


def _computed(template: str, function: Callable[..., Any], *operands: Any) -> Any:
    arithmetic, expression, value = _evaluated(template, function, operands)
    if arithmetic is None:
        return value
    for place, operand in enumerate(operands):
        if type(operand) is int and (template, place, operand) in _IDENTITIES:
            return operands[1 - place]
    return arithmetic.computed(expression, value)


def _compared(template: str, function: Callable[..., Any], *operands: Any) -> bool:
    arithmetic, condition, holds = _evaluated(template, function, operands)
    if arithmetic is not None:
        arithmetic.guard(condition if holds else f"(not {condition})")
    return holds


def _method(record: Callable[..., Any], template: str, function: Callable[..., Any], step: int = 1) -> Any:
    """With a `step` of -1, the Size is the right operand."""

    def method(*operands: Any) -> Any:
        is_numeric = all(type(operand) in _NUMBERS for operand in operands)
        return record(template, function, *operands[::step]) if is_numeric else NotImplemented

    return method


def _define_operators() -> None:
    binary = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
    for name, sign in (binary | {"and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>"}).items():
        for prefix, step in (("", 1), ("r", -1)):
            method = _method(_computed, f"{{}} {sign} {{}}", getattr(operator, f"__{name}__"), step)
            setattr(Size, f"__{prefix}{name}__", method)
    for name, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
        setattr(Size, f"__{name}__", _method(_compared, f"{{}} {sign} {{}}", getattr(operator, name)))
    unary: dict[str, tuple[str, Callable[..., Any]]] = {
        "__neg__": ("-{}", operator.neg),
        "__abs__": ("abs({})", abs),
        "__ceil__": ("ceil({})", math.ceil),
        "__floor__": ("floor({})", math.floor),
        "__round__": ("round({})", round),
        "bit_length": ("{}.bit_length()", int.bit_length),
    }
    for name, (template, function) in unary.items():
        setattr(Size, name, _method(_computed, template, function))


_define_operators()
