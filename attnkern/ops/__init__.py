"""Wraps a variant's two passes in `torch.library` ops, which tracers see as opaque calls and autograd links."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkern.ops.modded import as_op_with_mods
from attnkern.ops.shared import (
    OUTCOME,
    PROBLEM,
    Backward,
    Forward,
    backward_needs_its_op,
    by_field,
    describe,
    for_backward,
    is_traced,
    library,
    refuse_second_derivative,
    register_with_shortcut,
    restore,
    save,
)
from attnkern.problem import Gradients, NewTokens, Outcome, Problem
from attnkern.replay import as_one_step

Append = Callable[[Problem, NewTokens], None]


def as_op(variant: str, forward: Forward, backward: Backward, *, replays: bool = False) -> Forward:
    """Registers `torch.ops.attnkern.<variant>_forward` and `_backward`, and returns a function that calls the first."""
    op, shortcut = register_with_shortcut(
        f"{variant}_forward({PROBLEM}) -> (Tensor, Tensor)",
        lambda *fields: forward(Problem(*fields)),
        lambda *fields: describe(Problem(*fields)),
        replays=replays,
    )
    backward_op, backward_shortcut = register_with_shortcut(
        f"{variant}_backward({OUTCOME}, {PROBLEM}) -> (Tensor, Tensor, Tensor, Tensor)",
        lambda out, lse, d_out, d_lse, *fields: backward(
            for_backward(Problem(*fields)), Outcome(out, lse, d_out, d_lse)
        )[:4],
        lambda out, lse, d_out, d_lse, *fields: Problem(*fields).new_gradients()[:4],
        replays=replays,
    )
    derivative = _derivative(backward_op, backward_shortcut)
    torch.library.register_autograd(op, derivative, setup_context=save, lib=library)
    torch.library.register_autograd(backward_op, refuse_second_derivative, lib=library)

    class Attention(torch.autograd.Function):
        """The same link for eager calls. The registered one takes time with the square of an op's arguments."""

        @staticmethod
        def forward(ctx: Any, *fields: Any) -> tuple[Tensor, Tensor]:
            results = shortcut(*fields)
            save(ctx, fields, results)
            return results

        backward = staticmethod(derivative)

    with_mods = as_op_with_mods(variant, forward, backward, replays=replays)

    def call(problem: Problem) -> tuple[Tensor, Tensor]:
        if problem.mods is not None:
            return with_mods(problem)
        if is_traced():
            return op(*problem[:-1])
        return as_one_step(Attention.apply, *problem[:-1]) if problem.needs_gradient else shortcut(*problem[:-1])

    return call


def as_append_op(name: str, append: Append, *, replays: bool = False) -> Append:
    """Registers `torch.ops.attnkern.<name>_append`, which tells tracers that it writes to the cache."""
    written = PROBLEM.replace("Tensor k, Tensor v", "Tensor(a!) k, Tensor(b!) v")

    def run(k_new: Tensor, v_new: Tensor, *fields: Any) -> None:
        problem = Problem(*fields)
        append(problem, NewTokens(k_new, v_new))
        # Autograd cannot see a kernel's writes, and may have saved the cache for some other gradient.
        as_one_step(torch.autograd.graph.increment_version, (problem.k, problem.v))

    op, shortcut = register_with_shortcut(
        f"{name}_append(Tensor k_new, Tensor v_new, {written}) -> ()",
        run,
        lambda k_new, v_new, q, k, v, *rest: _pin_offsets(k, v),
        replays=replays,
    )
    return lambda problem, new: (op if torch.compiler.is_compiling() else shortcut)(*new, *problem[:-1])


def _pin_offsets(*caches: Tensor) -> None:
    """Inductor takes the symbolic storage offset of a written view for 0. Reading a size makes it a constant."""
    for cache in caches:
        if isinstance(offset := cache.storage_offset(), torch.SymInt):
            for number in (*cache.shape, *cache.stride(), offset):
                int(number)


def _derivative(op: Any, shortcut: Callable[..., Any]) -> Callable[..., tuple[Tensor | None, ...]]:
    def derivative(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        problem, outcome, _ = restore(ctx, d_out, d_lse)
        run = op if backward_needs_its_op() else shortcut
        return by_field(Gradients(*run(*outcome, *problem[:-1])), ctx.needs_input_grad)

    return derivative
