"""The `torch.library` op that launches a kernel, so that profilers and `torch.compile` see one opaque call."""

import torch
from torch import Tensor

from attnkern.problem import Problem
from attnkern.triton.card import INTERPRETED, card_of
from attnkern.triton.kernels import KERNELS

# Library.impl costs less host time a call than custom_op.
_library = torch.library.Library("attnkern", "FRAGMENT")
_library.define(
    "forward(str variant, Tensor q, Tensor k, Tensor v, Tensor? alibi_slopes, Tensor? sinks,"
    " SymInt? left, SymInt? right, float scale, float? softcap, bool return_lse) -> (Tensor, Tensor)"
)


def forward(variant: str, problem: Problem) -> tuple[Tensor, Tensor]:
    return torch.ops.attnkern.forward.default(variant, *problem)


def _launch(variant: str, problem: Problem) -> tuple[Tensor, Tensor]:
    if INTERPRETED and problem.q.dtype == torch.bfloat16:
        # The interpreter has no bfloat16 arithmetic, and returns garbage without a word.
        out, lse = _launch(variant, problem._replace(q=problem.q.float(), k=problem.k.float(), v=problem.v.float()))
        return out.bfloat16(), lse
    launch = KERNELS[variant].plan(problem, card_of(problem.q.device))
    # Triton launches on the current device, whichever one the tensors are on.
    with torch.cuda.device_of(problem.q):
        launch.run()
    return launch.out.contiguous(), launch.lse


def _describe(problem: Problem) -> tuple[Tensor, Tensor]:
    return problem.new_out(), problem.new_lse()


for _backend in ("CUDA", "CPU"):
    _library.impl("forward", lambda variant, *fields: _launch(variant, Problem(*fields)), _backend)
torch.library.register_fake("attnkern::forward", lambda _, *fields: _describe(Problem(*fields)), lib=_library)
