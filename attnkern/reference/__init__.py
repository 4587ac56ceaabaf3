"""The `torch` variant: plain PyTorch on any device, a bounded tile of scores at a time."""

from collections.abc import Callable

import torch

from attnkern.backend import Backend
from attnkern.problem import Gradients, NewTokens, Outcome, Problem, Result
from attnkern.reference import key_indices, paged_kv, passes, varlen
from attnkern.reference.mods import new_sums
from attnkern.reference.tiles import working_dtype
from attnkern.semantics import dtypes


class ReferenceBackend(Backend):
    """It also runs every empty problem, whichever backend was selected."""

    reads_stats = False

    def forward(self, problem: Problem) -> Result:
        if problem.result_dtype in dtypes.FP8_DTYPES:
            wide = self.forward(problem._replace(out_dtype=working_dtype(problem)))
            return wide._replace(out=dtypes.cast(wide.out, problem.result_dtype))
        attend: Callable[[Problem], Result] = varlen.attend_packed if problem.is_packed else passes.attend_dense
        attend = varlen.attend_cached if problem.is_cached else passes.attend_to_nothing if problem.is_empty else attend
        if problem.key_indices is not None and not problem.is_empty:
            attend = key_indices.attend
        # Autocast would round the scores to 16 bits.
        with dtypes.autocast_off(problem.q.device.type):
            return attend(problem)

    def backward(self, problem: Problem, outcome: Outcome) -> Gradients:
        for check in () if problem.mods is None or problem.mods.opaque is None else problem.mods.opaque.checks:
            check()
        sums = new_sums(problem.mods)
        if problem.is_empty:
            return passes.gradients_without_keys(problem, outcome.d_lse).summed(problem, sums)
        differentiate = varlen.differentiate_packed if problem.is_packed else passes.differentiate_dense
        differentiate = differentiate if problem.key_indices is None else key_indices.differentiate
        with dtypes.autocast_off(problem.q.device.type):
            return differentiate(problem, outcome.d_out, outcome.d_lse, sums).summed(problem, sums)

    def append(self, problem: Problem, new: NewTokens) -> None:
        paged_kv.append(problem, new)

    def needs_op(self, problem: Problem) -> bool:
        """It goes round the op where it can: an op hides its work from tracers, and is compiled anew for each scale."""
        return _cannot_be_traced(problem) or _has_symbolic_sizes(problem)

    def prepared(self, problem: Problem) -> Problem:
        if _cannot_be_traced(problem) or not _has_symbolic_sizes(problem):
            return problem
        # As a descale, the scale is a tensor and may change too.
        scale = problem.q.new_ones((), dtype=working_dtype(problem)) * problem.scale
        return problem._replace(scale=1.0, q_descale=scale.expand(problem.batch, problem.kv_heads))


def _cannot_be_traced(problem: Problem) -> bool:
    # Packing and caches branch on the lengths, and dropout needs int32 to wrap, which compiled C++ does not promise.
    # Inductor cannot compile fp8 for every device on which PyTorch can convert it.
    has_fp8 = problem.k.dtype in dtypes.FP8_DTYPES or problem.result_dtype in dtypes.FP8_DTYPES
    is_plain = not (problem.is_packed or problem.is_cached or problem.dropout_p > 0 or problem.mods is not None)
    return problem.needs_gradient or has_fp8 or problem.key_indices is not None or not is_plain


def _has_symbolic_sizes(problem: Problem) -> bool:
    """The loops over tiles would be traced again for each of their values."""
    if not torch.compiler.is_compiling():
        return False
    # This import loads sympy, which an eager call must not wait for.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    sizes = (problem.batch, problem.seq_q, problem.seq_k, problem.left, problem.right)
    return not all(size is None or has_static_value(size) for size in sizes)
