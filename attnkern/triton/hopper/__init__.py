"""The sm_90 kernels in Gluon: one warp feeds shared memory by TMA, and warpgroups feed the tensor cores."""

from attnkern.problem import Gradients, Outcome, Problem, Result
from attnkern.triton import portable
from attnkern.triton.config.tables import is_wide
from attnkern.triton.hopper.backward import launch as backward_launch
from attnkern.triton.hopper.forward import launch as forward_launch
from attnkern.triton.hopper.jvp.launch import plan as plan_jvp
from attnkern.triton.hopper.wide import launch as wide_launch
from attnkern.triton.portable import short_backward
from attnkern.triton.runtime.launch import Card, Plan

__all__ = ["plan_backward", "plan_forward", "plan_jvp"]


def plan_forward(problem: Problem, card: Card) -> Plan[Result]:
    return (wide_launch if _takes_wide_kernel(problem) else forward_launch).plan(problem, card)


def plan_backward(problem: Problem, outcome: Outcome, card: Card) -> Plan[Gradients]:
    if _takes_wide_kernel(problem):
        # That pass is plain matrix products, for which Triton's own pipelining serves.
        return portable.plan_backward(problem, outcome, card, use_tma=True, persistent=False)
    return (short_backward if short_backward.takes(problem) else backward_launch).plan(problem, outcome, card)


def _takes_wide_kernel(problem: Problem) -> bool:
    return is_wide(problem) or problem.qv is not None or problem.key_indices is not None
