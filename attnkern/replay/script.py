"""Turns a list of calls into one Python function. Tensors and what was looked up are variables, all else constants.

def replay(given0, given1, given2):
    made0 = constant0(given0, constant1, dtype=constant2)
    made1 = constant3(given0, given1, given2, made0, constant4)
    return made0
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


class Script:
    def __init__(self, given: Sequence[Any]) -> None:
        self.is_spoilt = False
        self._constants: dict[str, Any] = {"with_fields": _with_fields}
        # By id. Each value is kept too, so that its id is not used again.
        self._variables: dict[int, tuple[str, Any]] = {}
        parameters = [f"given{index}" for index in range(len(given))]
        self._lines = [f"def replay({', '.join(parameters)}):"]
        for name, value in zip(parameters, given, strict=True):
            self._name(value, name)

    def add(
        self, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any], result: Any
    ) -> None:
        words = [*map(self._text, arguments), *(f"{name}={self._text(value)}" for name, value in keywords.items())]
        variable = f"made{len(self._lines) - 1}"
        self._lines.append(f"    {variable} = {self._text(function)}({', '.join(words)})")
        self._name(result, variable)

    def add_lookup(self, find: Callable[..., Any], arguments: Sequence[Any], found: tuple[Any, ...]) -> None:
        """It goes first, so that a replay that finds nothing has done nothing."""
        variable, words = f"found{len(self._lines)}", ", ".join(map(self._constant, arguments))
        self._lines.insert(1, f"    if ({variable} := {self._constant(find)}({words})) is None: return NotImplemented")
        for index, item in enumerate(found):
            self._name(item, f"{variable}[{index}]")
            if not isinstance(item, tuple):
                assert type(item) is not int, "it may be the same object as an equal constant"
                self._variables[id(item)] = f"{variable}[{index}]", item

    def finish(self, result: Any) -> Callable[..., Any] | None:
        source = "\n".join((*self._lines, f"    return {self._text(result)}"))
        if self.is_spoilt:
            return None
        exec(compile(source, "<attnkern replay>", "exec"), self._constants)
        return self._constants.pop("replay")

    def _name(self, value: Any, variable: str) -> None:
        if isinstance(value, Tensor):
            self._variables[id(value)] = variable, value
        elif isinstance(value, tuple | list):
            for index, item in enumerate(value):
                self._name(item, f"{variable}[{index}]")

    def _text(self, value: Any) -> str:
        if id(value) in self._variables:
            return self._variables[id(value)][0]
        if not self._varies(value):
            return self._constant(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, tuple):
            items = f"({', '.join(map(self._text, value))},)"
            return items if type(value) is tuple else f"tuple.__new__({self._constant(type(value))}, {items})"
        if dataclasses.is_dataclass(value):
            fields = ", ".join(f"{name!r}: {self._text(field)}" for name, field in vars(value).items())
            return f"with_fields({self._constant(type(value))}, {{{fields}}})"
        self.is_spoilt = True
        return "None"

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self._constants) - 1}"
        self._constants[name] = value
        return name

    def _varies(self, value: Any) -> bool:
        if isinstance(value, tuple | list):
            return any(map(self._varies, value))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return any(self._varies(getattr(value, field.name)) for field in dataclasses.fields(value))
        return isinstance(value, Tensor) or id(value) in self._variables


def _with_fields(kind: type, fields: dict[str, Any]) -> Any:
    """A dataclass, such as a TMA descriptor, without the checks that it passed when it was recorded."""
    instance: Any = object.__new__(kind)
    instance.__dict__ = fields
    return instance
