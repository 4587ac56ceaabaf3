"""Which tensors PyTorch's attention takes, and what autocast makes of them."""

import torch
from torch import Tensor

from attnkern import autocast
from attnkern.validation.tensors import broadcasts_to

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def autocast_input(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if autocast.is_on(device) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def checked_inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _check_dense(name, tensor, query)
        if tensor.ndim < 2:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected [..., seq, dim]")
    query, key, value = autocast_input(query), autocast_input(key), autocast_input(value)
    if query.dtype not in _DTYPES:
        raise TypeError(f"query has dtype {query.dtype}; expected one of {', '.join(map(str, _DTYPES))}")
    for name, tensor in (("key", key), ("value", value)):
        if tensor.dtype != query.dtype:
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected {query.dtype}, the dtype of query")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key has head dim {key.shape[-1]}; expected {query.shape[-1]}, the head dim of query")
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value has length {value.shape[-2]}; expected {key.shape[-2]}, the length of key")
    return query, key, value


def checked_mask(mask: Tensor, query: Tensor, scores: tuple[int, ...]) -> Tensor:
    _check_dense("attn_mask", mask, query)
    mask = autocast_input(mask)
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(f"attn_mask has dtype {mask.dtype}; expected torch.bool, torch.float32 or the dtype of query")
    if not broadcasts_to(mask.shape, scores):
        raise ValueError(f"attn_mask has shape {tuple(mask.shape)}; expected one that broadcasts to {scores}")
    return mask


def leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The output's axes before `[seq, dim]`."""
    if enable_gqa and min(query.ndim, key.ndim, value.ndim) < 3:
        raise ValueError("enable_gqa is True for a tensor without heads; expected [..., heads, seq, dim]")
    axes = max(query.ndim, key.ndim, value.ndim) - 2
    shape = _leading(query, axes)
    for name, tensor in (("key", key), ("value", value)):
        own = _leading(tensor, axes)
        if enable_gqa:
            if own[-1] != shape[-1] and (own[-1] == 0 or shape[-1] % own[-1]):
                raise ValueError(f"{name} has {own[-1]} heads; expected a divisor of the {shape[-1]} heads of query")
            own[-1] = shape[-1]
        for axis in range(axes):
            if shape[axis] == 1:
                shape[axis] = own[axis]
            elif own[axis] != 1 and own[axis] != shape[axis]:
                hint = ", or enable_gqa=True for fewer heads" if axis == axes - 1 else ""
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}; "
                    f"expected leading axes that broadcast with {tuple(shape)}{hint}"
                )
    return tuple(shape)


def _leading(tensor: Tensor, axes: int) -> list[int]:
    return [1] * (axes + 2 - tensor.ndim) + list(tensor.shape[:-2])


def _check_dense(name: str, tensor: Tensor, query: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a torch.Tensor")
    if tensor.is_nested:
        raise TypeError(f"{name} is a nested tensor; expected a dense one. varlen_attention takes packed sequences")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} is a {tensor.layout} tensor; expected a dense one")
    if tensor.device != query.device:
        raise ValueError(f"{name} is on device {tensor.device}; expected {query.device}, the device of query")
