"""Captured tensors as FlexAttention's kernels read them: flat, with sizes and strides that are tensors themselves.

Those kernels neither wrap nor check an index, and a mod of theirs cannot ask for a size that varies.
"""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.flex import constants
from attnkern.mods.program import Program


class Table(NamedTuple):
    # The same elements, once for each load that gets a gradient: Inductor cannot add two gradients to one tensor.
    views: list[Tensor]
    sizes: list[Tensor]
    strides: list[Tensor]

    @classmethod
    def of(cls, tensor: Tensor, views: int = 1) -> "Table":
        # An axis of size 1 may carry any stride, even one beyond int32.
        steps = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, steps, strict=True))
        flat = tensor.as_strided((span,), (1,))
        dtype = torch.int64 if max((span, *tensor.shape)) >= 2**31 else torch.int32
        sizes, strides = (
            [constants.integer(number, tensor.device, dtype).detach() for number in numbers]
            for numbers in (tensor.shape, steps)
        )
        return cls([flat.detach() for _ in range(views)], sizes, strides)

    def offset(self, indices: Sequence[Tensor], zero: Tensor) -> Tensor:
        """A negative index counts from the end, and one that is still outside is clamped."""
        offset = zero
        for index, size, stride in zip(indices, self.sizes, self.strides, strict=True):
            offset = offset + torch.minimum(index + (index < 0) * size, size - 1).clamp(min=0) * stride
        return offset


def tables_of(program: Program, tensors: Sequence[Tensor], wanted: Sequence[int]) -> list[Table]:
    """One for each tensor; empty if the program does not load from it. A gradient is laid out like its Table."""
    tables = []
    for slot, tensor in enumerate(tensors):
        loads = sum(step.op == "load" and step.constant == slot for step in program.steps)
        if not loads:
            tables.append(Table([], [], []))
        elif slot in wanted:
            tables.append(Table.of(tensor.contiguous(), views=loads))
            # The unfused operator returns only the gradients that are asked for so.
            for view in tables[-1].views:
                view.requires_grad_()
        else:
            tables.append(Table.of(tensor))
    return tables


def loader(tables: Sequence[Table], zero: Tensor) -> Callable[[int, list[Tensor]], Tensor]:
    """For one evaluation of a program."""
    loads: dict[int, int] = collections.defaultdict(int)

    def load(slot: int, indices: list[Tensor]) -> Tensor:
        table = tables[slot]
        loads[slot] += 1
        return table.views[loads[slot] % len(table.views)][table.offset(indices, zero)]

    return load
