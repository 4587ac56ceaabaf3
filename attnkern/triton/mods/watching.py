"""Notices on the device that tensors have changed. Their version counters miss `.data`, kernels and graph replays."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkern.triton.device.primitives import disguise, reveal
from attnkern.triton.launch import Launch

_BLOCK = tl.constexpr(1024)
_MOST_PROGRAMS = 1024
# Bits are compared, so that NaN equals itself.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit(do_not_specialize=("call",))
def watch_tensors(tensors: tl.tuple, snapshots: tl.tuple, sizes: tl.tuple, changed: tl.tensor, call: tl.tensor) -> None:
    """Brings the snapshots up to date, and writes `call` if any was not."""
    for slot in tl.static_range(len(tensors)):
        size = reveal(sizes[slot])
        for first in range(tl.program_id(0) * _BLOCK, size, tl.num_programs(0) * _BLOCK):
            index = first + tl.arange(0, _BLOCK)
            now = tl.load(tensors[slot] + index, index < size, other=0)
            differs = now != tl.load(snapshots[slot] + index, index < size, other=0)
            tl.store(snapshots[slot] + index, now, differs)
            tl.store(changed + tl.zeros_like(index), call, differs)


def new_snapshots(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.numel(), dtype=_BITS[tensor.itemsize]) for tensor in tensors)


def watch(tensors: Sequence[Tensor], snapshots: tuple[Tensor, ...], changed: Tensor, call: int) -> Launch:
    sizes = [tensor.numel() for tensor in tensors]
    arguments = {
        "tensors": tuple(tensor.detach().contiguous().view(_BITS[tensor.itemsize]) for tensor in tensors),
        "snapshots": snapshots,
        "sizes": tuple(map(disguise, sizes)),
        "changed": changed,
        "call": call,
    }
    return Launch(watch_tensors, min(math.ceil(max(sizes) / _BLOCK.value), _MOST_PROGRAMS), arguments)
