"""The kernels for any card from sm_80 on. Read `forward.py` first: it has the whole algorithm in one function."""

from attnkern.problem import Gradients, Outcome, Problem, Result
from attnkern.triton.portable import backward, forward, key_indices, short_backward
from attnkern.triton.portable.jvp import plan as plan_jvp
from attnkern.triton.runtime.launch import Card, Plan

__all__ = ["plan_backward", "plan_forward", "plan_jvp"]


def plan_forward(problem: Problem, card: Card, **switches: bool) -> Plan[Result]:
    # TMA cannot gather, so chosen keys have one kernel for all the switches.
    if problem.key_indices is not None:
        return key_indices.plan_forward(problem, card)
    return forward.plan(problem, card, **switches)


def plan_backward(problem: Problem, outcome: Outcome, card: Card, **switches: bool) -> Plan[Gradients]:
    if problem.key_indices is not None:
        return key_indices.plan_backward(problem, outcome, card)
    if short_backward.takes(problem):
        return short_backward.plan(problem, outcome, card)
    return backward.plan(problem, outcome, card, **switches)
