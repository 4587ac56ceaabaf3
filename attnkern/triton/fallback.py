"""Runs `hopper`, whose kernels may turn out not to compile.

That shows only at their first launch, which may be in a backward pass or a compiled graph, long after `select()`.
So this is the one fallback below it. It lies inside the op, and so repeats neither an append nor a dropout seed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkern.problem import Gradients, Outcome, Problem
from attnkern.triton import gluon_failure
from attnkern.triton.card import card_of
from attnkern.triton.kernels import KERNELS, Kernel
from attnkern.triton.launch import Results
from attnkern.variant import Unsupported

# It takes whatever `hopper` takes, and is the next in the registry.
_PORTABLE = "triton_tma"


def run_forward(problem: Problem, *, is_named: bool) -> tuple[Tensor, Tensor]:
    return _run(Kernel.run_forward, is_named, problem)


def run_backward(problem: Problem, outcome: Outcome, *, is_named: bool) -> Gradients:
    return _run(Kernel.run_backward, is_named, problem, outcome)


def _run(run: Callable[..., Results], is_named: bool, *arguments: Any) -> Results:
    # A forward pass that was named and has run keeps its backward pass, if that compiles.
    if is_named or gluon_failure.reason is None:
        try:
            return run(KERNELS["hopper"], *arguments)
        except Exception as error:
            if not gluon_failure.is_from_compiling(error):
                raise
            # If this raises too, the fault is with the call or the machine, and Gluon keeps its place.
            _compile_portable(*arguments)
            gluon_failure.record(gluon_failure.described(error))
            if is_named:
                raise Unsupported(f"variant 'hopper' cannot run this problem: {gluon_failure.reason}") from error
    return run(KERNELS[_PORTABLE], *arguments)


def _compile_portable(problem: Problem, outcome: Outcome | None = None) -> None:
    kernel, card = KERNELS[_PORTABLE], card_of(problem.q.device)
    assert kernel.plan_backward is not None
    plan = kernel.plan_forward(problem, card) if outcome is None else kernel.plan_backward(problem, outcome, card)
    with torch.cuda.device_of(problem.q):
        for launch in plan.launches:
            launch.compile()
