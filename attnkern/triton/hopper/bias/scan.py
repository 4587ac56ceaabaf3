"""Finds the blocks in which a dense mask hides everything or changes nothing, and aligns its rows for TMA.

A float hides a key if it is -inf. The least number of bfloat16 or float32 hides it only beside a far greater one in
the same row: a row that has nothing else attends evenly. Three keys of each row are tried for that, which finds one
under padding on either side, causal masks, windows and documents.
"""

import triton
import triton.language as tl

from attnkern.mods.ir import traced
from attnkern.triton.common.mask import Band, position, seen_keys
from attnkern.triton.common.sequences import divide

_EMPTY, _PARTIAL, _FULL = map(tl.constexpr, (traced.EMPTY, traced.PARTIAL, traced.FULL))
# Only scores that are about to overflow could make up for the difference.
_HIDING, _NOT_HIDING = tl.constexpr(-(2.0**127)), tl.constexpr(-(2.0**100))


@triton.jit(do_not_specialize=("batch_stride", "head_stride", "row_stride", "heads", "seq_q", "seq_k", "left", "right"))
def scan_bias(
    bias: tl.tensor,
    kinds: "tl.tensor | None",  # a grid, with a block for each program
    copy: "tl.tensor | None",  # contiguous. Only the blocks that a kernel will read are written
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    key_stride: tl.tensor,
    copy_width: tl.tensor,
    heads: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    left: "tl.tensor | None",
    right: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    MULTIPLE: tl.constexpr,  # divides seq_k, and all strides but the last
) -> None:
    rest, key_block = divide(tl.program_id(0), tl.cdiv(seq_k, KEYS))
    plane, row_block = divide(rest, tl.cdiv(seq_q, ROWS))
    batch, head = divide(plane, heads)
    # Rows past the end repeat the last.
    rows, keys = tl.minimum(row_block * ROWS + tl.arange(0, ROWS), seq_q - 1), key_block * KEYS + tl.arange(0, KEYS)
    offsets = batch.to(tl.int64) * batch_stride + head.to(tl.int64) * head_stride + rows.to(tl.int64) * row_stride
    starts, inside = bias + offsets // MULTIPLE * MULTIPLE, (keys < seq_k // MULTIPLE * MULTIPLE)[None, :]
    values = tl.load(starts[:, None] + (keys.to(tl.int64) * key_stride)[None, :], inside, other=0)
    is_read = True
    if kinds is not None:
        if values.dtype == tl.uint8:
            is_empty, is_full = tl.max(values) == 0, tl.min(tl.where(inside, values, 1)) != 0
        else:
            # The maximum passes over NaN, and the sum does not.
            wide = values.to(tl.float32)
            most, total = tl.max(tl.where(inside, wide, float("-inf"))), tl.sum(tl.abs(wide))
            is_empty, is_full = (most <= _HIDING) & (total == total), total == 0
            if is_empty & (most != float("-inf")):
                is_empty = _all_have_weight(starts, key_stride, Band(seq_q, seq_k, left, right), rows)
        kind = tl.where(is_empty, _EMPTY, tl.where(is_full, _FULL, _PARTIAL))
        tl.store(kinds + tl.program_id(0), kind.to(tl.int8))
        # A tile that sees nothing reads its first block.
        is_read = (kind == _PARTIAL) | (key_block == 0)
    if copy is not None and is_read:
        places = (plane.to(tl.int64) * seq_q + rows)[:, None] * copy_width + keys[None, :]
        tl.store(copy + places, values, (keys < copy_width)[None, :])


@triton.jit
def _all_have_weight(starts: tl.tensor, key_stride: tl.tensor, band: Band, rows: tl.tensor) -> tl.tensor:
    """Whether each row is known to see a key that outweighs the least number."""
    first, end = seen_keys(band, rows, rows)
    tried, has_weight = (first + rows * 0, position(band, rows), end - 1), rows < 0
    for index in tl.static_range(len(tried)):
        is_seen = (tried[index] >= first) & (tried[index] < end)
        value = tl.load(starts + tried[index].to(tl.int64) * key_stride, is_seen, other=0)
        has_weight |= is_seen & (value.to(tl.float32) > _NOT_HIDING)
    return tl.min(has_weight.to(tl.int32)) != 0
