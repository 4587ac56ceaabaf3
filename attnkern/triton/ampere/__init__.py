"""The kernels for sm_80 to sm_89, in Gluon: `cp.async` feeds shared memory, and `mma.sync` reads it by `ldmatrix`."""

from attnkern.problem import DualResult, Gradients, Outcome, Problem, Result, Tangents, has_aligned_rows
from attnkern.triton import portable
from attnkern.triton.ampere import backward, forward
from attnkern.triton.runtime.launch import Card, Plan
from attnkern.triton.runtime.tensors import can_address

__all__ = ["plan_backward", "plan_forward", "plan_jvp"]

_POINTERS = {"use_tma": False, "persistent": False}


def plan_forward(problem: Problem, card: Card) -> Plan[Result]:
    if not _can_copy(problem):
        return portable.plan_forward(problem, card, **_POINTERS)
    return forward.plan(problem, card)


def plan_backward(problem: Problem, outcome: Outcome, card: Card) -> Plan[Gradients]:
    # Atomics add to dQ in any order.
    if problem.deterministic or not _can_copy(problem):
        return portable.plan_backward(problem, outcome, card, **_POINTERS)
    return backward.plan(problem, outcome, card)


def plan_jvp(problem: Problem, tangents: Tangents, card: Card) -> Plan[DualResult]:
    return portable.plan_jvp(problem, tangents, card, **_POINTERS)


def _can_copy(problem: Problem) -> bool:
    """`cp.async` moves 16 aligned bytes at a time."""
    return all(has_aligned_rows(tensor) and can_address(tensor) for tensor in (problem.q, problem.k, problem.v))
