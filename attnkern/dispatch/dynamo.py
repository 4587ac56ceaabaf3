"""Mods under torch.compile.

Dynamo cannot trace our tracer. So it traces each mod itself, on tensors without axes, and guards its closure as it
would any other. Two calls that it leaves closed stand before and after those nodes. Whenever the graph is run, be it
by a backend that compiles it, the first gives proxies in place of those tensors, and the second finds the mod on their
tape and goes on as an eager call does. Only the attention op reaches the compiled code.
"""

from typing import Any

import torch
from torch import Tensor

from attnkern import dispatch
from attnkern._torch import allowing_side_effects, current_node, wrap
from attnkern.dispatch.ops import fields_of
from attnkern.mods import trace
from attnkern.mods.ir.traced import BlockGrid, UserMods
from attnkern.mods.trace import modes
from attnkern.problem import NewTokens, Problem, Result


def run(problem: Problem, mods: UserMods, variant: str | None, new: NewTokens | None, out: Tensor | None) -> Any:
    def whole() -> Any:
        if not torch.compiler.is_dynamo_compiling():
            # After a graph break. The eager path has an answer for a mod that proxies cannot run.
            return dispatch.execute(dispatch.with_traced(problem, mods), variant, new, out)
        # In a nested graph, entering a mode counts as a side effect, though it is left again.
        mask = allowing_side_effects(_called, mods.mask_mod, problem.q, 1)
        score = allowing_side_effects(_called, mods.score_mod, problem.q, 0)
        grid = None if mods.grid is None else tuple(mods.grid)
        written = (None if new is None else tuple(new), out)
        return _attend(fields_of(problem), variant, written, mods.bias, grid, mask, score)

    # A graph break then takes all of it out of the graph, and never leaves a proxy between two graphs.
    result = wrap(whole)
    return result if out is None else (out, *result[1:]) if isinstance(result, tuple) else out


def _called(mod: Any, q: Tensor, first: int) -> tuple[Any, Any] | None:
    """An input of the mod, which leads to the tape, and its result."""
    if mod is None:
        return None
    inputs = _inputs(q)
    with modes.InsideMod(inputs[1], _index):
        result = mod(*inputs[first:])
    return inputs[1], result


def _is_dynamo_asking() -> bool:
    """Dynamo calls a closed function once, to learn the shapes of its results."""
    return current_node() is not None


@torch.compiler.allow_in_graph
def _inputs(q: Tensor) -> tuple[Any, ...]:
    if not _is_dynamo_asking():
        return tuple(trace.new_tracer(q, []).new_inputs()[:5])
    score = q.new_zeros((), dtype=trace.score_dtype(q), requires_grad=torch.is_grad_enabled()).clone()
    return score, *(q.new_zeros((), dtype=torch.int32) for _ in range(4))


@torch.compiler.allow_in_graph
def _index(tensor: Tensor, key: tuple[Any, ...]) -> Tensor:
    return modes.index(tensor, key)


@torch.compiler.allow_in_graph
def _attend(
    fields: Any, variant: str | None, written: Any, bias: Tensor | None, grid: Any, mask: Any, score: Any
) -> Any:
    problem, (new, out) = Problem(*fields), written
    if _is_dynamo_asking():
        return _described(problem, [bias, None if score is None else score[1]])
    mask_mod, score_mod = (
        None if called is None else trace.replay_of(name, called[0].tracer, called[1], keeps_symbols=True)
        for name, called in (("mask_mod", mask), ("score_mod", score))
    )
    mods = UserMods(bias, mask_mod, score_mod, None if grid is None else BlockGrid(*grid))
    return dispatch.execute(dispatch.with_traced(problem, mods), variant, new and NewTokens(*new), out)


def _described(problem: Problem, others: list[Any]) -> Any:
    needs_gradient = problem.needs_gradient or any(isinstance(x, Tensor) and x.requires_grad for x in others)
    out, lse = (x.requires_grad_(needs_gradient).clone() for x in (problem.new_out(), problem.new_lse()))
    return problem.returned(
        out.squeeze(0) if problem.is_packed else out, Result(out, lse, None, problem.new_max_scores())
    )
