"""The two FlexAttention backends. Their code is imported at first use, because Dynamo takes seconds to import."""

import importlib
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from types import ModuleType

from attnkern.backend import Backend
from attnkern.flex.backend import support
from attnkern.problem import Gradients, Outcome, Problem, Result


@dataclass(eq=False)
class FlexBackend(Backend):
    _: KW_ONLY
    is_fused: bool  # compiled by Inductor. Otherwise it holds every score in memory

    def forward(self, problem: Problem) -> Result:
        attend = _module("inductor").forward if self.is_fused else _module("operator").forward_unfused
        return _module("passes").forward(attend, problem)

    def backward(self, problem: Problem, outcome: Outcome) -> Gradients:
        differentiate = _module("inductor").backward if self.is_fused else _module("operator").backward_unfused
        return _module("passes").backward(differentiate, problem, outcome)

    def prepared(self, problem: Problem) -> Problem:
        if problem.mods is not None and problem.mods.opaque is not None:
            return problem._replace(mods=_module("foreign").as_programs(problem.mods, problem.q))
        return problem

    def own_objections(self, problem: Problem) -> Iterator[str]:
        if not problem.is_cached:
            yield from support.inductor_objections(problem) if self.is_fused else support.eager_objections(problem)


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")
