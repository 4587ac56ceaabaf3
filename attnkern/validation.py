"""Turns a caller's arguments into a Problem, or says which of them is wrong."""

import numbers

import torch
from torch import Tensor

from attnkern.problem import Problem

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FLOAT32 = torch.finfo(torch.float32)

Window = tuple[int | None, int | None]


def validate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Problem:
    _check_qkv(q, k, v)
    _check_flag("causal", causal)
    _check_flag("return_lse", return_lse)
    batch, seq_q, heads, dim = q.shape
    left, right = _window_sides(window, seq_q, k.shape[1])
    scale = dim**-0.5 if scale is None else _finite("scale", scale)
    if softcap is not None:
        softcap = _finite("softcap", softcap)
        if softcap <= 0:
            raise ValueError(f"softcap is {softcap}; expected a positive number, or None for no cap")
        if softcap < (least := max(1, abs(scale)) * _FLOAT32.tiny):
            raise ValueError(
                f"softcap is {softcap}; expected at least {least:.3g}, or dividing by it overflows float32"
            )
    if alibi_slopes is not None:
        _check_per_head("alibi_slopes", alibi_slopes, q, {"[heads]": (heads,), "[batch, heads]": (batch, heads)})
        alibi_slopes = alibi_slopes.expand(batch, heads)
    if sinks is not None:
        _check_per_head("sinks", sinks, q, {"[heads]": (heads,)})
    return Problem(q, k, v, alibi_slopes, sinks, left, 0 if causal else right, scale, softcap, return_lse)


def _check_tensor(name: str, value: object, q: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a torch.Tensor")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} is a {'nested' if value.is_nested else value.layout} tensor; expected a dense one")
    if value.dtype not in _DTYPES:
        raise TypeError(f"{name} has dtype {value.dtype}; expected one of {', '.join(map(str, _DTYPES))}")
    if value.device != q.device:
        raise ValueError(f"{name} is on device {value.device}; expected {q.device}, the device of q")


def _check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        _check_tensor(name, tensor, q)
        if tensor.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected 4 dimensions, [batch, seq, heads, dim]")
        if tensor.dtype != q.dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected {q.dtype}, the dtype of q")
        if tensor.shape[3] == 0:
            raise ValueError(f"{name} has head dim 0; expected at least 1")
    batch, _, heads, dim = q.shape
    k_batch, seq_k, kv_heads, k_dim = k.shape
    if k_batch != batch:
        raise ValueError(f"k has batch size {k_batch}; expected {batch}, the batch size of q")
    if k_dim != dim:
        raise ValueError(f"k has head dim {k_dim}; expected {dim}, the head dim of q")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"k has {kv_heads} heads; expected a divisor of the {heads} heads of q "
            "(tensors are [batch, seq, heads, dim])"
        )
    if v.shape[:3] != (batch, seq_k, kv_heads):
        raise ValueError(
            f"v has shape {tuple(v.shape)}; expected ({batch}, {seq_k}, {kv_heads}, dim): "
            "the batch size, length and heads of k"
        )


def _check_per_head(name: str, tensor: Tensor, q: Tensor, shapes: dict[str, tuple[int, ...]]) -> None:
    _check_tensor(name, tensor, q)
    if tensor.shape not in shapes.values():
        expected = " or ".join(f"{label} = {shape}" for label, shape in shapes.items())
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {expected}")


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected True or False")


def _finite(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number or None")
    if not abs(value) <= _FLOAT32.max:
        raise ValueError(f"{name} is {value}; expected a number that is finite in float32")
    return float(value)


def _window_sides(window: Window | None, seq_q: int, seq_k: int) -> Window:
    if window is None:
        return None, None
    if not isinstance(window, tuple | list):
        raise TypeError(f"window is {window!r}; expected a pair (left, right), or None")
    if len(window) != 2:
        raise ValueError(f"window is {window!r}; expected a pair (left, right)")
    for side in window:
        if side is None:
            continue
        if isinstance(side, bool) or not isinstance(side, numbers.Integral):
            raise TypeError(f"window is {window!r}; expected each side to be an integer or None")
        if side < 0:
            raise ValueError(f"window is {window!r}; expected each side to be at least 0, or None to leave it open")
    left, right = window
    # A wider side hides nothing more, and would overflow the kernels' 32-bit positions.
    return None if left is None else min(int(left), seq_k), None if right is None else min(int(right), seq_q)
