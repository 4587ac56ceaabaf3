"""Both passes as Functions that `torch.func` can map and differentiate, and the second derivative.

An ordinary call does not come here: a Function of this kind binds its arguments anew each time, which costs host time.
`vmap` makes its samples part of the batch or of the heads, so that one launch serves them all.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from attnkern._torch import without_dynamo
from attnkern.backend import Unsupported
from attnkern.mods.ir.builder import Builder, Value
from attnkern.mods.ir.program import Program
from attnkern.mods.ir.traced import TracedMods
from attnkern.problem import Gradients, Outcome, Problem, Result
from attnkern.reference import unfused

Tensors = Sequence[Tensor | None]
Dims = Sequence[int | None]

# The tensors of a call: these fields, the grid of a BlockMask, and then those that the mods read.
_FIELDS = (
    *("q", "k", "v", "sinks", "alibi_slopes", "q_descale", "k_descale", "v_descale"),
    *("dropout_seed", "cu_seqlens_q", "cu_seqlens_k", "cache_seqlens", "page_table", "cache_leftpad", "qv"),
)
_GRID, _CAPTURED = len(_FIELDS), len(_FIELDS) + 1
# Where the heads are in those that have any, and in an Outcome. The batch is always first.
_HEAD_AXES, _OUTCOME_HEAD_AXES = (2, 2, 2, 0, 1, 1, 1, 1), (2, 1, 2, 1)


class _Passes(NamedTuple):
    """Neither links to autograd."""

    forward: Any  # None once it has run
    backward: Callable[[Problem, Outcome], Gradients]


@dataclass(frozen=True)
class _Call:
    """All but the tensors, which must be a Function's own arguments for a transform to unwrap them."""

    passes: _Passes
    bare: Problem

    def problem(self, tensors: Sequence[Any]) -> Problem:
        if (mods := self.bare.mods) is not None:
            grid = None if mods.grid is None else mods.grid._replace(kinds=tensors[_GRID])
            mods = mods._replace(tensors=tuple(tensors[_CAPTURED:]), grid=grid)
        return self.bare._replace(**dict(zip(_FIELDS, tensors, strict=False)), mods=mods)

    @staticmethod
    def of(passes: _Passes, problem: Problem) -> tuple["_Call", Tensors]:
        mods = problem.mods or TracedMods()
        tensors = (*(getattr(problem, name) for name in _FIELDS), mods.grid and mods.grid.kinds, *mods.tensors)
        return _Call(passes, _Call(passes, problem).problem([None] * len(tensors))), tensors

    @property
    def learned(self) -> list[int]:
        """The places of the tensors that get gradients, in the order of those."""
        return [0, 1, 2, 3, *(_CAPTURED + slot for slot in (self.bare.mods or TracedMods()).wanted)]


# Dynamo gives up on the transform, and would then compile each function that it calls.
@without_dynamo
def attend(forward: Callable[..., Result], backward: Callable[..., Gradients], problem: Problem) -> Result:
    call, tensors = _Call.of(_Passes(forward, backward), problem)
    return Result(*_Forward.apply(call, *tensors))


def differentiate(backward: Callable[..., Gradients], problem: Problem, outcome: Outcome) -> Gradients:
    """The backward pass, with results that can be differentiated again."""
    call, tensors = _Call.of(_Passes(None, backward), problem)
    q, k, v, sinks, *captured = _Backward.apply(call, *outcome, *tensors)
    return Gradients(q, k, v, sinks, tuple(captured))


def _refuse_tangents(ctx: Any, *tangents: Any) -> NoReturn:
    raise Unsupported("an input has a tangent and there is no forward-mode gradient: detach it")


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(call.passes.forward(call.problem(tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        (ctx.call, *tensors), (out, _, stats, max_scores) = inputs, output
        ctx.mark_non_differentiable(*(tensor for tensor in (stats, max_scores) if tensor is not None))
        ctx.save_for_backward(out, stats, *tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    @without_dynamo
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        out, stats, *tensors = ctx.saved_tensors
        problem, needs = ctx.call.problem(tensors)._replace(out_dtype=None), ctx.needs_input_grad[1 + _CAPTURED :]
        if (mods := problem.mods) is not None and mods.score is not None:
            problem = problem._replace(mods=mods._replace(wanted=tuple(filter(needs.__getitem__, mods.score.slots))))
        call = _Call.of(ctx.call.passes, problem)[0]
        out = out.to(problem.q.dtype)
        d_out = torch.zeros_like(out) if d_out is None else d_out.to(out.dtype)
        gradients = dict(zip(call.learned, _Backward.apply(call, out, stats, d_out, d_lse, *tensors), strict=True))
        return None, *map(gradients.get, range(len(tensors)))

    jvp = staticmethod(_refuse_tangents)

    @staticmethod
    def vmap(info: Any, in_dims: Dims, call: _Call, *tensors: Tensor | None) -> tuple[Tensors, int]:
        if (fold := _Fold.of(call, tensors, in_dims[1:], info.batch_size)) is None:
            return _one_by_one(_Forward, call, tensors, in_dims[1:], info.batch_size), 0
        whole, folded = _Call.of(call.passes, fold.problem(call, tensors, in_dims[1:]))
        return tuple(map(fold.split, _Forward.apply(whole, *folded), (2, 1, 1, 1))), 0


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
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[3:])

    @staticmethod
    @without_dynamo
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        """Computes the gradients again from the inputs, so the saved output needs no gradient of its own."""
        call, (d_out, d_lse, *tensors) = ctx.call, ctx.saved_tensors
        learned = {place: tensors[place] for place in call.learned if tensors[place] is not None}

        def results(learned: dict[int, Tensor]) -> Tensors:
            problem = call.problem([learned.get(place, tensor) for place, tensor in enumerate(tensors)])
            return unfused.attend(problem, "second derivative")[: 1 if d_lse is None else 2]

        def gradients(learned: dict[int, Tensor], d_results: tuple[Tensor, ...]) -> dict[int, Tensor]:
            return torch.func.vjp(results, learned)[1](d_results)[0]

        pull_back = torch.func.vjp(gradients, learned, (d_out,) if d_lse is None else (d_out, d_lse))[1]
        of_learned, of_results = pull_back(
            {p: x for p, x in zip(call.learned, cotangents, strict=True) if p in learned}
        )
        return None, None, None, *(*of_results, None)[:2], *map(of_learned.get, range(len(tensors)))

    jvp = staticmethod(_refuse_tangents)

    @staticmethod
    def vmap(info: Any, in_dims: Dims, call: _Call, *arguments: Tensor | None) -> tuple[Tensors, int]:
        tensors, dims = arguments[4:], in_dims[5:]
        if (fold := _Fold.of(call, tensors, dims, info.batch_size)) is None:
            return _one_by_one(_Backward, call, arguments, in_dims[1:], info.batch_size), 0
        whole, folded = _Call.of(call.passes, fold.problem(call, tensors, dims))
        gradients = _Backward.apply(whole, *map(fold.joined, arguments, in_dims[1:], _OUTCOME_HEAD_AXES), *folded)
        return (*map(fold.split, gradients[:4], _HEAD_AXES), *gradients[4:]), 0


def _one_by_one(function: Any, call: _Call, tensors: Tensors, dims: Dims, samples: int) -> Tensors:
    pairs = list(zip(tensors, dims, strict=True))
    results = [
        function.apply(call, *(x if x is None or dim is None else x.select(dim, sample) for x, dim in pairs))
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
