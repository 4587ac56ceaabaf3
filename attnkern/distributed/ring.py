"""Moves tensors between the ranks of a group, while the caller computes."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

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
            requests = dist.batch_isend_irecv(operations)

        def arrival() -> Sequence[Tensor]:
            # Under NCCL it is the current stream that waits, and not the host.
            for request in requests:
                request.wait()
            # What was sent had to live until now, and must not outlive its step.
            requests.clear()
            operations.clear()
            return [tensor.to(self.device) for tensor in incoming]

        return arrival
