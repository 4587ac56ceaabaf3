"""Factories of mask mods. A number is compiled into the kernel; a tensor is an argument, so new values compile nothing.

These compare indices as they stand. With fewer queries than keys they align at the top left, unlike `causal=True`.
"""

from collections.abc import Callable

from torch import Tensor

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def noop() -> MaskMod:
    """Every query sees every key."""

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return q_idx >= 0

    return mask_mod


def causal() -> MaskMod:
    """A query sees the keys up to its own index."""

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return kv_idx <= q_idx

    return mask_mod


def sliding_window(reach: int | Tensor) -> MaskMod:
    """A query sees its own key and the `reach` before it. A tensor is a scalar, or `[batch]`."""
    _check_size("reach", reach, least=0)

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx <= q_idx) & (q_idx - kv_idx <= _of_sequence(reach, b))

    return mask_mod


def prefix_lm(length: int | Tensor) -> MaskMod:
    """Every query sees the first `length` keys, and the rest causally. A tensor is a scalar, or `[batch]`."""
    _check_size("length", length, least=0)

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx < _of_sequence(length, b)) | (kv_idx <= q_idx)

    return mask_mod


def chunked(size: int) -> MaskMod:
    """Causal inside each run of `size` tokens."""
    _check_count("size", size, least=1)

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx <= q_idx) & (kv_idx >= q_idx - q_idx % size)

    return mask_mod


def document_mask(ids: Tensor, *, causal: bool = True) -> MaskMod:
    """A query sees the keys of its own document. `ids` names that of each token: `[seq]`, or `[batch, seq]`."""
    if not isinstance(ids, Tensor):
        raise TypeError(f"ids is a {type(ids).__name__}; expected a tensor")
    if ids.ndim not in (1, 2):
        raise ValueError(f"ids has shape {tuple(ids.shape)}; expected [seq] or [batch, seq]")

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        same = ids[q_idx] == ids[kv_idx] if ids.ndim == 1 else ids[b, q_idx] == ids[b, kv_idx]
        return same & (kv_idx <= q_idx) if causal else same

    return mask_mod


def natten(height: int, width: int, kernel: int) -> MaskMod:
    """Neighbourhood attention on an image in row order: a pixel sees the `kernel` by `kernel` square around it.

    Near an edge the square moves inwards, so every pixel sees as many others.
    """
    for name, count in (("height", height), ("width", width), ("kernel", kernel)):
        _check_count(name, count, least=1)
    if kernel % 2 == 0 or kernel > min(height, width):
        raise ValueError(f"kernel is {kernel}; expected an odd size that fits in {height} x {width}")

    def is_near(query: Tensor, key: Tensor, size: int) -> Tensor:
        first = (query - kernel // 2).clamp(0, size - kernel)
        return (key >= first) & (key < first + kernel)

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return is_near(q_idx // width, kv_idx // width, height) & is_near(q_idx % width, kv_idx % width, width)

    return mask_mod


def band(lowest: Tensor, highest: Tensor) -> MaskMod:
    """Keeps the diagonals from `lowest` to `highest`, inclusive. Diagonal `d` is where `kv_idx - q_idx == d`.

    Each is a scalar, or `[seq_q]` where every query has its own.
    """

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx >= q_idx + of_query(lowest, q_idx)) & (kv_idx <= q_idx + of_query(highest, q_idx))

    return mask_mod


def of_query(values: Tensor, q_idx: Tensor) -> Tensor:
    return values if values.ndim == 0 else values[q_idx]


def _of_sequence(size: int | Tensor, b: Tensor) -> int | Tensor:
    return size[b] if isinstance(size, Tensor) and size.ndim else size


def _check_size(name: str, size: int | Tensor, least: int) -> None:
    if not isinstance(size, Tensor):
        _check_count(name, size, least)
    elif size.ndim > 1:
        raise ValueError(f"{name} has shape {tuple(size.shape)}; expected a scalar or [batch]")


def _check_count(name: str, count: int, least: int) -> None:
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(f"{name} is {count!r}; expected an integer")
    if count < least:
        raise ValueError(f"{name} is {count}; expected at least {least}")
