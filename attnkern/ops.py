"""Wraps a variant's two passes in `torch.library` ops, which tracers see as opaque calls and autograd links."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnkern.problem import Gradients, NewTokens, Outcome, Problem
from attnkern.variant import Unsupported

Forward = Callable[[Problem], tuple[Tensor, Tensor]]
Backward = Callable[[Problem, Outcome], Gradients]
Append = Callable[[Problem, NewTokens], None]

# The fields of a Problem but for its mods, and those of an Outcome, in their order.
_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor? alibi_slopes, Tensor? sinks,"
    " SymInt? left, SymInt? right, float scale, float? softcap, bool return_lse,"
    " bool deterministic=False, float dropout_p=0.0, Tensor? dropout_seed=None,"
    " Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, SymInt max_seqlen_q=0, SymInt max_seqlen_k=0,"
    " Tensor? q_descale=None, Tensor? k_descale=None, Tensor? v_descale=None, ScalarType? out_dtype=None,"
    " Tensor? cache_seqlens=None, Tensor? page_table=None, SymInt seq_new=0, int? num_splits=None"
)
_OUTCOME = "Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse"
_TENSOR_FIELDS = ("q", "k", "v", "alibi_slopes", "sinks", "dropout_seed", "cu_seqlens_q", "cu_seqlens_k")
# Library.impl costs less host time a call than custom_op.
_library = torch.library.Library("attnkern", "FRAGMENT")


def as_op(variant: str, forward: Forward, backward: Backward) -> Forward:
    """Registers `torch.ops.attnkern.<variant>_forward` and `_backward`, and returns a function that calls the first."""
    op = _register(
        f"{variant}_forward({_PROBLEM}) -> (Tensor, Tensor)",
        lambda *fields: forward(Problem(*fields)),
        lambda *fields: _describe(Problem(*fields)),
    )
    backward_op = _register(
        f"{variant}_backward({_OUTCOME}, {_PROBLEM}) -> (Tensor, Tensor, Tensor, Tensor)",
        lambda out, lse, d_out, d_lse, *fields: backward(_for_backward(fields), Outcome(out, lse, d_out, d_lse))[:4],
        lambda out, lse, d_out, d_lse, *fields: Problem(*fields).new_gradients()[:4],
    )
    derivative = _derivative(backward_op)
    torch.library.register_autograd(op, derivative, setup_context=_save, lib=_library)
    torch.library.register_autograd(backward_op, _refuse_second_derivative, lib=_library)

    class Attention(torch.autograd.Function):
        """The same link for eager calls. The registered one takes time with the square of an op's arguments."""

        @staticmethod
        def forward(ctx: Any, *fields: Any) -> tuple[Tensor, Tensor]:
            results = op(*fields)
            _save(ctx, fields, results)
            return results

        backward = staticmethod(derivative)

    def call(problem: Problem) -> tuple[Tensor, Tensor]:
        return (Attention.apply if problem.needs_gradient and not torch.compiler.is_compiling() else op)(*problem[:-1])

    return call


def as_append_op(name: str, append: Append) -> Append:
    """Registers `torch.ops.attnkern.<name>_append`, which tells tracers that it writes to the cache."""
    written = _PROBLEM.replace("Tensor k, Tensor v", "Tensor(a!) k, Tensor(b!) v")

    def run(k_new: Tensor, v_new: Tensor, *fields: Any) -> None:
        problem = Problem(*fields)
        append(problem, NewTokens(k_new, v_new))
        # Autograd cannot see a kernel's writes, and may have saved the cache for some other gradient.
        torch.autograd.graph.increment_version((problem.k, problem.v))

    op = _register(
        f"{name}_append(Tensor k_new, Tensor v_new, {written}) -> ()",
        run,
        lambda k_new, v_new, q, k, v, *rest: _pin_offsets(k, v),
    )
    return lambda problem, new: op(*new, *problem[:-1])


def _pin_offsets(*caches: Tensor) -> None:
    """Inductor takes the symbolic storage offset of a written view for 0. Reading a size makes it a constant."""
    for cache in caches:
        if isinstance(offset := cache.storage_offset(), torch.SymInt):
            for number in (*cache.shape, *cache.stride(), offset):
                int(number)


def _register(schema: str, run: Callable[..., Any], describe: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnkern::{name}", describe, lib=_library)
    return getattr(torch.ops.attnkern, name).default


def _for_backward(fields: tuple[Any, ...]) -> Problem:
    """PyTorch's switch is read as the pass runs, as its own kernels read it, so no traced graph holds its value."""
    problem = Problem(*fields)
    return problem._replace(deterministic=True) if torch.are_deterministic_algorithms_enabled() else problem


def _describe(problem: Problem) -> tuple[Tensor, Tensor]:
    return problem.new_out(), problem.new_lse()


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    fields = Problem(*inputs)._asdict()
    ctx.save_for_backward(*output, *(fields.pop(name) for name in _TENSOR_FIELDS))
    ctx.numbers = fields
    # Few losses use the lse, and its zeros would cost a launch.
    ctx.set_materialize_grads(False)


def _derivative(backward_op: Any) -> Callable[..., tuple[Tensor | None, ...]]:
    def derivative(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        problem = Problem(**dict(zip(_TENSOR_FIELDS, tensors, strict=True)), **ctx.numbers)
        if problem.out_dtype is not None:
            out, d_out = out.to(problem.q.dtype), None if d_out is None else d_out.to(problem.q.dtype)
            problem = problem._replace(out_dtype=None)
        d_out = out.new_zeros(()).expand_as(out) if d_out is None else d_out
        d_lse = None if d_lse is None else d_lse.contiguous()
        # A hook on saved tensors, such as offloading, may return them in another layout.
        gradients = Gradients(*backward_op(out.contiguous(), lse.contiguous(), d_out, d_lse, *problem[:-1]))._asdict()
        # The dispatcher drops the last arguments where they have their default values.
        wanted = zip(Problem._fields, ctx.needs_input_grad, strict=False)
        return tuple(gradients[name] if is_wanted else None for name, is_wanted in wanted)

    return derivative


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise Unsupported("attention has no second derivative: its gradients cannot be differentiated again")
