"""Whether a call is being made into a CUDA graph, and so must neither read a cache of tensors nor fill one."""

import sys

import torch

_MANAGERS = "tree_manager_containers"


def is_making_a_graph(device: torch.device) -> bool:
    """A graph outlives any entry, and what it builds is empty until a replay.

    Before it captures, torch.compile's "reduce-overhead" runs once in the graph's pool, where nothing else may stay.
    """
    if torch.cuda.is_current_stream_capturing():
        return True
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not (hasattr(trees.local, _MANAGERS) or torch._C._is_key_in_tls(_MANAGERS)):
        return False
    manager = trees.get_manager(device.index, create_if_none_exists=False)
    return manager is not None and manager.stream == torch.cuda.current_stream(device)
