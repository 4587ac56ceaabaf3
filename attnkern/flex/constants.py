"""Small device tensors that are a function of host numbers, kept so that a repeated call launches no extra kernel.

A key holds every number that its value is built from and nothing writes to a value, so no entry can go stale.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnkern._torch import is_making_a_graph, is_under_fake_mode
from attnkern.flex import blocks
from attnkern.flex.blocks import Band, BlockLists

MAX_ENTRIES = 64
# 2 MiB of lists, at 65,536 tokens. Beyond that, building them is nothing beside the attention itself.
MAX_CACHED_BLOCKS = 1 << 18

T = TypeVar("T")


_entries: OrderedDict[Hashable, Any] = OrderedDict()  # Every caller holds the lock of `isolated`


def integer(value: int, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    return kept((value, dtype), device, lambda: torch.full((), value, dtype=dtype, device=device))


def real(value: float, device: torch.device) -> Tensor:
    return kept((value, torch.float32), device, lambda: torch.full((), value, dtype=torch.float32, device=device))


def block_lists(band: Band, device: torch.device) -> BlockLists:
    rows, columns = band.table_shape
    return kept(band if rows * columns <= MAX_CACHED_BLOCKS else None, device, lambda: blocks.block_lists(band, device))


def kept(key: Hashable | None, device: torch.device, build: Callable[[], T]) -> T:
    """With a key of None, it is built anew."""
    if key is None or (place := place_of(device)) is None:
        return build()
    if (value := _entries.pop((place, key), None)) is None:
        # An ordinary tensor serves both inside and outside inference mode.
        with torch.inference_mode(False), torch.no_grad():
            value = build()
    _entries[place, key] = value
    if len(_entries) > MAX_ENTRIES:
        _entries.popitem(last=False)
    return value


def place_of(device: torch.device) -> Hashable | None:
    """What an entry belongs to, or None while none must be read or added."""
    # A tracer's tensors have no data, and must neither be kept nor meet real ones.
    if is_under_fake_mode():
        return None
    if device.type != "cuda":
        return device
    if is_making_a_graph(device):
        return None
    # Each stream has its own entries: another could read one before it is written, or after it is freed.
    return device, torch.cuda.current_stream(device).cuda_stream
