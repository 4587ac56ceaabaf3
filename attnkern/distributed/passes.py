"""One rank's part in the two passes. Its queries stay, and every rank's keys and values come by."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern import _torch, dispatch
from attnkern.backend import Backend
from attnkern.dispatch.backends import BACKENDS
from attnkern.dispatch.ops import Ops
from attnkern.distributed.schedule import Block, Sharding, steps_of
from attnkern.distributed.transfers import GRADIENTS_TAG, Arrival, Ring, check_agreement
from attnkern.problem import Gradients, Outcome, Problem, Result
from attnkern.semantics import stats


class _Rank(NamedTuple):
    problem: Problem  # the rank's own shards, with the window of the whole sequence
    steps: tuple[tuple[Block, ...], ...]
    backend: Backend
    is_named: bool
    ring: Ring

    @classmethod
    def of(cls, problem: Problem, layout: str, variant: str, is_named: bool, group_name: str) -> "_Rank":
        ring = Ring(_torch.resolve_process_group(group_name), problem.q.device)
        seq_q = 0 if problem.is_empty else problem.seq_q
        sharding = Sharding(ring.size, layout, seq_q, problem.seq_k, problem.left, problem.right)
        return cls(problem, steps_of(sharding, ring.rank), BACKENDS[variant], is_named, ring)

    @property
    def unit(self) -> float:
        return self.backend.score_unit(self.problem)

    def problem_of(self, block: Block, k: Tensor, v: Tensor) -> Problem:
        """It has no sinks: those belong to a row, however many blocks the row has."""
        q, k, v = self.problem.q[:, block.rows], k[:, block.keys], v[:, block.keys]
        own = self.problem._replace(q=q, k=k, v=v, sinks=None, left=block.left, right=block.right)
        return own._replace(return_stats=True, return_max_scores=False)

    def attend(self, problem: Problem) -> Result:
        """The output is in float32."""
        wide = problem._replace(out_dtype=None if problem.q.dtype == torch.float32 else torch.float32)
        return dispatch.attend(wide, self.backend, is_named=self.is_named)

    def differentiate(self, problem: Problem, whole: Outcome, rows: slice) -> Gradients:
        """What a block adds to the gradients. `whole` is the outcome of the rank's queries over all the keys.

        A kernel takes its weights from the statistics, and reads the output only for `d_out · out`. Given those
        and the output over all the keys, it therefore computes its block's terms of the whole gradient.
        """
        d_lse = None if whole.d_lse is None else whole.d_lse[:, :, rows].contiguous()
        out, row_stats = whole.out[:, rows].contiguous(), whole.stats[:, :, rows].contiguous()
        outcome = Outcome(out, row_stats, whole.d_out[:, rows], d_lse)
        if self.backend.name == "torch":
            problem = problem._replace(q=problem.q.float(), k=problem.k.float(), v=problem.v.float())
            outcome = _through_the_merge(self.attend(problem), outcome)
        return dispatch.ops_of(self.backend, is_named=self.is_named).backward(problem, outcome)


def _through_the_merge(block: Result, whole: Outcome) -> Outcome:
    """The block's own outcome, by the chain rule. `torch` needs it, since it computes the block's softmax afresh."""
    assert block.stats is not None
    (block_max, block_sum), (row_max, row_sum) = block.stats.unbind(3), whole.stats.unbind(3)
    weight, d_out = (block_max - row_max).exp() * block_sum / row_sum, whole.d_out.float()
    d_lse = (d_out * (block.out - whole.out)).sum(3).mT
    if whole.d_lse is not None:
        d_lse = d_lse + whole.d_lse
    return Outcome(block.out, block.stats, d_out * weight.mT[..., None], (d_lse * weight).contiguous())


def _forward(local: Problem, layout: str, *extra: Any) -> Result:
    rank = _Rank.of(local, layout, *extra)
    disagree = check_agreement(rank.ring, _shared_by_ranks(local, layout))
    out = local.q.new_zeros((*local.q.shape[:3], local.dim_v), dtype=torch.float32)
    merged = local.new_stats().zero_()
    merged[..., 0] = -math.inf
    for blocks, held in zip(rank.steps, rank.ring.circulate(local.k, local.v, len(rank.steps)), strict=True):
        for block in blocks:
            _merge_into(
                out[:, block.rows], merged[:, :, block.rows], rank.attend(rank.problem_of(block, *held)), rank.unit
            )
    if disagree is not None:
        out.masked_fill_(disagree, math.nan)
        merged[..., 1].masked_fill_(disagree, math.nan)
    row_max, of_keys = merged.unbind(3)
    lse = row_max * rank.unit + of_keys.log()
    max_scores = (row_max * rank.unit).masked_fill_(of_keys.isnan(), math.nan) if local.return_max_scores else None
    if local.sinks is not None:
        merged, lse = stats.with_sinks(merged, local.sinks, rank.unit), lse.logaddexp(local.sinks.float()[:, None])
        out *= (of_keys / merged[..., 1]).masked_fill_(of_keys == 0, 0).mT[..., None]
    return Result(out.to(local.q.dtype), lse, merged if local.return_stats else None, max_scores)


def _shared_by_ranks(problem: Problem, layout: str) -> dict[str, Any]:
    return {
        **{f"the shape of {name}": getattr(problem, name).shape for name in "qkv"},
        "the dtype of q": str(problem.q.dtype),
        "the window, which ends at 0 if causal,": (problem.left, problem.right),
        "scale": problem.scale,
        "softcap": problem.softcap,
        "layout": layout,
    }


def _merge_into(out: Tensor, merged: Tensor, block: Result, unit: float) -> None:
    """A step of the online softmax, in place and in one pass over the output. Each row of a block sees a key."""
    assert block.stats is not None
    (row_max, row_sum), (block_max, block_sum) = merged.unbind(3), block.stats.unbind(3)
    new_max = torch.maximum(row_max, block_max)
    added = (block_max - new_max).mul_(unit).exp_().mul_(block_sum)
    row_sum.mul_((row_max - new_max).mul_(unit).exp_()).add_(added)
    row_max.copy_(new_max)
    out.lerp_(block.out, added.div_(row_sum).mT[..., None])


def _backward(local: Problem, outcome: Outcome, *extra: Any) -> Gradients:
    """The keys go round again. The sums of their gradients follow one step behind, and then go home."""
    rank = _Rank.of(local, *extra)
    steps, ring = rank.steps, rank.ring
    d_q = _new_sum(local.q)
    arrival: Arrival | None = None
    for step, held in enumerate(ring.circulate(local.k, local.v, len(steps))):
        shares = [
            (block, rank.differentiate(rank.problem_of(block, *held), outcome, block.rows)) for block in steps[step]
        ]
        # Only now, so that the sums had all of that work to travel in.
        d_k, d_v = map(_new_sum, held) if arrival is None else arrival()
        while shares:
            block, share = shares.pop()
            d_q[:, block.rows].add_(share.q)
            d_k[:, block.keys].add_(share.k)
            d_v[:, block.keys].add_(share.v)
        arrival = ring.send((d_k, d_v), 1 if step + 1 < len(steps) else -step, GRADIENTS_TAG)
    assert arrival is not None
    d_q, d_sinks = d_q.to(local.q.dtype), _sinks_gradient(local, outcome, rank.unit)
    d_k, d_v = (total.to(local.k.dtype) for total in arrival())
    return Gradients(d_q, d_k, d_v, d_sinks)


def _new_sum(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.float32)


def _sinks_gradient(local: Problem, outcome: Outcome, unit: float) -> Tensor | None:
    """From this rank's queries alone."""
    if local.sinks is None:
        return None
    delta = (outcome.out.float() * outcome.d_out).sum(3).mT
    if outcome.d_lse is not None:
        delta = delta - outcome.d_lse
    return stats.sink_terms(local.sinks, outcome.stats, unit, delta).sum((0, 2)).to(local.sinks.dtype)


# A tracer sees neither the transfers nor the work that differs by rank. The tag keeps the ops out of Inductor's CUDA
# graphs, which would not repeat what they do on the host.
_EXTRA = {"layout": str, "variant": str, "is_named": bool, "group_name": str}
OPS = Ops("ring", _forward, _backward, takes_mods=False, extra=_EXTRA, tags=(torch.Tag.cudagraph_unsafe,))
