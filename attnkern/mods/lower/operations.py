"""Every operation that a mod may use, by its name in PyTorch. Each raises TypeError for what it cannot take."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.torch_version import TorchVersion

from attnkern.mods.ir.builder import Builder, Value
from attnkern.mods.lower import formulas
from attnkern.mods.lower.promotion import (
    builder_of,
    comparing,
    computed,
    on_bits,
    promoting,
    result_type,
    without_wrapping,
)

Operation = Callable[..., Any]

_CASTS = {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}
DTYPES = tuple(_CASTS.values())
_CLAMP_PASSES_TIES = TorchVersion(torch.__version__) < "2.14"


class Table(NamedTuple):
    """A captured tensor with some of its indices, as in `table[h]` on the way to `table[h][kv_idx]`."""

    builder: Builder
    slot: int
    dtype: torch.dtype
    indices: tuple[Value | None, ...]  # None for an axis that is still open

    def settled(self) -> "Table | Value":
        given = [index for index in self.indices if index is not None]
        return self.builder.step("load", self.dtype, given, self.slot) if len(given) == len(self.indices) else self


def _getitem(table: Table, key: Any) -> Table | Value:
    if not isinstance(table, Table):
        raise TypeError("it is not a captured tensor")
    items = list(key) if type(key) is tuple else [key]
    axes = [axis for axis, index in enumerate(table.indices) if index is None]
    if Ellipsis in items:
        at = items.index(Ellipsis)
        items[at : at + 1] = [slice(None)] * (len(axes) - len(items) + 1)
    if len(items) > len(axes):
        raise TypeError("there are more indices than axes")
    indices = list(table.indices)
    for axis, item in zip(axes, items, strict=False):
        if item != slice(None):
            indices[axis] = _index(table.builder, item)
    return table._replace(indices=tuple(indices)).settled()


def _index(builder: Builder, item: Any) -> Value:
    dtype = torch.int32 if type(item) is int else result_type(item)
    if dtype not in (torch.int32, torch.int64):
        raise TypeError("an index is not an integer")
    return computed(builder, item, dtype)


def _cast(x: Value, dtype: torch.dtype | None) -> Value:
    if not isinstance(x, Value) or dtype not in (None, *DTYPES):
        raise TypeError("only a single element is cast, to a dtype that kernels have")
    return x if dtype is None else x.to(dtype)


def _to(x: Value, *targets: Any, dtype: torch.dtype | None = None, **placing: Any) -> Value:
    for target in (*targets, placing.get("other")):
        dtype = target if isinstance(target, torch.dtype) else getattr(target, "dtype", dtype)
    return _cast(x, dtype)


def _type(x: Value, dtype: torch.dtype) -> Value:
    return _cast(x, dtype)


def _full_like(x: Value, fill_value: Any, *, dtype: torch.dtype | None = None, **placing: Any) -> Value:
    dtype = dtype or result_type(x)
    result_type(x, fill_value)
    return _cast(computed(x.builder, fill_value, dtype), dtype)


def _new_full(x: Value, size: Any, fill_value: Any, **keywords: Any) -> Value:
    if size not in ((), []):
        raise TypeError("the new tensor has axes")
    return _full_like(x, fill_value, **keywords)


@without_wrapping
def _where(condition: Value, input: Any, other: Any) -> Value:
    builder, dtype = builder_of(condition), result_type(input, other)
    if condition.dtype != torch.bool:
        raise TypeError("the condition is not a bool")
    return condition.where(computed(builder, input, dtype), computed(builder, other, dtype)).to(dtype)


@without_wrapping
def _masked_fill(x: Value, mask: Value, value: Any) -> Value:
    return _where(mask, _full_like(x, value), x)


@without_wrapping
def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    at_least, at_most = _ways_to_clamp(isinstance(min, Value) or isinstance(max, Value))
    x = x if min is None else promoting(at_least)(x, min)
    return x if max is None else promoting(at_most)(x, max)


def _ways_to_clamp(has_tensor_limit: bool) -> tuple[Callable[..., Value], Callable[..., Value]]:
    """They differ in the gradient of a value that equals its limit, which is that of the installed PyTorch."""
    if _CLAMP_PASSES_TIES:
        return formulas.at_least, formulas.at_most
    if has_tensor_limit:
        return lambda x, low: x.apply("max", low), lambda x, high: x.apply("min", high)
    return formulas.above, formulas.below


def _add(a: Any, other: Any, *, alpha: Any = 1) -> Value:
    return promoting(operator.add)(a, other if alpha == 1 else promoting(operator.mul)(other, alpha))


def _sub(a: Any, other: Any, *, alpha: Any = 1) -> Value:
    return promoting(operator.sub)(a, other if alpha == 1 else promoting(operator.mul)(other, alpha))


@without_wrapping
def _div(a: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    rounded = {None: operator.truediv, "floor": formulas.floor_divide, "trunc": formulas.trunc_divide}[rounding_mode]
    return promoting(rounded, to_float=rounding_mode is None)(a, other)


def _rounding(function: Callable[[Value], Value]) -> Operation:
    return promoting(lambda x: function(x) if x.dtype.is_floating_point else x)


def _logical(function: Callable[..., Value]) -> Operation:
    return lambda *operands: function(*(_cast(operand, torch.bool) for operand in operands))


def _nan_to_num(x: Value, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Value:
    if not result_type(x).is_floating_point:
        return x
    most = torch.finfo(x.dtype).max
    high, low = most if posinf is None else posinf, -most if neginf is None else neginf
    return _real(lambda y: y.ne(y).where(nan, y.eq(math.inf).where(high, y.eq(-math.inf).where(low, y))))(x)


def _softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    return _real(lambda y: (y * beta > threshold).where(y, formulas.softplus(y * beta) * (1 / beta)))(x)


def _hardtanh(x: Value, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Value:
    return promoting(lambda y: (y <= min_val).where(min_val, (y >= max_val).where(max_val, y)))(x)


def _reshape(x: Value, shape: Any) -> Value:
    if shape not in ((), []):
        raise TypeError("the result has axes")
    return _cast(x, None)


def _embedding(index: Value, weight: Table, padding_idx: int | None, max_norm: float | None, **settings: Any) -> Any:
    if padding_idx is not None or max_norm is not None or settings.get("scale_grad_by_freq"):
        raise TypeError("it is more than a look-up")
    return _getitem(weight, index)


def _unary(op: str) -> Callable[[Value], Value]:
    return lambda x: x.apply(op)


def _extreme(op: str, x: Value, other: Value) -> Value:
    if not isinstance(other, Value):
        raise TypeError("a number in second place is an axis")
    return promoting(lambda a, b: a.apply(op, b))(x, other)


_real = partial(promoting, to_float=True)

# A key lists the names of one operation.
_OPERATIONS: dict[str, Operation] = {
    "getitem": _getitem,
    "index": lambda table, indices: _getitem(table, tuple(indices)),
    "add": _add,
    "sub subtract": _sub,
    "rsub": lambda a, other: _sub(other, a),
    "mul multiply": promoting(operator.mul),
    "div divide truediv true_divide": _div,
    "floordiv floor_divide": without_wrapping(promoting(formulas.floor_divide)),
    "mod remainder": without_wrapping(promoting(formulas.remainder)),
    "fmod": without_wrapping(promoting(formulas.fmod)),
    "pow": lambda x, exponent: promoting(formulas.power)(x, exponent),
    "neg negative": promoting(operator.neg),
    "abs absolute": promoting(abs),
    "sign sgn": promoting(formulas.sign),
    "square": lambda x: promoting(formulas.power)(x, 2),
    "min minimum": partial(_extreme, "min"),
    "max maximum": partial(_extreme, "max"),
    "clamp clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "floor": _rounding(formulas.floor),
    "ceil": _rounding(formulas.ceil),
    "trunc fix": _rounding(formulas.trunc),
    "round": _rounding(formulas.round_to_even),
    "frac": _real(lambda x: x - formulas.trunc(x)),
    "lerp": _real(lambda start, end, weight: start + (end - start) * weight),
    "addcmul": promoting(lambda x, a, b, value=1: x + a * b * value),
    "addcdiv": _real(lambda x, a, b, value=1: x + a / b * value),
    # Comparisons and logic
    "lt less": comparing(operator.lt),
    "le less_equal": comparing(operator.le),
    "gt greater": comparing(operator.gt),
    "ge greater_equal": comparing(operator.ge),
    "eq": comparing(Value.eq),
    "ne not_equal": comparing(Value.ne),
    "isnan": comparing(lambda x: x.ne(x)),
    "isinf": comparing(lambda x: abs(x).to(torch.float64 if x.dtype == torch.float64 else torch.float32).eq(math.inf)),
    "isfinite": comparing(lambda x: (x - x).eq(0)),
    "and bitwise_and": on_bits(operator.and_),
    "or bitwise_or": on_bits(operator.or_),
    "xor bitwise_xor": on_bits(operator.xor),
    "invert bitwise_not": on_bits(operator.invert),
    "lshift bitwise_left_shift": on_bits(formulas.shift_left),
    "rshift bitwise_right_shift": on_bits(formulas.shift_right),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": _logical(operator.invert),
    "where": _where,
    "masked_fill": _masked_fill,
    "nan_to_num": _nan_to_num,
    # Real functions
    **{name: _real(_unary(name)) for name in ("sqrt", "exp", "exp2", "log", "log2", "sin", "cos", "tanh", "erf")},
    "reciprocal": _real(lambda x: 1 / x),
    "rsqrt": _real(lambda x: 1 / formulas.sqrt(x)),
    "hypot": _real(lambda a, b: formulas.sqrt(a * a + b * b)),
    "expm1": _real(formulas.expm1),
    "log1p": _real(formulas.log1p),
    "log10": _real(lambda x: x.apply("log2") * math.log10(2)),
    "logaddexp": _real(formulas.logaddexp),
    "tan": _real(lambda x: x.apply("sin") / x.apply("cos")),
    "asin arcsin": _real(formulas.asin),
    "acos arccos": _real(formulas.acos),
    "atan arctan": _real(formulas.atan),
    "atan2 arctan2": _real(formulas.atan2),
    "sinh": _real(formulas.sinh),
    "cosh": _real(formulas.cosh),
    "asinh arcsinh": _real(formulas.asinh),
    "atanh arctanh": _real(lambda x: (formulas.log1p(x) - formulas.log1p(-x)) * 0.5),
    # Activations
    "sigmoid expit": _real(formulas.sigmoid),
    "log_sigmoid": _real(lambda x: -formulas.softplus(-x)),
    "softplus": _softplus,
    "softsign": _real(lambda x: x / (abs(x) + 1)),
    "relu": promoting(lambda x, inplace=False: (x <= 0).where(0, x)),
    "hardtanh": _hardtanh,
    "leaky_relu": _real(lambda x, negative_slope=0.01, inplace=False: (x > 0).where(x, x * negative_slope)),
    "elu": _real(lambda x, alpha=1.0, inplace=False: (x > 0).where(x, formulas.expm1(x) * alpha)),
    "silu": _real(lambda x, inplace=False: x * formulas.sigmoid(x)),
    "gelu": _real(formulas.gelu),
    # Casts, constants, and what changes nothing in a single element
    **{name: partial(_cast, dtype=dtype) for name, dtype in _CASTS.items()},
    "to type_as": _to,
    "type": _type,
    "detach": _rounding(_unary("detach")),
    "pos positive clone contiguous squeeze": lambda x: _cast(x, None),
    "view reshape": _reshape,
    "full_like": _full_like,
    "ones_like": partial(_full_like, fill_value=1),
    "zeros_like": partial(_full_like, fill_value=0),
    "new_full": _new_full,
    "new_ones": partial(_new_full, fill_value=1),
    "new_zeros": partial(_new_full, fill_value=0),
    "new_tensor": lambda x, data, **keywords: _full_like(x, data, **keywords),
    "embedding": _embedding,
}
OPERATIONS = {name: operation for names, operation in _OPERATIONS.items() for name in names.split()}
