"""The `torch` variant: plain PyTorch on any device, a bounded tile of scores at a time."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attnkern import autocast
from attnkern.problem import Problem
from attnkern.variant import Result, Variant

_TILE_ROWS = 256
_TILE_KEYS = 1024
# Elements in one temporary. A CPU wants them in its cache; an accelerator wants few launches.
_CPU_BUDGET = 1 << 20
_DEVICE_BUDGET = 1 << 24


def without_keys(problem: Problem) -> Result:
    """The result when no query sees a key: zeros, and only the sinks in the lse."""
    lse = problem.new_lse().fill_(-math.inf)
    if problem.sinks is not None:
        lse.copy_(problem.sinks[:, None])
    return problem.new_out().zero_(), lse


def forward(problem: Problem) -> Result:
    out, lse = problem.new_out(), problem.new_lse()
    # Autocast would round the scores to 16 bits.
    with autocast.off(problem.q.device.type):
        for batches, heads, part in _parts(problem):
            for rows in _spans(0, problem.seq_q, _TILE_ROWS):
                out[batches, rows, heads], lse[batches, heads, rows] = _attend(part, rows)
    return out, lse


def _spans(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def _parts(problem: Problem) -> Iterator[tuple[slice, slice, Problem]]:
    """Cuts the batch and the heads into Problems whose tiles fit the budget."""
    budget = _CPU_BUDGET if problem.q.is_cpu else _DEVICE_BUDGET
    rows, keys = problem.group * min(problem.seq_q, _TILE_ROWS), min(problem.seq_k, _TILE_KEYS)
    fitting = max(1, budget // max(rows * keys, max(rows, keys) * max(problem.dim, problem.dim_v)))
    batch_spans = _spans(0, problem.batch, max(1, fitting // problem.kv_heads))
    slopes, sinks = problem.alibi_slopes, problem.sinks
    for batches, kv_heads in itertools.product(batch_spans, _spans(0, problem.kv_heads, fitting)):
        heads = slice(kv_heads.start * problem.group, kv_heads.stop * problem.group)
        part = problem._replace(
            q=problem.q[batches, :, heads],
            k=problem.k[batches, :, kv_heads],
            v=problem.v[batches, :, kv_heads],
            alibi_slopes=None if slopes is None else slopes[batches, heads],
            sinks=None if sinks is None else sinks[heads],
        )
        yield batches, heads, part


def _attend(problem: Problem, rows: slice) -> tuple[Tensor, Tensor]:
    """Output and lse of some queries, by an online softmax over the keys that they can see."""
    dtype = torch.promote_types(problem.q.dtype, torch.float32)
    q = problem.q[:, rows].transpose(1, 2).to(dtype).contiguous()
    shift = problem.seq_k - problem.seq_q
    positions = slice(rows.start + shift, rows.stop + shift)
    first_key = 0 if problem.left is None else max(0, positions.start - problem.left)
    end_key = problem.seq_k if problem.right is None else min(problem.seq_k, positions.stop + problem.right)

    # The sink is the first logit that every row meets. With none, its weight vanishes at the first key.
    top = q.new_full((*q.shape[:3], 1), -math.inf)
    if problem.sinks is not None:
        top.copy_(problem.sinks[:, None, None]).clamp_(max=torch.finfo(dtype).max)
    total = torch.ones_like(top)
    out = q.new_zeros((*q.shape[:3], problem.dim_v))
    for keys in _spans(first_key, end_key, _TILE_KEYS):
        scores = _grouped_matmul(q, problem.k[:, keys].permute(0, 2, 3, 1).to(dtype))
        _adjust(scores, problem, positions, keys)
        old_top, top = top, torch.maximum(top, scores.amax(3, keepdim=True))
        finite_top = top.masked_fill(top == -math.inf, 0)
        weights, decay = scores.sub_(finite_top).exp_(), (old_top - finite_top).exp_()
        total.mul_(decay).add_(weights.sum(3, keepdim=True))
        out.mul_(decay).add_(_grouped_matmul(weights, problem.v[:, keys].transpose(1, 2).to(dtype)))
    lse = (top + total.log()).squeeze(3)
    if problem.sinks is not None:
        lse = torch.maximum(lse, problem.sinks[:, None])  # an infinite sink was clamped above
    return out.div_(total.masked_fill(total == 0, 1)).transpose(1, 2), lse


def _grouped_matmul(per_head: Tensor, per_kv_head: Tensor) -> Tensor:
    """Stacks the rows of a group's heads, so that K and V are never repeated."""
    batch, heads, rows, inner = per_head.shape
    return (per_head.view(batch, per_kv_head.shape[1], -1, inner) @ per_kv_head).view(batch, heads, rows, -1)


def _adjust(scores: Tensor, problem: Problem, positions: slice, keys: slice) -> None:
    """Scale, cap, ALiBi and mask, in place."""
    scores.mul_(problem.scale)
    if problem.softcap is not None:
        scores.div_(problem.softcap).tanh_().mul_(problem.softcap)
    if problem.alibi_slopes is None and problem.left is None and problem.right is None:
        return
    key_index = torch.arange(keys.start, keys.stop, device=scores.device)
    ahead = key_index - torch.arange(positions.start, positions.stop, device=scores.device)[:, None]
    if problem.alibi_slopes is not None:
        scores.addcmul_(problem.alibi_slopes[:, :, None, None].to(scores.dtype), ahead.abs().to(scores.dtype), value=-1)
    if problem.left is not None and keys.start < positions.stop - 1 - problem.left:
        scores.masked_fill_(ahead < -problem.left, -math.inf)
    if problem.right is not None and keys.stop - 1 > positions.start + problem.right:
        scores.masked_fill_(ahead > problem.right, -math.inf)


TORCH = Variant("torch", forward)
