"""Spares a repeated call its checks and its planning, which take far longer than its launches.

Both depend only on the call's signature. So once a signature has come up a few times, what the call asks of PyTorch and
Triton is recorded, and later calls repeat just that on their own tensors. A recording holds no tensor.

Calls that differ only in their sizes are a family. Its recordings leave open the sizes that have been seen to vary, and
give a replay for any that pass their guards.
"""

import functools
from collections.abc import Callable, Hashable
from itertools import chain
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import torch

from attnkern._torch import is_profiled
from attnkern.replay.family import Family
from attnkern.replay.recorder import (
    as_constant,
    as_launch,
    as_one_step,
    asked,
    is_recording,
    looked_up,
    plain,
    record,
    with_fixed_sizes,
)
from attnkern.replay.script import Replay
from attnkern.replay.signature import Signature, signature_of
from attnkern.replay.sizes import Size

__all__ = [
    "Size",
    "as_constant",
    "as_launch",
    "as_one_step",
    "asked",
    "find",
    "forget",
    "is_recording",
    "is_replayed",
    "looked_up",
    "plain",
    "replayed",
    "share",
    "signature_of",
    "with_fixed_sizes",
]

# Recording takes as long as several calls, and many a shape comes up only once or twice.
CALLS_BEFORE_RECORDING = 2
MOST_SIGNATURES = 2048

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_replays: dict[Hashable, Replay] = {}
_calls_so_far: dict[Hashable, int] = {}
_families: dict[Hashable, Family] = {}
_functions: WeakKeyDictionary[Callable[..., Any], Callable[..., Any]] = WeakKeyDictionary()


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
        if (replay := _replays.get((function, signature))) is None:
            return _call_with_new_signature(function, signature, arguments, keywords)
        result = replay(*arguments, *keywords.values())
        return function(*arguments, **keywords) if result is NotImplemented else result

    # Dynamo keeps its graphs, and counts them against a limit, by code object.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    _functions[call] = function
    return functools.wraps(function)(call)


def is_replayed(function: Callable[..., Any]) -> bool:
    """Whether `replayed` made it."""
    return function in _functions


def share(function: Callable[..., Any], key: Hashable, signature: Signature) -> None:
    """If that function of `replayed` has a replay for the signature by now, `find` gives it for `key`."""
    if (replay := _replays.get((_functions[function], signature))) is not None:
        _keep(_replays, (key, signature), replay)


def find(key: Hashable, signature: Signature | None) -> Replay | None:
    """A replay takes the keywords' values by position, and returns NotImplemented if the call must be planned."""
    return _replays.get((key, signature))


def forget() -> None:
    """For when something that is in no signature changes what a call would launch."""
    _replays.clear()
    _calls_so_far.clear()
    _families.clear()


def _call_with_new_signature(
    function: Callable[..., _Result], signature: Signature, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> _Result:
    key, (others, groups) = (function, signature), signature
    kin, sizes = (function, others, *map(len, groups)), tuple(chain.from_iterable(groups))
    known = _families.get(kin)
    if (family := Family(sizes) if known is None else known.including(sizes)) is not known:
        _keep(_families, kin, family)
    if callable(found := family.find(sizes)):
        _keep(_replays, key, found)
        result = found(*arguments, *keywords.values())
        return function(*arguments, **keywords) if result is NotImplemented else result

    calls = _calls_so_far.get(key, 0)
    if found is not None and _is_due(found.calls):
        result, recording = record(function, arguments, keywords, family.varying)
    elif _is_due(calls):
        result, recording = record(function, arguments, keywords)
    else:
        result, recording = function(*arguments, **keywords), None
    _keep(_calls_so_far, key, calls + 1)
    if found is not None:
        found.calls += 1
    if recording is not None:
        _keep(_replays, key, recording.for_sizes(sizes))
        if found is not None and recording.is_general:
            family.add(found, recording.for_sizes)
    return result


def _is_due(calls: int) -> bool:
    """What made a recording invalid may have passed, so it is tried again after twice as many calls."""
    waits, rest = divmod(calls, CALLS_BEFORE_RECORDING)
    return waits.bit_count() == 1 and not rest


def _keep(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= MOST_SIGNATURES and key not in table:
        table.clear()
    table[key] = value
