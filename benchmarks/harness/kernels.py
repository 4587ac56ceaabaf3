"""The kernels that are not the package's: peers, a row each, and the user's own. This must not import torch."""

import os
import pkgutil
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.harness.suite import Skip

# `--kernel` reaches the workers through it.
KERNELS_VARIABLE = "ATTNKERN_BENCH_KERNELS"
# It becomes a key of stored results, and asv's pages show it unescaped.
VARIANT_NAME = re.compile(r"[A-Za-z]\w{0,63}", re.ASCII)
_FUNCTION = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")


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
    "flash_mla": Peer("FlashMLA", "#1c9099", "peers.flash_mla:sparse", "peers.flash_mla:cached"),
    "efficient": Peer("memory-efficient SDPA", "#9c8a3c", "peers:efficient"),
    "flex": Peer("compiled FlexAttention", "#b07aa1", "peers:flex", "peers.cache:flex"),
    "flex_best": Peer("FlexAttention at its best", "#7048e8", "peers.best_flex:uncached"),
    "sdpa": Peer("SDPA", "#5fa000", "peers:sdpa", "peers.cache:sdpa"),
}


def peer_function(name: str, *, is_cached: bool) -> Callable[[Any], Any]:
    peer = PEERS[name]
    if (path := peer.cached if is_cached else peer.uncached) is None:
        raise Skip(f"{peer.label} is not called {'on' if is_cached else 'without'} a cache")
    return pkgutil.resolve_name(f"{__package__}.{path}")


def outside() -> dict[str, str]:
    """The "module:function" of each outside kernel, by name. Raises ValueError, which says what is wrong."""
    found: dict[str, str] = {}
    for entry in filter(None, map(str.strip, os.environ.get(KERNELS_VARIABLE, "").split(","))):
        name, _, function = entry.partition("=")
        if not VARIANT_NAME.fullmatch(name) or not _FUNCTION.fullmatch(function) or ".py:" in function:
            raise ValueError(
                f"{entry!r} is not a kernel; expected NAME=module:function, as in mine=my_kernel:attention,"
                " with the module in this repository or on PYTHONPATH"
            )
        if found.setdefault(name, function) != function:
            raise ValueError(f"two kernels are named {name!r}")
    return found


def top_module(name: str) -> str:
    """The top-level module or package of an outside kernel."""
    return re.split("[.:]", outside()[name])[0]
