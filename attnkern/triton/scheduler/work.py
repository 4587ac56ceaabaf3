"""The work that the scheduler shares out, as the host describes it and as a program receives it.

A tile is `block_m` rows of one KV head of a request: each query in turn, with all the heads of its group. A split is a
range of a tile's blocks of keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.chunks import chunk_of
from attnkern.triton.common.mask import Band, seen_keys
from attnkern.triton.common.paged_kv import Cache, request_at
from attnkern.triton.common.primitives import decode_int
from attnkern.triton.common.sequences import Offsets, Sequence, Span, clamped, divide, exceeds_mods, packed_sequence

# A `Split` that needs no slot: it is a whole tile, or the next one continues it.
WHOLE, CONTINUED = tl.constexpr(-1), tl.constexpr(-2)


class Sizes(NamedTuple):
    stride_q: tl.tensor  # of the offsets
    stride_k: tl.tensor
    seq_q: tl.tensor
    seq_k: tl.tensor
    sequences: tl.tensor
    kv_heads: tl.tensor
    left: tl.tensor  # unused unless the Work has a window
    right: tl.tensor
    covered_q: tl.tensor  # by the tensors of mods
    covered_k: tl.tensor
    short: tl.tensor  # the most queries of a short request
    least_blocks: tl.tensor  # of a program, or of a fixed split
    most_splits: tl.tensor  # of a tile
    slot_rows: tl.tensor
    # For equal splits:
    tiles_per_head: tl.tensor
    splits: tl.tensor  # of every tile. 0 if the tiles outnumber the programs
    spare: tl.tensor  # keys that take as long as Stream-K does to start
    # For Stream-K:
    gang: tl.tensor  # the most programs in one. A power of two
    overhead: tl.tensor  # of a tile, in keys
    half_block: tl.tensor  # what a block costs, in keys, for a request with at most half the rows of a tile


class Work(NamedTuple):
    cache: Cache | None
    cu_seqlens_q: tl.tensor | None
    cu_seqlens_k: tl.tensor | None
    partials: tl.tensor  # untouched if `most_splits` is 1
    sizes: Sizes  # encoded
    slots: tl.tensor | None  # for the chunks of each program, encoded
    # Times the keys of all tiles of one KV head, this is the longest equal split that is no slower than Stream-K.
    share: tl.tensor
    group: tl.constexpr  # Half of the divisions are by this or the next, and a GPU divides in software
    tile_queries: tl.constexpr  # in `block_m` rows, and at least 1
    block_m: tl.constexpr
    block_n: tl.constexpr
    width: tl.constexpr  # of a partial result
    is_wide: tl.constexpr  # The cost of all tiles may need 64 bits
    has_window: tl.constexpr
    starts_at_window: tl.constexpr  # Otherwise a sequence keeps the keys left of every query's window
    has_mods: tl.constexpr
    is_short_only: tl.constexpr  # Another kernel takes the other requests
    is_one_tile: tl.constexpr  # No request has more than one tile for each KV head
    is_fixed: tl.constexpr  # A tile's splits depend on it alone, and are summed in order
    chunk: tl.constexpr  # see `common/chunks.py`. If it is not 0, tiles are split only between chunks
    interleaves: tl.constexpr  # see `block_of`
    has_equal_splits: tl.constexpr  # With both of these, the lengths decide
    has_stream_k: tl.constexpr
    rounding: tl.constexpr  # the most blocks by which a share may grow, to hold only whole tiles


class Place(NamedTuple):
    """Of a tile."""

    sequence: Sequence
    kv_head: tl.tensor
    row: tl.tensor
    rows: tl.tensor


class Split(NamedTuple):
    sequence: Sequence
    kv_head: tl.tensor
    row: tl.tensor  # the first of the tile
    first_block: tl.tensor  # of the tile
    start: tl.tensor  # the half-open range of this split, among the tile's `blocks`. It may be empty
    stop: tl.tensor
    blocks: tl.tensor
    splits: tl.tensor
    slot: tl.tensor  # its first row in the partials, or WHOLE or CONTINUED


@triton.jit
def block_of(work: Work, split: Split, step: tl.tensor) -> tl.tensor:
    """A mask may hide any run of blocks. So that the splits stay alike, each then has about every `splits`th block."""
    if work.interleaves:
        column, row = divide(step, divide(split.blocks, split.splits)[0])
        step = row * split.splits + column
    return split.first_block + step


@triton.jit
def slot_of(work: Work, split: Split, block: tl.tensor) -> tl.tensor:
    """For the chunk of that block. A tile's first split adds up its own chunks, and any other leaves each in a slot."""
    later = chunk_of(block, work.chunk) - chunk_of(split.first_block + split.start, work.chunk)
    return split.slot + tl.where(split.start == 0, 0, later * decode_int(work.sizes.slot_rows))


@triton.jit
def keys_to_read(work: Work, sizes: Sizes, sequence: Sequence) -> tl.tensor:
    keys = sequence.keys.length
    return (
        tl.minimum(keys, sequence.queries.length + sizes.left)
        if work.has_window and not work.starts_at_window
        else keys
    )


@triton.jit
def blocks_of(work: Work, sizes: Sizes, sequence: Sequence, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first block that a tile sees, and how many it has: at least one."""
    if work.is_one_tile and (work.starts_at_window or not work.has_window):
        first_block, end_key = tl.cast(0, tl.int32), sequence.keys.length
    else:
        left = sizes.left if work.has_window else None
        band = Band(sequence.queries.length, sequence.keys.length, left, sizes.right)
        queries = (divide(row, work.group)[0], divide(row + work.block_m - 1, work.group)[0])
        first_key, end_key = seen_keys(band, *queries)
        first_block = tl.cast(first_key, tl.int32) // work.block_n
    return first_block, tl.maximum(tl.cdiv(end_key, work.block_n) - first_block, 1)


@triton.jit
def sequence_at(work: Work, sizes: Sizes, number: tl.tensor, q_start: tl.tensor, k_start: tl.tensor) -> Sequence:
    """The starts are the repaired ones. All three may be vectors."""
    q_offsets = Offsets(work.cu_seqlens_q, sizes.stride_q, sizes.seq_q, sizes.sequences)
    k_offsets = Offsets(work.cu_seqlens_k, sizes.stride_k, sizes.seq_k, sizes.sequences)
    if work.cache is None:
        covered = (sizes.covered_q, sizes.covered_k)
        _, queries, keys, poison = packed_sequence(q_offsets, k_offsets, number, covered, False, q_start, k_start)
        if work.has_window and work.starts_at_window:
            unseen = tl.maximum(keys.length - queries.length - sizes.left, 0)
            keys = Span(keys.batch, keys.start + unseen, keys.length - unseen)
    else:
        left = sizes.left if work.has_window and work.starts_at_window else None
        _, queries, keys, poison = request_at(work.cache, q_offsets, number, sizes.seq_k, left, q_start)
        if work.has_mods:
            is_too_long = exceeds_mods(queries.length, keys.start + keys.length, sizes.covered_q, sizes.covered_k)
            poison = tl.where(is_too_long, float("nan"), poison)
    return Sequence(number, queries, keys, poison)


@triton.jit
def given_starts(work: Work, sizes: Sizes, number: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of a sequence's packed queries and keys: inside their tensors, but not yet raised to those before them."""
    q_start, k_start = number * 0, number * 0
    if work.cu_seqlens_q is not None:
        q_start = clamped(Offsets(work.cu_seqlens_q, sizes.stride_q, sizes.seq_q, sizes.sequences), number)
    if work.cu_seqlens_k is not None:
        k_start = clamped(Offsets(work.cu_seqlens_k, sizes.stride_k, sizes.seq_k, sizes.sequences), number)
    return q_start, k_start


@triton.jit
def entries(work: Work, sizes: Sizes) -> tuple[tl.tensor, tl.tensor]:
    """The half-open range of sequence numbers. Packed queries have one more at each end, for the tokens outside."""
    extra = tl.cast(0 if work.cu_seqlens_q is None else 1, tl.int32)
    return -extra, sizes.sequences + extra


@triton.jit
def ceiling(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return divide(dividend + divisor - 1, divisor)[0]
