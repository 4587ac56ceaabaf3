"""A pair of passes as `torch.library` ops, which tracers see as opaque calls, and their one link to autograd.

Every op that attends is defined by `Ops._define`. Gradients come from `_Attention`, or under a `torch.func` transform
from `transforms.py`, as do tangents.
"""

import inspect
import operator
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from attnkern import _torch
from attnkern.backend import Unsupported, why_no_gradient
from attnkern.dispatch import flops, transforms
from attnkern.mods.ir.program import Program
from attnkern.mods.ir.traced import BlockGrid, TracedMods
from attnkern.problem import DualResult, Gradients, Outcome, Problem, Result, Tangents
from attnkern.replay import as_one_step, is_recording, replayed

Types = Mapping[str, Any]


class _ModArguments(NamedTuple):
    """TracedMods in the types that an op takes."""

    captured: Sequence[Tensor]
    grid: Tensor | None
    grid_rows: int
    grid_keys: int
    grid_chosen: int
    mask: str | None  # the text of a Program
    score: str | None
    wanted: Sequence[int]


PROBLEM_TYPES = {name: kind for name, kind in typing.get_type_hints(Problem).items() if name not in ("mods", "out")}
_MOD_TYPES, _OUTCOME_TYPES = typing.get_type_hints(_ModArguments), typing.get_type_hints(Outcome)
_TANGENT_TYPES = {f"t_{name}": kind for name, kind in typing.get_type_hints(Tangents).items()}
# Autograd saves the tensors of a Problem, and the other fields stay on its context.
_TENSORS = [index for index, kind in enumerate(PROBLEM_TYPES.values()) if kind in (Tensor, Tensor | None)]
_OTHERS = [index for index in range(len(PROBLEM_TYPES)) if index not in _TENSORS]
_tensors_of, others_of = operator.itemgetter(*_TENSORS), operator.itemgetter(*_OTHERS)
_in_field_order = operator.itemgetter(*map((_TENSORS + _OTHERS).index, range(len(PROBLEM_TYPES))))
# Library.impl costs less host time a call than custom_op.
_library = torch.library.Library("attnkern", "FRAGMENT")


def define(
    name: str,
    types: Types,
    run: Callable[..., Any],
    fake: Callable[..., Any] | None,
    *,
    mutates: Sequence[str] = (),
    tags: Sequence[torch.Tag] = (),
) -> Any:
    """Registers `torch.ops.attnkern.<name>`, with a schema inferred from annotations of its arguments and "return".

    Without a `fake`, it is a composite: Dynamo and torch.export see the op, and later tracers what `run` does.
    """

    def prototype() -> None: ...

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [
        inspect.Parameter(argument, kind, annotation=types[argument]) for argument in types if argument != "return"
    ]
    prototype.__signature__ = inspect.Signature(parameters, return_annotation=types["return"])  # type: ignore[attr-defined]
    _library.define(torch.library.infer_schema(prototype, op_name=name, mutates_args=mutates), tags=tuple(tags))
    _library.impl(name, run, "CompositeImplicitAutograd" if fake is None else "CompositeExplicitAutograd")
    if fake is not None:
        torch.library.register_fake(f"attnkern::{name}", fake, lib=_library)
    return getattr(torch.ops.attnkern, name).default


def fields_of(problem: Problem) -> tuple[Any, ...]:
    """Those in PROBLEM_TYPES."""
    return problem[:-2]


def problem_with(tensors: Sequence[Tensor | None], others: Sequence[Any], mods: TracedMods | None = None) -> Problem:
    """From its first tensors, with None for the rest, and from what `others_of` gave."""
    absent = (None,) * (len(_TENSORS) - len(tensors))
    return Problem._make((*_in_field_order((*tensors, *absent, *others)), mods, None))


def pin_offset(written: Tensor) -> None:
    """Inductor takes the symbolic storage offset of a written view for 0. Reading a size makes it a constant."""
    if isinstance(offset := written.storage_offset(), torch.SymInt):
        for number in (*written.shape, *written.stride(), offset):
            int(number)


def arguments_of(problem: Problem) -> tuple[Any, ...]:
    """As an op takes it: PROBLEM_TYPES, and then those of its mods if it has any."""
    if (mods := problem.mods) is None:
        return fields_of(problem)
    texts = (None if mods.mask is None else mods.mask.text, None if mods.score is None else mods.score.text)
    return *fields_of(problem), list(mods.tensors), *(mods.grid or (None, 0, 0, 0)), *texts, list(mods.wanted)


def problem_from(arguments: Sequence[Any], out: Tensor | None = None) -> Problem:
    if len(arguments) == len(PROBLEM_TYPES):
        return Problem._make((*arguments, None, out))
    captured, kinds, rows, keys, chosen, *texts, wanted = arguments[len(PROBLEM_TYPES) :]
    mask, score = (None if text is None else Program.parse(text) for text in texts)
    grid = None if kinds is None else BlockGrid(kinds.contiguous(), rows, keys, chosen)
    return Problem._make(
        (*arguments[: len(PROBLEM_TYPES)], TracedMods(mask, score, tuple(captured), grid, tuple(wanted)), out)
    )


class Ops:
    """`<name>_forward` and `<name>_backward`, and for calls with mods `<name>_mods_forward` and `_mods_backward`.

    The passes are `forward(problem, *extra)` and `backward(problem, outcome, *extra)`. A Problem with an `out` goes
    through a third op, `_forward_out`, so that the others change none of their inputs. A fourth, `_jvp`, runs
    `jvp(problem, tangents)`.
    """

    def __init__(
        self,
        name: str,
        forward: Callable[..., Result],
        backward: Callable[..., Gradients],
        jvp: Callable[[Problem, Tangents], DualResult] | None = None,
        *,
        is_replayable: bool = False,
        reads_stats: bool = True,
        takes_mods: bool = True,
        extra: Types | None = None,
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        def run_backward(problem: Problem, outcome: Outcome, *extra: Any) -> Gradients:
            if (reason := why_no_gradient(problem)) is not None:
                raise Unsupported(f"this graph was traced without gradients, and {reason}")
            # PyTorch's switch is read as the pass runs, as its own kernels read it, so that no graph holds its value.
            if torch.are_deterministic_algorithms_enabled():
                problem = problem._replace(deterministic=True)
            return backward(problem, outcome, *extra)

        self._direct = forward, run_backward
        self._in_op = (replayed(forward), replayed(run_backward)) if is_replayable else self._direct
        self._is_replayable = is_replayable
        self._reads_stats, self._extra, self._tags = reads_stats, dict(extra or {}), tags
        # What a policy for selective checkpointing saves.
        self.forward_ops: list[Any] = []
        self._plain = self._define(name, PROBLEM_TYPES)
        self._with_mods = self._define(f"{name}_mods", PROBLEM_TYPES | _MOD_TYPES) if takes_mods else self._plain
        if jvp is not None:
            in_op = replayed(jvp) if is_replayable else jvp
            self._plain_jvp = _define_jvp(name, PROBLEM_TYPES, in_op)
            self._jvp_with_mods = _define_jvp(f"{name}_mods", PROBLEM_TYPES | _MOD_TYPES, in_op)
            self._jvp = replayed(jvp, in_place_of=self._jvp_op) if is_replayable else self._jvp_op
        # Neither links to autograd. Where nothing is looking for the op, a replay skips the dispatcher.
        self.forward: Callable[..., Result] = self._forward_op
        self.backward: Callable[..., Gradients] = self._backward_op
        if is_replayable:
            self.forward = replayed(forward, in_place_of=self._forward_op)
            self.backward = replayed(run_backward, in_place_of=self._backward_op)

    def attend(self, problem: Problem, *extra: Any) -> Result:
        """Differentiable."""
        is_jit_traced = torch.jit.is_tracing()  # type: ignore[attr-defined]
        if problem.mods is not None and problem.mods.opaque is not None:
            # A callable cannot cross an op.
            if is_jit_traced and problem.needs_gradient:
                raise Unsupported(f"{problem.mods.opaque.reason}, and so has no gradient under torch.jit.trace")
            return self._linked(*self._direct, problem, extra)
        if is_jit_traced or torch.compiler.is_compiling():
            # A graph must hold the op, which then links itself.
            return self._forward_op(problem, *extra)
        return self._linked(self.forward, self.backward, problem, extra)

    def attend_transformed(self, problem: Problem) -> Result:
        with_stats = problem._replace(return_stats=self._reads_stats and problem.needs_gradient)
        return transforms.attend(transforms.Passes(self.forward, self.backward, self._jvp), with_stats)

    def _linked(
        self, forward: Callable[..., Result], backward: Callable[..., Gradients], problem: Problem, extra: Sequence[Any]
    ) -> Result:
        if not problem.needs_gradient:
            return forward(problem, *extra)
        with_stats = (
            problem._replace(return_stats=True) if self._reads_stats and not why_no_gradient(problem) else problem
        )
        if problem.alibi_slopes is not None and problem.alibi_slopes.requires_grad:
            raise Unsupported("alibi_slopes requires grad, and this graph was traced with slopes that did not")
        done: Result | None = None
        if self._is_replayable and problem.mods is None and is_recording():
            # The launches are then steps of this recording, and its replays need no second signature to find them.
            done = forward(detached(with_stats), *extra)
        call = (forward, done, backward, with_stats, tuple(extra))
        return _as_asked(problem, *as_one_step(_Attention.apply, call, *_differentiable(problem)))

    def _forward_op(self, problem: Problem, *extra: Any) -> Result:
        op, _, out_op = self._plain if problem.mods is None else self._with_mods
        if problem.out is not None:
            return _as_asked(problem, problem.out, *out_op(problem.out, *extra, *arguments_of(problem)))
        return _as_asked(problem, *op(*extra, *arguments_of(problem)))

    def _backward_op(self, problem: Problem, outcome: Outcome, *extra: Any) -> Gradients:
        _, op, _ = self._plain if problem.mods is None else self._with_mods
        return _gradients_from(op(*outcome, *extra, *arguments_of(problem)), problem)

    def _jvp_op(self, problem: Problem, tangents: Tangents) -> DualResult:
        op = self._plain_jvp if problem.mods is None else self._jvp_with_mods
        *results, t_out, t_lse = op(*tangents, *arguments_of(problem))
        return DualResult(*_as_asked(problem, *results), t_out, t_lse)

    def _define(self, name: str, types: Types) -> tuple[Any, Any, Any]:
        extras, outcomes = len(self._extra), len(_OUTCOME_TYPES)

        def forward(*arguments: Any) -> tuple[Tensor, ...]:
            return _as_tensors(self._in_op[0](problem_from(arguments[extras:]), *arguments[:extras]))

        def fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
            return _as_tensors(problem_from(arguments[extras:]).new_result())

        def forward_out(out: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
            return _as_tensors(self._in_op[0](problem_from(arguments[extras:], out), *arguments[:extras]))[1:]

        def fake_forward_out(out: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
            pin_offset(out)
            return _as_tensors(problem_from(arguments[extras:], out).new_result())[1:]

        def linked_forward(*arguments: Any) -> tuple[Tensor, ...]:
            if _torch.has_dual_level() and problem_from(arguments[extras:]).has_tangent:
                raise Unsupported("an input has a tangent, and a traced graph has no forward-mode gradient")
            if torch.is_grad_enabled() and (problem := problem_from(arguments[extras:])).needs_gradient:
                return _as_tensors(self._linked(self.forward, self.backward, problem, arguments[:extras]))
            with _torch.below_autograd():
                return forward_op(*arguments)

        def backward(*arguments: Any) -> list[Tensor]:
            outcome, rest = Outcome(*arguments[:outcomes]), arguments[outcomes:]
            return _listed(self._in_op[1](problem_from(rest[extras:]), outcome, *rest[:extras]))

        def fake_backward(*arguments: Any) -> list[Tensor]:
            problem = problem_from(arguments[outcomes + extras :])
            wanted = [] if problem.mods is None else [problem.mods.tensors[slot] for slot in problem.mods.wanted]
            return [*_listed(problem.new_gradients()), *(tensor.new_empty(tensor.shape) for tensor in wanted)]

        types = self._extra | dict(types) | {"return": tuple[Tensor, Tensor, Tensor, Tensor]}
        forward_op = define(f"{name}_forward", types, forward, fake_forward, tags=self._tags)
        backward_op = define(
            f"{name}_backward",
            _OUTCOME_TYPES | types | {"return": list[Tensor]},
            backward,
            fake_backward,
            tags=self._tags,
        )
        out_types = {"out": Tensor} | types | {"return": tuple[Tensor, Tensor, Tensor]}
        out_op = define(f"{name}_forward_out", out_types, forward_out, fake_forward_out, mutates=("out",))
        _library.impl(f"{name}_forward", linked_forward, "Autograd")
        torch.library.register_autograd(backward_op, _refuse_second_derivative, lib=_library)
        self.forward_ops.append(forward_op)
        if not extras:
            for op, first in ((forward_op, 0), (out_op, 1), (backward_op, outcomes)):
                flops.register(op, partial(_problem_after, first), "backward" if op is backward_op else "forward")
        return forward_op, backward_op, out_op


def _define_jvp(name: str, types: Types, run: Callable[[Problem, Tangents], DualResult]) -> Any:
    first = len(_TANGENT_TYPES)

    op = define(
        f"{name}_jvp",
        _TANGENT_TYPES | dict(types) | {"return": tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]},
        lambda *arguments: _as_tensors(run(_problem_after(first, arguments), Tangents(*arguments[:first]))),
        lambda *arguments: _as_tensors(_problem_after(first, arguments).new_dual_result()),
    )
    torch.library.register_autograd(op, _refuse_second_derivative, lib=_library)
    flops.register(op, partial(_problem_after, first), "jvp")
    return op


def _problem_after(first: int, arguments: Sequence[Any]) -> Problem:
    return problem_from(arguments[first:])


class _Attention(torch.autograd.Function):
    """Takes the two passes with their arguments, and then the `_differentiable` tensors again for autograd to see.

    If the forward pass has run already, its Result is among the first.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *differentiable: Tensor | None) -> tuple[Tensor | None, ...]:
        forward, done, ctx.backward_pass, problem, ctx.extra = call
        out, lse, stats, max_scores = done or forward(problem, *ctx.extra)
        ctx.mark_non_differentiable(*[tensor for tensor in (stats, max_scores) if tensor is not None])
        mods, ctx.mods = problem.mods, None
        of_mods: Sequence[Tensor | None] = ()
        if mods is not None:
            # Once it is saved, a tensor cannot be changed unnoticed. An inference tensor has no version to check.
            read = () if mods.opaque is None else [tensor for tensor in mods.opaque.read if not tensor.is_inference()]
            kinds, *block_size = mods.grid or (None,)
            of_mods = (kinds, *mods.tensors, *read)
            ctx.mods = mods._replace(tensors=(), grid=None), len(mods.tensors), block_size
        ctx.save_for_backward(out, stats, *_tensors_of(problem), *of_mods)
        ctx.others = others_of(problem)
        # Few losses use the lse, and its zeros would cost a launch.
        ctx.set_materialize_grads(False)
        return out, lse, stats, max_scores

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        out, stats, *saved = ctx.saved_tensors
        mods, needs = None, ctx.needs_input_grad[5:]
        if ctx.mods is not None:
            (mods, captured, block_size), (kinds, *tensors) = ctx.mods, saved[len(_TENSORS) :]
            grid = None if kinds is None else BlockGrid(kinds, *block_size)
            wanted = tuple(slot for slot in range(captured) if needs[slot])
            mods = mods._replace(tensors=tuple(tensors[:captured]), grid=grid, wanted=wanted)
        problem = problem_with(saved[: len(_TENSORS)], ctx.others, mods)
        if problem.out_dtype is not None and problem.out_dtype.itemsize > 1:
            out, d_out = out.to(problem.q.dtype), None if d_out is None else d_out.to(problem.q.dtype)
            problem = problem._replace(out_dtype=None)
        d_out = out.new_zeros(()).expand_as(out) if d_out is None else d_out
        stats = out.new_empty(0) if stats is None else stats
        # A hook on saved tensors, such as offloading, may return them in another layout.
        outcome = Outcome(out.contiguous(), stats.contiguous(), d_out, None if d_lse is None else d_lse.contiguous())
        if not (torch.is_grad_enabled() or _torch.has_dual_level()):
            gradients = ctx.backward_pass(problem, outcome, *ctx.extra)
        elif ctx.extra or (mods is not None and mods.opaque is not None):
            listed = _Gradients.apply((ctx.backward_pass, problem, outcome, ctx.extra), *outcome)
            gradients = _gradients_from(listed, problem)
        else:
            gradients = transforms.differentiate(ctx.backward_pass, problem, outcome)
        if mods is None:
            return None, *gradients[:4]
        by_slot = dict(zip((*wanted, *range(captured, len(needs))), gradients.captured, strict=True))
        return None, *gradients[:4], *map(by_slot.get, range(len(needs)))


def _refuse_second_derivative(ctx: Any, *gradients: Any) -> NoReturn:
    raise Unsupported("there is no second derivative of a ring, of a mod that no kernel runs, or of a backward op")


class _Gradients(torch.autograd.Function):
    """The backward pass under `create_graph`, where plain PyTorch cannot repeat it."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *outcome_tensors: Tensor | None) -> tuple[Tensor, ...]:
        backward, problem, outcome, extra = call
        return tuple(_listed(backward(problem, outcome, *extra)))

    backward = staticmethod(_refuse_second_derivative)


def _differentiable(problem: Problem) -> tuple[Tensor | None, ...]:
    """In the order of their Gradients."""
    own, mods = (problem.q, problem.k, problem.v, problem.sinks), problem.mods
    return own if mods is None else (*own, *mods.tensors, *(() if mods.opaque is None else mods.opaque.learned))


def detached(problem: Problem) -> Problem:
    return Problem._make(each.detach() if isinstance(each, Tensor) and each.requires_grad else each for each in problem)


def _as_tensors(result: Result | DualResult) -> tuple[Tensor, ...]:
    """An op cannot return None."""
    return tuple(result.lse.new_empty(0) if tensor is None else tensor for tensor in result)


def _as_asked(problem: Problem, *results: Any) -> Result:
    out, lse, stats, max_scores = results
    return Result(out, lse, stats if problem.return_stats else None, max_scores if problem.return_max_scores else None)


def _listed(gradients: Gradients) -> list[Tensor]:
    return [tensor for tensor in (*gradients[:4], *gradients.captured) if tensor is not None]


def _gradients_from(listed: Sequence[Tensor], problem: Problem) -> Gradients:
    q, k, v, *rest = listed
    return Gradients(q, k, v, None if problem.sinks is None else rest.pop(0), tuple(rest))
