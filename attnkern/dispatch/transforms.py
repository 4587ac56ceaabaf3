"""The passes as Functions that `torch.func` can map and differentiate, forward mode, and second derivatives.

An ordinary call does not come here: a Function of this kind binds its arguments anew each time, which costs host time.
`vmap` makes its samples part of the batch or of the heads, so that one launch serves them all.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnkern import _torch
from attnkern._torch import without_dynamo
from attnkern.backend import Unsupported, why_no_tangent
from attnkern.mods.ir.builder import Builder, Value
from attnkern.mods.ir.program import Program
from attnkern.mods.ir.traced import TracedMods
from attnkern.problem import DualResult, Gradients, Outcome, Problem, Result, Tangents
from attnkern.reference import unfused

Tensors = Sequence[Tensor | None]
Dims = Sequence[int | None]

# The tensors of a call: these fields, the grid of a BlockMask, and then those that the mods read.
_FIELDS = (
    *("q", "k", "v", "sinks", "alibi_slopes", "q_descale", "k_descale", "v_descale", "key_indices"),
    *("dropout_seed", "cu_seqlens_q", "cu_seqlens_k", "cache_seqlens", "page_table", "cache_leftpad", "qv"),
)
_GRID, _CAPTURED = len(_FIELDS), len(_FIELDS) + 1
# Where the heads are in those that have any, in an Outcome and in a DualResult. The batch is always first.
_HEAD_AXES, _OUTCOME_HEAD_AXES, _RESULT_HEAD_AXES = (2, 2, 2, 0, 1, 1, 1, 1, 2), (2, 1, 2, 1), (2, 1, 1, 1, 2, 1)
_RESULTS = len(Result._fields)


class Passes(NamedTuple):
    """None links to autograd."""

    forward: Any  # This and `jvp` may be None once the forward pass has run
    backward: Callable[[Problem, Outcome], Gradients]
    jvp: Any


@dataclass(frozen=True)
class _Call:
    """All but the tensors, which must be a Function's own arguments for a transform to unwrap them."""

    passes: Passes
    bare: Problem

    def problem(self, tensors: Sequence[Any]) -> Problem:
        if (mods := self.bare.mods) is not None:
            grid = None if mods.grid is None else mods.grid._replace(kinds=tensors[_GRID])
            mods = mods._replace(tensors=tuple(tensors[_CAPTURED:]), grid=grid)
        return self.bare._replace(**dict(zip(_FIELDS, tensors, strict=False)), mods=mods)

    @staticmethod
    def of(passes: Passes, problem: Problem) -> tuple["_Call", Tensors]:
        mods = problem.mods or TracedMods()
        tensors = (*(getattr(problem, name) for name in _FIELDS), mods.grid and mods.grid.kinds, *mods.tensors)
        return _Call(passes, _Call(passes, problem).problem([None] * len(tensors))), tensors

    @property
    def learned(self) -> list[int]:
        """The places of the tensors that get gradients, in the order of those."""
        return [0, 1, 2, 3, *(_CAPTURED + slot for slot in (self.bare.mods or TracedMods()).wanted)]

    @property
    def moved(self) -> list[int]:
        """Likewise of those that may have tangents."""
        return [0, 1, 2, 3, 4, *self.learned[4:]]

    def wanting(self, of_captured: Sequence[bool]) -> "_Call":
        """With derivatives for these of the tensors that the score function reads."""
        if (mods := self.bare.mods) is None or mods.score is None:
            return self
        wanted = tuple(slot for slot in mods.score.slots if of_captured[slot])
        return _Call(self.passes, self.bare._replace(mods=mods._replace(wanted=wanted)))

    def results(self, *tensors: Tensor | None) -> Tensors:
        """The output and the lse, by plain PyTorch."""
        return unfused.attend(self.problem(tensors), "second derivative")[:2]


# Dynamo gives up on the transform, and would then compile each function that it calls.
@without_dynamo
def attend(passes: Passes, problem: Problem) -> Result:
    call, tensors = _Call.of(passes, problem)
    return Result(*_forward(call, *[None] * _RESULTS, *tensors))


def differentiate(backward: Callable[..., Gradients], problem: Problem, outcome: Outcome) -> Gradients:
    """The backward pass, with results that can be differentiated again."""
    call, tensors = _Call.of(Passes(None, backward, None), problem)
    q, k, v, sinks, *captured = _Backward.apply(call, *outcome, *tensors)
    return Gradients(q, k, v, sinks, tuple(captured))


def _forward(call: _Call, *arguments: Tensor | None) -> Sequence[Any]:
    """`_Forward.apply`. PyTorch asks for tangents only after a forward pass, so one kernel does both beforehand."""
    tensors = arguments[_RESULTS:]
    if arguments[0] is None and _torch.is_forward_mode_innermost():
        primals, tangents = zip(*map(_unpacked, tensors), strict=True)
        if any(tangent is not None for tangent in tangents):
            out, lse, *rest, t_out, t_lse = _with_tangents(call, primals, tangents)
            arguments = (forward_ad.make_dual(out, t_out), forward_ad.make_dual(lse, t_lse), *rest, *tensors)
            if not (call.problem(tensors).needs_gradient or _torch.is_forward_mode_nested()):
                return arguments[:_RESULTS]  # There is nothing to link.
    return _Forward.apply(call, *arguments)


def _unpacked(tensor: Any) -> tuple[Any, Tensor | None]:
    return forward_ad.unpack_dual(tensor) if _torch.has_tangent(tensor) else (tensor, None)


def _with_tangents(call: _Call, tensors: Sequence[Any], tangents: Tensors) -> DualResult:
    if (reason := why_no_tangent(call.problem(tensors))) is not None:
        raise Unsupported(reason)
    call = call.wanting([tangent is not None for tangent in tangents[_CAPTURED:]])
    given = (None if (x := tangents[place]) is None else x.to(tensors[place].dtype) for place in call.moved)
    return DualResult(*_Jvp.apply(call, *given, *tensors))


class _Forward(torch.autograd.Function):
    """Takes a Result, and then the tensors of the call. If that Result is known already, this only links it."""

    @staticmethod
    def forward(call: _Call, *arguments: Tensor | None) -> tuple[Tensor | None, ...]:
        if arguments[0] is None:
            return tuple(call.passes.forward(call.problem(arguments[_RESULTS:])))
        return tuple(None if known is None else known.detach() for known in arguments[:_RESULTS])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.call, tensors, (out, _, stats, max_scores) = inputs[0], inputs[1 + _RESULTS :], output
        ctx.mark_non_differentiable(*(tensor for tensor in (stats, max_scores) if tensor is not None))
        ctx.save_for_backward(out, stats, *tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    @without_dynamo
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        out, stats, *tensors = ctx.saved_tensors
        call = _Call(ctx.call.passes, ctx.call.bare._replace(out_dtype=None))
        call, out = call.wanting(ctx.needs_input_grad[1 + _RESULTS + _CAPTURED :]), out.to(tensors[0].dtype)
        d_out = torch.zeros_like(out) if d_out is None else d_out.to(out.dtype)
        gradients = dict(zip(call.learned, _Backward.apply(call, out, stats, d_out, d_lse, *tensors), strict=True))
        return None, *[None] * _RESULTS, *map(gradients.get, range(len(tensors)))

    @staticmethod
    @without_dynamo
    def jvp(ctx: Any, _: None, *given: Tensor | None) -> Tensors:
        (t_out, t_lse), tangents = given[:2], given[_RESULTS:]
        if t_out is None:
            # Another transform hid these tangents from `_forward`.
            with _torch.forward_grad_enabled(True):
                *_results, t_out, t_lse = _with_tangents(ctx.call, _primals(ctx), tangents)
        return t_out, t_lse, None, None

    @staticmethod
    def vmap(info: Any, in_dims: Dims, call: _Call, *arguments: Tensor | None) -> tuple[Tensors, int]:
        tensors, dims = arguments[_RESULTS:], in_dims[1 + _RESULTS :]
        if (fold := _Fold.of(call, tensors, dims, info.batch_size)) is None:
            return _one_by_one(_forward, call, arguments, in_dims[1:], info.batch_size), 0
        whole, folded = _Call.of(call.passes, fold.problem(call, tensors, dims))
        result = _forward(whole, *map(fold.joined, arguments, in_dims[1:], _RESULT_HEAD_AXES[:_RESULTS]), *folded)
        return tuple(map(fold.split, result, _RESULT_HEAD_AXES)), 0


class _Jvp(torch.autograd.Function):
    """Takes the tangents of the `moved` tensors, and then the tensors of the call. It links only the tangents.

    A loss of the output alone thus neither keeps the graph of the tangents, nor goes through it.
    """

    @staticmethod
    def forward(call: _Call, *arguments: Any) -> tuple[Tensor | None, ...]:
        count = len(call.moved)
        tangents = Tangents._make((*arguments[:5], arguments[5:count]))
        return tuple(call.passes.jvp(call.problem(arguments[count:]), tangents))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.mark_non_differentiable(*(tensor for tensor in output[:_RESULTS] if tensor is not None))
        _save_inputs(ctx, inputs[0], inputs[1:])

    @staticmethod
    def plain(call: _Call, *arguments: Tensor | None) -> Tensors:
        tangents, tensors = dict(zip(call.moved, arguments, strict=False)), arguments[len(call.moved) :]
        return _pushed_forward(call.results, tensors, [tangents.get(place) for place in range(len(tensors))])

    @staticmethod
    @without_dynamo
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        plain = functools.partial(_Jvp.plain, ctx.call)
        return None, *_pulled_back(plain, ctx.saved_tensors, ctx.needs_input_grad[1:], cotangents[_RESULTS:])

    @staticmethod
    @without_dynamo
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensors:
        plain = functools.partial(_Jvp.plain, ctx.call)
        with _torch.forward_grad_enabled(True):
            return *[None] * _RESULTS, *_pushed_forward(plain, _primals(ctx), tangents)

    @staticmethod
    def vmap(info: Any, in_dims: Dims, call: _Call, *arguments: Any) -> tuple[Tensors, Dims]:
        count = len(call.moved)
        tensors, dims = arguments[count:], in_dims[1 + count :]
        if (fold := _Fold.of(call, tensors, dims, info.batch_size)) is None:
            results: Sequence[Any] = _one_by_one(_Jvp.apply, call, arguments, in_dims[1:], info.batch_size)
        else:
            whole, folded = _Call.of(call.passes, fold.problem(call, tensors, dims))
            own = map(fold.joined, arguments[:5], in_dims[1:], _HEAD_AXES)
            captured = map(fold.leading, arguments[5:count], in_dims[6:])
            results = tuple(map(fold.split, _Jvp.apply(whole, *own, *captured, *folded), _RESULT_HEAD_AXES))
        if any(dim is not None for dim in dims):
            return results, (0,) * len(results)
        # As in `jacfwd`, only the tangents differ.
        shared = (x if x is None else x[0] for x in results[:_RESULTS])
        return (*shared, *results[_RESULTS:]), (*[None] * _RESULTS, 0, 0)


class _Backward(torch.autograd.Function):
    """Takes an Outcome, and then the tensors of the call."""

    @staticmethod
    def forward(call: _Call, out: Tensor, stats: Any, d_out: Tensor, d_lse: Any, *tensors: Any) -> tuple[Any, ...]:
        stats = out.new_empty(0) if stats is None else stats.contiguous()
        outcome = Outcome(out.contiguous(), stats, d_out, None if d_lse is None else d_lse.contiguous())
        gradients = call.passes.backward(call.problem(tensors), outcome)
        return *gradients[:4], *gradients.captured

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        _save_inputs(ctx, inputs[0], inputs[3:])

    @staticmethod
    def plain(call: _Call, d_out: Tensor, d_lse: Tensor | None, *tensors: Tensor | None) -> Tensors:
        """Computes the gradients again from the inputs, so the saved output needs no derivative of its own."""
        needs = [place in call.learned and tensor is not None for place, tensor in enumerate(tensors)]
        gradients = _pulled_back(call.results, tensors, needs, (d_out, d_lse))
        return [gradients[place] for place in call.learned]

    @staticmethod
    @without_dynamo
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        plain = functools.partial(_Backward.plain, ctx.call)
        return None, None, None, *_pulled_back(plain, ctx.saved_tensors, ctx.needs_input_grad[3:], cotangents)

    @staticmethod
    @without_dynamo
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensors:
        with _torch.forward_grad_enabled(True):
            return _pushed_forward(functools.partial(_Backward.plain, ctx.call), _primals(ctx), tangents[3:])

    @staticmethod
    def vmap(info: Any, in_dims: Dims, call: _Call, *arguments: Tensor | None) -> tuple[Tensors, int]:
        tensors, dims = arguments[4:], in_dims[5:]
        if (fold := _Fold.of(call, tensors, dims, info.batch_size)) is None:
            return _one_by_one(_Backward.apply, call, arguments, in_dims[1:], info.batch_size), 0
        whole, folded = _Call.of(call.passes, fold.problem(call, tensors, dims))
        gradients = _Backward.apply(whole, *map(fold.joined, arguments, in_dims[1:], _OUTCOME_HEAD_AXES), *folded)
        return (*map(fold.split, gradients[:4], _HEAD_AXES), *gradients[4:]), 0


def _save_inputs(ctx: Any, call: _Call, tensors: Tensors) -> None:
    ctx.call = call
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)


def _primals(ctx: Any) -> Tensors:
    """A `jvp` turns forward mode on again for the outer levels, and must then not see the tangents of its own."""
    return [_unpacked(tensor)[0] for tensor in ctx.saved_tensors]


def _pulled_back(
    function: Callable[..., Tensors], inputs: Tensors, needs: Sequence[bool], cotangents: Tensors
) -> Tensors:
    """The gradients of the inputs that need one. As an input, a result or a cotangent, None is left out."""
    wanted = {place: inputs[place] for place, is_needed in enumerate(needs) if is_needed}
    given = {place: cotangent for place, cotangent in enumerate(cotangents) if cotangent is not None}

    def restricted(wanted: dict[int, Tensor]) -> dict[int, Tensor | None]:
        results = function(*(wanted.get(place, tensor) for place, tensor in enumerate(inputs)))
        return {place: results[place] for place in given}

    gradients = torch.func.vjp(restricted, wanted)[1](given)[0] if given else {}
    return tuple(map(gradients.get, range(len(inputs))))


def _pushed_forward(function: Callable[..., Tensors], inputs: Tensors, tangents: Tensors) -> Tensors:
    """The results' tangents, as the transpose of the pull-back: `torch.func.jvp` cannot run inside a dual level."""
    zeros = [None if result is None else torch.zeros_like(result) for result in function(*inputs)]
    moves = [tangent is not None for tangent in tangents]
    has_result = [zero is not None for zero in zeros]
    return _pulled_back(lambda *each: _pulled_back(function, inputs, moves, each), zeros, has_result, tangents)


def _one_by_one(apply: Any, call: _Call, tensors: Tensors, dims: Dims, samples: int) -> Tensors:
    pairs = list(zip(tensors, dims, strict=True))
    results = [
        apply(call, *(x if x is None or dim is None else x.select(dim, sample) for x, dim in pairs))
        for sample in range(samples)
    ]
    return tuple(None if each[0] is None else torch.stack(each) for each in zip(*results, strict=True))


@dataclass(frozen=True)
class _Fold:
    """Lays the samples end to end, along the batch if that is enough: along the heads it takes copies."""

    samples: int
    is_by_head: bool

    @staticmethod
    def of(call: _Call, tensors: Tensors, dims: Dims, samples: int) -> "_Fold | None":
        """None where the dropout mask would change, a cache would be copied, or the samples' offsets differ."""
        problem = call.problem(tensors)
        if problem.dropout_p or problem.is_cached or any(dim is not None for dim in dims[len(_HEAD_AXES) : _GRID]):
            return None
        return _Fold(samples, is_by_head=problem.is_packed or problem.sinks is not None)

    def leading(self, tensor: Tensor, dim: int | None) -> Tensor:
        return tensor.expand(self.samples, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    def joined(self, tensor: Any, dim: int | None, head_axis: int) -> Any:
        axis = head_axis if self.is_by_head else 0
        return None if tensor is None else self.leading(tensor, dim).movedim(0, axis).flatten(axis, axis + 1)

    def split(self, tensor: Tensor | None, head_axis: int) -> Tensor | None:
        axis = head_axis if self.is_by_head else 0
        if tensor is None:
            return None
        return tensor.unflatten(axis, (self.samples, tensor.shape[axis] // self.samples)).movedim(axis, 0).contiguous()

    def problem(self, call: _Call, tensors: Tensors, dims: Dims) -> Problem:
        folded: list[Any] = [*map(self.joined, tensors, dims, _HEAD_AXES), *tensors[len(_HEAD_AXES) :]]
        if (mods := call.bare.mods) is None:
            return call.problem(folded)
        size = folded[0].shape[2 if self.is_by_head else 0] // self.samples
        if (kinds := tensors[_GRID]) is not None and (dims[_GRID] is not None or kinds.shape[self.is_by_head] > 1):
            sizes = [size if axis == 1 + self.is_by_head else -1 for axis in range(5)]
            folded[_GRID] = self.joined(self.leading(kinds, dims[_GRID]).expand(sizes), 0, 1).contiguous()
        # Each sample has a gradient of its own, even for a tensor that they share.
        slots = tuple(slot for slot, dim in enumerate(dims[_CAPTURED:]) if dim is not None or slot in mods.wanted)
        for place in (_CAPTURED + slot for slot in slots):
            folded[place] = self.leading(folded[place], dims[place])
        problem, index = call.problem(folded), "h" if self.is_by_head else "b"
        assert problem.mods is not None
        mask, score = (program and _by_sample(program, index, size, slots) for program in (mods.mask, mods.score))
        return problem._replace(mods=problem.mods._replace(mask=mask, score=score))


@functools.lru_cache(maxsize=256)
def _by_sample(program: Program, index: str, size: int, slots: tuple[int, ...]) -> Program:
    """For an input `index` that counts `size` for each sample, where the tensors in `slots` have the sample first."""
    builder = Builder()
    joint, values = builder.step(index, torch.int32), list[Value]()
    for op, dtype, operands, constant in program.steps:
        sample = [joint.apply("floordiv", size)] if op == "load" and constant in slots else []
        own = builder.step(op, dtype, sample + [values[operand] for operand in operands], constant)
        values.append(joint.apply("mod", size) if op == index else own)
    return builder.program(*(values[result] for result in program.results))
