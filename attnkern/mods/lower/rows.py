"""Short rows of captured tensors. They are unrolled, so that a Program still holds only single elements."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from attnkern.mods.ir.builder import Value, widened
from attnkern.mods.ir.tape import Untraceable

# A kernel's code, and the time to compile it, grow with each element.
LONGEST = 64


class Row(NamedTuple):
    """A tensor with one axis."""

    elements: tuple[Value, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.elements[0].dtype


class Axis(NamedTuple):
    slot: int
    number: int


class UnknownLength(Untraceable):
    """Sizes are asked for one by one, so that a Program depends only on those of its rows."""

    def __init__(self, axis: Axis) -> None:
        super().__init__("a row")
        self.axis = axis


def elementwise(operation: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Row:
    rows = [x for x in (*args, *kwargs.values()) if isinstance(x, Row)]
    length = max(len(row.elements) for row in rows)
    if any(len(row.elements) not in (1, length) for row in rows):
        raise ValueError("the rows do not broadcast")
    dtype = functools.reduce(torch.promote_types, (row.dtype for row in rows))

    def at(x: Any, index: int) -> Any:
        if isinstance(x, Row):
            return x.elements[index % len(x.elements)]
        # Beside a tensor with axes, one without counts only if it is of a higher kind.
        return x.to(dtype) if isinstance(x, Value) and _kind(x.dtype) == _kind(dtype) else x

    each = range(length)
    return Row(tuple(operation(*(at(x, i) for x in args), **{k: at(x, i) for k, x in kwargs.items()}) for i in each))


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype == torch.bool, dtype.is_floating_point


def indexed(x: Row | Value, key: Any) -> Row | Value:
    items = [item for item in (key if type(key) is tuple else (key,)) if item is not Ellipsis]
    if not items:
        return x
    (item,) = items
    if isinstance(x, Value) and item is None:
        return Row((x,))
    if isinstance(x, Row) and type(item) is int and -len(x.elements) <= item < len(x.elements):
        return x.elements[item]
    if isinstance(x, Row) and type(item) is slice and x.elements[item]:
        return Row(x.elements[item])
    raise TypeError("only a number or a slice indexes a row that was computed")


def _unsqueeze(x: Value, dim: int) -> Row:
    if not isinstance(x, Value) or dim not in (0, -1):
        raise TypeError("the result has more than one axis")
    return Row((x,))


def _elements(x: Any) -> tuple[Value, ...]:
    if not isinstance(x, Row):
        raise TypeError("it is not a row")
    return x.elements


def _folded(function: Callable[[Value, Value], Value], values: Sequence[Value], dtype: torch.dtype) -> Value:
    """Still in the dtype in which `dtype` is computed: PyTorch rounds once, at the end."""
    return functools.reduce(function, (value.to(dtype).to(widened(dtype)) for value in values))


def _reduction(reduce: Callable[..., Value]) -> Callable[..., Row | Value]:
    def over_the_row(x: Row, dim: Any = None, keepdim: bool = False, **keywords: Any) -> Row | Value:
        if dim not in (None, 0, -1, (0,), (-1,), [0], [-1]):
            raise TypeError("a row has one axis")
        value = reduce(_elements(x), **keywords)
        return Row((value,)) if keepdim else value

    return over_the_row


def _sum(values: Sequence[Value], dtype: torch.dtype | None = None) -> Value:
    dtype = dtype or (values[0].dtype if values[0].dtype.is_floating_point else torch.int64)
    if dtype == torch.bool:
        raise TypeError("bools are not added")
    return _folded(operator.add, values, dtype).to(dtype)


def _mean(values: Sequence[Value]) -> Value:
    if not (dtype := values[0].dtype).is_floating_point:
        raise TypeError("integers have no mean")
    return (_folded(operator.add, values, dtype) / len(values)).to(dtype)


def _logical(function: Callable[[Value, Value], Value], values: Sequence[Value]) -> Value:
    return _folded(function, values, torch.bool).to(torch.uint8 if values[0].dtype == torch.uint8 else torch.bool)


def _dot(a: Row, b: Row) -> Value:
    pairs = list(zip(_elements(a), _elements(b), strict=True))
    if a.dtype != b.dtype or a.dtype == torch.bool:
        raise TypeError("the rows do not have one dtype of numbers")
    wide = widened(a.dtype)
    return _folded(operator.add, [x.to(wide) * y.to(wide) for x, y in pairs], wide).to(a.dtype)


# These take a row whole. Every other operation takes it element by element.
ON_ROWS: dict[str, Callable[..., Row | Value]] = {
    **dict.fromkeys(("dot", "vdot", "inner", "matmul"), _dot),
    "sum": _reduction(_sum),
    "mean": _reduction(_mean),
    "any": _reduction(functools.partial(_logical, operator.or_)),
    "all": _reduction(functools.partial(_logical, operator.and_)),
    "unsqueeze": _unsqueeze,
}
