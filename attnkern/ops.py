"""Wraps a launcher in a `torch.library` op, so that tracers and profilers see one opaque call."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnkern.problem import Problem

Forward = Callable[[Problem], tuple[Tensor, Tensor]]

# The fields of a Problem, in their order.
_SIGNATURE = (
    "(Tensor q, Tensor k, Tensor v, Tensor? alibi_slopes, Tensor? sinks,"
    " SymInt? left, SymInt? right, float scale, float? softcap, bool return_lse) -> (Tensor, Tensor)"
)
# Library.impl costs less host time a call than custom_op.
_library = torch.library.Library("attnkern", "FRAGMENT")


def as_op(variant: str, launch: Forward) -> Forward:
    """Registers `torch.ops.attnkern.<variant>_forward`, and returns a function that calls it."""
    name = f"{variant}_forward"
    _library.define(name + _SIGNATURE)
    for backend in ("CUDA", "CPU"):
        _library.impl(name, lambda *fields: launch(Problem(*fields)), backend)
    torch.library.register_fake(f"attnkern::{name}", lambda *fields: _describe(Problem(*fields)), lib=_library)
    op = getattr(torch.ops.attnkern, name).default
    return lambda problem: op(*problem)


def _describe(problem: Problem) -> tuple[Tensor, Tensor]:
    return problem.new_out(), problem.new_lse()
