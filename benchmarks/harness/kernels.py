"""The kernels that are not the package's. One row makes a peer known to every tool. This must not import torch."""

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.harness.suite import Skip


class Peer(NamedTuple):
    """Another library's kernel. Its functions turn `Inputs` into a call, or raise Skip, and are in `peers/`."""

    label: str
    colour: str  # which can be seen on white and on near black
    uncached: str | None = None  # "module:function", from this package
    cached: str | None = None


PEERS = {
    "cudnn": Peer("cuDNN", "#5fa000", "peers:cudnn", "peers.cache:cudnn"),
    "fa2": Peer("FlashAttention-2", "#868e96", "peers:fa2", "peers.cache:fa2"),
    "fa3": Peer("FlashAttention-3", "#c2255c", "peers.fa3:uncached", "peers.fa3:cached"),
    "fa4": Peer("FlashAttention-4", "#d92d3a", "peers:fa4", "peers.cache:fa4"),
    "flash_mla": Peer("FlashMLA", "#1c9099", cached="peers.flash_mla:cached"),
    "efficient": Peer("memory-efficient SDPA", "#9c8a3c", "peers:efficient"),
    "flex": Peer("compiled FlexAttention", "#b07aa1", "peers:flex", "peers.cache:flex"),
    "sdpa": Peer("SDPA", "#5fa000", "peers:sdpa", "peers.cache:sdpa"),
}


def peer_function(name: str, *, is_cached: bool) -> Callable[[Any], Any]:
    peer = PEERS[name]
    if (path := peer.cached if is_cached else peer.uncached) is None:
        raise Skip(f"{peer.label} is not called {'on' if is_cached else 'without'} a cache")
    return pkgutil.resolve_name(f"{__package__}.{path}")
