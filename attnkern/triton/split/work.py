"""What both kernels must agree on: a request's keys and rows, and where the results of its parts wait."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.device.cache import Cache, request_at
from attnkern.triton.device.offsets import Offsets
from attnkern.triton.device.sequences import Sequence, Span, dense_sequence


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
def rows_at(sequence: Sequence, kv_head: tl.tensor, group: tl.tensor, rows: tl.tensor) -> Rows:
    return Rows(rows // group, kv_head * group + rows % group, rows < sequence.queries.length * group)


@triton.jit
def slot_at(seat: tl.tensor, kv_head: tl.tensor, kv_heads: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Where one part of one row waits to be merged."""
    return (seat.to(tl.int64) * kv_heads + kv_head) * rows + row
