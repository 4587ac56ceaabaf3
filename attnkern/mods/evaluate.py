"""Runs a Program in PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from attnkern.mods.program import ELEMENTWISE, FOREIGN, Program


def evaluate(program: Program, tensors: Sequence[Tensor], inputs: Mapping[str, Tensor]) -> list[Tensor]:
    """The inputs broadcast against each other, and each result has the shape of those that it depends on.

    There is at least one input. A result may be an input or one of `tensors`, so it must not be written.
    """

    def load(slot: int, indices: list[Tensor]) -> Tensor:
        return tensors[slot][inside(indices, tensors[slot].shape)] if indices else tensors[slot]

    return evaluate_with(program, load, inputs)


def evaluate_with(
    program: Program, load: Callable[[int, list[Tensor]], Tensor], inputs: Mapping[str, Tensor]
) -> list[Tensor]:
    """`load(slot, indices)` gets indices that are neither wrapped nor clamped."""
    some = next(iter(inputs.values()))
    values: list[Tensor] = []
    for op, dtype, indices, constant in program.steps:
        operands = [values[index] for index in indices]
        if op == "const":
            assert constant is not None
            # As an index, a tensor without axes would be read on the host.
            value = torch.full((1,) * some.ndim, constant, dtype=dtype, device=some.device)
        elif op == "cast":
            value = operands[0].to(dtype)
        elif op == "load":
            assert isinstance(constant, int)
            value = load(constant, operands)
        elif op in ("floordiv", "mod") and not (
            program.steps[indices[1]].op == "const" and program.steps[indices[1]].constant
        ):
            # A CPU raises for a divisor of 0, even in a pair that is hidden.
            value = ELEMENTWISE[op](operands[0], torch.where(operands[1] == 0, 1, operands[1]))
        else:
            value = (ELEMENTWISE.get(op) or FOREIGN[op])(*operands) if operands else inputs[op]
        values.append(value)
    return [values[result] for result in program.results]


def inside(indices: Sequence[Tensor], shape: Sequence[int]) -> tuple[Tensor, ...]:
    """The indices of a load, wrapped and clamped."""
    return tuple(_inside(index, size) for index, size in zip(indices, shape, strict=True))


def _inside(index: Tensor, size: Any) -> Tensor:
    if type(size) is torch.SymInt:  # vmap cannot take one
        size = torch.full((), cast(int, size), dtype=index.dtype, device=index.device)
    return torch.where(index < 0, index + size, index).clamp(min=0).clamp(max=size - 1)
