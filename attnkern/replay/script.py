"""The Python source of a replay.

Tensors and what was looked up are variables of the inner function. The outer one works out whatever follows from the
sizes that vary, or returns the number of a guard that they fail. All else is a constant.

def for_sizes(sizes):
    size0 = sizes[5]
    if not size0 <= (2048): return 1
    size1 = size0 * (128)
    def replay(given0, given1, given2):
        made0 = constant0(constant1, constant2, constant3)
        constant4(constant5, given0, given1, given2, made0, size1)
        return made0
    return replay
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attnkern.replay.sizes import SCOPE, Arithmetic, Line, Size

Replay = Callable[..., Any]
ForSizes = Callable[[Sequence[int]], Replay | int]
_VARIABLE = re.compile(r"\b(?:size|made)\d+\b")


class _Allocation(NamedTuple):
    variable: str  # the second
    lines: list[Line]
    place: int  # of the first of its two lines
    allocate: Callable[..., Tensor]
    shape: Sequence[Any]
    strides: Sequence[Any]


class Script:
    def __init__(self, given: Sequence[Any], arithmetic: Arithmetic) -> None:
        self.is_invalid = False
        self._arithmetic = arithmetic
        self._constants: dict[str, Any] = {"with_fields": with_fields, "new_tuple": tuple.__new__, **SCOPE}
        # By id. Each value is kept too, so that its id is not used again.
        self._variables: dict[int, tuple[str, Any]] = {}
        self._addresses: dict[int, str] = {}  # of a view, a variable that starts at the same element
        self._allocations: dict[str, _Allocation | None] = {}  # by variable. None once it is transposed
        self._parameters = [f"given{index}" for index in range(len(given))]
        # A replay that stops among the first two has done nothing that shows.
        self._lookups: list[Line] = []
        self._checks: list[Line] = []
        self._steps: list[Line] = []
        self._known_to_checks: set[int] | None = None
        for name, value in zip(self._parameters, given, strict=True):
            self._name(value, name)

    def add(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        keywords: dict[str, Any],
        result: Any,
        *,
        is_pure: bool = False,
    ) -> None:
        """A pure step is left out if nothing reads its result."""
        words = [*map(self._text, arguments), *(f"{name}={self._text(value)}" for name, value in keywords.items())]
        variable = self._new_variable()
        line = Line(variable if is_pure else None, f"{variable} = {self._text(function)}({', '.join(words)})")
        self._lines().append(line)
        self._name(result, variable)

    def add_allocation(self, allocate: Callable[..., Tensor], shape: Any, strides: Any, result: Tensor) -> None:
        """It gets a second variable, which is all that launches read, for the sake of `allocate_as`."""
        self.add(allocate, (shape, strides, result.dtype), {}, result, is_pure=True)
        lines, memory = self._lines(), self._text(result)
        variable = self._new_variable()
        lines.append(Line(variable, f"{variable} = {memory}"))
        self._name(result, variable)
        self._addresses[id(result)] = memory
        self._allocations[memory] = _Allocation(variable, lines, len(lines) - 2, allocate, shape, strides)

    def allocate_as(self, view: Tensor, base: Tensor, *axes: int) -> bool:
        """Whether a replay can allocate this view of an allocation outright: a transposition, or with no axes an alias.

        The base is then the view, and is made only if more than its address is read.
        """
        memory = self._addresses.get(id(base), "")
        if memory not in self._allocations or base.requires_grad:
            return False
        found = self._allocations[memory]
        if axes and found is not None and self._text(base) == found.variable and all(type(n) is int for n in axes):
            shape, strides = [*found.shape], [*found.strides]
            for sizes in (shape, strides):
                sizes[axes[0]], sizes[axes[1]] = sizes[axes[1]], sizes[axes[0]]
            words = ", ".join(map(self._text, (tuple(shape), tuple(strides), view.dtype)))
            found.lines[found.place] = Line(memory, f"{memory} = {self._text(found.allocate)}({words})")
            found.lines[found.place + 1] = Line(found.variable, f"{found.variable} = {memory}.transpose{axes}")
            self._allocations[memory] = None
        elif axes or self._text(base) != memory:
            return False
        self._name(view, memory)
        self._addresses[id(view)] = memory
        return True

    def add_launch(self, launch: Callable[..., None], arguments: Sequence[Any]) -> None:
        """A kernel gets only the address of a tensor, so most views need not be made."""
        self.end_checks()
        words = [self._text(argument, self._addresses) for argument in arguments]
        self._steps.append(Line(None, f"{self._constant(launch)}({', '.join(words)})"))

    def note_same_address(self, view: Tensor, base: Tensor) -> None:
        self._addresses[id(view)] = self._text(base, self._addresses)

    def invalidate(self) -> None:
        """What the call has made so far need not outlast its use."""
        self.is_invalid = True
        self._variables.clear()

    def end_checks(self) -> None:
        if self._known_to_checks is None:
            self._known_to_checks = set(self._variables)

    def add_question(self, ask: Callable[..., bool], tensors: Sequence[Tensor], answer: bool) -> None:
        if self._known_to_checks is not None and not self._known_to_checks.issuperset(map(id, tensors)):
            self.is_invalid = True
        question = f"{self._constant(ask)}({', '.join(map(self._text, tensors))})"
        self._checks.append(Line(None, f"if {question} != {answer}: return NotImplemented"))

    def add_lookup(self, find: Callable[..., Any], arguments: Sequence[Any], found: tuple[Any, ...]) -> None:
        variable, words = f"found{len(self._lookups)}", ", ".join(map(self._constant, arguments))
        text = f"if ({variable} := {self._constant(find)}({words})) is None: return NotImplemented"
        self._lookups.append(Line(None, text))
        for index, item in enumerate(found):
            self._name(item, f"{variable}[{index}]")
            if not isinstance(item, tuple):
                assert type(item) is not int, "it may be the same object as an equal constant"
                self._variables[id(item)] = f"{variable}[{index}]", item

    def finish(self, result: Any) -> ForSizes | None:
        inner = (*self._lookups, *self._checks, *self._steps, Line(None, f"return {self._text(result)}"))
        if self.is_invalid:
            return None
        lines = (
            *self._arithmetic.lines,
            Line(None, f"def replay({', '.join(self._parameters)}):"),
            *(Line(variable, f"    {text}") for variable, text in inner),
            Line(None, "return replay"),
        )
        source = "\n    ".join(("def for_sizes(sizes):", *_needed(lines)))
        exec(compile(source, "<attnkern replay>", "exec"), self._constants)
        return self._constants.pop("for_sizes")

    def _lines(self) -> list[Line]:
        return self._checks if self._known_to_checks is None else self._steps

    def _new_variable(self) -> str:
        return f"made{len(self._checks) + len(self._steps)}"

    def _name(self, value: Any, variable: str) -> None:
        if isinstance(value, Tensor):
            self._variables[id(value)] = variable, value
        elif isinstance(value, tuple | list):
            for index, item in enumerate(value):
                self._name(item, f"{variable}[{index}]")

    def _text(self, value: Any, substitutes: dict[int, str] | None = None) -> str:
        if id(value) in self._variables:
            return (substitutes or {}).get(id(value)) or self._variables[id(value)][0]
        if type(value) is Size:
            return value.variable if value.arithmetic is self._arithmetic else self._constant(value.value)
        if not self._varies(value):
            return self._constant(value)
        if isinstance(value, Tensor):
            self.is_invalid = True
            return "None"
        texts = [self._text(item, substitutes) for item in items_of(value)]
        if isinstance(value, slice):
            return f"slice({', '.join(texts)})"
        if isinstance(value, list):
            return f"[{', '.join(texts)}]"
        if isinstance(value, tuple):
            items = f"({', '.join(texts)},)"
            return items if type(value) is tuple else f"new_tuple({self._constant(type(value))}, {items})"
        fields = ", ".join(f"{name!r}: {text}" for name, text in zip(vars(value), texts, strict=True))
        return f"with_fields({self._constant(type(value))}, {{{fields}}})"

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self._constants)}"
        self._constants[name] = value
        return name

    def _varies(self, value: Any) -> bool:
        is_variable = type(value) is Size or isinstance(value, Tensor) or id(value) in self._variables
        return is_variable or any(map(self._varies, items_of(value)))


def _needed(lines: Sequence[Line]) -> list[str]:
    read: set[str] = set()
    kept = []
    for variable, text in reversed(lines):
        if variable is None or variable in read:
            read.update(_VARIABLE.findall(text))
            kept.append(text)
    return kept[::-1]


def items_of(value: Any) -> Sequence[Any]:
    """What a container holds. A replay can build only these kinds."""
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    return tuple(vars(value).values()) if hasattr(type(value), "__dataclass_fields__") else ()


def with_items(container: Any, items: list[Any]) -> Any:
    if isinstance(container, tuple):
        return tuple.__new__(type(container), items)
    if isinstance(container, slice):
        return slice(*items)
    if dataclasses.is_dataclass(container):
        return with_fields(type(container), dict(zip(vars(container), items, strict=True)))
    return items


def with_sizes_replaced(value: Any, replace: Callable[[Size], Any]) -> Any:
    """A container without a Size stays the same object."""
    if type(value) is Size:
        return replace(value)
    before = items_of(value)
    after = [with_sizes_replaced(item, replace) for item in before]
    return value if all(old is new for old, new in zip(before, after, strict=True)) else with_items(value, after)


def with_fields(kind: type, fields: dict[str, Any]) -> Any:
    """A dataclass, such as a TMA descriptor, without the checks that it passed when it was recorded."""
    instance: Any = object.__new__(kind)
    instance.__dict__ = fields
    return instance
