"""Everything on which the checks and the plan of a call may depend: all but its tensors' values and addresses."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnkern._torch import current_device, is_any_autocast_enabled, is_intercepted
from attnkern.mods.ir.program import Program
from attnkern.mods.ir.traced import BlockGrid, TracedMods
from attnkern.problem import ALIGNMENT, CacheWrite, NewTokens, Outcome, Problem, Tangents
from attnkern.replay.layouts import Layout
from attnkern.replay.script import with_items

# Elsewhere the host does the work itself, and has no time to save.
DEVICE_TYPE = "cuda"
_TENSORS = frozenset((Tensor, torch.nn.Parameter))
_CONSTANTS = frozenset((bool, float, str, torch.dtype, Program))
_SEQUENCES = frozenset((tuple, list, Problem, CacheWrite, NewTokens, Outcome, Tangents, TracedMods, BlockGrid))
# With more, a call is most likely a mistake, such as a list that holds itself.
_MOST_VALUES = 256

# All that is no size, and then the sizes: each tensor's shape and strides, and each integer.
Signature = tuple[Hashable, tuple[Sequence[int], ...]]


def signature_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Signature | None:
    """None if the call must not be replayed."""
    if is_intercepted():
        return None
    # With their types, since 1, 1.0 and True are equal and do not pass the same checks.
    parts: list[Any] = [*keywords]
    sizes: list[Sequence[int]] = []
    values, tensors, addresses = [*arguments, *keywords.values()], [], []
    for value in values:
        kind = type(value)
        if value is None:
            parts.append(None)
        elif kind in _CONSTANTS:
            parts += (kind, value)
        elif kind in _TENSORS:
            try:
                address = value.data_ptr()
                sizes += (value.shape, value.stride())
            except RuntimeError:  # sparse, nested or batched
                return None
            # The dispatcher gives lazy zeros and lazy negations their values.
            if not address or value.is_neg():
                return None
            # Triton specialises a kernel on the alignment, and TMA asks for it.
            parts += (Tensor, value.dtype, value.device, value.requires_grad, address % ALIGNMENT)
            tensors.append(value)
            addresses.append(address)
        elif kind is int:
            parts.append(int)
            sizes.append((value,))
        elif kind in _SEQUENCES and len(values) + len(value) <= _MOST_VALUES:
            parts += (kind, len(value))
            values += value
        else:
            return None
    if not (tensors and _is_current(tensors[0].device)):
        return None
    if len(set(addresses)) < len(addresses):
        parts += (_repeats(addresses), _repeats(list(map(id, tensors))))
    # The first question takes no device, which is slow to parse.
    autocast = (
        is_any_autocast_enabled() and torch.is_autocast_enabled(DEVICE_TYPE) and torch.get_autocast_dtype(DEVICE_TYPE)
    )
    return (*parts, autocast, torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()), tuple(sizes)


def with_sizes_mapped(
    given: Sequence[Any], change: Callable[[int, int], Any], layouts: dict[int, Layout]
) -> Sequence[Any]:
    """Has `change(place, size)` replace each size, in the order of the signature. Those of tensors go to `layouts`."""
    places = itertools.count()
    values, starts = list(given), {}
    for index, value in enumerate(values):
        if type(value) in _TENSORS:
            shape, strides = (tuple(change(next(places), n) for n in each) for each in (value.shape, value.stride()))
            layouts[id(value)] = Layout(shape, strides)
        elif type(value) is int:
            values[index] = change(next(places), value)
        elif type(value) in _SEQUENCES:
            starts[index] = len(values)
            values += value
    for index, start in reversed(starts.items()):
        values[index] = with_items(values[index], values[start : start + len(values[index])])
    return values[: len(given)]


def _is_current(device: torch.device) -> bool:
    """A replay launches on the current device."""
    kind, index = _parts_of(device)
    return kind == DEVICE_TYPE and (index is None or index == current_device())


@functools.cache
def _parts_of(device: torch.device) -> tuple[str, int | None]:
    """A device spells out its type anew whenever it is asked."""
    return device.type, device.index


def _repeats(values: list[int]) -> tuple[int, ...]:
    """Where each first occurs."""
    return tuple(map(values.index, values))
