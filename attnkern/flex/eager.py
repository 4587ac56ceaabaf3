"""Runs FlexAttention unfused: it holds every score in memory."""

import warnings

import torch

from attnkern.flex.attend import attend, isolated
from attnkern.flex.operands import Operands
from attnkern.problem import Problem
from attnkern.variant import Result


# The caller's torch.compile would otherwise fuse it.
@torch.compiler.disable
def forward(problem: Problem) -> Result:
    with isolated(problem.q.device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        return attend(Operands.of(problem))
