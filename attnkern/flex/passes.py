"""From a Problem to Operands and back, for either variant."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkern import fp8, stats
from attnkern.flex import mods, packed, widening
from attnkern.flex.attend import isolated
from attnkern.flex.blocks import BLOCK, table_size
from attnkern.flex.operands import Attend, BackwardOperands, Differentiate, FlexResult, Levels, Operands, per_row
from attnkern.problem import Gradients, Outcome, Problem, Result

# Up to this size, a float32 lse has the row's sum to about 1e-5.
_EXACT_LSE = 128


def forward(attend: Attend, problem: Problem) -> Result:
    """An op always returns both tensors. The lse is left unwritten if nobody asked for it."""
    if widening.is_needed(problem):
        wide = forward(attend, widening.in_float32(problem))
        return wide._replace(out=fp8.cast(wide.out, problem.result_dtype))
    if problem.return_stats:
        attend, problem = functools.partial(_with_stats, attend), problem._replace(return_lse=True)
    with isolated(problem.q.device):
        out, lse, row_stats = packed.forward(attend, problem) if problem.is_packed else attend(Operands.of(problem))
    return Result(out, problem.new_lse() if lse is None else lse, row_stats)


def _with_stats(attend: Attend, operands: Operands) -> FlexResult:
    """FlexAttention gives only the lse. That stands for a row's maximum, with a sum of 1, unless it is large.

    Then it is subtracted from the logits, and the lse of what is left corrects it. That finds the maximum exactly, and
    a third pass the sum. Those two visit only the blocks of queries that have such a row.
    """
    batch, heads, seq_q, _ = operands.q.shape
    blocks = table_size(seq_q)

    def run(levels: Tensor, is_visited: Tensor) -> Any:
        return attend(operands._replace(levels=Levels(per_row(levels), is_visited)))

    zeros = operands.q.new_zeros((batch, heads, seq_q), dtype=torch.float32)
    out, lse, row_max = run(zeros, zeros.new_ones(blocks, dtype=torch.bool))
    is_large = row_max.isfinite() & (row_max.abs() > _EXACT_LSE)
    is_visited = pad(is_large.any((0, 1)), (0, blocks * BLOCK - seq_q)).view(blocks, BLOCK).any(1)
    row_max = torch.where(is_large, row_max + run(row_max, is_visited)[2], row_max)
    # 1 where the lse is finite, 0 for -inf, and otherwise NaN.
    usual_sum = torch.where(row_max == -math.inf, 0.0, row_max - row_max + 1)
    row_sum = torch.where(is_large, run(row_max, is_visited)[2].exp(), usual_sum)
    return out, lse, stats.with_sinks(torch.stack((row_max, row_sum), -1), operands.sinks, 1.0)


def backward(differentiate: Differentiate, problem: Problem, outcome: Outcome) -> Gradients:
    with isolated(problem.q.device):
        if stats.may_have_empty_rows(problem):
            q, d_out = stats.zero_empty_rows(problem.q, outcome.d_out, outcome.stats)
            problem, outcome = problem._replace(q=q), outcome._replace(d_out=d_out)
        if problem.is_packed:
            gradients = packed.backward(differentiate, problem, outcome)
        else:
            gradients = differentiate(Operands.of(problem), BackwardOperands.of(problem, outcome))
        if problem.mods is not None:
            gradients = gradients._replace(captured=mods.summed(problem.mods, gradients.captured))
        if gradients.sinks is not None and problem.sinks is not None:
            gradients = gradients._replace(sinks=gradients.sinks.to(problem.sinks.dtype))
        return gradients
