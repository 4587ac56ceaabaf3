"""Keeps the lists that were used last, and notices on the device when the tensors behind them have changed.

Version counters would miss writes through `.data`, by kernels and by graph replays.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from attnkern._torch import current_device, current_raw_stream, is_making_a_graph
from attnkern.triton.common.primitives import decode_int, encode_int
from attnkern.triton.runtime.launch import Launch

_BLOCK = tl.constexpr(1024)
_MOST_PROGRAMS = 1024
# Bits are compared, so that NaN equals itself.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit(do_not_specialize=("call",))
def watch_tensors(
    tensors: tl.tuple, snapshots: tl.tuple, sizes: tl.tuple, changed: tl.tensor, call: tl.tensor, OVERLAPS: tl.constexpr
) -> None:
    """Brings the snapshots up to date, and writes `call` if any was not."""
    if OVERLAPS:
        gdc_launch_dependents()
    for slot in tl.static_range(len(tensors)):
        size = decode_int(sizes[slot])
        for first in range(tl.program_id(0) * _BLOCK, size, tl.num_programs(0) * _BLOCK):
            index = first + tl.arange(0, _BLOCK)
            now = tl.load(tensors[slot] + index, index < size, other=0)
            differs = now != tl.load(snapshots[slot] + index, index < size, other=0)
            tl.store(snapshots[slot] + index, now, differs)
            tl.store(changed + tl.zeros_like(index), call, differs)


def new_snapshots(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.numel(), dtype=_BITS[tensor.itemsize]) for tensor in tensors)


def watch(
    tensors: Sequence[Tensor], snapshots: tuple[Tensor, ...], changed: Tensor, call: int, overlaps: bool
) -> Launch:
    sizes = [tensor.numel() for tensor in tensors]
    arguments = {
        "tensors": tuple(tensor.detach().contiguous().view(_BITS[tensor.itemsize]) for tensor in tensors),
        "snapshots": snapshots,
        "sizes": tuple(map(encode_int, sizes)),
        "changed": changed,
        "call": call,
        "OVERLAPS": overlaps,
    }
    return Launch(watch_tensors, min(math.ceil(max(sizes) / _BLOCK.value), _MOST_PROGRAMS), arguments)


MAX_ENTRIES = 64
MAX_BYTES = 256 << 20
_LAST_CALL = 1 << 30


class _CallNumber(int):
    """Each is an object of its own, which a recording can tell from an equal constant."""


class Use(NamedTuple):
    """An entry, as one call sees it."""

    lists: Tensor
    snapshots: tuple[Tensor, ...]
    call: int
    keep: Callable[[], None]  # for when the kernels that fill the lists are launched


@dataclass
class _Entry:
    lists: Tensor
    snapshots: tuple[Tensor, ...]  # of the tensors that the lists were built from
    calls: int = 0  # that have gone on to bring the lists up to date. An interrupted one leaves that to the next

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.lists, *self.snapshots))


_entries: OrderedDict[Hashable, _Entry] = OrderedDict()
_lock = threading.Lock()


def find(key: Hashable, device: torch.device) -> Use | None:
    place = _owner(device), key
    with _lock:
        if (entry := _entries.get(place)) is None:
            return None
        _entries.move_to_end(place)
    return _use(place, entry)


def begin(key: Hashable, lists: Tensor, watched: Sequence[Tensor]) -> Use | None:
    """A new entry, if this call may leave one."""
    if (owner := _owner(lists.device)) is None:
        return None
    return _use((owner, key), _Entry(lists, new_snapshots(watched)))


def _owner(device: torch.device) -> Hashable | None:
    """Whose entries a call may use, or None while it must neither use nor leave any.

    Lists are rebuilt in place, which is safe only among launches that one thread makes to one stream.
    """
    if device.type != "cuda":
        return device, threading.get_ident()
    if device.index != current_device():
        with torch.cuda.device(device):
            return _owner(device)
    if is_making_a_graph(device):
        return None
    # A Stream object takes several times as long to make.
    return device, current_raw_stream(device.index), threading.get_ident()


def _use(place: Hashable, entry: _Entry) -> Use:
    call = _CallNumber(entry.calls % _LAST_CALL + 1)
    return Use(entry.lists, entry.snapshots, call, partial(_keep, place, entry, call))


def _keep(place: Hashable, entry: _Entry, call: int) -> None:
    entry.calls = call
    with _lock:
        if _entries.get(place) is entry or entry.nbytes > MAX_BYTES:
            return
        _entries[place] = entry
        while len(_entries) > MAX_ENTRIES or sum(kept.nbytes for kept in _entries.values()) > MAX_BYTES:
            _entries.popitem(last=False)
