"""Carries out a Problem on the variant that is chosen for it."""

import torch
from torch import Tensor

from attnkern import dropout, reference, registry
from attnkern.problem import NewTokens, Problem
from attnkern.variant import Result, Variant


def run(problem: Problem, variant: str | None, new: NewTokens | None = None) -> Tensor | tuple[Tensor, Tensor]:
    # The choice comes first, so that a call that is refused leaves the cache as it was.
    chosen = registry.select(problem, variant)
    if new is not None:
        assert chosen.append is not None
        chosen.append(problem, new)
    if problem.dropout_p:
        problem = problem._replace(dropout_seed=dropout.draw_seed(problem.q.device))
    out, lse = _attend(problem, chosen)
    if problem.is_packed:
        # Unlike indexing, squeeze has a backward pass that copies nothing.
        out, lse = out.squeeze(0), None if lse is None else lse.squeeze(0)
    if not problem.return_lse:
        return out
    assert lse is not None
    return out, lse


def _attend(problem: Problem, chosen: Variant) -> Result:
    if problem.out_dtype is not None and problem.out_dtype.itemsize < 4 and problem.needs_gradient:
        # The backward pass reads the output, and must not get it rounded to a format other than that of q.
        out, lse = _attend(problem._replace(out_dtype=None if problem.q.itemsize >= 4 else torch.float32), chosen)
        return out.to(problem.out_dtype), lse
    return reference.without_keys(problem) if problem.is_empty else chosen.forward(problem)
