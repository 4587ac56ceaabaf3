"""Keeps the block lists that were used last."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from attnkern.graphs import is_making_a_graph

MAX_ENTRIES = 64
MAX_BYTES = 256 << 20
_LAST_CALL = 1 << 30


@dataclass
class Entry:
    lists: Tensor
    snapshots: tuple[Tensor, ...]  # of the tensors that the lists were built from
    calls: int = 0  # that have gone on to bring the lists up to date. An interrupted one leaves that to the next

    @property
    def next_call(self) -> int:
        return self.calls % _LAST_CALL + 1

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.lists, *self.snapshots))


_entries: OrderedDict[Hashable, Entry] = OrderedDict()
_lock = threading.Lock()


def find(key: Hashable) -> Entry | None:
    with _lock:
        if key in _entries:
            _entries.move_to_end(key)
        return _entries.get(key)


def keep(key: Hashable, entry: Entry, call: int) -> None:
    """Once the kernels that fill it are launched."""
    entry.calls = call
    with _lock:
        if _entries.get(key) is entry or entry.nbytes > MAX_BYTES:
            return
        _entries[key] = entry
        while len(_entries) > MAX_ENTRIES or sum(kept.nbytes for kept in _entries.values()) > MAX_BYTES:
            _entries.popitem(last=False)


def owner(device: torch.device) -> Hashable | None:
    """Whose entries a call may use, or None while it must neither use nor leave any.

    Lists are rebuilt in place, which is safe only among launches that one thread makes to one stream.
    """
    if device.type != "cuda":
        return device, threading.get_ident()
    with torch.cuda.device(device):
        if is_making_a_graph(device):
            return None
    return device, torch.cuda.current_stream(device).cuda_stream, threading.get_ident()
