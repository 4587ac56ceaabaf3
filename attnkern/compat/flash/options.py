"""Turns FlashAttention's arguments into ours. Its bindings take a tensor wherever they take a number."""

import numbers
from typing import Any

from torch import Tensor

from attnkern.validation.options import Window
from attnkern.validation.tensors import INPUT_DTYPES, check_tensor

WindowSize = tuple[int, int] | list[int] | Tensor
# A flag decides between a tensor and a tuple. The originals are untyped, so their callers never narrow a union.
Returned = Any


def scoring(softmax_scale: float | None, causal: bool, window_size: WindowSize, softcap: float) -> dict[str, Any]:
    softcap = _plain(softcap)
    is_off = isinstance(softcap, int | float) and softcap <= 0
    return {
        "scale": _plain(softmax_scale),
        "causal": flag("causal", causal),
        "window": _window(window_size),
        "softcap": None if is_off else softcap,
    }


def flag(name: str, value: object) -> bool:
    value = _plain(value)
    if value not in (None, False, True):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def integer(name: str, value: object) -> int:
    value = _plain(value)
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    return int(value)


def bound(max_seqlen: int | Tensor, packed: Tensor) -> int:
    """The kernels need only a bound, so one that would have to be read from the device is replaced."""
    is_replaced = isinstance(max_seqlen, Tensor) and isinstance(packed, Tensor)
    return packed.shape[0] if is_replaced else max_seqlen  # type: ignore[return-value]


def unstacked(name: str, stacked: Tensor, axes: tuple[str, ...], count: int) -> tuple[Tensor, ...]:
    check_tensor(name, stacked, dtypes=INPUT_DTYPES)
    if stacked.ndim != len(axes) + 3 or stacked.shape[-3] != count:
        raise ValueError(f"{name} has shape {tuple(stacked.shape)}; expected [{', '.join(axes)}, {count}, heads, dim]")
    return stacked.unbind(-3)


def _window(window_size: WindowSize) -> Window | None:
    sides = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise TypeError(f"window_size is {window_size!r}; expected a pair (left, right), with -1 for an open side")
    left, right = (-1 if side is None else integer("a side of window_size", side) for side in sides)
    return None if left < 0 and right < 0 else (None if left < 0 else left, None if right < 0 else right)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
