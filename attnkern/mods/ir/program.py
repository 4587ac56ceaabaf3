"""A mod as a list of typed steps over a few primitive ops, its text form, and its evaluation in PyTorch.

Every step is a scalar for one pair of a query and a key. Arithmetic happens in bool, int32, int64, float32 or float64,
on operands that have one dtype already. Only a `load` or a `cast` has a narrower dtype, and only a `cast` reads it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from attnkern._torch import is_exporting_onnx

Number = bool | int | float

# All are int32 but `score`. `row` is the query's own index, which differs from `q_idx` only in a cache.
INPUTS = ("score", "b", "h", "q_idx", "kv_idx", "row")
# Each has the meaning of the PyTorch function beside it, and of its operands' dtype unless it is a comparison.
ON_NUMBERS = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "neg": torch.neg,
    "abs": torch.abs,
    "min": torch.minimum,  # NaN wins, here and in max
    "max": torch.maximum,
}
ON_INTEGERS = {
    "floordiv": torch.floor_divide,  # rounds down. Dividing by 0 gives any value, and must not trap
    "mod": torch.remainder,  # has the sign of the divisor
    "shl": torch.bitwise_left_shift,  # the count is at least 0 and less than the width
    "shr": torch.bitwise_right_shift,  # keeps the sign
}
ON_FLOATS = {
    "div": torch.div,
    "floor": torch.floor,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "exp2": torch.exp2,
    "log": torch.log,
    "log2": torch.log2,
    "sin": torch.sin,
    "cos": torch.cos,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "detach": torch.detach,  # its operand, without a derivative
}
ON_BITS = {"and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor, "not": torch.bitwise_not}
COMPARISONS = {"lt": torch.lt, "le": torch.le, "eq": torch.eq, "ne": torch.ne}  # of numbers, never of bools
ELEMENTWISE: dict[str, Any] = {**ON_NUMBERS, **ON_INTEGERS, **ON_FLOATS, **ON_BITS, **COMPARISONS, "where": torch.where}
# const  Its `constant`, which may be infinite or NaN.
# cast   Its operand in another dtype. A float is truncated to an integer, and a bool is `!= 0`.
# load   An element of tensor number `constant`, with an int32 or int64 operand for each axis. A negative index counts
#        from the end, and one that is still outside is clamped. The tensor has at least one element.
OPS = (*INPUTS, "const", "cast", "load", *ELEMENTWISE)
# Ops that only PyTorch runs, which the Flex variants add for Programs of their own. `<op>/<i>` is the derivative of one
# by its operand i.
FOREIGN: dict[str, Callable[..., torch.Tensor]] = {}


class Step(NamedTuple):
    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()  # earlier steps
    constant: Number | None = None


@dataclass(frozen=True)
class Program:
    """Equal, and hashed, by its text. It has no unused step and no step twice."""

    text: str
    steps: tuple[Step, ...] = field(compare=False, repr=False)
    results: tuple[int, ...] = field(compare=False, repr=False)

    @staticmethod
    def of(steps: Sequence[Step], results: Sequence[int]) -> "Program":
        """Drops the steps that no result needs."""
        needed = set(results)
        for index in reversed(range(len(steps))):
            if index in needed:
                needed.update(steps[index].operands)
        number = {old: new for new, old in enumerate(sorted(needed))}
        kept = [steps[old]._replace(operands=tuple(number[x] for x in steps[old].operands)) for old in number]
        returned = " ".join(["return", *(f"%{number[result]}" for result in results)])
        return Program.parse("; ".join([*map(_written, kept), returned]))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(text: str) -> "Program":
        """From text such as `q_idx int32; kv_idx int32; le bool %1 %0; return %2`."""
        *steps, returned = text.split("; ")
        return Program(text, tuple(map(_read, steps)), tuple(int(word[1:]) for word in returned.split()[1:]))

    @functools.cached_property
    def depends(self) -> tuple[frozenset[str], ...]:
        """For each step, the inputs that it depends on."""
        found: list[frozenset[str]] = []
        for step in self.steps:
            own = frozenset([step.op] if step.op in INPUTS else [])
            found.append(own.union(*(found[operand] for operand in step.operands)))
        return tuple(found)

    @functools.cached_property
    def inputs(self) -> frozenset[str]:
        """Those that any result depends on."""
        return frozenset(step.op for step in self.steps if step.op in INPUTS)

    @functools.cached_property
    def direct_indices(self) -> tuple[tuple[int, int, str], ...]:
        """The slot, the axis and the input, wherever a load's index is an input itself, or that input as int64."""
        inputs: dict[int, str] = {}
        found: list[tuple[int, int, str]] = []
        for index, (op, dtype, operands, constant) in enumerate(self.steps):
            if op in INPUTS and op != "score":
                inputs[index] = op
            elif op == "cast" and dtype in (torch.int32, torch.int64) and operands[0] in inputs:
                inputs[index] = inputs[operands[0]]
            elif op == "load":
                found += ((int(constant or 0), axis, inputs[x]) for axis, x in enumerate(operands) if x in inputs)
        return tuple(found)

    @functools.cached_property
    def slots(self) -> tuple[int, ...]:
        """The numbers of the tensors that it loads from, in rising order."""
        return tuple(sorted({int(step.constant or 0) for step in self.steps if step.op == "load"}))


def _written(step: Step) -> str:
    constant = [] if step.constant is None else [repr(step.constant)]
    return " ".join([step.op, str(step.dtype).removeprefix("torch."), *constant, *(f"%{x}" for x in step.operands)])


def _read(text: str) -> Step:
    op, dtype_name, *words = text.split()
    dtype = getattr(torch, dtype_name)
    constant: Number | None = None
    if op == "load" or (op == "const" and dtype in (torch.int32, torch.int64)):
        constant = int(words.pop(0))
    elif op == "const":
        constant = words.pop(0) == "True" if dtype == torch.bool else float(words.pop(0))
    return Step(op, dtype, tuple(int(word[1:]) for word in words), constant)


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
    if is_exporting_onnx():
        # Its GatherND takes no int32.
        indices = [index.long() for index in indices]
    return tuple(_inside(index, size) for index, size in zip(indices, shape, strict=True))


def _inside(index: Tensor, size: Any) -> Tensor:
    if type(size) is torch.SymInt:  # vmap cannot take one
        size = torch.full((), cast(int, size), dtype=index.dtype, device=index.device)
    return torch.where(index < 0, index + size, index).clamp(min=0).clamp(max=size - 1)
