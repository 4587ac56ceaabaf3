"""FlashAttention-3's `attention_chunk`: a query sees only the keys in the chunk of its own position."""

from typing import Any

from torch import Tensor

from attnkern.compat.flash.options import integer


def chunk_size(attention_chunk: int) -> int:
    size = integer("attention_chunk", attention_chunk)
    if size < 0:
        raise ValueError(f"attention_chunk is {size}; expected a size, or 0 for no chunks")
    return size


def in_chunks(
    options: dict[str, Any], size: int, q_shift: Tensor | None = None, kv_shift: Tensor | None = None
) -> dict[str, Any]:
    """A shift is `[sequences]`, and turns a mod's index into a position. As a number it would be compiled in."""
    if not size:
        return options

    def same_chunk(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        query = q_idx if q_shift is None else q_idx + q_shift[b]
        key = kv_idx if kv_shift is None else kv_idx + kv_shift[b]
        return query // size == key // size

    # The window hides nothing more, but spares the kernels a look at every other chunk.
    window = tuple(size - 1 if side is None else min(side, size - 1) for side in options["window"] or (None, None))
    return {**options, "window": window, "mask_mod": same_chunk}
