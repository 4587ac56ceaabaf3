"""Checks that the ranks make the same call. If they did not, transfers would hang or fill buffers of another size."""

import json
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from attnkern.distributed.ring import Ring
from attnkern.problem import CHECK_VARIABLE

# Room for a description, whatever its numbers.
_BYTES = 512
_checked_groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def check_agreement(ring: Ring, description: dict[str, Any]) -> None:
    """Raises the same ValueError on every rank, unless all give the same description."""
    # Through a GPU the answer has to be waited for. Whether to ask cannot depend on the call, as on a shape being
    # new: ranks that disagree would then disagree on that too.
    if not ring.has_cpu_backend and ring.group in _checked_groups and os.environ.get(CHECK_VARIABLE) != "1":
        return
    first, *others = _gathered(ring, description)
    for rank, other in enumerate(others, 1):
        for name, expected in first.items():
            if other[name] != expected:
                raise ValueError(f"{name} is {other[name]} on rank {rank}; expected {expected}, as on rank 0")
    _checked_groups.add(ring.group)


# gloo writes the result from a thread of its own, which may not write to an inference tensor.
@torch.inference_mode(False)
def _gathered(ring: Ring, description: dict[str, Any]) -> list[dict[str, Any]]:
    text = bytearray(json.dumps(description).ljust(_BYTES), "ascii")
    own = torch.frombuffer(text, dtype=torch.uint8).to("cpu" if ring.has_cpu_backend else ring.device)
    every = own.new_empty(ring.size, _BYTES)
    dist.all_gather(list(every), own, group=ring.group)
    return [json.loads(row.tobytes()) for row in every.cpu().numpy()]
