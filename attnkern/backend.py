"""How to compute: an implementation with a name, which says what it takes and why it cannot run a Problem."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal, NamedTuple

import torch

from attnkern import _torch
from attnkern.problem import DualResult, Gradients, NewTokens, Outcome, Problem, Result, Tangents

Capability = tuple[int, int]
HeadDims = tuple[int, int]  # of Q and K, and of V
Feature = Literal[
    "backward",
    "dropout",
    "packed keys",
    "cache",
    "qv",
    "qv on all keys",
    "max scores",
    "key indices",
    "invariant",
    "mods",
    "fp8",
]
_WIDEST_INVARIANT = 256

# For each feature, whether a problem needs it, and the reason that a backend without it gives.
_FEATURES: dict[Feature, tuple[Callable[[Problem], bool], str]] = {
    "backward": (lambda problem: problem.needs_gradient, "has no backward pass, and an input requires grad"),
    "dropout": (lambda problem: problem.dropout_p > 0, "has no dropout"),
    "packed keys": (lambda problem: problem.cu_seqlens_k is not None, "takes no packed keys"),
    "cache": (lambda problem: problem.is_cached, "takes no cache, so it cannot run kvcache_attention"),
    "qv": (lambda problem: problem.qv is not None, "takes no qv"),
    "qv on all keys": (
        lambda problem: problem.qv is not None and problem.key_indices is None,
        "takes no qv without key_indices",
    ),
    "max scores": (lambda problem: problem.return_max_scores, "has no return_max_scores"),
    "key indices": (lambda problem: problem.key_indices is not None, "takes no key_indices"),
    "invariant": (lambda problem: problem.invariant, "has no invariant=True"),
    "mods": (lambda problem: problem.mods is not None, "takes no mods, bias or chosen blocks"),
    "fp8": (lambda problem: 1 in (problem.k.itemsize, problem.result_dtype.itemsize), "takes and gives no fp8"),
}


class Unsupported(Exception):
    """The arguments are well formed, but the variant cannot run them. The message says why."""


class Cards(NamedTuple):
    """A range of NVIDIA compute capabilities, with both ends."""

    oldest: Capability
    newest: Capability | None = None

    def has(self, capability: Capability) -> bool:
        return self.oldest <= capability and (self.newest is None or capability <= self.newest)


@dataclass(eq=False)
class Backend:
    """One row of `dispatch/backends.py`. Users choose it by its name, as a `variant`.

    Its passes get only problems that drew no objection. They know nothing of autograd or of tracers.
    """

    name: str
    _: KW_ONLY
    cards: Cards | None = None  # None if it is not tied to NVIDIA's GPUs
    dtypes: tuple[torch.dtype, ...] | None = None  # of q. None is any
    head_dims: HeadDims | None = None  # the largest
    lacks: tuple[Feature, ...] = ()
    # If its kernels do not compile, the first of these whose row takes a default call runs it. One always does.
    fallbacks: tuple[str, ...] = ()

    # Whether `replay` can record its passes.
    is_replayable: ClassVar[bool] = False
    # Whether its backward pass starts from the statistics of its forward pass.
    reads_stats: ClassVar[bool] = True

    def __post_init__(self) -> None:
        # Why its kernels do not compile. torch.compile guards on it, and so traces again once it is set.
        self.failure: str | None = None

    def forward(self, problem: Problem) -> Result:
        raise NotImplementedError

    def backward(self, problem: Problem, outcome: Outcome) -> Gradients:
        raise NotImplementedError

    def jvp(self, problem: Problem, tangents: Tangents) -> DualResult | None:
        """The forward pass together with its tangents. None leaves those to plain PyTorch."""
        return None

    def append(self, problem: Problem, new: NewTokens) -> None:
        """Writes to the cache. The problem may be empty."""
        raise NotImplementedError

    def can_write(self, problem: Problem) -> bool:
        """Whether `forward` takes the layout of `problem.out`. If not, it gets none, and its output is copied there."""
        return False

    def score_unit(self, problem: Problem) -> float:
        """What the row maxima in its statistics are multiplied by, to give logits."""
        return 1.0

    def prepared(self, problem: Problem) -> Problem:
        """The same problem, in the form in which it enters the op."""
        return problem

    def needs_op(self, problem: Problem) -> bool:
        """Otherwise `forward` is plain PyTorch that tracers can follow."""
        return True

    def reasons(self, problem: Problem) -> tuple[str, ...]:
        """Why it cannot run `problem`. Empty when it can."""
        return (*self.own_objections(problem), *self.row_objections(problem), *_derivative_objections(problem))

    def own_objections(self, problem: Problem) -> Iterator[str]:
        """Those that its row does not state."""
        yield from ()

    def row_objections(self, problem: Problem) -> Iterator[str]:
        for feature in self.lacks:
            is_needed, reason = _FEATURES[feature]
            if is_needed(problem):
                yield reason
        if self.dtypes is not None and problem.q.dtype not in self.dtypes:
            yield f"takes {', '.join(map(str, self.dtypes))}, not {problem.q.dtype}"
        if self.head_dims is not None:
            for names, dim, most in zip(("q and k", "v"), (problem.dim, problem.dim_v), self.head_dims, strict=True):
                if dim > most:
                    yield f"takes {names} with head dims up to {most}, not {dim}"
        yield from _invariant_objections(problem)


def _invariant_objections(problem: Problem) -> Iterator[str]:
    """What no backend keeps invariant."""
    if not problem.invariant:
        return
    if (dtype := problem.k.dtype) not in (torch.float16, torch.bfloat16):
        yield f"invariant=True takes torch.float16 and torch.bfloat16, not {dtype}"
    if (dim := max(problem.dim, problem.dim_v)) > _WIDEST_INVARIANT:
        yield f"invariant=True takes head dims up to {_WIDEST_INVARIANT}, not {dim}"
    others = {
        "dropout_p": problem.dropout_p > 0,
        "alibi_slopes": problem.alibi_slopes is not None,
        "qv": problem.qv is not None,
        "key_indices or block_indices": problem.key_indices is not None,
        "bias, mask_mod, score_mod, block_mask or block_indices": problem.mods is not None,
    }
    yield from (f"invariant=True takes no {name}" for name, is_given in others.items() if is_given)


def why_no_gradient(problem: Problem) -> str | None:
    """The reason, if no backend has a backward pass for it."""
    if problem.is_cached:
        return "attention to a cache has no gradient"
    if 1 in (problem.k.itemsize, problem.result_dtype.itemsize):
        return "attention to or from fp8 has no gradient"
    return None


def _derivative_objections(problem: Problem) -> Iterator[str]:
    """The derivatives that no backend has. PyTorch would go on with a gradient of zero, or with none."""
    if _torch.is_under_transform() and (problem.out is not None or problem.seq_new):
        yield "it cannot write out or a cache under a torch.func transform, such as vmap or grad"
    elif _torch.is_under_transform() and problem.mods is not None and problem.mods.opaque is not None:
        yield f"{problem.mods.opaque.reason}, and so cannot run under a torch.func transform, such as vmap or grad"
    elif (reason := why_no_gradient(problem)) is not None and problem.needs_gradient:
        yield f"an input requires grad, and {reason}: use torch.no_grad()"
    elif problem.has_tangent and (reason := why_no_tangent(problem)) is not None:
        yield reason


def why_no_tangent(problem: Problem) -> str | None:
    """The reason, if an input must have none."""
    reason = why_no_gradient(problem)
    if problem.out is not None:
        reason = "a call with out has no gradient"
    elif problem.mods is not None and problem.mods.opaque is not None:
        reason = f"{problem.mods.opaque.reason}, and so has no forward-mode gradient"
    return reason and f"an input has a tangent, and {reason}: detach it"
