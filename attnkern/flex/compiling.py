"""Compiles a function once for each kind of problem, so that Dynamo's limit on recompilations never unfuses one."""

import types
from collections.abc import Callable, Hashable
from typing import Any

import torch

from attnkern._torch import FailOnRecompileLimitHit
from attnkern.backend import Unsupported

_SWITCHED_OFF = "variant 'flex_inductor' cannot run: torch.compile is switched off, and would run it unfused"
_COMPILED: dict[Hashable, Callable[..., Any]] = {}


def run(function: Any, kind: Hashable, arguments: tuple[Any, ...], deterministic: bool = False) -> Any:
    """`kind` is what PyTorch specialises on. Anything that it misses costs a recompilation, never a wrong result."""
    key = (function, kind, deterministic)
    if (compiled := _COMPILED.get(key)) is None:
        compiled = _COMPILED[key] = _compile_afresh(function, deterministic)
    try:
        return compiled(*arguments)
    except FailOnRecompileLimitHit:
        # Dynamo also recompiles for global state, such as the thread count, and the user may lower its limit.
        compiled = _COMPILED[key] = _compile_afresh(function, deterministic)
        return compiled(*arguments)


def require_dynamo() -> None:
    if not torch.compiler.is_dynamo_compiling():
        raise Unsupported(_SWITCHED_OFF)


def _compile_afresh(function: Any, deterministic: bool) -> Callable[..., Any]:
    """Dynamo limits the recompilations of a code object, so each kind gets its own copy of the code."""
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(
        copy, fullgraph=True, dynamic=False, options={"deterministic": True} if deterministic else None
    )
