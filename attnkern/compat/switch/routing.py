"""Decides for each call between our function and the one that it replaced, and counts where the calls went."""

import functools
import inspect
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnkern import _torch, replay
from attnkern.api import invariance
from attnkern.backend import Unsupported
from attnkern.dispatch import backends, call_log, slow_path
from attnkern.problem import Problem

Function = Callable[..., Any]
# Says why a call is left to the original.
Objection = Callable[..., str | None]

# `isinstance` is slow for what is no tensor.
_PLAIN = (Tensor, type(None), bool, float, int, torch.nn.Parameter, *_torch.TRACING_TENSORS)
# The names under which the replaced functions take their values.
_VALUES = ("value", "v_cache", "v", "kv", "qkv")


class Route(NamedTuple):
    function: str
    is_ours: bool
    reason: str | None  # why no kernel ran it
    is_traced: bool  # by torch.compile. The runs of a graph are not seen

    def described(self, count: int) -> str:
        what = ("trace" if self.is_traced else "call") + "s" * (count != 1)
        where = "attnkern's torch variant" if self.is_ours else "the original"
        return f"{what} of {self.function}: " + (f"{where} ({self.reason})" if self.reason else "attnkern's kernels")


is_on = False
avoids_losses = True
counts: Counter[Route] = Counter()
# For `small_calls.py`: a call with less work goes straight to the original, and is counted here by function.
least_work = 0
small_calls: dict[str, int] = {}


def weighs_speed() -> bool:
    """The originals' kernels are not invariant, and lack forward mode."""
    return avoids_losses and not (invariance.is_on or _torch.has_dual_level())


def stand_in(
    ours: Function, original: Function | None, why_slower: Objection, *, prefix: str = "", may_decode: bool = False
) -> Function:
    """Without `may_decode`, head dims that only `split_kv` takes are left to the original: it is slow in prefill."""
    parameters = list(inspect.signature(ours).parameters)
    query_name, value_name = parameters[0], next(each for each in _VALUES if each in parameters)
    value_place = parameters.index(value_name)

    def objection(*arguments: Any, **keywords: Any) -> str | None:
        query: Any = arguments[0] if arguments else keywords.get(query_name)
        value: Any = arguments[value_place] if len(arguments) > value_place else keywords.get(value_name)
        if reason := objection_to_tensors(query, value, (*arguments, *keywords.values())):
            return reason
        if weighs_speed() and original is not None and (reason := why_slower(query, value, arguments, keywords)):
            return reason
        return objection_of_kernels(query, query.size(-1), value.size(-1), may_decode)

    return routed(prefix + ours.__name__, ours, original, objection)


def routed(name: str, ours: Function, original: Function | None, objection: Objection) -> Function:
    is_replayed = replay.is_replayed(ours)

    def call(*arguments: Any, **keywords: Any) -> Any:
        if not is_on:
            return (ours if original is None else original)(*arguments, **keywords)
        signature = None
        if is_replayed and not torch.compiler.is_compiling() and not call_log.open_logs:
            # A signature settles the route too, so a call that has come our way before needs only its replay.
            signature = replay.signature_of(arguments, keywords)
            repeat = replay.find((ours, avoids_losses), signature)
            if repeat is not None and (result := repeat(*arguments, *keywords.values())) is not NotImplemented:
                _count(name, True, None, False)
                return result
        reason = objection(*arguments, **keywords)
        # Dynamo leaves nn.MultiheadAttention closed, so only its tensors show that it is traced.
        is_traced = torch.compiler.is_compiling() or (bool(arguments) and type(arguments[0]) in _torch.TRACING_TENSORS)
        if original is None:
            result = ours(*arguments, **keywords)
            _count(name, True, reason, is_traced)
            return result
        if reason is None:
            try:
                result = ours(*arguments, **keywords) if is_traced else _only_on_kernels(ours, arguments, keywords)
            except (Unsupported, TypeError, ValueError) as error:
                # If the call is malformed, its caller gets the error that it expects.
                reason = error.args[0]
            else:
                if signature is not None and not _torch.has_dual_level():
                    replay.share(ours, (ours, avoids_losses), signature)
                _count(name, True, None, is_traced)
                return result
        if invariance.is_on:
            raise Unsupported(f"invariant=True cannot leave {name} to the original: {reason}")
        _count(name, False, reason, is_traced)
        return original(*arguments, **keywords)

    return named_as(ours, call)


def named_as(function: Function, call: Function) -> Function:
    # Dynamo keeps its graphs, and counts them against a limit, by code object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)


def _only_on_kernels(ours: Function, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Tensors that the kernels take may still come with options that they do not."""
    slow_path.this_thread.refuses = True
    try:
        return ours(*arguments, **keywords)
    finally:
        slow_path.this_thread.refuses = False


def objection_to_tensors(query: Any, value: Any, arguments: Sequence[Any]) -> str | None:
    if _torch.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return "an exported graph should run without attnkern"
    if not (isinstance(query, Tensor) and isinstance(value, Tensor) and query.ndim > 1 and value.ndim > 1):
        return "the query or the value is no tensor with two axes"
    if not query.is_cuda and query.device.type != backends.KERNEL_DEVICE:
        return f"the tensors are on {query.device.type}"
    for tensor in arguments:
        # A CausalBias has seq_len_kv.
        if type(tensor) not in _PLAIN and isinstance(tensor, Tensor) and not hasattr(tensor, "seq_len_kv"):
            return f"an argument is a {type(tensor).__name__}"
    return "the tensors are nested" if query.is_nested or value.is_nested else None


def objection_of_kernels(query: Tensor, dim: int, dim_v: int, may_decode: bool) -> str | None:
    return _why_no_kernel(query.device, query.dtype, operator.index(dim), operator.index(dim_v), may_decode)


@_torch.called_when_traced
def _count(function: str, is_ours: bool, reason: str | None, is_traced: bool) -> None:
    # A plain tuple finds its Route, and is quicker to make.
    route: Any = (function, is_ours, reason, is_traced)
    if not ((reason is None or type(reason) is str) and route in counts):
        route = Route(function, is_ours, reason and str(reason).partition("\n")[0], is_traced)
    counts[route] += 1


@_torch.called_when_traced
def _why_no_kernel(*kind: Any) -> str | None:
    return _objections_of_kernels(*kind)


@functools.cache
def _objections_of_kernels(
    device: torch.device, dtype: torch.dtype, dim: int, dim_v: int, may_decode: bool
) -> str | None:
    """Those of the kernel that has the fewest, for any call with such tensors."""
    with _torch.without_dispatch_modes():
        q, v = (torch.empty((0, 0, 1, size), dtype=dtype, device=device) for size in (dim, dim_v))
    problem = Problem(q, q, v, None, None, None, None, 1.0, None, False)
    refusals = [
        (*backend.own_objections(problem), *backend.row_objections(problem))
        for backend in backends.BACKENDS.values()
        if backend.cards is not None and (may_decode or "backward" not in backend.lacks)
    ]
    fewest = min(refusals, key=len)
    return "; ".join(fewest) or None
