"""The `torch` variant: plain PyTorch on any device, a bounded tile of scores at a time."""

from torch import Tensor

from attnkern import autocast, fp8
from attnkern.ops import as_append_op, as_op
from attnkern.problem import Gradients, Outcome, Problem
from attnkern.reference import append, backward, cached, empty, forward, packed
from attnkern.reference.mods import new_sums
from attnkern.reference.tile import working_dtype
from attnkern.variant import Variant


def _forward(problem: Problem) -> tuple[Tensor, Tensor]:
    if problem.result_dtype in fp8.DTYPES:
        out, lse = _forward(problem._replace(out_dtype=working_dtype(problem)))
        return fp8.cast(out, problem.result_dtype), lse
    attend = cached.attend if problem.is_cached else packed.attend if problem.is_packed else forward.attend
    # Autocast would round the scores to 16 bits.
    with autocast.off(problem.q.device.type):
        return attend(problem)


def _backward(problem: Problem, outcome: Outcome) -> Gradients:
    differentiate = packed.differentiate if problem.is_packed else backward.differentiate
    with autocast.off(problem.q.device.type):
        sums = new_sums(problem.mods)
        return differentiate(problem, outcome.d_out, outcome.d_lse, sums).summed(problem, sums)


_op = as_op("torch", _forward, _backward)
_op_without_keys = as_op("without_keys", empty.attend, empty.differentiate)


def _call(problem: Problem) -> tuple[Tensor, Tensor]:
    """Goes round the op where it can: an op hides its work from tracers, and is compiled anew for each scale."""
    # Packing and caches branch on the lengths, and dropout needs int32 to wrap, which compiled C++ does not promise.
    needs_op = problem.needs_gradient or problem.is_packed or problem.is_cached or problem.dropout_p > 0
    return _op(problem) if needs_op or problem.mods is not None or _has_fp8(problem) else _forward(problem)


def without_keys(problem: Problem) -> tuple[Tensor, Tensor]:
    if problem.is_cached:
        return _op(problem)
    return _op_without_keys(problem) if problem.needs_gradient or _has_fp8(problem) else empty.attend(problem)


def _has_fp8(problem: Problem) -> bool:
    """Inductor cannot compile it for every device on which PyTorch can convert it."""
    return problem.k.dtype in fp8.DTYPES or problem.result_dtype in fp8.DTYPES


TORCH = Variant("torch", _call, append=as_append_op("torch", append.append))
