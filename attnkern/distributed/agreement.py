"""Checks that the ranks make the same call. If they did not, transfers would hang or fill buffers of another size."""

import functools
import json
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnkern.distributed.ring import Ring
from attnkern.problem import CHECK_VARIABLE

# Room for a description, whatever its numbers.
_BYTES = 512
_checked_groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


# gloo writes the result from a thread of its own, which may not write to an inference tensor.
@torch.inference_mode(False)
def check_agreement(ring: Ring, description: dict[str, Any]) -> Tensor | None:
    """Raises the same ValueError on every rank, unless all give the same description.

    Through a GPU that would mean waiting for it, so there it does so only at a group's first call. Later calls return
    whether the ranks disagree, as a tensor on the device.
    """
    own = _as_tensor(json.dumps(description), torch.device("cpu") if ring.has_cpu_backend else ring.device)
    every = own.new_empty(ring.size, _BYTES)
    dist.all_gather(list(every), own, group=ring.group)
    if not ring.has_cpu_backend and ring.group in _checked_groups and os.environ.get(CHECK_VARIABLE) != "1":
        return (every != own).any()
    first, *others = (json.loads(row.tobytes()) for row in every.cpu().numpy())
    for rank, other in enumerate(others, 1):
        for name, expected in first.items():
            if other[name] != expected:
                raise ValueError(f"{name} is {other[name]} on rank {rank}; expected {expected}, as on rank 0")
    _checked_groups.add(ring.group)
    return None


def _as_tensor(text: str, device: torch.device) -> Tensor:
    # A copy from pinned memory does not wait for the GPU.
    return _on_the_host(text, device.type == "cuda").to(device, non_blocking=True)


# Never dropped, since a CUDA graph may go on reading one.
@functools.cache
def _on_the_host(text: str, is_pinned: bool) -> Tensor:
    tensor = torch.frombuffer(bytearray(text.ljust(_BYTES), "ascii"), dtype=torch.uint8)
    return tensor.pin_memory() if is_pinned else tensor
