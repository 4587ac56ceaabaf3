"""Carries out a checked call: traces its mods, selects a backend, and runs that backend's ops."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from attnkern import _torch, replay
from attnkern.backend import Backend, Unsupported
from attnkern.dispatch import backends, call_log, chosen_blocks, given_out, slow_path
from attnkern.dispatch.backends import BACKENDS
from attnkern.dispatch.ops import PROBLEM_TYPES, Ops, define, fields_of, pin_offset
from attnkern.mods.ir.traced import UserMods
from attnkern.mods.trace import check_sizes, trace
from attnkern.problem import CHECK_VARIABLE, Call, DualResult, Gradients, NewTokens, Outcome, Problem, Result, Tangents
from attnkern.reference import unfused
from attnkern.reference.jvp import tangents_of
from attnkern.semantics import dropout
from attnkern.semantics.offsets import index_ends
from attnkern.triton.backend import TritonBackend

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def replayed(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For a public function, whose repeated calls then skip all of this module."""
    return replay.replayed(function, in_place_of=function, unless=_cannot_be_replayed)


def _cannot_be_replayed(keywords: dict[str, Any]) -> bool:
    """A mod must be traced first, checks and logs read tensors, and Flex would compile again under the recorder."""
    if call_log.open_logs or keywords.get("mask_mod") is not None or keywords.get("score_mod") is not None:
        return True
    variant = keywords.get("variant")
    is_flex = isinstance(variant, str) and variant.startswith("flex")
    return is_flex or os.environ.get(CHECK_VARIABLE) == "1"


def run(call: Call, variant: str | None) -> Tensor | tuple[Tensor, ...]:
    problem, mods, new, out = call
    if type(problem.q) is not Tensor and is_sharded(problem.q):
        # This import loads Dynamo, which an eager call must not wait for.
        from attnkern.dispatch import sharded

        return sharded.run(call, variant, run)
    # In this order, so that no compiled graph has a guard on the logs.
    if not torch.compiler.is_compiling() and call_log.open_logs:
        call_log.add(call)
    if mods is not None:
        problem, mods = chosen_blocks.lowered(problem, mods, variant)
    if mods is None:
        return execute(problem, variant, new, out)
    if not torch.compiler.is_dynamo_compiling():
        return _execute_replayed(with_traced(problem, mods), variant=variant, new=new, out=out)
    # This import loads Dynamo, which an eager call must not wait for.
    from attnkern.dispatch import dynamo

    return dynamo.run(problem, mods, variant, new, out)


def is_sharded(tensor: Tensor) -> bool:
    """By name, since importing the class would load Dynamo."""
    return type(tensor).__name__ == "DTensor"


def with_traced(problem: Problem, mods: UserMods | None, variant: str | None = None) -> Problem:
    problem, mods = chosen_blocks.lowered(problem, mods, variant)
    if mods is None:
        return problem
    traced = trace(mods, problem.q)
    if traced is not None and not problem.is_empty:
        check_sizes(traced, index_ends(problem))
    return problem._replace(mods=traced)


def execute(
    problem: Problem, variant: str | None, new: NewTokens | None = None, out: Tensor | None = None
) -> Tensor | tuple[Tensor, ...]:
    if out is not None:
        problem = given_out.with_out(problem, out)
    # The choice comes first, so that a call that is refused leaves the cache as it was.
    backend = backends.select(problem, variant)
    if variant is None and backend.name == "torch":
        slow_path.notice(problem)
    problem = _with_sizes_for(backend, problem)
    if new is not None:
        (_append_op if torch.compiler.is_compiling() else _append_replayed)(backend.name, *new, *fields_of(problem))
    if problem.dropout_p and problem.dropout_seed is None:
        problem = problem._replace(dropout_seed=new_seed(problem.q))
    result = attend(problem, backend, is_named=variant is not None)
    if out is None:
        out = result.out.squeeze(0) if problem.is_packed else result.out
    return problem.returned(out, result)


def new_seed(q: Tensor) -> Tensor:
    # The op gets a tensor of its own to name the device: the partitioner would keep q, or compute it again.
    return _pinned_seed_op(q.new_empty(0)) if _torch.is_traced() else dropout.draw_seed(q)


def _with_sizes_for(backend: Backend, problem: Problem) -> Problem:
    """Only the plans of kernels take the `Size`s of a recording. Generated functions and block lists do not."""
    if torch.compiler.is_compiling() or not replay.is_recording():
        return problem
    takes_sizes = problem.mods is None and not problem.is_empty and backend.is_replayable
    return problem if takes_sizes else replay.with_fixed_sizes(problem)


# Only a trace tells what a mod does, so a call that has one is replayed from here on.
_execute_replayed = replayed(execute)


def attend(problem: Problem, backend: Backend, *, is_named: bool) -> Result:
    if problem.out_dtype is not None and problem.out_dtype.itemsize < 4 and problem.needs_gradient:
        # The backward pass reads the output, and must not get it rounded to a format other than that of q.
        wide = problem._replace(out_dtype=None if problem.q.itemsize >= 4 else torch.float32)
        result = attend(wide, backend, is_named=is_named)
        return Result(result.out.to(problem.out_dtype), *result[1:])
    if problem.is_empty:
        backend = BACKENDS["torch"]
    if _torch.is_exporting_onnx():
        if problem.out is not None or problem.dropout_p or problem.invariant:
            raise Unsupported("attention with out, dropout or invariant=True has no ONNX export")
        return unfused.attend(problem, "ONNX export")
    if _torch.is_under_transform() or problem.has_tangent:
        if torch.compiler.is_dynamo_compiling():
            _torch.graph_break("attention with tangents or under a torch.func transform runs eagerly")
        return ops_of(backend, is_named=is_named).attend_transformed(problem)
    problem = backend.prepared(problem)
    if problem.out is None and not backend.needs_op(problem):
        return backend.forward(problem)
    return ops_of(backend, is_named=is_named).attend(problem)


def ops_of(backend: Backend, *, is_named: bool) -> Ops:
    default, named = _OPS[backend.name]
    return named if is_named else default


def forward_ops() -> tuple[_torch.OpOverload, ...]:
    """The op of every forward pass that has gradients: those that a policy for selective checkpointing should save."""
    return tuple(dict.fromkeys(op for pair in _OPS.values() for ops in pair for op in ops.forward_ops))


def _register(backend: Backend) -> tuple[Ops, Ops]:
    """For a default call, and for one that names it. A graph keeps only the op, and must know if it may fall back."""

    def ops(name: str, is_named: bool) -> Ops:
        def forward(problem: Problem) -> Result:
            return _run_pass(backend, given_out.forward, is_named, _with_sizes_for(backend, problem))

        def backward(problem: Problem, outcome: Outcome) -> Gradients:
            return _run_pass(backend, _backward, is_named, _with_sizes_for(backend, problem), outcome)

        def jvp(problem: Problem, tangents: Tangents) -> DualResult:
            return _run_pass(backend, _jvp, is_named, _with_sizes_for(backend, problem), tangents)

        return Ops(name, forward, backward, jvp, is_replayable=backend.is_replayable, reads_stats=backend.reads_stats)

    named = ops(backend.name, is_named=True)
    return ops(f"{backend.name}_or_triton", is_named=False) if backend.fallbacks else named, named


def _backward(backend: Backend, problem: Problem, outcome: Outcome) -> Gradients:
    return backend.backward(problem, outcome)


def _jvp(backend: Backend, problem: Problem, tangents: Tangents) -> DualResult:
    if (fused := backend.jvp(problem, tangents)) is not None:
        return fused
    problem, tangents = replay.with_fixed_sizes((problem, tangents))
    return DualResult(*backend.forward(problem), *tangents_of(problem, tangents)[:2])


def _run_pass(backend: Backend, run_on: Callable[..., Any], is_named: bool, *arguments: Any) -> Any:
    """A kernel that does not compile shows at its first launch, which may be in a backward pass or a compiled graph.

    So the fallback lies inside the op, where it repeats neither an append nor the draw of a dropout seed.
    """
    if not backend.fallbacks:
        return run_on(backend, *arguments)
    assert isinstance(backend, TritonBackend)

    def fall_back() -> Any:
        others = (BACKENDS[name] for name in backend.fallbacks)
        return run_on(next(other for other in others if not any(other.row_objections(arguments[0]))), *arguments)

    # A forward pass that was named and has run keeps its backward pass, if that compiles.
    if backend.failure is not None and not is_named:
        return fall_back()
    try:
        return run_on(backend, *arguments)
    except Exception as error:
        if not backend.is_compile_error(error):
            raise
        # If this raises too, the fault is with the call or the machine, and the backend keeps its place.
        result = fall_back()
        backend.record_failure(error)
        if is_named:
            raise Unsupported(f"variant {backend.name!r} cannot run this problem: {backend.failure}") from error
        return result


def _append(variant: str, k_new: Tensor, v_new: Tensor, *fields: Any) -> None:
    problem = _with_sizes_for(BACKENDS[variant], Problem(*fields))
    BACKENDS[variant].append(problem, NewTokens(k_new, v_new))
    # Autograd cannot see a kernel's writes, and may have saved the cache for some other gradient.
    replay.as_one_step(torch.autograd.graph.increment_version, (problem.k, problem.v))


def _pin_offsets(variant: str, k_new: Tensor, v_new: Tensor, *fields: Any) -> None:
    problem = Problem(*fields)
    pin_offset(problem.k)
    pin_offset(problem.v)


_OPS = {name: _register(backend) for name, backend in BACKENDS.items()}
# An op of its own, so that those that attend change none of their inputs.
_APPEND_TYPES = {"variant": str, "k_new": Tensor, "v_new": Tensor, **PROBLEM_TYPES, "return": None}
_append_op = define("append", _APPEND_TYPES, replay.replayed(_append), _pin_offsets, mutates=("k", "v"))
_append_replayed = replay.replayed(_append, in_place_of=_append_op)
_draw_op = define(
    "draw_seed",
    {"like": Tensor, "site": int, "return": Tensor},
    lambda like, site: ~dropout.draw_seed(like),
    lambda like, site: like.new_empty(2, dtype=torch.int32),
    tags=(torch.Tag.nondeterministic_seeded,),
)
# The seed that an eager call would draw, and the same in both passes of a compiled one.
_pinned_seed_op = define(
    "dropout_seed",
    {"like": Tensor, "return": Tensor},
    lambda like: _torch.pin_random_value(partial(_draw_op, like)),
    None,
    tags=(torch.Tag.nondeterministic_seeded,),
)
