"""What both kernels must agree on: a request's rows, the parts of its keys, and where their results wait."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.device.cache import Cache, request_at
from attnkern.triton.device.offsets import Offsets
from attnkern.triton.device.sequences import Sequence, Span, dense_sequence


class Cutting(NamedTuple):
    """The keys of a request are cut by its own lengths alone, which is what lets a result ignore its batch."""

    most_parts: tl.tensor
    least_blocks: tl.tensor  # in a part
    most_queries: tl.tensor  # A request with more stays whole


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
        _, queries, keys, poison = dense_sequence(entry, offsets.tokens, seq_k)
        first = tl.cast(0, tl.int32) if left is None else tl.maximum(seq_k - queries.length - left, 0)
        sequence = Sequence(entry, queries, Span(keys.batch, first, seq_k - first), poison)
    else:
        sequence = request_at(cache, offsets, entry if offsets.base is None else entry - 1, seq_k, left)
    return sequence


@triton.jit
def cut_keys(cutting: Cutting, sequence: Sequence, KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """How many parts there are, and how many keys each has but the last."""
    blocks = tl.maximum(tl.cdiv(sequence.keys.length, KEYS), 1)
    most_parts = tl.where(sequence.queries.length <= cutting.most_queries, cutting.most_parts, 1)
    part_blocks = tl.maximum(tl.cdiv(blocks, most_parts), cutting.least_blocks)
    return tl.cdiv(blocks, part_blocks), part_blocks * KEYS


@triton.jit
def rows_at(sequence: Sequence, kv_head: tl.tensor, group: tl.tensor, rows: tl.tensor) -> Rows:
    return Rows(rows // group, kv_head * group + rows % group, rows < sequence.queries.length * group)


@triton.jit
def slot_at(cutting: Cutting, entry_head: tl.tensor, group: tl.tensor, row: tl.tensor, part: tl.tensor) -> tl.tensor:
    """Where one part of one row waits to be merged. `entry_head` counts the KV heads of all entries."""
    return (entry_head.to(tl.int64) * (cutting.most_queries * group) + row) * cutting.most_parts + part
