"""Small device tensors that are a function of host numbers, kept so that a repeated call launches no extra kernel.

A key holds every number that its value is built from and nothing writes to a value, so no entry can go stale.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from attnkern.flex import blocks
from attnkern.flex.blocks import Band, BlockLists

MAX_ENTRIES = 64
# 2 MiB of lists, at 65,536 tokens. Beyond that, building them is nothing beside the attention itself.
MAX_CACHED_BLOCKS = 1 << 18

T = TypeVar("T")


def integer(value: int, device: torch.device) -> Tensor:
    return _get(_scalar, (value, torch.int32), device)


def real(value: float, device: torch.device) -> Tensor:
    return _get(_scalar, (value, torch.float32), device)


def block_lists(band: Band, device: torch.device) -> BlockLists:
    rows, columns = band.table_shape
    return _get(blocks.block_lists, (band,), device, keep=rows * columns <= MAX_CACHED_BLOCKS)


def _scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)


def _get(build: Callable[..., T], arguments: tuple[Hashable, ...], device: torch.device, keep: bool = True) -> T:
    # A tracer's tensors have no data, and must neither enter the cache nor meet its real ones.
    keep = keep and torch._guards.detect_fake_mode() is None
    stream = None
    if device.type == "cuda":
        # Each stream has its own entries: another could read one before it is written, or after it is freed.
        stream = torch.cuda.current_stream(device).cuda_stream
        # A graph must own what it reads, since it outlives any entry; and what it builds is empty until a replay.
        keep = keep and not torch.cuda.is_current_stream_capturing()
    return cast(T, (_cached if keep else _build)(build, arguments, device, stream))


def _build(build: Callable[..., Any], arguments: tuple[Hashable, ...], device: torch.device, stream: int | None) -> Any:
    # An ordinary tensor serves both inside and outside inference mode.
    with torch.inference_mode(False):
        return build(*arguments, device)


_cached = functools.lru_cache(MAX_ENTRIES)(_build)
