"""Whose each variant is, and its colour in every chart."""

import zlib

from benchmarks.harness import kernels
from benchmarks.harness.sets import AMPERE, DEFAULT, GRIDS
from tracking.analysis.rates import LIMIT_SUITES

# Other people's kernels, and how a reader knows them.
PEERS = {name: peer.label for name, peer in kernels.PEERS.items()}

# Each can be seen on white and on near black.
_COLOURS = {
    "default": "#2f6fed",
    "hopper": "#e8590c",
    "ampere": "#7a9e1f",
    "split_kv": "#b8860b",
    "triton": "#0c9bb5",
    "triton_tma": "#8b5cf6",
    "triton_persistent": "#0f9d76",
    "triton_persistent_tma": "#d6409f",
    "flex_inductor": "#d4a106",
    "flex_eager": "#a0694b",
    "torch": "#5c7cba",
    **{name: peer.colour for name, peer in kernels.PEERS.items()},
}
_SPARE = ("#3d8f8f", "#c2703d", "#7a6ff0", "#9a9a2e", "#c75b7a", "#4f9bd9")


def is_ours(suite: str, variant: str) -> bool:
    """No commit changes a peer, or the machine's limits."""
    return variant not in PEERS and suite not in LIMIT_SUITES.values()


def colour(variant: str) -> str:
    return _COLOURS.get(variant) or _SPARE[zlib.crc32(variant.encode(errors="replace")) % len(_SPARE)]


def default_kernel(suite: str) -> str:
    """The suite's name for what `variant=None` runs on Hopper, or on the card that it stands in for."""
    return next((name for name in (DEFAULT, AMPERE) if name in GRIDS[suite].variants), "hopper")
