"""Turns Programs into jit functions."""

import functools
import hashlib
import linecache
import threading
import weakref
from typing import Any

import triton
import triton.language as tl

from attnkern.mods.derivative import load_gradients
from attnkern.mods.program import Program
from attnkern.triton.device import primitives
from attnkern.triton.device.scoring import tanh
from attnkern.triton.mods.clauses import clauses_of
from attnkern.triton.mods.source import Context, Writer

_KEPT = 512
_SCOPE = {**vars(primitives), "__name__": __name__, "tl": tl, "tanh": tanh}
# Equal lines give the same function, so that Triton compiles a kernel once for all the contexts that lead to them.
_defined: "weakref.WeakValueDictionary[str, triton.JITFunction]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


@functools.lru_cache(_KEPT)
def score_function(program: Program, context: Context) -> triton.JITFunction:
    """`(score, pairs, captured)` to the Program's results."""
    results = ", ".join(f"v{result}" for result in program.results)
    return _define("score, pairs, captured", Writer(program, context).lines(), results)


@functools.lru_cache(_KEPT)
def mask_function(mask: Program, context: Context) -> triton.JITFunction:
    """`(pairs, captured, CLAUSE)` to whether that clause of the mask holds."""
    lines = []
    for number, clause in enumerate(clauses_of(mask)):
        lines.append(f"if CLAUSE == {number}:")
        lines += (f"    {line}" for line in (*Writer(clause, context).lines(), f"holds = v{clause.results[0]}"))
    return _define("pairs, captured, CLAUSE: tl.constexpr", lines, "holds")


@functools.lru_cache(_KEPT)
def index_function(program: Program, context: Context) -> triton.JITFunction:
    """`(pairs, captured)` to the one result of a Program that reads no score."""
    return _define("pairs, captured", Writer(program, context).lines(), f"v{program.results[0]}")


@functools.lru_cache(_KEPT)
def share_function(score: Program, wanted: tuple[int, ...], context: Context) -> triton.JITFunction:
    """`(score, pairs, captured)` to two tuples: each share's factor, and its index in the contiguous gradient."""
    program, shares = load_gradients(score, wanted)
    writer, factors, indices = Writer(program, context), "", ""
    for share in shares:
        factors += f"v{program.results[share.factor]}, "
        indices += f"{writer.flat_index(share.slot, [program.results[index] for index in share.indices])}, "
    return _define("score, pairs, captured", writer.lines(), f"({factors}), ({indices})")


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
