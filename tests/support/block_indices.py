"""`block_indices` as a recipe for `Modded`. Every list has padding of each kind, and some have nothing else."""

from dataclasses import dataclass

import torch

from tests.support.mods import Mods

# Cut to 32 bits, the last two would be blocks 0 and 1.
_PADDING = (-1, -1, -2, 2**31 - 1, -(2**31), 2**32, 1 - 2**32)


@dataclass(frozen=True)
class Blocks:
    rows: int = 128
    keys: int = 128
    lists: int | None = None  # for each block of queries. By default one for each head
    dtype: torch.dtype = torch.int32
    has_batch: bool = True

    @property
    def __name__(self):
        words = [f"on{self.lists}"] * bool(self.lists) + ["int64"] * (self.dtype == torch.int64)
        return "".join([f"blocks{self.rows}x{self.keys}", *words, "shared" * (not self.has_batch)])

    def __call__(self, extent):
        shape = (extent.sequences if self.has_batch else 1, -(-extent.seq_q // self.rows), self.lists or extent.heads)
        # The last of these blocks lies past the end.
        blocks = -(-extent.seq_k // self.keys) + 1
        drawn = extent.normal(*shape, blocks).argsort()[..., : blocks // 2 + 1]
        is_padding = extent.integers(0, 6, *drawn.shape) == 0
        is_padding.view(-1, drawn.shape[3])[2::7] = True
        padding = torch.tensor(_PADDING[: None if self.dtype == torch.int64 else -2], device=extent.device)
        indices = torch.where(is_padding, padding[extent.integers(0, len(padding), *drawn.shape)], drawn).to(self.dtype)
        return Mods({"block_indices": indices, "block_size": (self.rows, self.keys)}, {"block_indices": indices})
