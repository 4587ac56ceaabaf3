"""Compiles a variant's kernels for a GPU that need not be there, to read their registers, spills and SASS."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from attnkern import registry
from attnkern.problem import Outcome, Problem
from attnkern.triton.card import INTERPRETED, Card
from attnkern.triton.kernels import KERNELS, Kernel
from attnkern.triton.launch import Plan
from attnkern.validation import validate_either
from attnkern.variant import Unsupported


def compile_attention(
    q: Tensor, k: Tensor, v: Tensor, *, variant: str, capability: tuple[int, int] = (9, 0), **options: Any
) -> tuple[CompiledKernel, ...]:
    """The kernels that `attention(q, k, v, variant=variant, **options)` would launch on a card of that capability.

    The tensors may be on the CPU, and their values are not used. Triton's driver is swapped during the call,
    so no other thread may launch a Triton kernel meanwhile.
    """
    problem, kernel, card = _checked(validate_either(q, k, v, **options), variant, capability)
    return () if problem.is_empty else _compiled(kernel.plan_forward(problem, card), card)


def compile_backward(
    q: Tensor, k: Tensor, v: Tensor, *, variant: str, capability: tuple[int, int] = (9, 0), **options: Any
) -> tuple[CompiledKernel, ...]:
    """The kernels of that call's backward pass, for a dense gradient of the output and, with `return_lse`, the lse."""
    problem, kernel, card = _checked(validate_either(q, k, v, **options), variant, capability)
    if kernel.plan_backward is None:
        raise Unsupported(f"variant {variant!r} has no backward pass")
    if (mods := problem.mods) is not None:
        wanted = tuple(slot for slot, tensor in enumerate(mods.tensors) if tensor.requires_grad)
        problem = problem._replace(mods=mods._replace(wanted=wanted))
    out, lse = problem.new_out(), problem.new_lse()
    outcome = Outcome(out, lse, d_out=out, d_lse=lse if problem.return_lse else None)
    return () if problem.is_empty else _compiled(kernel.plan_backward(problem, outcome, card), card)


def _checked(problem: Problem, variant: str, capability: tuple[int, int]) -> tuple[Problem, Kernel, Card]:
    registry.named(variant)
    if variant not in KERNELS:
        raise Unsupported(f"variant {variant!r} has no kernel of its own to compile")
    # The number of multiprocessors sizes the grid, and never changes the code.
    kernel, card = KERNELS[variant], Card(capability, multiprocessors=1)
    reasons = [*kernel.card_objections(problem, card), *kernel.input_objections(problem)]
    if INTERPRETED:
        reasons.append("TRITON_INTERPRET is set")
    if reasons:
        raise Unsupported(f"variant {variant!r} cannot compile this problem: {'; '.join(reasons)}")
    if problem.dropout_p:
        problem = problem._replace(dropout_seed=problem.q.new_empty(2, dtype=torch.int32))
    return problem, kernel, card


def _compiled(plan: Plan[Any], card: Card) -> tuple[CompiledKernel, ...]:
    with _driver_for(card.capability):
        return tuple(launch.compile() for launch in plan.launches)


class _AbsentDriver:
    """The three things that Triton asks a driver before it compiles."""

    def __init__(self, capability: tuple[int, int]) -> None:
        self._target = GPUTarget("cuda", 10 * capability[0] + capability[1], warp_size=32)

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> GPUTarget:
        # Triton keeps a cache per device. This key is no real device's, and differs for each capability.
        return self._target

    def get_current_stream(self, device: object) -> None:
        return None


@contextlib.contextmanager
def _driver_for(capability: tuple[int, int]) -> Iterator[None]:
    # The public `active` would start the real driver, and raise where there is no GPU.
    before = triton.runtime.driver._active
    triton.runtime.driver.set_active(_AbsentDriver(capability))
    try:
        yield
    finally:
        triton.runtime.driver.set_active(before)
