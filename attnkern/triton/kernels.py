"""The Triton and Gluon kernels by variant name: how each is launched, and what it asks of a card."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attnkern import fp8
from attnkern.problem import Gradients, NewTokens, Outcome, Problem
from attnkern.triton import append, backward, forward, gluon_failure, interpreter
from attnkern.triton.card import Card, card_of
from attnkern.triton.launch import Plan, Results, block_width
from attnkern.triton.split import launcher as split
from attnkern.triton.split import tuning as split_tuning
from attnkern.triton.tuning import MAX_HEAD_DIMS, HeadDims
from attnkern.variant import Unsupported

# Gluon is experimental. A release that renames part of it must not take the other variants down.
try:
    from attnkern.triton.hopper.backward import launcher as hopper_backward
    from attnkern.triton.hopper.forward import launcher as hopper_forward
except Exception as error:
    gluon_failure.record(gluon_failure.described(error))

# Positions and tile numbers are 32-bit, and a position plus a window side must fit.
_MAX_LENGTH = 1 << 29
_MAX_ROWS = 1 << 30
# Sorting packed sequences compares each with every other.
_MAX_SEQUENCES = 1 << 20
_OLDEST_FOR_FP8 = (8, 9)


class Kernel(NamedTuple):
    plan_forward: Callable[[Problem, Card], Plan[tuple[Tensor, Tensor]]]
    plan_backward: Callable[[Problem, Outcome, Card], Plan[Gradients]] | None  # None is a kernel for serving alone
    oldest: tuple[int, int]  # compute capability
    dtypes: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32, *fp8.DTYPES)
    head_dims: HeadDims = MAX_HEAD_DIMS
    sm90_gluon: bool = False  # later cards dropped its instructions, and the interpreter never runs Gluon
    takes_qv: bool = False

    def run_forward(self, problem: Problem) -> tuple[Tensor, Tensor]:
        if interpreter.lacks_a_dtype(problem):
            return interpreter.forward(self.run_forward, problem)
        return _carry_out(self.plan_forward(problem, card_of(problem.q.device)), problem)

    def run_backward(self, problem: Problem, outcome: Outcome) -> Gradients:
        if interpreter.lacks_a_dtype(problem):
            return interpreter.backward(self.run_backward, problem, outcome)
        if self.plan_backward is None:
            raise Unsupported("this graph was traced without gradients, on a variant that has no backward pass")
        return _carry_out(self.plan_backward(problem, outcome, card_of(problem.q.device)), problem)

    def card_objections(self, problem: Problem, card: Card) -> Iterator[str]:
        if self.sm90_gluon and gluon_failure.reason is not None:
            yield gluon_failure.reason
        if self.sm90_gluon and card.capability != (9, 0):
            yield f"needs sm_90, and this GPU is {_sm(card.capability)}"
        elif card.capability < self.oldest:
            yield f"needs {_sm(self.oldest)} or later, and this GPU is {_sm(card.capability)}"
        elif card.capability < _OLDEST_FOR_FP8 and 1 in (problem.k.itemsize, problem.result_dtype.itemsize):
            yield f"needs {_sm(_OLDEST_FOR_FP8)} or later for fp8, and this GPU is {_sm(card.capability)}"

    def input_objections(self, problem: Problem) -> Iterator[str]:
        if self.plan_backward is None:
            yield from _training_objections(problem)
        if problem.mods is not None and problem.mods.opaque is not None:
            yield problem.mods.opaque.reason
        if problem.q.dtype not in self.dtypes:
            yield f"takes {', '.join(map(str, self.dtypes))}, not {problem.q.dtype}"
        for names, dim, most in zip(("q and k", "v"), (problem.dim, problem.dim_v), self.head_dims, strict=True):
            if dim > most:
                yield f"takes {names} with head dims up to {most}, not {dim}"
        if problem.qv is not None:
            yield from self._qv_objections(problem)
        if (length := max(problem.seq_q, problem.seq_k)) > _MAX_LENGTH:
            yield f"takes lengths up to {_MAX_LENGTH}, not {length}"
        if problem.sequences > _MAX_SEQUENCES and (problem.is_packed or problem.is_cached):
            yield f"takes up to {_MAX_SEQUENCES} requests or packed sequences, not {problem.sequences}"
        if (rows := problem.batch * problem.heads * problem.seq_q) > _MAX_ROWS:
            yield f"takes up to {_MAX_ROWS} query rows over the batch and heads, not {rows}"
        if (rows := problem.batch * problem.heads * problem.seq_k) > _MAX_ROWS and problem.needs_gradient:
            yield f"takes gradients of up to {_MAX_ROWS} keys over the batch and query heads, not {rows}"

    def _qv_objections(self, problem: Problem) -> Iterator[str]:
        if not self.takes_qv:
            yield "takes no qv"
        elif (width := block_width(problem.dim) + block_width(problem.dim_v)) > self.head_dims[0]:
            yield f"takes qv where the head dims, as powers of two, sum to at most {self.head_dims[0]}, not {width}"


def run_append(problem: Problem, new: NewTokens) -> None:
    if not (problem.k.numel() and problem.seq_k and problem.sequences):
        return
    if interpreter.cannot_quantise(problem, new):
        return interpreter.append(run_append, problem, new)
    _carry_out(append.plan(problem, new), problem)


def _training_objections(problem: Problem) -> Iterator[str]:
    if problem.needs_gradient:
        yield "has no backward pass, and an input requires grad"
    if problem.dropout_p:
        yield "has no dropout"
    if problem.cu_seqlens_k is not None:
        yield "takes no packed keys"


def _carry_out(plan: Plan[Results], problem: Problem) -> Results:
    # Triton launches on the current device, whichever one the tensors are on.
    with torch.cuda.device_of(problem.q):
        for launch in plan.launches:
            launch.run()
    return plan.collect()


def _sm(capability: tuple[int, int]) -> str:
    return f"sm_{capability[0]}{capability[1]}"


def _portable(*, use_tma: bool, persistent: bool) -> Kernel:
    return Kernel(
        partial(forward.plan, use_tma=use_tma, persistent=persistent),
        partial(backward.plan, use_tma=use_tma, persistent=persistent),
        oldest=(9, 0) if use_tma else (8, 0),
    )


KERNELS = {
    "hopper": Kernel(
        lambda problem, card: hopper_forward.plan(problem, card),
        lambda problem, outcome, card: hopper_backward.plan(problem, outcome, card),
        oldest=(9, 0),
        dtypes=(torch.float16, torch.bfloat16, *fp8.DTYPES),
        sm90_gluon=True,
    ),
    "triton_tma": _portable(use_tma=True, persistent=False),
    "triton": _portable(use_tma=False, persistent=False),
    "triton_persistent_tma": _portable(use_tma=True, persistent=True),
    "triton_persistent": _portable(use_tma=False, persistent=True),
    "split_kv": Kernel(split.plan, None, oldest=(8, 0), head_dims=split_tuning.MAX_HEAD_DIMS, takes_qv=True),
}
