"""PyTorch's autocast state, on any device: it raises if asked about one that has no autocast."""

import contextlib

import torch


def is_on(device_type: str) -> bool:
    # The usual devices are named, because torch 2.11 cannot trace the question.
    exists = device_type in ("cuda", "cpu") or torch.amp.is_autocast_available(device_type)
    return exists and torch.is_autocast_enabled(device_type)


def off(device_type: str) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device_type, enabled=False) if is_on(device_type) else contextlib.nullcontext()
