"""Both passes of one block of the schedule, on one variant."""

import torch
from torch import Tensor

from attnkern import reference
from attnkern.distributed.schedule import Block
from attnkern.problem import Gradients, Outcome, Problem
from attnkern.variant import Variant

# The fields of a Problem that a backward op needs, or that a ring sets.
_OP_FIELDS = ("q", "k", "v", "alibi_slopes", "sinks", "left", "right", "scale", "softcap", "return_lse")


def problem_of(block: Block, local: Problem, k: Tensor, v: Tensor) -> Problem:
    """It has no sinks: those belong to a row, however many blocks the row has."""
    q, k, v = local.q[:, block.rows], k[:, block.keys], v[:, block.keys]
    return local._replace(q=q, k=k, v=v, sinks=None, left=block.left, right=block.right)


def attend(variant: Variant, problem: Problem) -> tuple[Tensor, Tensor]:
    """The output in float32, and the lse."""
    out, lse = variant.forward(problem._replace(out_dtype=None if problem.q.dtype == torch.float32 else torch.float32))
    assert lse is not None
    return out, lse


def differentiate(variant: Variant, problem: Problem, whole: Outcome, rows: slice) -> Gradients:
    """What this block adds to the gradients. `whole` is the outcome of the rank's queries over all the keys.

    A kernel takes a weight to be `exp(score - lse)`, and reads the output only for `d_out · out`. Given the lse and
    the output over all the keys, it therefore computes its block's terms of the whole gradient.
    """
    d_lse = None if whole.d_lse is None else whole.d_lse[:, :, rows].contiguous()
    outcome = Outcome(whole.out[:, rows].contiguous(), whole.lse[:, :, rows].contiguous(), whole.d_out[:, rows], d_lse)
    if variant is reference.TORCH:
        problem = problem._replace(q=problem.q.float(), k=problem.k.float(), v=problem.v.float())
        outcome = _through_the_merge(*attend(variant, problem), outcome)
    op = getattr(torch.ops.attnkern, f"{variant.name}_backward")
    fields = {name: getattr(problem, name) for name in _OP_FIELDS}
    return Gradients(*op(*outcome, **fields, deterministic=problem.deterministic))


def _through_the_merge(out: Tensor, lse: Tensor, whole: Outcome) -> Outcome:
    """The block's own outcome, by the chain rule. `torch` needs it, since it computes the block's softmax afresh."""
    weight, d_out = (lse - whole.lse).exp(), whole.d_out.float()
    d_lse = (d_out * (out - whole.out)).sum(3).mT
    if whole.d_lse is not None:
        d_lse = d_lse + whole.d_lse
    return Outcome(out, lse, d_out * weight.mT[..., None], (d_lse * weight).contiguous())
