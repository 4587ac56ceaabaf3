"""The ops of a call with mods. Programs cross them as text, and captured tensors as a list."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern.mods.program import Program
from attnkern.mods.traced import BlockGrid, TracedMods
from attnkern.ops import shared
from attnkern.ops.shared import OUTCOME, PROBLEM, Backward, Forward, library
from attnkern.problem import Gradients, Outcome, Problem
from attnkern.replay import as_one_step
from attnkern.variant import Unsupported

_MODS = "Tensor[] captured, Tensor? grid, int grid_rows, int grid_keys, str? mask, str? score"
_MOD_ARGUMENTS = 6


def as_op_with_mods(variant: str, forward: Forward, backward: Backward, *, replays: bool) -> Forward:
    """Registers `<variant>_mods_forward` and `_mods_backward`. The second returns its Gradients as one list."""

    def run_backward(out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Any, wanted: Any, *arguments: Any) -> Any:
        gradients = backward(shared.for_backward(_problem(arguments, wanted)), Outcome(out, lse, d_out, d_lse))
        return [*gradients[:4], *gradients.captured]

    op, shortcut = shared.register_with_shortcut(
        f"{variant}_mods_forward({_MODS}, {PROBLEM}) -> (Tensor, Tensor)",
        lambda *arguments: forward(_problem(arguments)),
        lambda *arguments: shared.describe(Problem(*arguments[_MOD_ARGUMENTS:])),
        replays=replays,
    )
    backward_op, backward_shortcut = shared.register_with_shortcut(
        f"{variant}_mods_backward({OUTCOME}, int[] wanted, {_MODS}, {PROBLEM}) -> Tensor[]",
        run_backward,
        _describe_backward,
        replays=replays,
    )

    def call_backward_op(problem: Problem, outcome: Outcome) -> Gradients:
        assert problem.mods is not None
        run = backward_op if shared.backward_needs_its_op() else backward_shortcut
        q, k, v, sinks, *captured = run(*outcome, problem.mods.wanted, *arguments_of(problem))
        return Gradients(q, k, v, sinks, tuple(captured))

    def derivative(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad
        gradients, captured = _differentiate(ctx, d_out, d_lse, needs[0], call_backward_op)
        return captured, *[None] * (_MOD_ARGUMENTS - 1), *shared.by_field(gradients, needs[_MOD_ARGUMENTS:])

    torch.library.register_autograd(
        op, derivative, setup_context=lambda ctx, inputs, output: _save(ctx, _problem(inputs), output), lib=library
    )
    torch.library.register_autograd(backward_op, shared.refuse_second_derivative, lib=library)
    through_ops = _linked(lambda problem: shortcut(*arguments_of(problem)), call_backward_op)
    directly = _linked(forward, _once(backward))

    def call(problem: Problem) -> tuple[Tensor, Tensor]:
        assert problem.mods is not None
        if problem.mods.opaque is not None:
            if torch.jit.is_tracing() and problem.needs_gradient:  # type: ignore[attr-defined]
                raise Unsupported(f"{problem.mods.opaque.reason}, and so has no gradient under torch.jit.trace")
            return directly(problem)
        if shared.is_traced():
            return op(*arguments_of(problem))
        return as_one_step(through_ops, problem) if problem.needs_gradient else through_ops(problem)

    return call


def arguments_of(problem: Problem) -> tuple[Any, ...]:
    """Those of the forward op."""
    assert problem.mods is not None
    mask, score, tensors, grid = problem.mods[:4]
    texts = (None if mask is None else mask.text, None if score is None else score.text)
    return list(tensors), *(grid or (None, 0, 0)), *texts, *problem[:-1]


def _problem(arguments: Sequence[Any], wanted: Sequence[int] = ()) -> Problem:
    captured, kinds, rows, keys, mask, score = arguments[:_MOD_ARGUMENTS]
    mods = TracedMods(
        None if mask is None else Program.parse(mask),
        None if score is None else Program.parse(score),
        tuple(captured),
        None if kinds is None else BlockGrid(kinds.contiguous(), rows, keys),
        tuple(wanted),
    )
    return Problem(*arguments[_MOD_ARGUMENTS:], mods=mods)  # type: ignore[misc]


def _describe_backward(out: Any, lse: Any, d_out: Any, d_lse: Any, wanted: Any, *arguments: Any) -> list[Tensor]:
    captured = [arguments[0][slot] for slot in wanted]
    return [*Problem(*arguments[_MOD_ARGUMENTS:]).new_gradients()[:4], *(x.new_empty(x.shape) for x in captured)]


def _linked(forward: Forward, backward: Backward) -> Forward:
    class Attention(torch.autograd.Function):
        """After the Problem come its fields up to the sinks, and its captured tensors, for autograd to see."""

        @staticmethod
        def forward(ctx: Any, problem: Problem, *tensors: Tensor | None) -> tuple[Tensor, Tensor]:
            results = forward(problem)
            _save(ctx, problem, results)
            return results

        @staticmethod
        def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
            needs = ctx.needs_input_grad
            gradients, captured = _differentiate(ctx, d_out, d_lse, needs[6:], backward)
            return None, *shared.by_field(gradients, needs[1:6]), *captured

    def call(problem: Problem) -> tuple[Tensor, Tensor]:
        assert problem.mods is not None
        if not problem.needs_gradient:
            return forward(problem)
        return Attention.apply(problem, *problem[:5], *problem.mods.tensors, *_learned(problem.mods))

    return call


def _once(backward: Backward) -> Backward:
    """Outside an op, nothing else would refuse a second derivative."""

    class Differentiation(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, problem: Problem, outcome: Outcome, *tensors: Tensor | None) -> tuple[Tensor, ...]:
            gradients = backward(shared.for_backward(problem), outcome)
            return *gradients[:4], *gradients.captured

        backward = staticmethod(shared.refuse_second_derivative)

    def call(problem: Problem, outcome: Outcome) -> Gradients:
        q, k, v, sinks, *captured = Differentiation.apply(problem, outcome, *outcome)
        return Gradients(q, k, v, sinks, tuple(captured))

    return call


def _learned(mods: TracedMods) -> tuple[Tensor, ...]:
    return () if mods.opaque is None else mods.opaque.learned


def _save(ctx: Any, problem: Problem, output: tuple[Tensor, Tensor]) -> None:
    mods = problem.mods
    assert mods is not None
    # Saved like the others, a captured tensor cannot be changed unnoticed before the backward pass.
    # An inference tensor has no version to check, and cannot be saved.
    read = () if mods.opaque is None else [tensor for tensor in mods.opaque.read if not tensor.is_inference()]
    shared.save(ctx, problem[:-1], output, (None if mods.grid is None else mods.grid.kinds, *mods.tensors, *read))
    ctx.mods, ctx.captured = mods._replace(tensors=(), grid=None), len(mods.tensors)
    ctx.block_size = None if mods.grid is None else mods.grid[1:]


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, is_wanted: Sequence[bool], backward: Backward
) -> tuple[Gradients, list[Tensor | None]]:
    """Also returns a gradient or None for each captured tensor, and then for each that an opaque mod learns."""
    problem, outcome, (kinds, *tensors) = shared.restore(ctx, d_out, d_lse)
    wanted = tuple(slot for slot in range(ctx.captured) if is_wanted[slot])
    grid = None if kinds is None else BlockGrid(kinds, *ctx.block_size)
    mods = ctx.mods._replace(tensors=tuple(tensors[: ctx.captured]), grid=grid, wanted=wanted)
    gradients = backward(problem._replace(mods=mods), outcome)
    slots = ctx.captured + len(_learned(mods))
    by_slot = dict(zip((*wanted, *range(ctx.captured, slots)), gradients.captured, strict=True))
    return gradients, [by_slot.get(slot) for slot in range(slots)]
