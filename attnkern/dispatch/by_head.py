"""Links a call of `[batch, heads, seq, dim]` tensors, as SDPA takes them, to autograd with one node.

Otherwise Q, K, V and the output are each transposed by a node of their own, and those take more host time than the
launches. Here the transpositions lie inside the two passes, whose replays leave them out.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from attnkern import _torch, replay
from attnkern.dispatch import backends, call_log, ops_of, run, transforms
from attnkern.dispatch.ops import Ops, detached, others_of, problem_with
from attnkern.problem import Call, Gradients, Outcome, Problem

_Backward = Callable[[Problem, Outcome], Gradients]


def takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Plain tensors that need gradients. Replays have no say, since a checkpoint must save the same twice."""
    if _torch.is_traced() or torch.jit.is_tracing() or _torch.is_under_transform() or not torch.is_grad_enabled():  # type: ignore[attr-defined]
        return False
    tensors = query, key, value
    are_plain = all(type(tensor) is Tensor and not _torch.is_mapped(tensor) for tensor in tensors)
    return are_plain and any(tensor.requires_grad for tensor in tensors)


def attend(call: Call, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The output by head. The call's only tensors are these three, transposed, and it has no dropout."""
    problem = call.problem
    if problem.has_tangent or not (backend := backends.select(problem, None)).is_replayable:
        return cast(Tensor, run(call, None)).transpose(1, 2)
    if call_log.open_logs:
        call_log.add(call)
    ops, problem = ops_of(backend, is_named=False), problem._replace(return_stats=True)
    out, _, stats, _ = ops.forward(detached(problem))
    # Autograd would treat a view as one of a tensor that it does not know.
    done = out.transpose(1, 2).detach(), stats, ops, others_of(problem)
    return replay.as_one_step(_apply, done, query, key, value)


class _AttentionByHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, done: tuple[Any, ...], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        out, stats, ctx.ops, ctx.others = done
        ctx.save_for_backward(query, key, value, out, stats)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or _torch.has_dual_level():
            backward = functools.partial(_backward, functools.partial(transforms.differentiate, ctx.ops.backward))
        else:
            backward = _replayed_backward(ctx.ops)
        return None, *backward(d_out, *ctx.saved_tensors, *ctx.others)


_apply = _torch.bare_apply(_AttentionByHead)


def _backward(backward: _Backward, *arguments: Any) -> tuple[Tensor, ...]:
    d_out, q, k, v, out = (tensor.transpose(1, 2) for tensor in arguments[:5])
    stats, *others = arguments[5:]
    # A hook on saved tensors, such as offloading, may return them in another layout.
    gradients = backward(problem_with((q, k, v), others), Outcome(out.contiguous(), stats.contiguous(), d_out, None))
    return tuple(gradient.transpose(1, 2) for gradient in (gradients.q, gradients.k, gradients.v))


@functools.cache
def _replayed_backward(ops: Ops) -> Any:
    def backward(*arguments: Any) -> tuple[Tensor, ...]:
        return _backward(ops.backward, *arguments)

    return replay.replayed(backward, in_place_of=backward)
