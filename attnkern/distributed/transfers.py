"""Moves tensors between the ranks of a group while the caller computes, once the ranks have compared their calls.

If they disagreed unnoticed, transfers would hang or fill buffers of another size.
"""

import functools
import json
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnkern.problem import CHECK_VARIABLE

# Waits for a transfer, and returns what arrived.
Arrival = Callable[[], Sequence[Tensor]]

# Keys and their gradients are on their way between the same two ranks at once. Each has two tensors.
KEYS_TAG, GRADIENTS_TAG = 0, 2


class Ring:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.group, self.device = group, device
        self.rank, self.size = group.rank(), group.size()
        backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
        self.has_cpu_backend = "cpu" in backends
        if device.type not in backends:
            raise ValueError(f"q is on device {device}; expected {' or '.join(backends)}, as the group's backend needs")
        # gloo sends only from host memory.
        self._wire = torch.device("cpu") if backends[device.type] == "gloo" else device

    def circulate(self, k: Tensor, v: Tensor, steps: int) -> Iterator[list[Tensor]]:
        """The keys and values for each step. Those for the next travel while the caller works on these.

        It is the same list each time, so that the caller's loop does not keep those of the last step alive.
        """
        held = [k, v]
        for _ in range(steps - 1):
            arrival = self.send(held, 1, KEYS_TAG)
            yield held
            held[:] = arrival()
        yield held

    def send(self, tensors: Sequence[Tensor], distance: int, first_tag: int) -> Arrival:
        """Starts sending to the rank `distance` ahead, and receiving from the rank as far behind."""
        if distance == 0:
            return lambda: tensors
        outgoing = [tensor.contiguous().to(self._wire) for tensor in tensors]
        incoming = [torch.empty_like(tensor) for tensor in outgoing]
        ahead, behind = (self.rank + distance) % self.size, (self.rank - distance) % self.size
        # As one batch, or under NCCL every rank's send would wait for a receive that is queued behind another send.
        operations = [
            dist.P2POp(operation, tensor, group=self.group, tag=tag, group_peer=peer)
            for operation, buffers, peer in ((dist.isend, outgoing, ahead), (dist.irecv, incoming, behind))
            for tag, tensor in enumerate(buffers, first_tag)
        ]
        with torch.cuda.device_of(outgoing[0]):
            handles = dist.batch_isend_irecv(operations)

        def arrival() -> Sequence[Tensor]:
            # Under NCCL it is the current stream that waits, and not the host.
            for handle in handles:
                handle.wait()
            # What was sent had to live until now, and must not outlive its step.
            handles.clear()
            operations.clear()
            return [tensor.to(self.device) for tensor in incoming]

        return arrival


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
