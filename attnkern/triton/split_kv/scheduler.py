"""How many splits the keys of each request have, and which program takes which.

Of `n` splits, split `p` has the blocks `p`, `p + n`, `p + 2n` and so on. Each has a slot: a place in the grid for each
KV head, and room for its result. Requests have `Splitting.splits` slots each, or else share them out by length.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.paged_kv import Cache, cached_length, request_at
from attnkern.triton.common.sequences import Offsets, Sequence, clamped, dense_sequence, divide, is_real

MOST_SHARING = tl.constexpr(128)  # entries


class Splitting(NamedTuple):
    splits: tl.tensor  # of a request, at most. Where slots are shared, on average
    least_blocks: tl.tensor  # in a split
    most_queries: tl.tensor  # A request with more stays whole
    # Beyond one for each entry. If 0, a request is split by its own lengths alone, and its result ignores its batch.
    shared_slots: tl.tensor


class Slots(NamedTuple):
    """Those of one entry. Entries are the requests, and for packed queries the tokens on either side of them too."""

    entry: tl.tensor
    first: tl.tensor
    count: tl.tensor


@triton.jit
def find_slot(
    splitting: Splitting, cache: "Cache | None", offsets: Offsets, left: "tl.tensor | None", place: tl.tensor
) -> tuple[Slots, tl.tensor]:
    """Also the split at that place in the grid."""
    # Splits that may not exist come last.
    split, entry = divide(place, offsets.sequences if offsets.base is None else offsets.sequences + 2)
    first, count = entry * splitting.splits, splitting.splits
    if cache is not None:  # noqa: SIM102 (decided when compiling)
        if splitting.shared_slots > 0:
            ends = _share_out(splitting, cache, offsets, left)
            entry, first, count = _slots_between(ends, tl.sum((ends <= place).to(tl.int32)))
            split = place - first
    return Slots(entry, first, count), split


@triton.jit
def slots_of(
    splitting: Splitting, cache: "Cache | None", offsets: Offsets, left: "tl.tensor | None", entry: tl.tensor
) -> Slots:
    first, count = entry * splitting.splits, splitting.splits
    if cache is not None:  # noqa: SIM102 (decided when compiling)
        if splitting.shared_slots > 0:
            _entry, first, count = _slots_between(_share_out(splitting, cache, offsets, left), entry)
    return Slots(entry, first, count)


@triton.jit
def count_splits(splitting: Splitting, slots: Slots, sequence: Sequence, BLOCK_N: tl.constexpr) -> tl.tensor:
    worthwhile = divide(tl.maximum(sequence.keys.length - 1, 0), splitting.least_blocks * BLOCK_N)[0] + 1
    return tl.where(sequence.queries.length <= splitting.most_queries, tl.minimum(slots.count, worthwhile), 1)


@triton.jit
def _share_out(splitting: Splitting, cache: Cache, offsets: Offsets, left: "tl.tensor | None") -> tl.tensor:
    """Where the slots of each entry end. Lengths and offsets only weigh here, so bad ones do no harm."""
    entries = tl.arange(0, MOST_SHARING)
    numbers = entries if offsets.base is None else entries - 1
    keys = tl.minimum(tl.maximum(cached_length(cache, offsets, numbers), 0), 2**29 if left is None else left)
    is_split = is_real(offsets, numbers)
    if offsets.base is not None:
        is_split &= clamped(offsets, numbers + 1) - clamped(offsets, numbers) <= splitting.most_queries
    # In blocks of 64, whose sum fits 32 bits.
    weights = tl.where(is_split, (keys >> 6).to(tl.int32) + 1, 0)
    so_far, total = tl.cumsum(weights), tl.sum(weights)
    shares = (so_far * (splitting.shared_slots / tl.maximum(total, 1).to(tl.float32)) + 0.5).to(tl.int32)
    return entries + 1 + tl.where(so_far == total, splitting.shared_slots, shares)


@triton.jit
def _slots_between(ends: tl.tensor, entry: tl.tensor) -> Slots:
    entries = tl.arange(0, MOST_SHARING)
    first = tl.sum(tl.where(entries == entry - 1, ends, 0))
    return Slots(entry, first, tl.sum(tl.where(entries == entry, ends, 0)) - first)


class Rows(NamedTuple):
    """Rows of one KV head of a request: each query in turn, with all the heads of its group."""

    query: tl.tensor
    head: tl.tensor
    inside: tl.tensor


@triton.jit
def sequence_at(
    cache: "Cache | None", offsets: Offsets, entry: tl.tensor, seq_k: tl.tensor, left: "tl.tensor | None"
) -> Sequence:
    """Packed queries have one more entry at each end, for the tokens outside every request."""
    if cache is None:
        sequence = dense_sequence(entry, offsets.tokens, seq_k)
    else:
        sequence = request_at(cache, offsets, entry if offsets.base is None else entry - 1, seq_k, left)
    return sequence


@triton.jit
def rows_at(sequence: Sequence, kv_head: tl.tensor, group: tl.tensor, rows: tl.tensor) -> Rows:
    return Rows(rows // group, kv_head * group + rows % group, rows < sequence.queries.length * group)


@triton.jit
def partial_index(
    slot: tl.tensor, kv_head: tl.tensor, kv_heads: tl.tensor, row: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    """Where one split of one row waits to be combined."""
    return (slot.to(tl.int64) * kv_heads + kv_head) * rows + row
