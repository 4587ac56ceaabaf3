"""Turns a caller's arguments into a Problem, or says which of them is wrong."""

import numbers
from typing import Any

import torch
from torch import Tensor

from attnkern import autocast, packing
from attnkern.problem import Problem

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FLOAT32 = torch.finfo(torch.float32)
_PACKING = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")

Window = tuple[int | None, int | None]


def validate(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Problem:
    q, k, v = _checked_qkv(q, k, v, ("batch", "seq", "heads", "dim"))
    return _with_options(q, k, v, q.shape[0], **options)


def validate_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    **options: Any,
) -> Problem:
    q, k, v = _checked_qkv(q, k, v, ("tokens", "heads", "dim"))
    _check_offsets("cu_seqlens_q", cu_seqlens_q, q)
    _check_offsets("cu_seqlens_k", cu_seqlens_k, q)
    if cu_seqlens_k.shape != cu_seqlens_q.shape:
        raise ValueError(
            f"cu_seqlens_k has {cu_seqlens_k.shape[0]} offsets; expected {cu_seqlens_q.shape[0]}, as in cu_seqlens_q"
        )
    dense = _with_options(q[None], k[None], v[None], cu_seqlens_q.shape[0] - 1, **options)
    problem = dense._replace(
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=packing.longest("max_seqlen_q", max_seqlen_q, q.shape[0]),
        max_seqlen_k=packing.longest("max_seqlen_k", max_seqlen_k, k.shape[0]),
    )
    packing.check_values(problem)
    return problem


def validate_either(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Problem:
    """For keywords that no public signature has checked. The call is dense if all of the packing is None."""
    parts = {name: arguments.pop(name, None) for name in _PACKING}
    for name in arguments:
        if name not in _OPTIONS:
            raise TypeError(f"{name} is an unknown keyword; expected one of {', '.join(_OPTIONS + _PACKING)}")
    missing = [name for name, part in parts.items() if part is None]
    if len(missing) == len(_PACKING):
        return validate(q, k, v, **arguments)
    if missing:
        raise TypeError(f"{missing[0]} is None or left out; expected all of {', '.join(_PACKING)}, or none of them")
    return validate_packed(q, k, v, **parts, **arguments)


def _with_options(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: int,
    /,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Problem:
    _check_flag("causal", causal)
    _check_flag("deterministic", deterministic)
    _check_flag("return_lse", return_lse)
    _, seq_q, heads, dim = q.shape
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
    right = 0 if causal else right
    dropout_p = _probability("dropout_p", dropout_p)
    return Problem(q, k, v, alibi_slopes, sinks, left, right, scale, softcap, return_lse, deterministic, dropout_p)


_OPTIONS = tuple(_with_options.__kwdefaults__ or ())


def check_tensor(name: str, value: object, q: Tensor | None = None, dtypes: tuple[torch.dtype, ...] = _DTYPES) -> None:
    """That it is dense, has one of `dtypes`, and is on the device of `q` if that is given."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a torch.Tensor")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} is a {'nested' if value.is_nested else value.layout} tensor; expected a dense one")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; expected one of {', '.join(map(str, dtypes))}")
    if q is not None and value.device != q.device:
        raise ValueError(f"{name} is on device {value.device}; expected {q.device}, the device of q")


def _checked_qkv(q: Tensor, k: Tensor, v: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, Tensor, Tensor]:
    layout = f"[{', '.join(axes)}]"
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, tensor, q)
        if tensor.ndim != len(axes):
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {len(axes)} dimensions, {layout}")
        if tensor.shape[-1] == 0:
            raise ValueError(f"{name} has head dim 0; expected at least 1")
    if not q.dtype == k.dtype == v.dtype:
        q, k, v = _in_one_dtype(q, k, v)
    (heads, dim), (kv_heads, k_dim) = q.shape[-2:], k.shape[-2:]
    if k.shape[:-3] != q.shape[:-3]:
        raise ValueError(f"k has batch size {k.shape[0]}; expected {q.shape[0]}, the batch size of q")
    if k_dim != dim:
        raise ValueError(f"k has head dim {k_dim}; expected {dim}, the head dim of q")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k has {kv_heads} heads; expected a divisor of the {heads} heads of q (tensors are {layout})")
    if v.shape[:-1] != k.shape[:-1]:
        expected = ", ".join(map(str, k.shape[:-1]))
        raise ValueError(f"v has shape {tuple(v.shape)}; expected ({expected}, dim): that of k, but for the head dim")
    return q, k, v


def _in_one_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under autocast a norm or a rotary embedding leaves q and k in float32, while v has 16 bits."""
    device = q.device.type
    if torch.float64 not in (q.dtype, k.dtype, v.dtype) and autocast.is_on(device):
        dtype = torch.get_autocast_dtype(device)
        return q.to(dtype), k.to(dtype), v.to(dtype)
    name, odd = ("k", k) if k.dtype != q.dtype else ("v", v)
    raise TypeError(f"{name} has dtype {odd.dtype}; expected {q.dtype}, the dtype of q")


def _check_per_head(name: str, tensor: Tensor, q: Tensor, shapes: dict[str, tuple[int, ...]]) -> None:
    check_tensor(name, tensor, q)
    if tensor.shape not in shapes.values():
        expected = " or ".join(f"{label} = {shape}" for label, shape in shapes.items())
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {expected}")


def _check_offsets(name: str, offsets: Tensor, q: Tensor) -> None:
    check_tensor(name, offsets, q, (torch.int32, torch.int64))
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(f"{name} has shape {tuple(offsets.shape)}; expected [sequences + 1]")


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected True or False")


def _finite(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number or None")
    if not abs(value) <= _FLOAT32.max:
        raise ValueError(f"{name} is {value}; expected a number that is finite in float32")
    return float(value)


def _probability(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if not 0 <= value < 1:
        raise ValueError(f"{name} is {value}; expected at least 0 and less than 1")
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
