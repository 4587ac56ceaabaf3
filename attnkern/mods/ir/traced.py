"""The mods of one call as its backend receives them, with a BlockMask or chosen blocks as a grid of blocks."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from attnkern.mods.ir.builder import Builder, Value
from attnkern.mods.ir.program import Program

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
# The shape of a tensor, an axis, and the input of the mod that indexes it.
DirectIndex = tuple[Sequence[int], int, str]

EMPTY, PARTIAL, FULL = 0, 1, 2


class BlockGrid(NamedTuple):
    """A BlockMask, or `block_indices`. A pair is seen if its block is FULL, or is PARTIAL and the mask allows it."""

    kinds: Tensor  # contiguous int8 [sequences or 1, heads or 1, q_idx // rows, kv_idx // keys]
    rows: int
    keys: int
    chosen: int = 0  # the most blocks in a row of `block_indices`, at least 1. It is 0 for a BlockMask

    @property
    def query_input(self) -> str:
        """What picks a row of blocks. The two differ in a cache."""
        return "row" if self.chosen else "q_idx"

    def kind_of(self, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        """For a mod to call, on the grid of a BlockMask."""
        batch, heads = self.kinds.shape[:2]
        return self.kinds[b if batch != 1 else 0, h if heads != 1 else 0, q_idx // self.rows, kv_idx // self.keys]


class ChosenBlocks(NamedTuple):
    """`block_indices` and `block_size`, checked."""

    indices: Tensor  # [sequences or 1, query blocks, lists, n], or for single packed queries [tokens, lists, n]
    rows: int
    keys: int
    seq_k: int  # of the longest sequence


class Opaque(NamedTuple):
    """The callables that have no Program. Each is applied after the Program of its kind, if there is one."""

    reason: str  # an objection in full, which names the operation
    mask_mod: MaskMod | None
    score_mod: ScoreMod | None
    learned: tuple[Tensor, ...]  # what score_mod reads that requires grad
    read: tuple[Tensor, ...]  # all that either reads
    indexed: tuple[DirectIndex, ...] = ()
    checks: tuple[Callable[[], None], ...] = ()  # raise if a mod that could not be frozen has changed since


class UserMods(NamedTuple):
    """The caller's arguments, checked but not yet traced. The mask_mod may be that of a BlockMask."""

    bias: Tensor | None
    mask_mod: MaskMod | None
    score_mod: ScoreMod | None
    grid: BlockGrid | None
    blocks: ChosenBlocks | None = None  # until `dispatch/chosen_blocks.py` has given them another form


class TracedMods(NamedTuple):
    mask: Program | None = None  # one bool result. It holds a boolean bias
    score: Program | None = None  # one result, in the dtype of its score. It holds a float bias
    tensors: tuple[Tensor, ...] = ()  # what both load from. On the device of q, with any strides
    grid: BlockGrid | None = None
    wanted: tuple[int, ...] = ()  # in a backward pass, the numbers of the tensors that need a gradient
    opaque: Opaque | None = None  # never crosses an op

    def direct_indices(self) -> list[DirectIndex]:
        found = [] if self.opaque is None else list(self.opaque.indexed)
        for program in filter(None, (self.mask, self.score)):
            found += ((self.tensors[slot].shape, axis, name) for slot, axis, name in program.direct_indices)
        return found


def grid_of(block_mask: BlockMask) -> BlockGrid:
    """Made anew for each call, since nothing tells of every write to the lists."""
    rows, keys = block_mask.BLOCK_SIZE
    columns = (block_mask.seq_lengths[1] + keys - 1) // keys
    counts = block_mask.kv_num_blocks
    # The entries past each count may be anything, and land in a spare column.
    kinds = counts.new_zeros((*counts.shape, columns + 1), dtype=torch.int8)
    spare = counts.new_full((1,), columns, dtype=torch.int64)
    lists = (
        (PARTIAL, counts, block_mask.kv_indices),
        (FULL, block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    )
    for kind, its_counts, indices in lists:
        if its_counts is not None and indices is not None:
            is_entry = torch.arange(indices.shape[-1], device=indices.device) < its_counts[..., None]
            kinds.scatter_(-1, torch.where(is_entry, indices, spare).clamp_(0, columns), kind)
    return BlockGrid(kinds[(None,) * (4 - kinds.ndim)][..., :-1].contiguous(), rows, keys)


def with_grid_in_mask(mods: TracedMods) -> TracedMods:
    """The mask then loads the grid too, and is right for every pair by itself. It must not be opaque."""
    if (grid := mods.grid) is None:
        return mods
    has_axis = (bool(grid.kinds.shape[0] != 1), bool(grid.kinds.shape[1] != 1))
    mask = _with_grid(mods.mask, len(mods.tensors), has_axis, grid.query_input, grid.rows, grid.keys)
    return mods._replace(mask=mask, tensors=(*mods.tensors, grid.kinds))


@functools.lru_cache(maxsize=256)
def _with_grid(
    mask: Program | None, slot: int, has_axis: tuple[bool, bool], query_input: str, rows: int, keys: int
) -> Program:
    builder = Builder()
    allows = builder.const(True, torch.bool) if mask is None else builder.copy(mask)[mask.results[0]]
    b, h = (builder.step(name, torch.int32) for name in ("b", "h"))
    outer = [index if is_there else index.like(0) for index, is_there in zip((b, h), has_axis, strict=True)]
    kind = kind_at(builder, slot, outer, query_input, rows, keys)
    return builder.program(kind.eq(FULL) | (kind.eq(PARTIAL) & allows))


def kind_at(builder: Builder, slot: int, outer: list[Value], query_input: str, rows: int, keys: int) -> Value:
    """Of a pair's block, in the grid that is tensor number `slot`. `outer` has its first two indices."""
    query, key = (builder.step(name, torch.int32) for name in (query_input, "kv_idx"))
    block = [query.apply("floordiv", rows), key.apply("floordiv", keys)]
    return builder.step("load", torch.int8, outer + block, slot).to(torch.int32)
