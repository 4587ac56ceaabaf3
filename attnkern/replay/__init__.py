"""Spares a repeated call its checks and its planning, which take far longer than its launches.

Both depend only on the call's signature. So once a signature has come up a few times, what the call asks of PyTorch and
Triton is recorded, and later calls repeat just that on their own tensors. A recording holds no tensor.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import torch

from attnkern._torch import is_profiled
from attnkern.replay.recorder import as_one_step, asked, is_recording, looked_up, record
from attnkern.replay.signature import signature_of

__all__ = ["as_one_step", "asked", "forget", "is_recording", "looked_up", "replayed"]

# Recording takes as long as several calls, and many a shape comes up only once or twice.
CALLS_BEFORE_RECORDING = 2
MOST_SIGNATURES = 2048

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_replays: dict[Hashable, Callable[..., Any]] = {}
_calls_so_far: dict[Hashable, int] = {}


def replayed(
    function: Callable[_Parameters, _Result],
    *,
    in_place_of: Callable[_Parameters, _Result] | None = None,
    unless: Callable[[dict[str, Any]], bool] | None = None,
) -> Callable[_Parameters, _Result]:
    """`function`, but faster when it is repeated. `unless` is asked about the keywords of each call.

    `in_place_of` does the same work by way of an op. It is called wherever something may be looking for that op.
    """
    watched = in_place_of or function

    def call(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        if torch.compiler.is_compiling():
            return watched(*arguments, **keywords)
        is_barred = (in_place_of is not None and is_profiled()) or (unless and unless(keywords))
        if is_barred or (signature := signature_of(arguments, keywords)) is None:
            return (function if is_recording() else watched)(*arguments, **keywords)
        key = (function, signature)
        if (replay := _replays.get(key)) is None:
            return _count_or_record(key, function, arguments, keywords)
        result = replay(*arguments, *keywords.values())
        return function(*arguments, **keywords) if result is NotImplemented else result

    # Dynamo keeps its graphs, and counts them against a limit, by code object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(call)


def forget() -> None:
    """For when something that is in no signature changes what a call would launch."""
    _replays.clear()
    _calls_so_far.clear()


def _count_or_record(
    key: Hashable, function: Callable[..., _Result], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> _Result:
    calls = _calls_so_far.get(key, 0)
    # What made a recording invalid may have passed, so it is tried again after twice as many calls.
    waits, rest = divmod(calls, CALLS_BEFORE_RECORDING)
    if waits.bit_count() == 1 and not rest:
        result, replay = record(function, arguments, keywords)
    else:
        result, replay = function(*arguments, **keywords), None
    if not calls and len(_calls_so_far) >= MOST_SIGNATURES:
        forget()
    _calls_so_far[key] = calls + 1
    if replay is not None:
        _replays[key] = replay
    return result
