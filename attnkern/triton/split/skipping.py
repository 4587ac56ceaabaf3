"""Finds the blocks of a part that a mask leaves, a run at a time. Block lists would cost a decode another launch."""

import triton
import triton.language as tl

from attnkern.triton.device.masking import Band, sees
from attnkern.triton.device.mods import Mods, any_pairs
from attnkern.triton.device.sequences import Sequence
from attnkern.triton.split.work import Rows

RUN = tl.constexpr(31)  # blocks, each with a bit of an int32


@triton.jit
def mark_blocks(
    mods: Mods, sequence: Sequence, band: Band, rows: Rows, blocks: tl.tuple, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A bit for each block of a run in which a row sees a key, and how many are set. `blocks` is a range."""
    first, end, step = blocks
    marks = tl.zeros([rows.query.shape[0], KEYS], tl.int32)
    for bit in range(tl.minimum(tl.cdiv(end - first, step), RUN)):
        keys = (first + tl.cast(bit, tl.int32) * step) * KEYS + tl.arange(0, KEYS)
        pairs = any_pairs(mods, sequence, rows.head[:, None], rows.query[:, None], keys[None, :])
        is_seen = sees(band, rows.query, keys) & rows.inside[:, None]
        for clause in tl.static_range(mods.clause_count):
            is_seen &= mods.mask(pairs, mods.captured, clause)
        marks |= is_seen.to(tl.int32) << bit
    marks = tl.reduce_or(tl.reduce_or(marks, 1), 0)
    return marks, tl.sum((marks >> tl.arange(0, 32)) & 1)


@triton.jit
def take_mark(marks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The number of the lowest bit, and the other bits."""
    lowest = marks & -marks
    return (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127, marks ^ lowest
