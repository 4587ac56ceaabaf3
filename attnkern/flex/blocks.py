"""Which blocks of keys each block of queries visits, worked out from the window without looking at any pair."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnkern.problem import Problem

BLOCK = 128


class Band(NamedTuple):
    """The visible pairs of a `seq_q` by `seq_k` matrix: those with `lowest <= key - query <= highest`."""

    seq_q: int
    seq_k: int
    lowest: int
    highest: int

    @classmethod
    def of(cls, problem: Problem) -> "Band":
        seq_q, seq_k = problem.seq_q, problem.seq_k
        lowest = -seq_q if problem.left is None else seq_k - seq_q - problem.left
        highest = seq_k if problem.right is None else seq_k - seq_q + problem.right
        return cls(seq_q, seq_k, lowest, highest)

    @property
    def table_shape(self) -> tuple[int, int]:
        """Blocks of queries and of keys. At least two, because a size of 1 would be compiled separately."""
        return max(2, -(-self.seq_q // BLOCK)), max(2, -(-self.seq_k // BLOCK))


class BlockLists(NamedTuple):
    """The int32 tensors of a BlockMask, in its order. Partial blocks need the mask mod; full blocks skip it."""

    partial_counts: Tensor  # [1, 1, query blocks]
    partial_indices: Tensor  # [1, 1, query blocks, key blocks]; only the first `count` of a row mean anything
    full_counts: Tensor
    full_indices: Tensor


def block_lists(band: Band, device: torch.device) -> BlockLists:
    """Computed on the device: a copy from the host would wait for it, and cannot be captured in a CUDA graph."""
    rows, columns = band.table_shape
    first_query = torch.arange(0, rows * BLOCK, BLOCK, dtype=torch.int32, device=device).view(1, 1, rows, 1)
    last_query = (first_query + (BLOCK - 1)).clamp(max=band.seq_q - 1)

    def keys(first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        return first.clamp(0, band.seq_k), (last + 1).clamp(0, band.seq_k)

    # The blocks that hold a key which some query of the row sees.
    start, stop = keys(first_query + band.lowest, last_query + band.highest)
    first_seen = start // BLOCK
    seen = torch.where((start < stop) & (first_query < band.seq_q), _blocks_to_cover(stop) - first_seen, 0)

    # Among them, those whose keys every query of the row sees. The last block of the keys may be short.
    start, stop = keys(last_query + band.lowest, first_query + band.highest)
    first_full = _blocks_to_cover(start)
    end_full = torch.where(stop == band.seq_k, _blocks_to_cover(stop), stop // BLOCK)
    full = (end_full - first_full).clamp(min=0).minimum(seen)

    slots = torch.arange(columns, dtype=torch.int32, device=device)
    partial_indices = first_seen + slots
    partial_indices += (partial_indices >= first_full) * full
    full_indices = first_full + slots
    for indices in (partial_indices, full_indices):
        indices.clamp_(max=(band.seq_k - 1) // BLOCK)
    return BlockLists((seen - full).view(1, 1, rows), partial_indices, full.view(1, 1, rows), full_indices)


def _blocks_to_cover(keys: Tensor) -> Tensor:
    return (keys + (BLOCK - 1)) // BLOCK
