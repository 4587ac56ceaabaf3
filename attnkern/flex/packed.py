"""Both passes over packed sequences, with NaN and infinity kept inside the sequence that holds them.

FlexAttention multiplies a masked weight of 0 by the rows of a neighbouring sequence, and 0 times NaN is NaN. So such
values are zeroed on the way in, and the results that they would have spoilt are set to NaN on the way out.
"""

import math

import torch
from torch import Tensor

from attnkern.flex.blocks import Ranges
from attnkern.flex.documents import Documents
from attnkern.flex.operands import Attend, BackwardOperands, Differentiate, FlexResult, Operands
from attnkern.problem import Gradients, Outcome, Problem


def forward(attend: Attend, problem: Problem) -> FlexResult:
    """A masked score is replaced rather than multiplied, so q and k can stay as they are."""
    documents = Documents.of(problem)
    out, lse, stats = attend(Operands.of(problem._replace(v=_finite(problem.v)), documents))
    spoilt = _sees(documents.ranges, _not_finite(problem.v)).repeat_interleave(problem.group, 0) | documents.broken
    _spoil(out, spoilt)
    if stats is not None:
        stats[..., 1].masked_fill_(documents.broken, math.nan)
    return out, None if lse is None else lse.masked_fill_(documents.broken, math.nan), stats


def backward(differentiate: Differentiate, problem: Problem, outcome: Outcome) -> Gradients:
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
        outcome = outcome._replace(out=outcome.out.masked_fill(documents.broken[:, None, None], 0.0))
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
    keys |= documents.spans.broken_keys(problem.seq_k)
    _spoil(gradients.q, queries)
    _spoil(gradients.k, keys)
    _spoil(gradients.v, keys)
    if gradients.sinks is not None:
        # Every sequence shares the sinks, so a broken one adds nothing to them.
        gradients.sinks.masked_fill_((queries & ~documents.broken).any(1), math.nan)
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


def _spoil(tensor: Tensor, flags: Tensor) -> None:
    tensor.masked_fill_(flags.T[..., None], math.nan)
