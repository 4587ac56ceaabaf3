"""One shape's tensors, and the Plans that run a row's candidates on them."""

import functools
from typing import Any

import torch
from torch import Tensor

from attnkern.api import problem_of
from attnkern.dispatch.backends import BACKENDS
from attnkern.problem import Outcome
from attnkern.triton import overrides
from attnkern.triton.backend import TritonBackend
from attnkern.triton.card import card_of
from attnkern.triton.launch import Plan
from benchmarks.harness.cases import grammar
from benchmarks.harness.inputs import make_inputs, make_output_gradient
from tracking.tune.rows import Point, Row


class Workload:
    """Plans come from the launchers themselves, so nothing that a public call remembers can stand in for them."""

    def __init__(self, row: Row, point: Point, device: str) -> None:
        self.row, self.case = row, grammar.parse(point.shape)
        self.inputs = make_inputs(self.case, device)
        self._problem = problem_of(self.inputs.q, self.inputs.k, self.inputs.v, **self.inputs.options)
        backend = BACKENDS[point.variant]
        assert isinstance(backend, TritonBackend)
        self._backend, self._card = backend, card_of(self.inputs.q.device)

    @functools.cached_property
    def d_out(self) -> Tensor:
        return make_output_gradient(self.inputs)

    def selects_row(self) -> bool:
        problem, backend = self._problem, self._backend
        if [*backend.compile_objections(problem, self._card.capability), *backend.row_objections(problem)]:
            return False
        out = problem.new_out()
        if self.row.use.is_backward and (problem.is_cached or problem.k.itemsize == 1 or out.dtype != problem.q.dtype):
            return False
        with overrides.trying(self.row.name, self.row.current) as trial:
            self._plan(Outcome(out, problem.new_stats(), out, None))
        return trial.was_read

    def plan(self, settings: Any) -> Plan[Any]:
        outcome = self._outcome if self.row.use.is_backward else None
        with overrides.trying(self.row.name, settings):
            return self._plan(outcome)

    def _plan(self, outcome: Outcome | None) -> Plan[Any]:
        if not self.row.use.is_backward:
            return self._backend.plan_forward(self._problem, self._card)
        assert outcome is not None
        return self._backend.plan_backward(self._problem, outcome, self._card)

    @functools.cached_property
    def _outcome(self) -> Outcome:
        # It runs on every card, and compiles soonest.
        out, _, stats = BACKENDS["triton"].forward(self._problem._replace(return_stats=True))
        assert stats is not None
        return Outcome(out, stats, self.d_out.view(out.shape), None)


def selects_row(row: Row, point: Point, device: str) -> bool:
    selects = Workload(row, point, device).selects_row()
    torch.cuda.empty_cache()
    return selects


def carry_out(plan: Plan[Any]) -> Any:
    for launch in plan.launches:
        launch.run()
    return plan.collect()
