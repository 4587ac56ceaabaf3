"""Rolls the unrolled rows of a Program into loops. Written out, a dot product of 64 spills kilobytes of registers.

A rolled Program has further ops, which only the writer reads:

    element              The counter of a loop, from its first operand up to its second.
    sum, any, all        Its first operand, combined with its second in each pass. The third is the counter.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch

from attnkern.mods.ir.builder import Builder, Value
from attnkern.mods.ir.derivative import Share
from attnkern.mods.ir.program import Program

REDUCTIONS = {"sum": "add", "any": "or", "all": "and"}
_NAMES = {op: name for name, op in REDUCTIONS.items()}
_FEWEST_PASSES = 8


class _Roller:
    def __init__(self, program: Program) -> None:
        self.builder, self._steps, self._depends = Builder(), program.steps, program.depends
        self.values: list[Value] = []
        self._bodies: dict[tuple[int, ...], Value | None] = {}
        for index, (op, dtype, operands, constant) in enumerate(program.steps):
            own = [self.values[operand] for operand in operands]
            self.values.append(self._reduction(index) or self.builder.step(op, dtype, own, constant))

    def _reduction(self, index: int) -> Value | None:
        """For the longest end of a chain such as `(a + b) + c` that is a loop."""
        op, dtype, _, _ = self._steps[index]
        links: list[tuple[int, ...]] = []
        while op in _NAMES and self._steps[index].op == op:
            links.insert(0, self._steps[index].operands)
            index = links[0][0]
        for start, (first, term) in enumerate(links):
            # A variable cannot change its shape in a loop.
            if self._depends[first] >= self._depends[term] and (loop := self.loop([x[1:] for x in links[start:]])):
                return self.builder.step(_NAMES[op], dtype, [self.values[first], *loop])
        return None

    def loop(self, passes: Sequence[Sequence[int]]) -> list[Value] | None:
        """The steps of a pass and then the counter, if the passes differ in nothing else."""
        if len(passes) < _FEWEST_PASSES:
            return None
        self._bodies.clear()
        results = [result for steps in zip(*passes, strict=True) if (result := self._body(steps))]
        counters = [value for value in self._bodies.values() if value and value.op == "element"]
        return [*results, *counters] if len(results) == len(passes[0]) and len(counters) == 1 else None

    def _body(self, indices: tuple[int, ...]) -> Value | None:
        if len(set(indices)) == 1:
            return self.values[indices[0]]
        if indices not in self._bodies:
            self._bodies[indices] = self._alike(indices)
        return self._bodies[indices]

    def _alike(self, indices: tuple[int, ...]) -> Value | None:
        steps = [self._steps[index] for index in indices]
        op, dtype, _, constant = steps[0]
        if any((step.op, step.dtype) != (op, dtype) for step in steps):
            return None
        if op == "const":
            first = int(constant or 0) if dtype == torch.int32 else -1
            if first < 0 or [step.constant for step in steps] != list(range(first, first + len(steps))):
                return None
            return self.builder.step(
                "element", dtype, [self.builder.const(x, dtype) for x in (first, first + len(steps))]
            )
        if any(step.constant != constant for step in steps):
            return None
        operands = [self._body(each) for each in zip(*(step.operands for step in steps), strict=True)]
        return self.builder.step(op, dtype, list(filter(None, operands)), constant) if all(operands) else None


@functools.lru_cache(512)
def rolled(program: Program) -> Program:
    roller = _Roller(program)
    result = roller.builder.program(*(roller.values[index] for index in program.results))
    return result if has_loop(result) else program


def has_loop(program: Program) -> bool:
    return any(step.op == "element" for step in program.steps)


def rolled_shares(program: Program, shares: Sequence[Share]) -> tuple[Program, list[tuple[Share, int | None]]]:
    """Those of a row become one. Beside each share is the position of its counter among the results, if it has one."""
    roller, rows = _Roller(program), defaultdict(list)
    for share in shares:
        steps = [program.results[position] for position in (share.factor, *share.indices)]
        row = tuple(None if program.steps[index].op == "const" else index for index in steps[1:])
        rows[share.slot, row].append(steps)
    results: list[Value] = []
    found: list[tuple[Share, int | None]] = []
    for (slot, _), passes in rows.items():
        loop = roller.loop(passes)
        for values in [loop] if loop else [[roller.values[index] for index in steps] for steps in passes]:
            first, end = len(results), len(results) + len(passes[0])
            found.append((Share(slot, first, tuple(range(first + 1, end))), end if loop else None))
            results += values
    return roller.builder.program(*results), found


def inside_loops(program: Program) -> frozenset[int]:
    """The steps that change with a counter."""
    found: set[int] = set()
    for index, step in enumerate(program.steps):
        if step.op == "element" or (step.op not in REDUCTIONS and not found.isdisjoint(step.operands)):
            found.add(index)
    return frozenset(found)
