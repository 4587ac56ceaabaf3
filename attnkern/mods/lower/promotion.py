"""PyTorch's type promotion, for tensors without axes: that is what a mod is written for."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnkern.mods.ir.builder import Builder, Value, widened


class Scalar(NamedTuple):
    """A Python integer that a compiler keeps symbolic. It is loaded like a tensor, and promoted like a number."""

    value: Value


def result_type(*operands: Any) -> torch.dtype:
    """A number counts only if it is of a higher kind than every tensor. Raises TypeError for what is neither."""
    if not all(isinstance(operand, Value | Scalar | int | float) for operand in operands):
        raise TypeError("an operand is not a single element")
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in operands if isinstance(x, Value)), torch.bool)
    if not dtype.is_floating_point and any(isinstance(operand, float) for operand in operands):
        return torch.get_default_dtype()
    if dtype == torch.bool and not all(isinstance(operand, Value | bool) for operand in operands):
        return torch.int64
    return dtype


def computed(builder: Builder, operand: Any, dtype: torch.dtype) -> Value:
    """As an operand of an op whose result has `dtype`."""
    if isinstance(operand, Value):
        return operand.to(dtype).to(widened(dtype))
    if isinstance(operand, Scalar):
        return operand.value.to(widened(dtype))
    return builder.const(operand, widened(dtype))


def builder_of(*operands: Any) -> Builder:
    for operand in operands:
        if isinstance(operand, Value):
            return operand.builder
    raise TypeError("no operand is a single element")


def promoting(function: Callable[..., Value], *, to_float: bool = False) -> Callable[..., Value]:
    """`function` gets its operands in one dtype, and bools as integers. Keywords pass as they are."""

    def promoted(*operands: Any, **keywords: Any) -> Value:
        dtype, builder = result_type(*operands), builder_of(*operands)
        if to_float and not dtype.is_floating_point:
            dtype = torch.get_default_dtype()
        wide = torch.int32 if dtype == torch.bool else dtype
        return function(*(computed(builder, operand, wide) for operand in operands), **keywords).to(dtype)

    return promoted


def without_wrapping(operation: Callable[..., Value]) -> Callable[..., Value]:
    """For a limit, a divisor or a choice: beside a number that int32 cannot hold, integers become int64."""

    def as_long(x: Any) -> Any:
        is_integer = isinstance(x, Value) and not x.dtype.is_floating_point and x.dtype != torch.bool
        return x.to(torch.int64) if is_integer else x

    def widening(*operands: Any, **keywords: Any) -> Value:
        if not any(isinstance(x, int) and not -1 << 31 <= x < 1 << 31 for x in (*operands, *keywords.values())):
            return operation(*operands, **keywords)
        return operation(*map(as_long, operands), **{name: as_long(x) for name, x in keywords.items()})

    return widening


def on_bits(function: Callable[..., Value]) -> Callable[..., Value]:
    def promoted(*operands: Any) -> Value:
        dtype, builder = result_type(*operands), builder_of(*operands)
        if dtype.is_floating_point:
            raise TypeError("a float has no bits")
        return function(*(computed(builder, operand, dtype) for operand in operands)).to(dtype)

    return promoted


def comparing(function: Callable[..., Value]) -> Callable[..., Value]:
    def promoted(*operands: Any) -> Value:
        dtype, builder = result_type(*operands), builder_of(*operands)
        if dtype.is_floating_point:
            # Unlike arithmetic, a comparison rounds a number to the dtype of the tensor.
            return function(*(computed(builder, x, dtype).to(dtype).to(widened(dtype)) for x in operands))
        # A limit such as sys.maxsize must not wrap.
        is_long = dtype == torch.int64 or any(isinstance(x, int) and abs(x) >= 1 << 31 for x in operands)
        return function(*(computed(builder, x, torch.int64 if is_long else torch.int32) for x in operands))

    return promoted
