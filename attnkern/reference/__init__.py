"""The `torch` variant: plain PyTorch on any device, a bounded tile of scores at a time."""

import torch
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
    if needs_op or problem.mods is not None or _has_fp8(problem):
        return _op(problem)
    if not _has_symbolic_sizes(problem):
        return _forward(problem)
    # As a descale, the scale is a tensor and may change too.
    scale = problem.q.new_ones((), dtype=working_dtype(problem)) * problem.scale
    return _op(problem._replace(scale=1.0, q_descale=scale.expand(problem.batch, problem.kv_heads)))


def _has_symbolic_sizes(problem: Problem) -> bool:
    """The loops over tiles would be traced again for each of their values."""
    if not torch.compiler.is_compiling():
        return False
    # This import loads sympy, which an eager call must not wait for.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    sizes = (problem.batch, problem.seq_q, problem.seq_k, problem.left, problem.right)
    return not all(size is None or has_static_value(size) for size in sizes)


def without_keys(problem: Problem) -> tuple[Tensor, Tensor]:
    if problem.is_cached:
        return _op(problem)
    return _op_without_keys(problem) if problem.needs_gradient or _has_fp8(problem) else empty.attend(problem)


def _has_fp8(problem: Problem) -> bool:
    """Inductor cannot compile it for every device on which PyTorch can convert it."""
    return problem.k.dtype in fp8.DTYPES or problem.result_dtype in fp8.DTYPES


TORCH = Variant("torch", _call, append=as_append_op("torch", append.append))
