"""Which blocks of keys each block of queries visits, from the window and offsets, without looking at any pair.

Packed sequences are one long one, in which each query sees its own range of keys.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from attnkern._torch import is_making_a_graph, is_under_fake_mode
from attnkern.problem import Problem
from attnkern.semantics.offsets import Spans, locate, spans_of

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
    def transposed(self) -> "Band":
        """With queries and keys exchanged: the backward pass also goes from each key to the queries that see it."""
        return Band(self.seq_k, self.seq_q, -self.highest, -self.lowest)

    @property
    def table_shape(self) -> tuple[int, int]:
        return table_size(self.seq_q), table_size(self.seq_k)


class Ranges(NamedTuple):
    """Query `i` sees the keys from `start[i]` up to `stop[i]`. Both are int32, and neither falls as `i` rises."""

    start: Tensor
    stop: Tensor
    seq_k: int

    def transposed(self) -> "Ranges":
        """For each key, the queries that see it."""
        keys = torch.arange(self.seq_k, dtype=torch.int32, device=self.start.device)
        start, stop = (torch.searchsorted(ends, keys, right=True, out_int32=True) for ends in (self.stop, self.start))
        return Ranges(start, stop, self.start.shape[0])


class BlockLists(NamedTuple):
    """The int32 tensors of a BlockMask, in its order. Partial blocks need the mask mod; full blocks skip it."""

    partial_counts: Tensor  # [1, 1, query blocks]
    partial_indices: Tensor  # [1, 1, query blocks, key blocks]; only the first `count` of a row mean anything
    full_counts: Tensor
    full_indices: Tensor


def block_lists(band: Band, device: torch.device) -> BlockLists:
    """Computed on the device: a copy from the host would wait for it, and cannot be captured in a CUDA graph."""

    def keys_of(queries: Tensor) -> tuple[Tensor, Tensor]:
        return (queries + band.lowest).clamp(0, band.seq_k), (queries + (band.highest + 1)).clamp(0, band.seq_k)

    return _lists(keys_of, band.seq_q, band.seq_k, device)


def block_lists_of_ranges(ranges: Ranges) -> BlockLists:
    start, stop, seq_k = ranges
    return _lists(lambda queries: (start[queries], stop[queries]), start.shape[0], seq_k, start.device)


def _lists(
    keys_of: Callable[[Tensor], tuple[Tensor, Tensor]], seq_q: int, seq_k: int, device: torch.device
) -> BlockLists:
    """`keys_of` gives the start and stop of each query's keys. Neither falls, so a block's two ends settle its row."""
    rows, columns = table_size(seq_q), table_size(seq_k)
    first_query = torch.arange(0, rows * BLOCK, BLOCK, dtype=torch.int32, device=device).view(1, 1, rows, 1)
    start_of_first, stop_of_first = keys_of(first_query.clamp(max=seq_q - 1))
    start_of_last, stop_of_last = keys_of((first_query + (BLOCK - 1)).clamp(max=seq_q - 1))

    # The blocks from the first key that some query of the row sees to the last.
    first_seen = start_of_first // BLOCK
    sees_any = (start_of_first < stop_of_last) & (first_query < seq_q)
    seen = torch.where(sees_any, _blocks_to_cover(stop_of_last) - first_seen, 0)

    # Among them, those whose keys every query of the row sees. The last block of the keys may be short.
    first_full = _blocks_to_cover(start_of_last)
    end_full = torch.where(stop_of_first == seq_k, _blocks_to_cover(stop_of_first), stop_of_first // BLOCK)
    full = (end_full - first_full).clamp(min=0).minimum(seen)

    slots = torch.arange(columns, dtype=torch.int32, device=device)
    partial_indices = first_seen + slots
    partial_indices += (partial_indices >= first_full) * full
    full_indices = first_full + slots
    for indices in (partial_indices, full_indices):
        indices.clamp_(max=(seq_k - 1) // BLOCK)
    return BlockLists((seen - full).view(1, 1, rows), partial_indices, full.view(1, 1, rows), full_indices)


def table_size(tokens: int) -> int:
    """At least two blocks, because a size of 1 would be compiled separately."""
    return max(2, -(-tokens // BLOCK))


def _blocks_to_cover(keys: Tensor) -> Tensor:
    return (keys + (BLOCK - 1)) // BLOCK


class Places(NamedTuple):
    """Each is int32 `[seq_q]`: where the query is in its sequence, and where that sequence's keys start."""

    sequence: Tensor
    row: Tensor
    first_key: Tensor


class Documents(NamedTuple):
    spans: Spans
    ranges: Ranges
    sequence: Tensor  # [seq_q]: that of each query, or the nearest if it is outside them all
    shift: Tensor  # [seq_q]: query `i` sits at `i + shift[i]` among the packed keys
    invalid: Tensor  # [seq_q]: whether the query is in an invalid sequence

    @classmethod
    def of(cls, problem: Problem) -> "Documents":
        spans = spans_of(problem)
        queries = torch.arange(problem.seq_q, device=problem.q.device)
        end_q, end_k = spans.start_q + spans.length_q, spans.start_k + spans.length_k
        sequence, inside = locate(queries, spans.start_q, end_q)
        first_key, end_key, shift = spans.start_k[sequence], end_k[sequence], (end_k - end_q)[sequence]
        position = queries + shift
        start = first_key if problem.left is None else (position - problem.left).clamp(first_key, end_key)
        stop = end_key if problem.right is None else (position + (problem.right + 1)).clamp(first_key, end_key)
        # A query outside every sequence gets an empty range, at the end that keeps the ranges in order.
        nowhere = torch.where(queries < spans.start_q[0], first_key, end_key)
        start, stop = (torch.where(inside, end, nowhere).int() for end in (start, stop))
        return cls(spans, Ranges(start, stop, problem.seq_k), sequence, shift.int(), inside & spans.invalid[sequence])

    def diagonals(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest that each query sees."""
        start, stop, _ = self.ranges
        queries = torch.arange(start.shape[0], dtype=torch.int32, device=start.device)
        return start - queries, stop - queries - 1

    def places(self) -> Places:
        row = torch.arange(self.sequence.shape[0], device=self.sequence.device) - self.spans.start_q[self.sequence]
        return Places(self.sequence.int(), row.int(), self.spans.start_k[self.sequence].int())


MAX_ENTRIES = 64
# 2 MiB of lists, at 65,536 tokens. Beyond that, building them is nothing beside the attention itself.
MAX_CACHED_BLOCKS = 1 << 18

T = TypeVar("T")


_entries: OrderedDict[Hashable, Any] = OrderedDict()  # Every caller holds the lock of `isolated`


def integer(value: int, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    return kept((value, dtype), device, lambda: torch.full((), value, dtype=dtype, device=device))


def real(value: float, device: torch.device) -> Tensor:
    return kept((value, torch.float32), device, lambda: torch.full((), value, dtype=torch.float32, device=device))


def kept_block_lists(band: Band, device: torch.device) -> BlockLists:
    rows, columns = band.table_shape
    return kept(band if rows * columns <= MAX_CACHED_BLOCKS else None, device, lambda: block_lists(band, device))


def kept(key: Hashable | None, device: torch.device, build: Callable[[], T]) -> T:
    """With a key of None, it is built anew."""
    if key is None or (place := place_of(device)) is None:
        return build()
    if (value := _entries.pop((place, key), None)) is None:
        # An ordinary tensor serves both inside and outside inference mode.
        with torch.inference_mode(False), torch.no_grad():
            value = build()
    _entries[place, key] = value
    if len(_entries) > MAX_ENTRIES:
        _entries.popitem(last=False)
    return value


def place_of(device: torch.device) -> Hashable | None:
    """What an entry belongs to, or None while none must be read or added."""
    # A tracer's tensors have no data, and must neither be kept nor meet real ones.
    if is_under_fake_mode():
        return None
    if device.type != "cuda":
        return device
    if is_making_a_graph(device):
        return None
    # Each stream has its own entries: another could read one before it is written, or after it is freed.
    return device, torch.cuda.current_stream(device).cuda_stream
