"""Sends a Problem on to dispatch, by way of the compiler's graph if its mods are still to be traced."""

from torch import Tensor

from attnkern import dispatch
from attnkern.problem import NewTokens, Problem


def run(problem: Problem, variant: str | None, new: NewTokens | None = None) -> Tensor | tuple[Tensor, Tensor]:
    if problem.mods is None or problem.mods.pending is None:
        return dispatch.run(problem, variant, new)
    # This import loads Dynamo, which an eager call must not wait for.
    from attnkern import dynamo

    return dynamo.run(problem, problem.mods.pending, variant, new)
