"""The two FlexAttention variants. Their code is imported at first use, because Dynamo takes seconds to import."""

import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType

from torch import Tensor

from attnkern.flex import limits
from attnkern.ops import as_op
from attnkern.problem import Gradients, Outcome, Problem
from attnkern.variant import Result, Variant


@functools.cache
def _module(name: str) -> ModuleType:
    return importlib.import_module(f"attnkern.flex.{name}")


def _variant(runner: str, objections: Callable[[Problem], Iterator[str]]) -> Variant:
    """`runner` names the module that has the variant's `forward` and `backward` over Operands."""

    def forward(problem: Problem) -> tuple[Tensor, Tensor]:
        return _module("passes").forward(_module(runner).forward, problem)

    def backward(problem: Problem, outcome: Outcome) -> Gradients:
        return _module("passes").backward(_module(runner).forward, _module(runner).backward, problem, outcome)

    op = as_op(f"flex_{runner}", forward, backward)

    def call(problem: Problem) -> Result:
        if problem.mods is not None and problem.mods.opaque is not None:
            problem = problem._replace(mods=_module("foreign").as_programs(problem.mods, problem.q))
        # The backward pass starts from the lse, and inside the op it is too late to tell that there will be one.
        return op(problem._replace(return_lse=True) if problem.needs_gradient else problem)

    return Variant(f"flex_{runner}", call, objections)


FLEX_INDUCTOR = _variant("inductor", limits.inductor_objections)
FLEX_EAGER = _variant("eager", limits.eager_objections)
