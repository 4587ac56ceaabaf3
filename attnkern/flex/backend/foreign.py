"""Programs for the mods that our kernels cannot run: each operation that they lack stays a call into PyTorch."""

import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from attnkern import _torch
from attnkern.mods.ir.builder import Builder, Value
from attnkern.mods.ir.derivative import load_gradients, with_slope
from attnkern.mods.ir.program import FOREIGN, Program
from attnkern.mods.ir.tape import Argument, Tracer, Untraceable, name_of
from attnkern.mods.ir.traced import TracedMods
from attnkern.mods.lower import Lowering, Trace
from attnkern.mods.lower.promotion import Scalar, builder_of, computed, result_type
from attnkern.mods.trace import placed
from attnkern.mods.trace.modes import InsideMod


def as_programs(mods: TracedMods, q: Tensor) -> TracedMods:
    """The same mods, with nothing opaque. Raises Untraceable for more than arithmetic on single elements."""
    assert mods.opaque is not None
    mask, score, tensors = mods.mask, mods.score, list(mods.tensors)
    if mods.opaque.mask_mod is not None:
        mask = _both(mask, _traced(mods.opaque.mask_mod, q, tensors, first_input=1))
    if mods.opaque.score_mod is not None:
        score = _in_turn(score, _traced(mods.opaque.score_mod, q, tensors, first_input=0))
    return TracedMods(mask, score, tuple(placed(tensor, q) for tensor in tensors), mods.grid)


def unfusable(mods: TracedMods, needs_gradient: bool) -> Iterator[str]:
    """The operations among those of `as_programs` that Inductor has no code for."""
    programs = [mods.mask, mods.score]
    if needs_gradient and mods.score is not None:
        wanted = tuple(slot for slot in mods.score.slots if mods.tensors[slot].requires_grad)
        programs += [with_slope(mods.score), load_gradients(mods.score, wanted)[0]]
    for program in filter(None, programs):
        for op, _, operands, _ in program.steps:
            if op in FOREIGN and not _is_fusable(op, tuple(program.steps[operand].dtype for operand in operands)):
                yield f"{'the derivative of ' if '/' in op else ''}{op.partition('@')[0]}"


def _traced(mod: Callable[..., Tensor], q: Tensor, tensors: list[Tensor], first_input: int) -> Program:
    def program_of(tracer: Tracer, result: Argument) -> Program:
        tape = tuple(tracer.tape)
        return _lowered(Trace(tape, result, tracer.tensor_types(), torch.float32, torch.get_default_dtype()))

    tracer = Tracer(q, tensors, lambda tracer, position: program_of(tracer, position).steps[-1].dtype)
    inputs = tracer.new_inputs()
    try:
        with InsideMod(inputs[1]):
            return program_of(tracer, tracer.encode(mod(*inputs[first_input:5])))
    except Untraceable:
        raise
    except Exception as error:
        raise Untraceable(f"what torch.fx cannot trace ({error})") from error


@functools.lru_cache(maxsize=256)
def _lowered(recorded: Trace) -> Program:
    lowering = _WithCalls(recorded)
    result = lowering.element(lowering.decoded(recorded.result))
    return lowering.builder.program(computed(lowering.builder, result, result_type(result)).to(result_type(result)))


class _WithCalls(Lowering):
    def run(self, target: Any, arguments: tuple[Argument, ...], keywords: tuple[tuple[str, Argument], ...]) -> Any:
        try:
            return super().run(target, arguments, keywords)
        except Untraceable:
            given = [self.element(self.decoded(argument)) for argument in (*arguments, *dict(keywords).values())]
        return _call(target, [x.value if isinstance(x, Scalar) else x for x in given], tuple(dict(keywords)))


def _call(target: Any, given: list[Any], keywords: tuple[str, ...]) -> Value:
    """The last of `given` are the values of the `keywords`."""
    if any(isinstance(x, tuple | list) for x in given):
        raise Untraceable(f"{name_of(target)} of a tensor with axes")
    operands, positional = [x for x in given if isinstance(x, Value)], len(given) - len(keywords)
    constants = [... if isinstance(x, Value) else x for x in given]

    def function(*tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        values = [next(remaining) if constant is ... else constant for constant in constants]
        named = dict(zip(keywords, values[positional:], strict=True))
        if isinstance(target, str):
            return getattr(values[0], target)(*values[1:positional], **named)
        return target(*values[:positional], **named)

    with _torch.without_dispatch_modes(), _torch.without_torch_function():
        sample = function(*(torch.ones((), dtype=operand.dtype, device="cpu") for operand in operands))
    if not isinstance(sample, Tensor) or sample.ndim:
        raise Untraceable(f"{name_of(target)}, which gives more than one element")
    # Compiled code is kept under this name, so it must mean the same in every process.
    identity = getattr(target, "__module__", None), getattr(target, "__qualname__", str(target)), constants, keywords
    op = f"{name_of(target)}@{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    FOREIGN[op] = function
    FOREIGN.update({f"{op}/{index}": functools.partial(_slope, function, index) for index in range(len(operands))})
    return builder_of(*operands).step(op, sample.dtype, operands)


def _slope(function: Callable[..., Tensor], index: int, *tensors: Tensor) -> Tensor:
    return torch.func.grad(function, index)(*tensors).float()


@functools.cache
def _is_fusable(op: str, dtypes: tuple[torch.dtype, ...]) -> bool:
    decompositions, lowerings = _torch.inductor_decompositions(), _torch.inductor_lowerings
    with _torch.without_dispatch_modes():
        samples = [torch.ones((), dtype=dtype, device="cpu") for dtype in dtypes]
        try:
            graph = make_fx(lambda *tensors: FOREIGN[op](*tensors), decompositions)(*samples).graph
        except RuntimeError:  # it has no derivative, or reads a value on the host
            return False
    graph.eliminate_dead_code()
    targets = [node.target for node in graph.nodes if isinstance(node.target, _torch.OpOverload)]
    return all(target in lowerings and target not in _torch.inductor_fallbacks for target in targets)


@functools.lru_cache(maxsize=256)
def _both(first: Program | None, second: Program) -> Program:
    if first is None:
        return second
    builder = Builder()
    return builder.program(builder.copy(first)[first.results[0]] & builder.copy(second)[second.results[0]])


@functools.lru_cache(maxsize=256)
def _in_turn(first: Program | None, second: Program) -> Program:
    """`second` takes the result of `first` for its score."""
    builder = Builder()
    score = builder.step("score", torch.float32) if first is None else builder.copy(first)[first.results[0]]
    values: list[Value] = []
    for op, dtype, operands, constant in second.steps:
        values.append(score if op == "score" else builder.step(op, dtype, [values[x] for x in operands], constant))
    return builder.program(values[second.results[0]].to(torch.float32))
