"""The 8-bit formats, casts into them that saturate, and autocast on any device."""

import contextlib

import torch
from torch import Tensor

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch's own cast turns what fp8 cannot hold into NaN or infinity."""
    if dtype in FP8_DTYPES and tensor.dtype != dtype:
        largest = torch.finfo(dtype).max
        tensor = tensor.clamp(-largest, largest)
    return tensor.to(dtype)


def is_autocast_on(device_type: str) -> bool:
    # The usual devices are named, because torch 2.11 cannot trace the question.
    exists = device_type in ("cuda", "cpu") or torch.amp.is_autocast_available(device_type)
    return exists and torch.is_autocast_enabled(device_type)


def autocast_off(device_type: str) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device_type, enabled=False) if is_autocast_on(device_type) else contextlib.nullcontext()


def autocast_input(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    if is_autocast_on(device) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
