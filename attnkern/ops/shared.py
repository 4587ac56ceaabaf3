"""What the ops with and without mods have in common: schemas, registration, and what autograd saves."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnkern.problem import Gradients, Outcome, Problem
from attnkern.replay import replayed
from attnkern.variant import Unsupported

Forward = Callable[[Problem], tuple[Tensor, Tensor]]
Backward = Callable[[Problem, Outcome], Gradients]

# The fields of a Problem but for its mods, and those of an Outcome, in their order.
PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor? alibi_slopes, Tensor? sinks,"
    " SymInt? left, SymInt? right, float scale, float? softcap, bool return_lse,"
    " bool deterministic=False, float dropout_p=0.0, Tensor? dropout_seed=None,"
    " Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, SymInt max_seqlen_q=0, SymInt max_seqlen_k=0,"
    " Tensor? q_descale=None, Tensor? k_descale=None, Tensor? v_descale=None, ScalarType? out_dtype=None,"
    " Tensor? cache_seqlens=None, Tensor? page_table=None, SymInt seq_new=0, int? num_splits=None,"
    " Tensor? cache_leftpad=None, Tensor? qv=None"
)
OUTCOME = "Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse"
_TENSOR_FIELDS = ("q", "k", "v", "alibi_slopes", "sinks", "dropout_seed", "cu_seqlens_q", "cu_seqlens_k")
# Library.impl costs less host time a call than custom_op.
library = torch.library.Library("attnkern", "FRAGMENT")


def register(schema: str, run: Callable[..., Any], describe: Callable[..., Any], tags: Sequence[torch.Tag] = ()) -> Any:
    name = library.define(schema, tags=tuple(tags))
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnkern::{name}", describe, lib=library)
    return getattr(torch.ops.attnkern, name).default


def register_with_shortcut(
    schema: str, run: Callable[..., Any], describe: Callable[..., Any], *, replays: bool
) -> tuple[Any, Callable[..., Any]]:
    """The op, and what to call where no link for autograd is needed. If it `replays`, that may skip the dispatcher."""
    op = register(schema, replayed(run) if replays else run, describe)
    return op, replayed(run, in_place_of=op) if replays else op


def is_traced() -> bool:
    """A graph must hold the op. `torch.jit.trace` would hold an autograd Function, and call it with stale arguments."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def backward_needs_its_op() -> bool:
    """With `create_graph`, the op's link is what refuses a second derivative."""
    return torch.compiler.is_compiling() or torch.is_grad_enabled()


def for_backward(problem: Problem) -> Problem:
    """PyTorch's switch is read as the pass runs, as its own kernels read it, so no traced graph holds its value."""
    return problem._replace(deterministic=True) if torch.are_deterministic_algorithms_enabled() else problem


def describe(problem: Problem) -> tuple[Tensor, Tensor]:
    return problem.new_out(), problem.new_lse()


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor], more: Sequence[Any] = ()) -> None:
    fields = Problem(*inputs)._asdict()
    ctx.save_for_backward(*output, *(fields.pop(name) for name in _TENSOR_FIELDS), *more)
    ctx.numbers = fields
    # Few losses use the lse, and its zeros would cost a launch.
    ctx.set_materialize_grads(False)


def restore(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Problem, Outcome, list[Any]]:
    """Also returns the `more` that was saved."""
    out, lse, *tensors = ctx.saved_tensors
    problem = Problem(**dict(zip(_TENSOR_FIELDS, tensors, strict=False)), **ctx.numbers)
    if problem.out_dtype is not None:
        out, d_out = out.to(problem.q.dtype), None if d_out is None else d_out.to(problem.q.dtype)
        problem = problem._replace(out_dtype=None)
    d_out = out.new_zeros(()).expand_as(out) if d_out is None else d_out
    d_lse = None if d_lse is None else d_lse.contiguous()
    # A hook on saved tensors, such as offloading, may return them in another layout.
    return problem, Outcome(out.contiguous(), lse.contiguous(), d_out, d_lse), tensors[len(_TENSOR_FIELDS) :]


def by_field(gradients: Gradients, is_wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    # The dispatcher drops the last arguments where they have their default values.
    return tuple(
        getattr(gradients, name) if wanted else None for name, wanted in zip(Problem._fields, is_wanted, strict=False)
    )


def refuse_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise Unsupported("attention has no second derivative: its gradients cannot be differentiated again")
