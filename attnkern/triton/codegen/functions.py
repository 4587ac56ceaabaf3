"""Turns Programs into jit functions, and hands them to a kernel with the tensors that they read."""

import functools
import hashlib
import linecache
import operator
import threading
import weakref
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attnkern.mods.ir.builder import Builder, Value
from attnkern.mods.ir.derivative import load_gradients, with_slope
from attnkern.mods.ir.program import Program
from attnkern.mods.ir.traced import TracedMods, with_grid_in_mask
from attnkern.problem import Problem
from attnkern.triton.codegen.analysis import divisor_in_scale, has_slope
from attnkern.triton.codegen.loops import rolled, rolled_shares
from attnkern.triton.codegen.writer import Context, Writer, arguments_of, form_of
from attnkern.triton.common import primitives
from attnkern.triton.common.mods import MOST_CLAUSES, KernelMods
from attnkern.triton.common.scoring import tanh


@functools.lru_cache(512)
def clauses_of(mask: Program) -> tuple[Program, ...]:
    builder = Builder()
    values, most = builder.copy(mask), MOST_CLAUSES.value
    split: list[list[Value]] = []
    for (op, _, operands, _), value in zip(mask.steps, values, strict=True):
        sides = sorted((split[operand] for operand in operands), key=len)
        if op == "and":
            clauses = list(dict.fromkeys(split[operands[0]] + split[operands[1]]))
        elif op == "or" and len(sides[0]) == 1:
            # A BlockMask has this form: a full block, or a partial one and the mask.
            clauses = [sides[0][0] | clause for clause in sides[1]]
        else:
            clauses = [value]
        if len(clauses) > most:
            clauses[most - 1 :] = [functools.reduce(operator.and_, clauses[most - 1 :])]
        split.append(clauses)
    return tuple(builder.program(clause) for clause in split[mask.results[0]])


_KEPT = 512
_SCOPE = {**vars(primitives), "__name__": __name__, "tl": tl, "tanh": tanh}
# Equal lines give the same function, so that Triton compiles a kernel once for all the contexts that lead to them.
_defined: "weakref.WeakValueDictionary[str, triton.JITFunction]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


@functools.lru_cache(_KEPT)
def score_function(program: Program, context: Context) -> triton.JITFunction:
    """`(score, pairs, captured)` to the Program's results."""
    program = rolled(program)
    results = ", ".join(f"v{result}" for result in program.results)
    return _define("score, pairs, captured", Writer(program, context).lines(), results)


@functools.lru_cache(_KEPT)
def mask_function(mask: Program, context: Context) -> triton.JITFunction:
    """`(pairs, captured, CLAUSE)` to whether that clause of the mask holds."""
    lines = []
    for number, clause in enumerate(map(rolled, clauses_of(mask))):
        lines.append(f"if CLAUSE == {number}:")
        lines += (f"    {line}" for line in (*Writer(clause, context).lines(), f"holds = v{clause.results[0]}"))
    return _define("pairs, captured, CLAUSE: tl.constexpr", lines, "holds")


@functools.lru_cache(_KEPT)
def index_function(program: Program, context: Context) -> triton.JITFunction:
    """`(pairs, captured)` to the one result of a Program that reads no score."""
    program = rolled(program)
    return _define("pairs, captured", Writer(program, context).lines(), f"v{program.results[0]}")


@functools.lru_cache(_KEPT)
def share_function(score: Program, wanted: tuple[int, ...], context: Context) -> triton.JITFunction:
    """For each share it calls `ADD(sums, its tensor's place in wanted, factor, index in the contiguous gradient)`."""
    program, shares = rolled_shares(*load_gradients(score, wanted))
    writer = Writer(program, context)
    lines = writer.lines()
    for share, counter in shares:
        factor, *indices = steps = [program.results[position] for position in (share.factor, *share.indices)]
        call = f"ADD(sums, {wanted.index(share.slot)}, v{factor}, {writer.flat_index(share.slot, indices)})"
        lines += [call] if counter is None else writer.loop(program.results[counter], steps, call)
    return _define("score, pairs, captured, ADD: tl.constexpr, sums", lines, "")


def _define(parameters: str, lines: list[str], results: str) -> triton.JITFunction:
    body = "".join(f"    {line}\n" for line in (*lines, f"return {results}"))
    name = f"mod_{hashlib.sha256((parameters + body).encode()).hexdigest()[:32]}"
    source, filename = f"def {name}({parameters}):\n{body}", f"<attnkern {name}>"
    with _lock:
        if (function := _defined.get(name)) is None:
            # Triton reads a function's source, and hashes it into the key of every kernel that is handed it.
            linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
            scope: dict[str, Any] = dict(_SCOPE)
            exec(compile(source, filename, "exec"), scope)
            function = _defined[name] = triton.jit(scope[name])
    return function


ABSENT = tl.constexpr(False)


class Lowered(NamedTuple):
    mods: KernelMods  # without lists
    traced: TracedMods  # whose mask is right for every pair, with or without a BlockMask
    context: Context


def mods_of(problem: Problem) -> KernelMods | None:
    """For a forward kernel that reads no block lists, and whose tiles may hold any queries."""
    return None if problem.mods is None else lower(problem).mods


def lower(problem: Problem, rows: int = 0, keys: int = 0, *, keys_down: bool = False) -> Lowered:
    """For blocks of `rows` queries and `keys` keys that start at multiples of those."""
    assert problem.mods is not None
    traced = with_grid_in_mask(problem.mods)
    biases = _biases(traced.score) | _biases(traced.mask)
    forms = tuple(form_of(tensor, slot in biases) for slot, tensor in enumerate(traced.tensors))
    # Positions in a cache start anywhere.
    tile = (0, 0) if problem.is_cached else (rows, keys)
    context = Context(forms, problem.is_cached, problem.q.dtype != torch.float32, divisor_in_scale(problem), *tile)
    constants = _constants(traced.score, traced.mask, context, keys_down)
    return Lowered(KernelMods(arguments_of(traced.tensors) or ABSENT, ABSENT, *constants), traced, context)


@functools.lru_cache(512)
def _biases(program: Program | None) -> frozenset[int]:
    steps = () if program is None else program.steps
    loads = (step for step in steps if step.op == "load")
    return frozenset(int(load.constant or 0) for load in loads if any(steps[x].op == "row" for x in load.operands))


@functools.lru_cache(512)
def _constants(score: Program | None, mask: Program | None, context: Context, keys_down: bool) -> tuple[Any, ...]:
    # The functions are not wrapped as constexprs: Triton's cache on disk would then know them by name alone.
    functions = (
        ABSENT if score is None else score_function(score, context),
        score_function(with_slope(score), context) if score is not None and has_slope(score) else ABSENT,
        ABSENT if mask is None else mask_function(mask, context),
    )
    clauses = 0 if mask is None else len(clauses_of(mask))
    switches = (score is not None, has_slope(score), mask is not None, clauses, context.is_cached, keys_down)
    return (*functions, *map(tl.constexpr, switches))
