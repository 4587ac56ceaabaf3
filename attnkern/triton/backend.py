"""A backend whose passes are Triton or Gluon kernels. Without Triton it still has a name, and says so."""

import importlib
import importlib.util
import threading
import warnings
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import torch

from attnkern import replay
from attnkern.backend import Backend, Capability, Unsupported
from attnkern.problem import ALIGNMENT, DualResult, Gradients, NewTokens, Outcome, Problem, Result, Tangents

IS_INSTALLED = importlib.util.find_spec("triton") is not None
if IS_INSTALLED:
    from attnkern.triton import _compat
    from attnkern.triton._compat import INTERPRETED
    from attnkern.triton.config.tables import is_wide
    from attnkern.triton.kvcache import append
    from attnkern.triton.runtime import interpreter
    from attnkern.triton.runtime.arguments import score_unit
    from attnkern.triton.runtime.launch import Card, Plan, card_of
    from attnkern.triton.runtime.tensors import block_width

# Positions and tile numbers are 32-bit, and a position plus a window side must fit.
_MAX_LENGTH = 1 << 29
_MAX_ROWS = 1 << 30
# Sorting packed sequences compares each with every other.
_MAX_SEQUENCES = 1 << 20
_OLDEST_FOR_FP8 = (8, 9)
_failure_lock = threading.Lock()


@dataclass(eq=False)
class TritonBackend(Backend):
    _: KW_ONLY
    # Beside this file. It has `plan_forward(problem, card)`, and `plan_backward(problem, outcome, card)` unless the
    # backend lacks that pass. It may have `plan_jvp(problem, tangents, card)`, for tangents of q, k and v.
    folder: str
    switches: dict[str, Any] = field(default_factory=dict)  # further keywords of each
    is_gluon: bool = False  # which the interpreter cannot run

    is_replayable: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not IS_INSTALLED:
            return
        try:
            self._kernels = importlib.import_module(f"{__package__}.{self.folder}")
        except Exception as error:
            # Gluon is experimental. A release that renames part of it must not take the other backends down.
            if not self.fallbacks:
                raise
            self.record_failure(error)

    def plan_forward(self, problem: Problem, card: "Card") -> "Plan[Result]":
        return self._kernels.plan_forward(problem, card, **self.switches)

    def plan_backward(self, problem: Problem, outcome: Outcome, card: "Card") -> "Plan[Gradients]":
        if "backward" in self.lacks:
            raise Unsupported(f"variant {self.name!r} has no backward pass")
        return self._kernels.plan_backward(problem, outcome, card, **self.switches)

    def has_jvp(self, problem: Problem) -> bool:
        is_plain = problem.key_indices is None and not (is_wide(problem) or problem.invariant)
        return is_plain and hasattr(self._kernels, "plan_jvp")

    def plan_jvp(self, problem: Problem, tangents: Tangents, card: "Card") -> "Plan[DualResult]":
        return self._kernels.plan_jvp(problem, tangents, card, **self.switches)

    def forward(self, problem: Problem) -> Result:
        if interpreter.lacks_a_dtype(problem):
            return interpreter.forward(self.forward, problem)
        return self.plan_forward(problem, card_of(problem.q.device)).run(problem.q)

    def backward(self, problem: Problem, outcome: Outcome) -> Gradients:
        if interpreter.lacks_a_dtype(problem):
            return interpreter.backward(self.backward, problem, outcome)
        return self.plan_backward(problem, outcome, card_of(problem.q.device)).run(problem.q)

    def jvp(self, problem: Problem, tangents: Tangents) -> DualResult | None:
        has_others = tangents.sinks is not None or tangents.alibi_slopes is not None or tangents.captured
        if has_others or not self.has_jvp(problem):
            return None
        if interpreter.lacks_a_dtype(problem):
            return interpreter.jvp(self.jvp, problem, tangents)
        return self.plan_jvp(problem, tangents, card_of(problem.q.device)).run(problem.q)

    def append(self, problem: Problem, new: NewTokens) -> None:
        if not (problem.k.numel() and problem.seq_k and problem.sequences):
            return
        if interpreter.cannot_quantise(problem, new):
            return interpreter.append(self.append, problem, new)
        append.plan(problem, new).run(problem.q)

    def can_write(self, problem: Problem) -> bool:
        assert problem.out is not None
        return not self.is_gluon or (problem.out.is_contiguous() and problem.out.data_ptr() % ALIGNMENT == 0)

    def score_unit(self, problem: Problem) -> float:
        return score_unit(problem)

    def own_objections(self, problem: Problem) -> Iterator[str]:
        if not IS_INSTALLED:
            yield "Triton is not installed"
            return
        device, capability = problem.q.device, None
        if INTERPRETED and self.is_gluon:
            yield "TRITON_INTERPRET is set, and the interpreter cannot run Gluon"
        elif INTERPRETED and _compat.INTERPRETER_OBJECTION is not None:
            yield _compat.INTERPRETER_OBJECTION
        if device.type == "cuda" and torch.version.hip is None:
            capability = card_of(device).capability
        elif self.is_gluon:
            yield f"needs an NVIDIA {self._cards_in_words()} GPU, and the tensors are on {device}"
        elif not (INTERPRETED and device.type == "cpu"):
            yield f"needs an NVIDIA GPU, or CPU tensors with TRITON_INTERPRET=1, and the tensors are on {device}"
        yield from self.compile_objections(problem, capability)

    def compile_objections(self, problem: Problem, capability: Capability | None) -> Iterator[str]:
        """Those that hold wherever the tensors are, on a card of that capability if one is given."""
        assert self.cards is not None and self.head_dims is not None
        if self.failure is not None:
            yield self.failure
        if capability is not None and not self.cards.has(capability):
            yield f"needs {self._cards_in_words()}, and this GPU is {_sm(capability)}"
        elif capability and capability < _OLDEST_FOR_FP8 and 1 in (problem.k.itemsize, problem.result_dtype.itemsize):
            yield f"needs {_sm(_OLDEST_FOR_FP8)} or later for fp8, and this GPU is {_sm(capability)}"
        if problem.mods is not None and problem.mods.opaque is not None:
            yield problem.mods.opaque.reason
        if problem.qv is not None and "qv" not in self.lacks:
            most, width = self.head_dims[0], block_width(problem.dim) + block_width(problem.dim_v)
            if width > most:
                yield f"takes qv where the head dims, as powers of two, sum to at most {most}, not {width}"
        if (length := max(problem.seq_q, problem.seq_k)) > _MAX_LENGTH:
            yield f"takes lengths up to {_MAX_LENGTH}, not {length}"
        if problem.sequences > _MAX_SEQUENCES and (problem.is_packed or problem.is_cached):
            yield f"takes up to {_MAX_SEQUENCES} requests or packed sequences, not {problem.sequences}"
        if (rows := problem.batch * problem.heads * problem.seq_q) > _MAX_ROWS:
            yield f"takes up to {_MAX_ROWS} query rows over the batch and heads, not {rows}"
        if (rows := problem.batch * problem.heads * problem.seq_k) > _MAX_ROWS and problem.needs_gradient:
            yield f"takes gradients of up to {_MAX_ROWS} keys over the batch and query heads, not {rows}"

    def is_compile_error(self, error: Exception) -> bool:
        return _compat.is_compile_error(error)

    def record_failure(self, error: Exception) -> None:
        """Keeps the first failure, and warns of that alone."""
        with _failure_lock:
            if self.failure is not None:
                return
            self.failure = f"its Gluon kernels do not compile with Triton {_compat.VERSION} ({_compat.cause_of(error)})"
        replay.forget()
        advice = "Calls that name no variant use the portable Triton kernels"
        warnings.warn(f"attnkern cannot use variant {self.name!r}: {self.failure}. {advice}", RuntimeWarning, 2)

    def _cards_in_words(self) -> str:
        assert self.cards is not None
        oldest, newest = self.cards
        return _sm(oldest) + (" or later" if newest is None else "" if newest == oldest else f" to {_sm(newest)}")


def _sm(capability: Capability) -> str:
    return f"sm_{capability[0]}{capability[1]}"
