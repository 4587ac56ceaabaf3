"""How to compute: a named implementation that can say why it cannot run a Problem."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from attnkern.problem import Problem

# The output, and the log-sum-exp. The second may be None when the Problem does not ask for it.
Result = tuple[Tensor, Tensor | None]


class Unsupported(Exception):
    """The arguments are well formed, but the variant cannot run them. The message says why."""


@dataclass(frozen=True)
class Variant:
    name: str
    # Called only with a Problem that is not empty and that drew no objection.
    forward: Callable[[Problem], Result]
    objections: Callable[[Problem], Iterator[str]] = lambda problem: iter(())
    # The device type on which it may be picked without being named; None is any.
    default_on: str | None = None

    def reasons(self, problem: Problem) -> tuple[str, ...]:
        """Why this variant cannot run `problem`. Empty when it can."""
        reasons = tuple(self.objections(problem))
        if problem.needs_grad:
            return (*reasons, "an input requires grad and there is no backward pass: use torch.no_grad() or detach it")
        return reasons
