"""The `torch` variant: plain PyTorch on any device, a bounded tile of scores at a time."""

from torch import Tensor

from attnkern import autocast
from attnkern.ops import as_op
from attnkern.problem import Gradients, Outcome, Problem
from attnkern.reference import backward, empty, forward, packed
from attnkern.variant import Variant


def _forward(problem: Problem) -> tuple[Tensor, Tensor]:
    # Autocast would round the scores to 16 bits.
    with autocast.off(problem.q.device.type):
        return packed.attend(problem) if problem.is_packed else forward.attend(problem)


def _backward(problem: Problem, outcome: Outcome) -> Gradients:
    differentiate = packed.differentiate if problem.is_packed else backward.differentiate
    with autocast.off(problem.q.device.type):
        return differentiate(problem, outcome.d_out, outcome.d_lse).summed(problem)


TORCH = Variant("torch", as_op("torch", _forward, _backward))
without_keys = as_op("without_keys", empty.attend, empty.differentiate)
