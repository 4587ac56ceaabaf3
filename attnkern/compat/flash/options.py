"""Turns FlashAttention's arguments into ours. Its bindings take a tensor wherever they take a number."""

from typing import Any, cast

import numpy
from torch import SymInt, Tensor

from attnkern.api.validation.options import Window
from attnkern.api.validation.tensors import INPUT_DTYPES, check_tensor

WindowSize = tuple[int, int] | list[int] | Tensor
# A flag decides between a tensor and a tuple. The originals are untyped, so their callers never narrow a union.
Returned = Any


def scoring(softmax_scale: float | None, causal: bool, window_size: WindowSize, softcap: float) -> dict[str, Any]:
    softcap = plain(softcap)
    is_off = isinstance(softcap, int | float) and softcap <= 0
    return {
        "scale": plain(softmax_scale),
        "causal": flag("causal", causal),
        "window": _window(window_size),
        "softcap": None if is_off else softcap,
    }


def flag(name: str, value: object) -> bool:
    value = plain(value)
    if not (value is None or isinstance(value, int)):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    # Under torch.compile, `bool` would keep a comparison of sizes symbolic.
    return True if value else False  # noqa: SIM210


def integer(name: str, value: object) -> int:
    value = plain(value)
    if not isinstance(value, int | SymInt):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    return cast(int, value)


def bound(name: str, max_seqlen: int | Tensor, packed: Tensor) -> int:
    """The kernels need only a bound, so one that would have to be read from the device is replaced."""
    if isinstance(max_seqlen, Tensor) and isinstance(packed, Tensor) and packed.ndim:
        return packed.shape[0]
    return integer(name, max_seqlen)


def unstacked(name: str, stacked: Tensor, axes: tuple[str, ...], count: int) -> tuple[Tensor, ...]:
    check_tensor(name, stacked, dtypes=INPUT_DTYPES)
    if stacked.ndim != len(axes) + 3 or stacked.shape[-3] != count:
        raise ValueError(f"{name} has shape {tuple(stacked.shape)}; expected [{', '.join(axes)}, {count}, heads, dim]")
    return stacked.unbind(-3)


def _window(window_size: WindowSize) -> Window | None:
    sides = window_size.tolist() if isinstance(window_size, Tensor | numpy.ndarray) else window_size
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise TypeError(f"window_size is {window_size!r}; expected a pair (left, right), with -1 for an open side")
    left, right = (-1 if side is None else integer("a side of window_size", side) for side in sides)
    return None if left < 0 and right < 0 else (None if left < 0 else left, None if right < 0 else right)


def plain(value: Any) -> Any:
    is_boxed = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numpy.generic)
    return value.item() if is_boxed else value


def chunk_size(attention_chunk: int) -> int:
    size = integer("attention_chunk", attention_chunk)
    if size < 0:
        raise ValueError(f"attention_chunk is {size}; expected a size, or 0 for no chunks")
    return size


def in_chunks(
    options: dict[str, Any], size: int, q_shift: Tensor | None = None, kv_shift: Tensor | None = None
) -> dict[str, Any]:
    """A shift is `[sequences]`, and turns a mod's index into a position. As a number it would be compiled in."""
    if not size:
        return options

    def same_chunk(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        query = q_idx if q_shift is None else q_idx + q_shift[b]
        key = kv_idx if kv_shift is None else kv_idx + kv_shift[b]
        return query // size == key // size

    # The window hides nothing more, but spares the kernels a look at every other chunk.
    window = tuple(size - 1 if side is None else min(side, size - 1) for side in options["window"] or (None, None))
    return {**options, "window": window, "mask_mod": same_chunk}
