"""One rank's part in the two passes. Its queries stay, and every rank's keys and values come by."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.distributed import block
from attnkern.distributed.ring import GRADIENTS_TAG, Arrival, Ring
from attnkern.distributed.schedule import Block
from attnkern.problem import Gradients, Outcome, Problem
from attnkern.sinks import sink_terms
from attnkern.variant import Variant


class Work(NamedTuple):
    local: Problem  # the rank's own shards, with no window: each block has its own
    steps: tuple[tuple[Block, ...], ...]
    variant: Variant
    ring: Ring


def forward(work: Work) -> tuple[Tensor, Tensor]:
    local, steps, variant, ring = work
    out = local.q.new_zeros((*local.q.shape[:3], local.dim_v), dtype=torch.float32)
    # The sink is the first logit that a row meets.
    lse = local.new_lse().fill_(-math.inf) if local.sinks is None else local.new_lse().copy_(local.sinks[:, None])
    for blocks, held in zip(steps, ring.circulate(local.k, local.v, len(steps)), strict=True):
        for each in blocks:
            so_far = out[:, each.rows], lse[:, :, each.rows]
            _merge_into(*so_far, *block.attend(variant, block.problem_of(each, local, *held)))
    return out.to(local.q.dtype), lse


def _merge_into(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> None:
    """`merge_attention` for two parts, in place and in one pass over the output."""
    weight = (block_lse - lse).sigmoid_().masked_fill_(block_lse == -math.inf, 0)
    out.lerp_(block_out, weight.mT[..., None])
    lse.copy_(torch.logaddexp(lse, block_lse))


def backward(work: Work, outcome: Outcome) -> Gradients:
    """The keys go round again. The sums of their gradients follow one step behind, and then go home."""
    local, steps, variant, ring = work
    d_q = _new_sum(local.q)
    arrival: Arrival | None = None
    for step, held in enumerate(ring.circulate(local.k, local.v, len(steps))):
        shares = [
            (each, block.differentiate(variant, block.problem_of(each, local, *held), outcome, each.rows))
            for each in steps[step]
        ]
        # Only now, so that the sums had all of that work to travel in.
        d_k, d_v = map(_new_sum, held) if arrival is None else arrival()
        while shares:
            each, share = shares.pop()
            d_q[:, each.rows].add_(share.q)
            d_k[:, each.keys].add_(share.k)
            d_v[:, each.keys].add_(share.v)
        arrival = ring.send((d_k, d_v), 1 if step + 1 < len(steps) else -step, GRADIENTS_TAG)
    assert arrival is not None
    d_q, d_sinks = d_q.to(local.q.dtype), _sinks_gradient(local, outcome)
    d_k, d_v = (total.to(local.k.dtype) for total in arrival())
    return Gradients(d_q, d_k, d_v, d_sinks)


def _new_sum(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.float32)


def _sinks_gradient(local: Problem, outcome: Outcome) -> Tensor:
    """From this rank's queries alone."""
    if local.sinks is None:
        return local.q.new_empty(0)
    delta = (outcome.out.float() * outcome.d_out).sum(3).mT
    if outcome.d_lse is not None:
        delta = delta - outcome.d_lse
    return sink_terms(local.sinks, outcome.lse, delta).sum((0, 2)).to(local.sinks.dtype)
