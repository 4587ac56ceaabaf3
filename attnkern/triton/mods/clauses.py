"""Splits a mask into clauses that must all hold. A block then pays only for those that hide some of its pairs.

Under a causal document mask, most partial blocks need one comparison and read no document ids.
"""

import functools
import operator

from attnkern.mods.builder import Builder, Value
from attnkern.mods.program import Program
from attnkern.triton.device.mods import MOST_CLAUSES


@functools.lru_cache(512)
def clauses_of(mask: Program) -> tuple[Program, ...]:
    builder = Builder()
    values, most = builder.copy(mask), MOST_CLAUSES.value
    split: list[list[Value]] = []
    for (op, _, operands, _), value in zip(mask.steps, values, strict=True):
        sides = sorted((split[operand] for operand in operands), key=len)
        if op == "and":
            clauses = list(dict.fromkeys(split[operands[0]] + split[operands[1]]))
        elif op == "or" and len(sides[0]) == 1:
            # A BlockMask has this form: a full block, or a partial one and the mask.
            clauses = [sides[0][0] | clause for clause in sides[1]]
        else:
            clauses = [value]
        if len(clauses) > most:
            clauses[most - 1 :] = [functools.reduce(operator.and_, clauses[most - 1 :])]
        split.append(clauses)
    return tuple(builder.program(clause) for clause in split[mask.results[0]])
