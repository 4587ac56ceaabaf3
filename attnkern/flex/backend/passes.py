"""From a Problem to Operands and back, for either backend: wide dtypes, statistics, and packed sequences."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkern.flex.backend import mods
from attnkern.flex.backend.blocks import BLOCK, Documents, Ranges, table_size
from attnkern.flex.backend.operands import (
    Attend,
    BackwardOperands,
    Differentiate,
    FlexResult,
    Operands,
    RowShifts,
    per_row,
)
from attnkern.flex.backend.operator import isolated
from attnkern.flex.backend.support import needs_float32
from attnkern.problem import Gradients, Outcome, Problem, Result
from attnkern.semantics import dtypes, stats
from attnkern.semantics.offsets import locate, repaired

# Up to this size, a float32 lse has the row's sum to about 1e-5.
_EXACT_LSE = 128


def forward(attend: Attend, problem: Problem) -> Result:
    """An op always returns both tensors. The lse is left unwritten if nobody asked for it."""
    if needs_float32(problem):
        wide = forward(attend, in_float32(problem))
        return wide._replace(out=dtypes.cast(wide.out, problem.result_dtype))
    if problem.return_stats:
        attend, problem = functools.partial(_with_stats, attend), problem._replace(return_lse=True)
    with isolated(problem.q.device):
        out, lse, row_stats = forward_packed(attend, problem) if problem.is_packed else attend(Operands.of(problem))
    return Result(out, problem.new_lse() if lse is None else lse, row_stats)


def _with_stats(attend: Attend, operands: Operands) -> FlexResult:
    """FlexAttention gives only the lse. That stands for a row's maximum, with a sum of 1, unless it is large.

    Then it is subtracted from the logits, and the lse of what is left corrects it. That finds the maximum exactly, and
    a third pass the sum. Those two visit only the blocks of queries that have such a row.
    """
    batch, heads, seq_q, _ = operands.q.shape
    blocks = table_size(seq_q)

    def run(shifts: Tensor, is_visited: Tensor) -> Any:
        return attend(operands._replace(shifts=RowShifts(per_row(shifts), is_visited)))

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
            gradients = backward_packed(differentiate, problem, outcome)
        else:
            gradients = differentiate(Operands.of(problem), BackwardOperands.of(problem, outcome))
        if problem.mods is not None:
            gradients = gradients._replace(captured=mods.summed(problem.mods, gradients.captured))
        if gradients.sinks is not None and problem.sinks is not None:
            gradients = gradients._replace(sinks=gradients.sinks.to(problem.sinks.dtype))
        return gradients


def in_float32(problem: Problem) -> Problem:
    return problem._replace(
        q=_real(problem.q, problem.q_descale, problem.cu_seqlens_q),
        k=_real(problem.k, problem.k_descale, problem.cu_seqlens_k),
        v=_real(problem.v, problem.v_descale, problem.cu_seqlens_k),
        q_descale=None,
        k_descale=None,
        v_descale=None,
        out_dtype=None,
    )


def _real(tensor: Tensor, descale: Tensor | None, offsets: Tensor | None) -> Tensor:
    tensor = tensor.to(torch.float32, memory_format=torch.contiguous_format)
    if descale is None:
        return tensor
    if offsets is None:
        by_token = descale[:, None]
    else:
        starts, lengths, _ = repaired(offsets, tensor.shape[1])
        sequence, _ = locate(torch.arange(tensor.shape[1], device=tensor.device), starts, starts + lengths)
        by_token = descale[None, sequence]
    # Only fp8 has a descale, so this is a copy.
    tensor.unflatten(2, (descale.shape[1], -1)).mul_(by_token[..., None, None])
    return tensor


def forward_packed(attend: Attend, problem: Problem) -> FlexResult:
    """A masked score is replaced rather than multiplied, so q and k can stay as they are."""
    documents = Documents.of(problem)
    out, lse, stats = attend(Operands.of(problem._replace(v=_finite(problem.v)), documents))
    is_nan = _sees(documents.ranges, _not_finite(problem.v)).repeat_interleave(problem.group, 0) | documents.invalid
    _fill_nan(out, is_nan)
    if stats is not None:
        stats[..., 1].masked_fill_(documents.invalid, math.nan)
    return out, None if lse is None else lse.masked_fill_(documents.invalid, math.nan), stats


def backward_packed(differentiate: Differentiate, problem: Problem, outcome: Outcome) -> Gradients:
    """The gradient of a masked score is replaced too, so v, the output and d_lse can stay as they are."""
    documents = Documents.of(problem)
    ranges, seen_by = documents.ranges, documents.ranges.transposed()
    # A sum of infinity gives its row no weights.
    has_lse = ~outcome.stats[..., 1].isnan()
    if outcome.d_lse is not None:
        outcome = outcome._replace(d_lse=torch.where(has_lse, outcome.d_lse, 0.0))
    if problem.mods is not None and problem.mods.wanted:
        # That of a captured tensor is not replaced. A sequence's own NaN still reaches it, through the output.
        problem = problem._replace(v=_finite(problem.v))
        outcome = outcome._replace(out=outcome.out.masked_fill(documents.invalid[:, None, None], 0.0))
    gradients = differentiate(
        Operands.of(problem._replace(q=_finite(problem.q), k=_finite(problem.k)), documents),
        BackwardOperands.of(
            problem,
            outcome._replace(
                stats=outcome.stats.masked_fill(~has_lse[..., None], math.inf), d_out=_finite(outcome.d_out)
            ),
            seen_by,
        ),
    )
    queries = (_not_finite(problem.q) | _not_finite(outcome.d_out)) & (ranges.start < ranges.stop)
    queries |= ~has_lse[0] | _sees(ranges, _not_finite(problem.k)).repeat_interleave(problem.group, 0)
    keys = _sees(seen_by, queries.unflatten(0, (problem.kv_heads, -1)).any(1))
    keys |= documents.spans.invalid_keys(problem.seq_k)
    _fill_nan(gradients.q, queries)
    _fill_nan(gradients.k, keys)
    _fill_nan(gradients.v, keys)
    if gradients.sinks is not None:
        # Every sequence shares the sinks, so an invalid one adds nothing to them.
        gradients.sinks.masked_fill_((queries & ~documents.invalid).any(1), math.nan)
    return gradients


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0.0, 0.0, 0.0)


def _not_finite(tensor: Tensor) -> Tensor:
    """`[heads, tokens]`: which rows hold NaN or infinity. The norm finds them without a copy."""
    return ~torch.linalg.vector_norm(tensor[0], math.inf, dim=-1).isfinite().T


def _sees(ranges: Ranges, flags: Tensor) -> Tensor:
    """For each head and range, whether any of the `[heads, tokens]` flags within it is set."""
    before = torch.nn.functional.pad(flags, (1, 0)).cumsum(1, dtype=torch.int32)
    return before[:, ranges.stop] > before[:, ranges.start]


def _fill_nan(tensor: Tensor, flags: Tensor) -> None:
    tensor.masked_fill_(flags.T[..., None], math.nan)
