"""Triton's interpreter has no bfloat16 arithmetic and rounds fp8 wrongly, so it is handed float32 for both."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnkern import fp8
from attnkern.problem import Gradients, Outcome, Problem
from attnkern.triton.card import INTERPRETED

_LACKING = (torch.bfloat16, *fp8.DTYPES)


def lacks_a_dtype(problem: Problem) -> bool:
    return INTERPRETED and any(dtype in _LACKING for dtype in (problem.q.dtype, problem.k.dtype, problem.result_dtype))


def forward(run: Callable[[Problem], tuple[Tensor, Tensor]], problem: Problem) -> tuple[Tensor, Tensor]:
    out, lse = run(_widened(problem))
    return fp8.cast(out, problem.result_dtype), lse


def backward(run: Callable[[Problem, Outcome], Gradients], problem: Problem, outcome: Outcome) -> Gradients:
    dq, dk, dv, d_sinks = run(_widened(problem), outcome._replace(out=outcome.out.float(), d_out=outcome.d_out.float()))
    d_sinks = d_sinks.bfloat16() if problem.sinks is None else d_sinks
    return Gradients(dq.bfloat16(), dk.bfloat16(), dv.bfloat16(), d_sinks)


def _widened(problem: Problem) -> Problem:
    return problem._replace(q=problem.q.float(), k=problem.k.float(), v=problem.v.float(), out_dtype=None)
