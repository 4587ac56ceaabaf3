"""How to compute: a named implementation that can say why it cannot run a Problem."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnkern.problem import NewTokens, Problem

# The output, and the log-sum-exp. The second may be None when the Problem does not ask for it.
Result = tuple[Tensor, Tensor | None]


class Unsupported(Exception):
    """The arguments are well formed, but the variant cannot run them. The message says why."""


@dataclass(frozen=True)
class Variant:
    name: str
    # Differentiable. Called only with a Problem that is not empty and that drew no objection.
    forward: Callable[[Problem], Result]
    objections: Callable[[Problem], Iterator[str]] = lambda problem: iter(())
    # The device type on which it may be picked without being named; None is any.
    default_on: str | None = None
    # Writes to the cache of a Problem that drew no objection, and may be empty. None if it objects to every cache.
    append: Callable[[Problem, NewTokens], None] | None = None
    # The problems for which it is tried before the others.
    leads: Callable[[Problem], bool] = lambda problem: False

    def reasons(self, problem: Problem) -> tuple[str, ...]:
        """Why this variant cannot run `problem`. Empty when it can."""
        return (*self.objections(problem), *_derivative_objections(problem))


def _derivative_objections(problem: Problem) -> Iterator[str]:
    """The derivatives that no variant has. PyTorch would go on with a gradient of zero, or with none."""
    # Under these transforms a tensor that needs a gradient does not say so.
    if torch._C._are_functorch_transforms_active():
        yield "it cannot run under a torch.func transform, such as vmap, grad or jvp"
    elif problem.alibi_slopes is not None and problem.alibi_slopes.requires_grad and torch.is_grad_enabled():
        yield "alibi_slopes requires grad, and slopes are constants that get no gradient: detach it"
    elif problem.is_cached and problem.needs_gradient:
        yield "an input requires grad, and attention to a cache has no gradient: use torch.no_grad()"
    elif 1 in (problem.k.itemsize, problem.result_dtype.itemsize) and problem.needs_gradient:
        yield "an input requires grad, and attention to or from fp8 has no gradient: use torch.no_grad()"
    elif forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in problem.tensors):
        yield "an input has a tangent and there is no forward-mode gradient: detach it"
