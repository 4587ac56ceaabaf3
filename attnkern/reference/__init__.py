"""The `torch` variant: plain PyTorch on any device, a bounded tile of scores at a time."""

from collections.abc import Iterator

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


_op = as_op("torch", _forward, _backward)
_op_without_keys = as_op("without_keys", empty.attend, empty.differentiate)


def _call(problem: Problem) -> tuple[Tensor, Tensor]:
    """Goes round the op where it can: an op hides its work from tracers, and is compiled anew for each scale."""
    # Packing branches on the offsets, and dropout needs int32 to wrap, which compiled C++ does not promise.
    needs_op = problem.needs_gradient or problem.is_packed or problem.dropout_p > 0
    return _op(problem) if needs_op else _forward(problem)


def without_keys(problem: Problem) -> tuple[Tensor, Tensor]:
    return _op_without_keys(problem) if problem.needs_gradient else empty.attend(problem)


def _objections(problem: Problem) -> Iterator[str]:
    if problem.is_cached or problem.k.itemsize == 1 or problem.out_dtype is not None:
        yield "it has no caches, fp8 or out_dtype"


TORCH = Variant("torch", _call, _objections)
