"""The block lists of a caller's mask, found by evaluating it on a bounded number of pairs at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkern.flex import masks
from attnkern.flex.backend.blocks import BLOCK, BlockLists, table_size
from attnkern.flex.backend.mods import Mod, mask_mod
from attnkern.flex.backend.operands import Operands
from attnkern.mods.ir.traced import EMPTY, FULL, PARTIAL, BlockGrid

# A GPU fuses the evaluation with the count and holds none of them, unless Inductor decides otherwise.
_PAIRS_AT_A_TIME = {"cuda": 1 << 26, "cpu": 1 << 22}


class Pairs(NamedTuple):
    """The int32 indices of some rows of blocks."""

    b: Tensor  # [batch or 1]
    h: Tensor  # [heads or 1]
    queries: Tensor  # [rows, BLOCK]
    keys: Tensor  # [rows, width, BLOCK]


Classify = Callable[[Tensor, Tensor, Mod, Pairs], Tensor]


def classify(lowest: Tensor, highest: Tensor, mask: Mod, pairs: Pairs) -> Tensor:
    """`[b, h, rows, width]`: the kind of each block."""
    b, h = pairs.b[:, None, None, None, None, None], pairs.h[None, :, None, None, None, None]
    queries, keys = pairs.queries[None, None, :, None, :, None], pairs.keys[None, None, :, :, None, :]
    count = mask_mod(lowest, highest, mask)(b, h, queries, keys).sum((4, 5), dtype=torch.int32)
    return torch.where(count == BLOCK * BLOCK, FULL, torch.where(count == 0, EMPTY, PARTIAL)).to(torch.int8)


def kinds_of(operands: Operands, classify: Classify) -> Tensor:
    """`[batch or 1, heads or 1, rows, columns]`. Only blocks in the band are looked at, and no more than its reach."""
    lowest, highest, mask = operands.lowest, operands.highest, operands.mask
    assert mask is not None and operands.sparsity is not None
    seq_q, seq_k, device = operands.q.shape[2], operands.k.shape[2], operands.q.device
    rows, columns = table_size(seq_q), table_size(seq_k)
    width = min(columns, operands.sparsity.reach // BLOCK + 2)
    b = _arange(operands.q.shape[0] if "b" in mask.program.inputs and mask.places is None else 1, device)
    h = _arange(operands.q.shape[1] if "h" in mask.program.inputs else 1, device)
    first, in_band = _band(operands)
    # Past its end a short block repeats its last index, which changes neither "all" nor "any".
    queries = _arange(rows * BLOCK, device).clamp(max=seq_q - 1).view(rows, BLOCK)

    def of_rows(part: slice) -> Tensor:
        keys = first[part, None] * BLOCK + _arange(width * BLOCK, device).view(width, BLOCK)
        return classify(lowest, highest, mask, Pairs(b, h, queries[part].clone(), keys.clamp(max=seq_k - 1)))

    # Never a single row, for which the GPU would compile again.
    step = max(2, _PAIRS_AT_A_TIME[device.type] // (len(b) * len(h) * width * BLOCK * BLOCK))
    starts = range(0, rows - 1, step)
    found = torch.cat([of_rows(slice(start, stop)) for start, stop in zip(starts, [*starts[1:], rows], strict=True)], 2)
    # A block beyond the reach, which the caller may have understated, is left to the mask.
    place = (_arange(columns, device) - first).clamp(0, width).long()
    kinds = pad(found, (0, 1), value=PARTIAL).gather(3, place.expand(*found.shape[:2], -1, -1))
    return torch.where(in_band, kinds, EMPTY)


def kinds_of_grid(grid: BlockGrid, seq_q: int, seq_k: int) -> Tensor:
    """Each block of the grid is a whole number of ours."""
    kinds = grid.kinds
    for axis, size, tokens in ((2, grid.rows, seq_q), (3, grid.keys, seq_k)):
        kinds = kinds if size == BLOCK else kinds.repeat_interleave(size // BLOCK, axis)
        kinds = kinds.narrow(axis, 0, -(-tokens // BLOCK))
    missing = (0, table_size(seq_k) - kinds.shape[3], 0, table_size(seq_q) - kinds.shape[2])
    return pad(kinds, missing, value=EMPTY) if any(missing) else kinds


def lists_of(kinds: Tensor, both_ways: bool) -> list[BlockLists]:
    """Those of keys, and with `both_ways` then those of queries."""
    return [_lists(kinds), _lists(kinds.mT)] if both_ways else [_lists(kinds)]


def _lists(kinds: Tensor) -> BlockLists:
    """In rising order, which the kernels need where the last block is short."""
    fields = []
    for kind in (PARTIAL, FULL):
        is_left_out = (kinds != kind).contiguous()
        fields += [
            kinds.shape[3] - is_left_out.sum(3, dtype=torch.int32),
            is_left_out.byte().argsort(stable=True).int(),
        ]
    # An axis of size 1 may carry any stride, and the kernels read them.
    return BlockLists(*(field.view(-1).view(field.shape) for field in fields))


def _band(operands: Operands) -> tuple[Tensor, Tensor]:
    """The first block of each row that the built-in options let it see, `[rows, 1]`, and all of them as bools."""
    seq_q, seq_k, device = operands.q.shape[2], operands.k.shape[2], operands.q.device
    top = _arange(table_size(seq_q), device)[:, None] * BLOCK
    first_query, last_query = top.clamp(max=seq_q - 1), (top + (BLOCK - 1)).clamp(max=seq_q - 1)
    first_key = (first_query + masks.of_query(operands.lowest, first_query)).clamp(min=0)
    last_key = (last_query + masks.of_query(operands.highest, last_query)).clamp(max=seq_k - 1)
    first, column = first_key // BLOCK, _arange(table_size(seq_k), device)
    return first, (top < seq_q) & (column >= first) & (column * BLOCK <= last_key)


def _arange(size: int, device: torch.device) -> Tensor:
    return torch.arange(size, dtype=torch.int32, device=device)
