"""The two passes as `torch.library` ops. A tracer sees neither their transfers nor the work that differs by rank."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group  # type: ignore[attr-defined]

from attnkern import registry
from attnkern.distributed import passes
from attnkern.distributed.agreement import check_agreement
from attnkern.distributed.ring import Ring
from attnkern.distributed.schedule import Sharding, steps_of
from attnkern.ops.shared import OUTCOME, describe, library, refuse_second_derivative, register
from attnkern.problem import Outcome, Problem

_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, SymInt? left, SymInt? right, float scale, float? softcap,"
    " bool deterministic, str layout, str variant, str group_name"
)


class Call(NamedTuple):
    """The checked arguments of `ring_attention`, in the order of the schema."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    left: int | None  # the window in the whole sequence; None is open
    right: int | None
    scale: float
    softcap: float | None
    deterministic: bool
    layout: str
    variant: str
    group_name: Any  # a string, whose type depends on the release of PyTorch

    def local(self) -> Problem:
        q, k, v, sinks = self[:4]
        return Problem(q, k, v, None, sinks, None, None, self.scale, self.softcap, True, self.deterministic)

    def work(self) -> passes.Work:
        local, ring = self.local(), Ring(_resolve_process_group(self.group_name), self.q.device)
        seq_q = 0 if local.is_empty else local.seq_q
        sharding = Sharding(ring.size, self.layout, seq_q, local.seq_k, self.left, self.right)
        return passes.Work(local, steps_of(sharding, ring.rank), registry.named(self.variant), ring)

    def shared_by_ranks(self) -> dict[str, Any]:
        return {
            **{f"the shape of {name}": getattr(self, name).shape for name in "qkv"},
            "the dtype of q": str(self.q.dtype),
            "the window, which ends at 0 if causal,": (self.left, self.right),
            **{name: getattr(self, name) for name in ("scale", "softcap", "layout")},
        }


def _forward(*fields: Any) -> tuple[Tensor, Tensor]:
    call = Call(*fields)
    work = call.work()
    check_agreement(work.ring, call.shared_by_ranks())
    return passes.forward(work)


def _backward(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, *fields: Any) -> tuple[Tensor, ...]:
    return passes.backward(Call(*fields).work(), Outcome(out, lse, d_out, d_lse))[:4]


# The tag keeps an op out of Inductor's CUDA graphs, which would not repeat what it does on the host.
_register = partial(register, tags=(torch.Tag.cudagraph_unsafe,))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.options = inputs[4:]
    ctx.set_materialize_grads(False)


def _derivative(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *inputs = ctx.saved_tensors
    d_out = out.new_zeros(()).expand_as(out) if d_out is None else d_out
    # Every rank computes all of them, whichever it wants itself: the others count on its share.
    gradients = _backward_op(out, lse, d_out, d_lse, *inputs, *ctx.options)
    return tuple(gradients[index] if wanted else None for index, wanted in enumerate(ctx.needs_input_grad))


forward_op = _register(
    f"ring_forward({_CALL}) -> (Tensor, Tensor)", _forward, lambda *fields: describe(Call(*fields).local())
)
_backward_op = _register(
    f"ring_backward({OUTCOME}, {_CALL}) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    lambda out, lse, d_out, d_lse, *fields: Call(*fields).local().new_gradients()[:4],
)
torch.library.register_autograd(forward_op, _derivative, setup_context=_save, lib=library)
torch.library.register_autograd(_backward_op, refuse_second_derivative, lib=library)
