"""Which keys a query sees: per block of keys, to skip and to spare work, and per score."""

from typing import NamedTuple

import triton
import triton.language as tl


class Band(NamedTuple):
    """Query `i` sees the keys from `p - left` to `p + right`, where `p = i + seq_k - seq_q`."""

    seq_q: tl.tensor
    seq_k: tl.tensor
    left: tl.tensor | None
    right: tl.tensor  # An open side is seq_q here. The last block needs a mask anyway, so causal costs no compilation


@triton.jit
def position(band: Band, row: tl.tensor) -> tl.tensor:
    return row + (band.seq_k - band.seq_q)


@triton.jit
def transposed(band: Band) -> Band:
    """Which queries see a key: the same band with the two swapped, for tiles whose keys run down."""
    return Band(band.seq_k, band.seq_q, band.right, band.seq_k if band.left is None else band.left)


@triton.jit
def seen_blocks(
    band: Band, row: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, AT_LEAST: tl.constexpr = 0
) -> tuple[tl.tensor, tl.tensor]:
    """The half-open range of key blocks that BLOCK_M queries from `row` on see. AT_LEAST 1 may add a masked block."""
    end_key = tl.minimum(position(band, row) + BLOCK_M + band.right, band.seq_k)
    end = tl.cdiv(tl.maximum(end_key, AT_LEAST), BLOCK_N)
    first = 0 if band.left is None else tl.maximum(position(band, row) - band.left, 0) // BLOCK_N
    return first, end


@triton.jit
def seen_keys(band: Band, first_query: tl.tensor, last_query: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The half-open range of keys that a run of queries can see."""
    first = 0 if band.left is None else tl.maximum(position(band, first_query) - band.left, 0)
    return first, tl.minimum(position(band, last_query) + band.right + 1, band.seq_k)


@triton.jit
def sees(band: Band, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """The mask of a tile whose rows are any queries."""
    first, end = seen_keys(band, queries[:, None], queries[:, None])
    seen = keys[None, :] < end
    if band.left is not None:
        seen &= keys[None, :] >= first
    return seen


@triton.jit
def mask(
    scores: tl.tensor, band: Band, row: tl.tensor, key: tl.tensor, down: tl.tensor, across: tl.tensor
) -> tl.tensor:
    """Sets hidden scores to -inf. The tile starts at (`row`, `key`); `down` and `across` count from 0 along it."""
    if is_on_edge(band, row, key, scores.shape[0], scores.shape[1]):
        scores = mask_edge(scores, band, row, key, down, across)
    return scores


@triton.jit
def inner_keys(band: Band, row: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The least and the greatest first key of a block that needs no mask. The band has both sides."""
    last_seen = tl.minimum(position(band, row) + band.right, band.seq_k - 1)
    return position(band, row) + (BLOCK_M - 1) - band.left, last_seen - (BLOCK_N - 1)


@triton.jit
def is_on_edge(band: Band, row: tl.tensor, key: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Whether the band hides any pair of the tile."""
    diagonal = position(band, row) - key
    on_edge = tl.minimum(diagonal + band.right, band.seq_k - 1 - key) < BLOCK_N - 1
    if band.left is not None:
        on_edge |= diagonal + BLOCK_M - 1 > band.left
    return on_edge


@triton.jit
def mask_edge(
    scores: tl.tensor, band: Band, row: tl.tensor, key: tl.tensor, down: tl.tensor, across: tl.tensor
) -> tl.tensor:
    diagonal = position(band, row) - key
    column, last = relative(across, tl.minimum(down + (diagonal + band.right), band.seq_k - 1 - key))
    seen = column <= last
    if band.left is not None:
        column, first = relative(across, down + (diagonal - band.left))
        seen &= column >= first
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def relative(across: tl.tensor, per_row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two matrices that differ by `across[None, :] - per_row[:, None]`, at no register for each column.

    In a tensor core's layout only bits 1 and 2 of a column depend on the thread. Without them it is a constant.
    """
    return (across & ~6)[None, :], per_row[:, None] - (across & 6)[None, :]
