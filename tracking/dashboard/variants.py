"""What is the same for a variant in every chart: whose it is, and its colour."""

import zlib

# Other people's kernels, and how a reader knows them. No commit of ours makes one slower.
PEERS = {
    "cudnn": "cuDNN",
    "fa2": "FlashAttention-2",
    "fa4": "FlashAttention-4",
    "flex": "compiled FlexAttention",
    "sdpa": "SDPA",
}

# Each can be seen on white and on near black.
_COLOURS = {
    "default": "#2f6fed",
    "hopper": "#e8590c",
    "split_kv": "#b8860b",
    "triton": "#0c9bb5",
    "triton_tma": "#8b5cf6",
    "triton_persistent": "#0f9d76",
    "triton_persistent_tma": "#d6409f",
    "flex_inductor": "#d4a106",
    "flex_eager": "#a0694b",
    "torch": "#5c7cba",
    "cudnn": "#5fa000",
    "fa2": "#868e96",
    "fa4": "#d92d3a",
    "flex": "#b07aa1",
    "sdpa": "#5fa000",
}
_SPARE = ("#3d8f8f", "#c2703d", "#7a6ff0", "#9a9a2e", "#c75b7a", "#4f9bd9")


def colour(variant: str) -> str:
    return _COLOURS.get(variant) or _SPARE[zlib.crc32(variant.encode(errors="replace")) % len(_SPARE)]
