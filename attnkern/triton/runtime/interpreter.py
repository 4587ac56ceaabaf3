"""Triton's interpreter has no bfloat16 arithmetic and rounds fp8 wrongly, so it is handed float32 for both."""

from collections.abc import Callable
from typing import Any

import torch

from attnkern.problem import DualResult, Gradients, NewTokens, Outcome, Problem, Result, Tangents
from attnkern.semantics import dtypes
from attnkern.triton._compat import INTERPRETED

_LACKING = (torch.bfloat16, *dtypes.FP8_DTYPES)


def lacks_a_dtype(problem: Problem) -> bool:
    return INTERPRETED and any(dtype in _LACKING for dtype in (problem.q.dtype, problem.k.dtype, problem.result_dtype))


def cannot_quantise(problem: Problem, new: NewTokens) -> bool:
    return INTERPRETED and problem.k.dtype in dtypes.FP8_DTYPES and not new.k.dtype == new.v.dtype == problem.k.dtype


def append(run: Callable[[Problem, NewTokens], None], problem: Problem, new: NewTokens) -> None:
    wide = _widened(problem)._replace(
        k_descale=None if new.k.itemsize == 1 else problem.k_descale,
        v_descale=None if new.v.itemsize == 1 else problem.v_descale,
    )
    run(wide, NewTokens(new.k.float(), new.v.float()))
    for cache, after in ((problem.k, wide.k), (problem.v, wide.v)):
        # The other slots keep their bits, which a cast of infinity or NaN would not.
        written = after.view(torch.int32) != cache.float().view(torch.int32)
        cache.view(torch.uint8)[written] = dtypes.cast(after[written], cache.dtype).view(torch.uint8)


def forward(run: Callable[[Problem], Result], problem: Problem) -> Result:
    wide = run(_widened(problem))
    return wide._replace(out=dtypes.cast(wide.out, problem.result_dtype))


def backward(run: Callable[[Problem, Outcome], Gradients], problem: Problem, outcome: Outcome) -> Gradients:
    wide = outcome._replace(out=outcome.out.float(), d_out=outcome.d_out.float())
    dq, dk, dv, d_sinks, captured = run(_widened(problem), wide)
    return Gradients(dq.bfloat16(), dk.bfloat16(), dv.bfloat16(), d_sinks, captured)


def jvp(run: Callable[[Problem, Tangents], Any], problem: Problem, tangents: Tangents) -> DualResult:
    q, k, v = (None if tangent is None else tangent.float() for tangent in tangents[:3])
    wide = run(_widened(problem), Tangents(q, k, v))
    return wide._replace(out=wide.out.to(problem.result_dtype), t_out=wide.t_out.to(problem.result_dtype))


def _widened(problem: Problem) -> Problem:
    qv = None if problem.qv is None else problem.qv.float()
    q, k, v = problem.q.float(), problem.k.float(), problem.v.float()
    return problem._replace(q=q, k=k, v=v, qv=qv, out_dtype=None, out=None)
