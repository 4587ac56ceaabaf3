"""Both passes when no query sees a key: zeros, and only the sinks in the lse."""

import math

import torch
from torch import Tensor

from attnkern.problem import Problem
from attnkern.reference.backward import TokenGradients
from attnkern.reference.tile import working_dtype


def attend(problem: Problem) -> tuple[Tensor, Tensor]:
    lse = problem.new_lse().fill_(-math.inf)
    if problem.sinks is not None:
        lse.copy_(problem.sinks[:, None])
    return problem.new_out().zero_(), lse


def token_gradients(problem: Problem, d_lse: Tensor | None) -> TokenGradients:
    d_q, d_k, d_v = (gradient.zero_() for gradient in problem.new_gradients()[:3])
    d_sinks = torch.zeros_like(d_q[..., 0], dtype=working_dtype(problem))
    return TokenGradients(d_q, d_k, d_v, d_sinks if d_lse is None else d_sinks.copy_(d_lse.mT))
