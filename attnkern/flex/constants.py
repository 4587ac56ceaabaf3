"""Small device tensors that are a function of host numbers, kept so that a repeated call launches no extra kernel.

A key holds every number that its value is built from and nothing writes to a value, so no entry can go stale.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from attnkern._torch import is_making_a_graph, is_under_fake_mode
from attnkern.flex import blocks
from attnkern.flex.blocks import Band, BlockLists

MAX_ENTRIES = 64
# 2 MiB of lists, at 65,536 tokens. Beyond that, building them is nothing beside the attention itself.
MAX_CACHED_BLOCKS = 1 << 18

T = TypeVar("T")


def integer(value: int, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    return _get(_scalar, (value, dtype), device)


def real(value: float, device: torch.device) -> Tensor:
    return _get(_scalar, (value, torch.float32), device)


def block_lists(band: Band, device: torch.device) -> BlockLists:
    rows, columns = band.table_shape
    return _get(blocks.block_lists, (band,), device, keep=rows * columns <= MAX_CACHED_BLOCKS)


def place_of(device: torch.device) -> Hashable | None:
    """What an entry belongs to, or None while a cache must be neither read nor filled."""
    # A tracer's tensors have no data, and must neither enter a cache nor meet its real ones.
    if is_under_fake_mode():
        return None
    if device.type != "cuda":
        return device
    if is_making_a_graph(device):
        return None
    # Each stream has its own entries: another could read one before it is written, or after it is freed.
    return device, torch.cuda.current_stream(device).cuda_stream


def _scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=dtype, device=device)


def _get(build: Callable[..., T], arguments: tuple[Hashable, ...], device: torch.device, keep: bool = True) -> T:
    place = place_of(device)
    return (
        cast(T, _cached(build, arguments, device, place)) if place is not None and keep else build(*arguments, device)
    )


@functools.lru_cache(MAX_ENTRIES)
def _cached(build: Callable[..., Any], arguments: tuple[Hashable, ...], device: torch.device, place: Hashable) -> Any:
    # An ordinary tensor serves both inside and outside inference mode.
    with torch.inference_mode(False):
        return build(*arguments, device)
