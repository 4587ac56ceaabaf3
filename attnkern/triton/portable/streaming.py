"""Sums over a head dim that is too wide for one tile, a step of its columns at a time."""

import triton
import triton.language as tl

from attnkern.triton._compat import IS_INTERPRETED
from attnkern.triton.common.load_store import Source, load_tile
from attnkern.triton.common.mma import qk_mma
from attnkern.triton.common.paged_kv import PageTable
from attnkern.triton.common.sequences import Tile


@triton.jit
def streamed_mma(
    by_query: "Source",
    by_key: "Source",
    tile: Tile,
    kv_head: tl.tensor,
    key: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEP: tl.constexpr,
    table: "PageTable | None" = None,
) -> tl.tensor:
    """A block of Q·Kᵀ or of dO·Vᵀ. Columns are summed in rising order, so a score has the bits that `qk_mma` gives."""
    sequence, head, row = tile
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float64 if IS_INTERPRETED else tl.float32)
    for column in range(0, DIM, STEP):
        queries = load_tile(by_query, sequence.queries, head, row, None, column)
        acc = qk_mma(queries, load_tile(by_key, sequence.keys, kv_head, key, table, column), acc, IS_PARTIAL=True)
    return acc.to(tl.float32)


@triton.jit
def streamed_delta_factors(
    out: "Source", d_out: "Source", tile: Tile, DIM_V: tl.constexpr, BLOCK_M: tl.constexpr, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What `delta_of` takes in place of whole rows of O and dO: two factors whose product has the same row sums."""
    sequence, head, row = tile
    acc = tl.zeros([BLOCK_M, STEP], tl.float32)
    for column in range(0, DIM_V, STEP):
        outputs = load_tile(out, sequence.queries, head, row, None, column).to(tl.float32)
        acc += outputs * load_tile(d_out, sequence.queries, head, row, None, column).to(tl.float32)
    return acc, tl.cast(1.0, tl.float32)
