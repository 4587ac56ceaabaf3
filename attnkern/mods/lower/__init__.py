"""Turns a tape into a Program. This is the slow half of tracing, and runs once for each different tape."""

import functools
from typing import Any, NamedTuple

import torch

from attnkern.mods.ir.builder import Builder, Value
from attnkern.mods.ir.program import INPUTS, Program
from attnkern.mods.ir.tape import Argument, Entry, TensorType, Untraceable, decode, name_of
from attnkern.mods.lower import rows
from attnkern.mods.lower.operations import DTYPES, OPERATIONS, Table
from attnkern.mods.lower.promotion import Scalar, computed, result_type
from attnkern.mods.lower.rows import Axis, Row, UnknownLength

_INDEXING = ("getitem", "index", "embedding")
# They read only the dtype of any argument but the first.
_CASTING = ("to", "type_as")
# On a single element these change nothing, but on a row they may change its shape.
_SHAPING = ("squeeze", "view", "reshape", "new_full", "new_ones", "new_zeros", "new_tensor")


class Trace(NamedTuple):
    """Everything that decides a Program."""

    tape: tuple[Entry, ...]
    result: Argument
    tensor_types: tuple[TensorType, ...]
    score_dtype: torch.dtype
    default_dtype: torch.dtype  # promotion reads it
    row_lengths: tuple[tuple[Axis, int], ...] = ()


@functools.lru_cache(maxsize=1024)
def lowered(recorded: Trace, dtype: torch.dtype | None) -> Program | str | Axis:
    """With its result cast to `dtype`, if that is given.

    In place of a Program, the name of what has none, or an axis whose length it needs among the `row_lengths`.
    """
    lowering = Lowering(recorded)
    try:
        result = lowering.element(lowering.decoded(recorded.result))
        value = computed(lowering.builder, result, result_type(result)).to(result_type(result))
    except UnknownLength as error:
        return error.axis
    except Untraceable as error:
        return error.operation
    except TypeError:
        return "a result that is not a single element"
    return lowering.builder.program(value if dtype is None else value.to(dtype))


class Lowering:
    def __init__(self, recorded: Trace) -> None:
        self.builder, self._signatures = Builder(), recorded.tensor_types
        self._row_lengths = dict(recorded.row_lengths)
        # An entry that cannot be lowered holds its error, which matters only if the result depends on it.
        self._values: list[Any] = [
            self.builder.step(name, recorded.score_dtype if name == "score" else torch.int32) for name in INPUTS
        ]
        for entry in recorded.tape:
            try:
                self._values.append(self.run(*entry))
            except Untraceable as error:
                self._values.append(error)

    def decoded(self, argument: Argument) -> Any:
        return _unless_failed(decode(argument, self._values, self._captured))

    def element(self, value: Any) -> Any:
        """A tensor of shape `[1]` may stand for its element."""
        if isinstance(value, Table) and self._signatures[value.slot].is_single:
            zero = self.builder.const(0, torch.int32)
            return value._replace(indices=(zero,) * len(value.indices)).settled()
        return value

    def run(self, target: Any, arguments: tuple[Argument, ...], keywords: tuple[tuple[str, Argument], ...]) -> Any:
        name = name_of(target)
        args = [self.decoded(argument) for argument in arguments]
        kwargs = {keyword: self.element(self.decoded(argument)) for keyword, argument in keywords}
        if name not in OPERATIONS and name not in rows.ON_ROWS:
            raise Untraceable(name)
        if name not in _INDEXING and name not in rows.ON_ROWS:
            args = [self.element(arg) for arg in args]
        if target == "where":  # the method takes its condition second
            args[:2] = args[1::-1]
        if not args and "input" in kwargs:
            args = [kwargs.pop("input")]
        try:
            return self._applied(name, args, kwargs)
        except (TypeError, KeyError, OverflowError, ZeroDivisionError, ValueError):
            has_axes = any(isinstance(arg, Table | Row) for arg in args) and name != "getitem"
            raise Untraceable(f"{name} {'of a tensor with axes' if has_axes else 'with these arguments'}") from None

    def _applied(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if name == "getitem" and not isinstance(args[0], Table):
            return rows.indexed(*args)
        if name in _INDEXING or name in _SHAPING:
            return OPERATIONS[name](*args, **kwargs)
        if name in _CASTING:
            if isinstance(row := self._row(args[0]), Row):
                return Row(tuple(OPERATIONS[name](x, *args[1:], **kwargs) for x in row.elements))
            return OPERATIONS[name](*args, **kwargs)
        args, kwargs = list(map(self._row, args)), {keyword: self._row(x) for keyword, x in kwargs.items()}
        if name in rows.ON_ROWS:
            return rows.ON_ROWS[name](*args, **kwargs)
        if any(isinstance(x, Row) for x in (*args, *kwargs.values())):
            return rows.elementwise(OPERATIONS[name], args, kwargs)
        return OPERATIONS[name](*args, **kwargs)

    def _row(self, value: Any) -> Any:
        """Loads a captured tensor that has one axis left."""
        if not isinstance(value, Table) or value.indices.count(None) != 1:
            return value
        if (axis := Axis(value.slot, value.indices.index(None))) not in self._row_lengths:
            raise UnknownLength(axis)
        if not 0 < (length := self._row_lengths[axis]) <= rows.LONGEST:
            raise Untraceable(f"a row of more than {rows.LONGEST} elements" if length else "an empty row")
        return Row(tuple(OPERATIONS["getitem"](value, index) for index in range(length)))

    def _captured(self, kind: type, slot: int) -> Table | Value | Scalar:
        dtype, axes, _ = self._signatures[slot]
        if dtype not in DTYPES:
            raise Untraceable(f"a captured tensor of dtype {dtype}")
        value = Table(self.builder, slot, dtype, (None,) * axes).settled()
        return Scalar(value) if kind is torch.SymInt and isinstance(value, Value) else value


def _unless_failed(value: Any) -> Any:
    if isinstance(value, Untraceable):
        raise value
    if type(value) in (tuple, list):
        for item in value:
            _unless_failed(item)
    return value
