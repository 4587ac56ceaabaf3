"""Everything on which the checks and the plan of a call may depend: all but its tensors' values and addresses."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad

from attnkern.mods.program import Program
from attnkern.mods.traced import BlockGrid, TracedMods
from attnkern.problem import NewTokens, Problem

# Elsewhere the host does the work itself, and has no time to save.
DEVICE_TYPE = "cuda"
# Triton specialises a kernel on it, and TMA asks for it.
_ALIGNMENT = 16
_TENSORS = frozenset((Tensor, torch.nn.Parameter))
_CONSTANTS = frozenset((bool, int, float, str, torch.dtype, type(None), Program))
_SEQUENCES = frozenset((tuple, list, Problem, NewTokens, TracedMods, BlockGrid))
# With more, a call is most likely a mistake, such as a list that holds itself.
_MOST_VALUES = 256
_swap_frame_hook = _C._dynamo.eval_frame.set_eval_frame


def signature_of(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Hashable | None:
    """None if the call must not be replayed."""
    if _is_traced():
        return None
    # With their types, since 1, 1.0 and True are equal and do not pass the same checks.
    parts: list[Any] = [*keywords]
    values, tensors, addresses = [*arguments, *keywords.values()], [], []
    for value in values:
        kind = type(value)
        if kind in _CONSTANTS:
            parts += (kind, value)
        elif kind in _TENSORS:
            try:
                address = value.data_ptr()
                parts += (value.shape, value.stride(), value.dtype, value.device, value.requires_grad)
            except RuntimeError:  # sparse, nested or batched
                return None
            # The dispatcher gives lazy zeros and lazy negations their values.
            if not address or value.is_neg():
                return None
            parts.append(address % _ALIGNMENT)
            tensors.append(value)
            addresses.append(address)
        elif kind in _SEQUENCES and len(values) + len(value) <= _MOST_VALUES:
            parts += (kind, len(value))
            values += value
        else:
            return None
    if not (tensors and _is_current(tensors[0].device)):
        return None
    if len(set(addresses)) < len(addresses):
        parts += (_repeats(addresses), _repeats(list(map(id, tensors))))
    autocast = torch.is_autocast_enabled(DEVICE_TYPE) and torch.get_autocast_dtype(DEVICE_TYPE)
    return (*parts, autocast, torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled())


def _is_traced() -> bool:
    if torch.compiler.is_compiling():
        return True
    # Dynamo may have given up on the caller, and still compile whatever that calls.
    _swap_frame_hook(hook := _swap_frame_hook(None))
    return bool(
        hook
        or _C._len_torch_function_stack()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
    )


def _is_current(device: torch.device) -> bool:
    """A replay launches on the current device."""
    return device.type == DEVICE_TYPE and (device.index is None or device.index == _C._cuda_getDevice())


def _repeats(values: list[int]) -> tuple[int, ...]:
    """Where each first occurs."""
    return tuple(map(values.index, values))
