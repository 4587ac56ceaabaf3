"""Compiles a variant's kernels for a GPU that need not be there, to read their registers, spills and SASS."""

from typing import Any

import torch
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from attnkern.api.attention import problem_of
from attnkern.backend import Capability, Unsupported, why_no_tangent
from attnkern.dispatch import backends
from attnkern.problem import Outcome, Problem, Tangents
from attnkern.triton._compat import INTERPRETED, active_driver
from attnkern.triton.backend import TritonBackend
from attnkern.triton.runtime.launch import Card, Plan

# An H100's. They decide whether a call with few tiles has its keys split.
_SMS = 132


def compile_attention(
    q: Tensor, k: Tensor, v: Tensor, *, variant: str, capability: Capability = (9, 0), **options: Any
) -> tuple[CompiledKernel, ...]:
    """The kernels that `attention(q, k, v, variant=variant, **options)` would launch on a card of that capability.

    The tensors may be on the CPU, and their values are not used. Triton's driver is swapped during the call,
    so no other thread may launch a Triton kernel meanwhile.
    """
    problem, backend, card = _checked(problem_of(q, k, v, **options), variant, capability)
    problem = problem._replace(return_stats=problem.needs_gradient)
    return () if problem.is_empty else _compiled(backend.plan_forward(problem, card), card)


def compile_backward(
    q: Tensor, k: Tensor, v: Tensor, *, variant: str, capability: Capability = (9, 0), **options: Any
) -> tuple[CompiledKernel, ...]:
    """The kernels of that call's backward pass, for a dense gradient of the output and, with `return_lse`, the lse."""
    problem, backend, card = _checked(problem_of(q, k, v, **options), variant, capability)
    if "backward" in backend.lacks:
        raise Unsupported(f"variant {variant!r} has no backward pass")
    if (mods := problem.mods) is not None:
        wanted = tuple(slot for slot, tensor in enumerate(mods.tensors) if tensor.requires_grad)
        problem = problem._replace(mods=mods._replace(wanted=wanted))
    out, lse = problem.new_out(), problem.new_lse()
    outcome = Outcome(out, problem.new_stats(), d_out=out, d_lse=lse if problem.return_lse else None)
    return () if problem.is_empty else _compiled(backend.plan_backward(problem, outcome, card), card)


def compile_jvp(
    q: Tensor, k: Tensor, v: Tensor, *, variant: str, capability: Capability = (9, 0), **options: Any
) -> tuple[CompiledKernel, ...]:
    """The kernels of that call in forward mode, with tangents of q, k and v."""
    problem, backend, card = _checked(problem_of(q, k, v, **options), variant, capability)
    if (reason := why_no_tangent(problem)) is not None or not backend.has_jvp(problem):
        raise Unsupported(reason or f"variant {variant!r} has no kernel for the tangents of this call")
    problem, tangents = problem._replace(return_stats=problem.needs_gradient), Tangents(problem.q, problem.k, problem.v)
    return () if problem.is_empty else _compiled(backend.plan_jvp(problem, tangents, card), card)


def _checked(problem: Problem, variant: str, capability: Capability) -> tuple[Problem, TritonBackend, Card]:
    if not isinstance(backend := backends.named(variant), TritonBackend):
        raise Unsupported(f"variant {variant!r} has no kernel of its own to compile")
    reasons = [*backend.compile_objections(problem, capability), *backend.row_objections(problem)]
    if INTERPRETED:
        reasons.append("TRITON_INTERPRET is set")
    if reasons:
        raise Unsupported(f"variant {variant!r} cannot compile this problem: {'; '.join(reasons)}")
    if problem.dropout_p:
        problem = problem._replace(dropout_seed=problem.q.new_empty(2, dtype=torch.int32))
    return problem, backend, Card(capability, _SMS)


def _compiled(plan: Plan[Any], card: Card) -> tuple[CompiledKernel, ...]:
    with active_driver(_AbsentDriver(card.capability)):
        return tuple(launch.compile() for launch in plan.launches)


class _AbsentDriver:
    """The three things that Triton asks a driver before it compiles."""

    def __init__(self, capability: Capability) -> None:
        self._target = GPUTarget("cuda", 10 * capability[0] + capability[1], warp_size=32)

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> GPUTarget:
        # Triton keeps a cache per device. This key is no real device's, and differs for each capability.
        return self._target

    def get_current_stream(self, device: object) -> None:
        return None
