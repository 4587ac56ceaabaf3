"""A BlockMask as a dense grid of empty, partial and full blocks."""

import functools

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from attnkern.mods.builder import Builder
from attnkern.mods.program import Program
from attnkern.mods.traced import FULL, PARTIAL, BlockGrid, TracedMods


def grid_of(block_mask: BlockMask) -> BlockGrid:
    """Made anew for each call, since nothing tells of every write to the lists."""
    rows, keys = block_mask.BLOCK_SIZE
    columns = (block_mask.seq_lengths[1] + keys - 1) // keys
    kinds = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, columns).to(torch.int8)
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        kinds = kinds.masked_fill(_listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns), FULL)
    return BlockGrid(kinds[(None,) * (4 - kinds.ndim)].contiguous(), rows, keys)


def _listed(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """The entries past each count may be anything. Like those outside the grid, they land in a spare column."""
    is_entry = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    column = torch.where(is_entry, indices, -1).clamp(-1, columns).long() + 1
    listed = torch.zeros((*column.shape[:-1], columns + 2), dtype=torch.bool, device=indices.device)
    return listed.scatter(-1, column, True)[..., 1:-1]


def with_grid_in_mask(mods: TracedMods) -> TracedMods:
    """The mask then loads the grid too, and is right for every pair by itself. It must not be opaque."""
    if (grid := mods.grid) is None:
        return mods
    has_axis = (bool(grid.kinds.shape[0] != 1), bool(grid.kinds.shape[1] != 1))
    mask = _with_grid(mods.mask, len(mods.tensors), has_axis, grid.rows, grid.keys)
    return mods._replace(mask=mask, tensors=(*mods.tensors, grid.kinds))


@functools.lru_cache(maxsize=256)
def _with_grid(mask: Program | None, slot: int, has_axis: tuple[bool, bool], rows: int, keys: int) -> Program:
    builder = Builder()
    allows = builder.const(True, torch.bool) if mask is None else builder.copy(mask)[mask.results[0]]
    b, h, q_idx, kv_idx = (builder.step(name, torch.int32) for name in ("b", "h", "q_idx", "kv_idx"))
    outer = [index if is_there else index.like(0) for index, is_there in zip((b, h), has_axis, strict=True)]
    block = [q_idx.apply("floordiv", rows), kv_idx.apply("floordiv", keys)]
    kind = builder.step("load", torch.int8, outer + block, slot).to(torch.int32)
    return builder.program(kind.eq(FULL) | (kind.eq(PARTIAL) & allows))
