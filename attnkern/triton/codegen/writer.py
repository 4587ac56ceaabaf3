"""Writes the steps of a Program as lines of Triton.

Step `n` becomes the variable `vn`, with the shape of the inputs that it depends on. No line creates a tensor with
axes, so a Gluon kernel can call the result too. The compiler drops the lines that a shortcut leaves unused.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.mods.ir.program import INPUTS, Number, Program
from attnkern.triton._compat import INTERPRETED
from attnkern.triton.codegen.analysis import divisor_of_score, feeding_a_jump, never_negative, rank_of
from attnkern.triton.codegen.loops import REDUCTIONS, inside_loops
from attnkern.triton.common.primitives import encode_int

_VECTOR_BYTES = 16


class Form(NamedTuple):
    axes: int
    has_runs: bool  # whether the last stride is 1
    is_huge: bool  # whether offsets need 64 bits
    multiple: int  # divides the last size and the other strides


def form_of(tensor: Tensor, is_bias: bool) -> Form:
    """Only a bias is read in vectors where its rows allow, since that compiles again for sizes that do not."""
    shape, strides = tensor.shape, tensor.stride()
    has_runs = bool(shape) and (strides[-1] == 1 or shape[-1] == 1)
    span = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    vector = _VECTOR_BYTES // tensor.itemsize
    is_aligned = is_bias and has_runs and all(number % vector == 0 for number in (shape[-1], *_strides(tensor)[:-1]))
    return Form(len(shape), has_runs, max(span + 1, tensor.numel()) >= 1 << 31, vector if is_aligned else 1)


def arguments_of(tensors: Sequence[Tensor]) -> tuple[Tensor | int, ...]:
    """One flat tuple: Triton spends time at each launch on every tuple inside another."""
    arguments: list[Tensor | int] = []
    for tensor in tensors:
        arguments.append(tensor)
        for size, stride in zip(tensor.shape, _strides(tensor), strict=True):
            arguments += encode_int(size), encode_int(stride)
    return tuple(arguments)


def pointer_at(forms: Sequence[Form], slot: int) -> int:
    """The place of a tensor among the arguments. The size and stride of each axis follow it."""
    return sum(1 + 2 * form.axes for form in forms[:slot])


def _strides(tensor: Tensor) -> list[int]:
    return [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "shl": "<<", "shr": ">>"},
    **{"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="},
}
_FUNCTIONS = {
    **{op: f"tl.{op}" for op in ("abs", "floor", "sqrt", "exp", "exp2", "log", "log2", "sin", "cos", "erf", "where")},
    **{"min": "tl.minimum", "max": "tl.maximum", "floordiv": "floor_divide", "mod": "remainder", "detach": ""},
}


class Context(NamedTuple):
    """What the lines depend on besides the Program."""

    forms: tuple[Form, ...]
    is_cached: bool
    is_rough: bool  # whether the scores come from inputs of 16 bits or fewer
    score_divisor: float  # by which the kernel has divided the score already
    # A tile's q_idx, and its kv_idx, lie between two neighbouring multiples of these. 0 promises nothing.
    rows: int
    keys: int


class Writer:
    def __init__(self, program: Program, context: Context) -> None:
        self._program, self._steps, self._context = program, program.steps, context
        self._never_negative = never_negative(program, context.is_cached)
        self._exact, self._inside_loops = feeding_a_jump(program), inside_loops(program)

    def lines(self) -> list[str]:
        lines = []
        for index, (op, _, operands, _) in enumerate(self._steps):
            if op in REDUCTIONS:
                first, term, counter = operands
                lines.append(f"v{index} = v{first}")
                lines += self.loop(counter, [term], f"v{index} = v{index} {_OPERATORS[REDUCTIONS[op]]} v{term}")
            elif index not in self._inside_loops:
                lines.append(f"v{index} = {self._expression(index)}")
        return lines

    def loop(self, counter: int, results: Sequence[int], last_line: str) -> list[str]:
        needed = set(results)
        for index in sorted(self._inside_loops, reverse=True):
            if index in needed:
                needed.update(self._steps[index].operands)
        body = [f"v{index} = {self._expression(index)}" for index in sorted(needed & self._inside_loops)]
        start, stop = map(self._number, self._steps[counter].operands)
        return [f"for element in range({start}, {stop}):", *(f"    {line}" for line in (*body, last_line))]

    def flat_index(self, slot: int, indices: Sequence[int]) -> str:
        """Of the element that a load with these steps for indices would read, were its tensor contiguous."""
        flat = "tl.cast(0, tl.int32)"
        for axis, index in enumerate(indices):
            flat = f"({flat}) * {self._size(slot, axis)} + {self._inside(slot, axis, index)}"
        return flat

    def _expression(self, index: int) -> str:
        op, dtype, operands, constant = self._steps[index]
        names = [f"v{operand}" for operand in operands]
        if op == "score":
            return op if self._context.score_divisor == 1 else f"score * {self._context.score_divisor}"
        if op in INPUTS:
            return f"tl.cast(pairs.{op}, tl.int32)"
        if shortcut := self._shortcut(index):
            return shortcut
        match op:
            case "const":
                assert constant is not None
                return _constant(constant, dtype)
            case "element":
                return "tl.cast(element, tl.int32)"
            case "load":
                return self._load(int(constant or 0), operands)
            case "cast":
                return _cast(names[0], self._steps[operands[0]].dtype, dtype)
            case "neg":
                # Triton's minus subtracts from 0, which loses the sign of a zero.
                return f"{names[0]} * -1"
            case "not":
                return f"~{names[0]}"
            case "tanh":
                is_fast = self._may_be_rough(index) and "score" in self._program.depends[index] and not INTERPRETED
                return f"tanh({names[0]}, {is_fast})"
            case "min" | "max" if dtype.is_floating_point:
                names.append("tl.PropagateNan.ALL")
            case "div" | "sqrt" if dtype == torch.float32 and not self._may_be_rough(index):
                return f"tl.{op}_rn({', '.join(names)})"
        return f" {_OPERATORS[op]} ".join(names) if op in _OPERATORS else f"{_FUNCTIONS[op]}({', '.join(names)})"

    def _shortcut(self, index: int) -> str | None:
        op, dtype, operands, _ = self._steps[index]
        if divisor_of_score(self._program, index) == self._context.score_divisor:
            return "score"
        if op == "cast" and dtype == torch.float32:
            return self._as_gap(operands[0])
        if op in ("floordiv", "mod"):
            return self._by_positive_constant(op, *operands)
        if op in ("log", "log2") and self._may_be_rough(index):
            return f"fast_log2(v{operands[0]}) * {math.log(2) if op == 'log' else 1.0}"
        if op == "mul" and self._may_be_rough(index):
            name, factor = self._factored(index)
            return f"{name} * {factor}" if name != f"v{index}" and _is_ordinary(factor) else None
        if op == "div" and self._may_be_rough(index):
            divisor = self._number(operands[1])
            inverse = repr(1 / divisor) if divisor and _is_ordinary(divisor) else f"(1.0 / v{operands[1]})"
            return f"v{operands[0]} * {inverse}"
        return None

    def _factored(self, index: int) -> tuple[str, float]:
        """A step as a variable times a constant. The two constants in the slope of a soft cap then cancel."""
        op, _, operands, _ = self._steps[index]
        if op == "mul":
            for constant, other in (operands, operands[::-1]):
                if (number := self._number(constant)) is not None:
                    name, factor = self._factored(other)
                    return name, factor * number
        return f"v{index}", 1.0

    def _as_gap(self, index: int) -> str | None:
        """An integer step as a float, if it is the distance between the query and the key."""
        op, dtype, operands, _ = self._steps[index]
        if op == "sub":
            between = self._steps[operands[0]].op, self._steps[operands[1]].op
            return {("q_idx", "kv_idx"): "pairs.gap", ("kv_idx", "q_idx"): "(pairs.gap * -1)"}.get(between)
        keeps_value = op == "cast" and dtype == torch.int64
        if (op in ("abs", "neg") or keeps_value) and (gap := self._as_gap(operands[0])):
            return {"abs": f"tl.abs({gap})", "neg": f"({gap} * -1)"}.get(op, gap)
        return None

    def _by_positive_constant(self, op: str, dividend: int, divisor: int) -> str | None:
        number = int(self._number(divisor) or 0)
        if number <= 0:
            return None
        name, source = f"v{dividend}", self._steps[dividend]
        # Where tiles are aligned, a query's row is its index.
        index = "q_idx" if source.op == "row" else source.op
        tile = {"q_idx": self._context.rows, "kv_idx": self._context.keys}.get(index)
        if op == "floordiv" and tile and number % tile == 0:
            name = f"tl.cast(pairs.first_{index}, tl.int32)"
        if number.bit_count() == 1:
            return f"{name} >> {number.bit_length() - 1}" if op == "floordiv" else f"{name} & (v{divisor} - 1)"
        if dividend in self._never_negative:
            sign = "//" if op == "floordiv" else "%"
            return f"(unsigned({name}) {sign} unsigned(v{divisor})).to({_dtype(source.dtype)})"
        return None

    def _load(self, slot: int, indices: Sequence[int]) -> str:
        form = self._context.forms[slot]
        last = form.axes - 1
        is_run = form.multiple > 1 and self._steps[indices[last]].op == "kv_idx"
        # What is the same for the whole tile is added first, and then what is the same for a row or a column.
        axes = sorted(range(last if is_run else form.axes), key=lambda axis: rank_of(self._program, indices[axis]))
        terms = [f"{self._inside(slot, axis, indices[axis])} * {self._stride(slot, axis)}" for axis in axes]
        address = " + ".join([f"captured[{pointer_at(self._context.forms, slot)}]", *terms])
        return f"load_run({address}, v{indices[last]}, {self._size(slot, last)})" if is_run else f"tl.load({address})"

    def _inside(self, slot: int, axis: int, index: int) -> str:
        return f"{'clamp' if index in self._never_negative else 'wrap'}_index(v{index}, {self._size(slot, axis)})"

    def _size(self, slot: int, axis: int) -> str:
        form = self._context.forms[slot]
        return self._argument(slot, 1 + 2 * axis, form.multiple if axis == form.axes - 1 else 1)

    def _stride(self, slot: int, axis: int) -> str:
        form = self._context.forms[slot]
        return "1" if form.has_runs and axis == form.axes - 1 else self._argument(slot, 2 + 2 * axis, form.multiple)

    def _argument(self, slot: int, place: int, multiple: int) -> str:
        dtype = torch.int64 if self._context.forms[slot].is_huge else torch.int32
        number = f"decode_int(captured[{pointer_at(self._context.forms, slot) + place}], {_dtype(dtype)})"
        return number if multiple == 1 else f"({number} // {multiple} * {multiple})"

    def _number(self, index: int) -> Number | None:
        return self._steps[index].constant if self._steps[index].op == "const" else None

    def _may_be_rough(self, index: int) -> bool:
        return self._context.is_rough and self._steps[index].dtype == torch.float32 and index not in self._exact


def _is_ordinary(number: Number) -> bool:
    """Whether it and its inverse are well within float32."""
    return 2.0**-100 < abs(number) < 2.0**100


def _constant(number: Number, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return f"tl.cast({number}, {_dtype(dtype)})"
    # Triton would round a literal to float32, and has none for infinity or NaN.
    real, whole, integer = ("f", "i", torch.int32) if dtype == torch.float32 else ("d", "q", torch.int64)
    (bits,) = struct.unpack(whole, struct.pack(real, number))
    return f"{_constant(bits, integer)}.to({_dtype(dtype)}, bitcast=True)  # {number}"


def _cast(name: str, source: torch.dtype, target: torch.dtype) -> str:
    if torch.bfloat16 in (source, target):
        return f"{'to' if target == torch.bfloat16 else 'from'}_bfloat16({name})"
    return f"{name} != 0" if target == torch.bool else f"{name}.to({_dtype(target)})"


def _dtype(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")
