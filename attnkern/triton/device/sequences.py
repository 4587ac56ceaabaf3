"""Where a sequence lies in its tensors. A kernel that works from this needs no second form for packed inputs."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices


class Span(NamedTuple):
    """The rows of one sequence's queries, or of its keys."""

    batch: tl.tensor
    start: tl.tensor
    length: tl.tensor


class Sequence(NamedTuple):
    number: tl.tensor  # Packed tokens before the first sequence are number -1, and those after the last come next
    queries: Span
    keys: Span
    poison: tl.tensor  # multiplies every result: NaN if the sequence has a bad offset, and otherwise 1


@triton.jit
def dense_sequence(batch: tl.tensor, seq_q: tl.tensor, seq_k: tl.tensor) -> Sequence:
    zero = tl.cast(0, tl.int32)
    return Sequence(batch, Span(batch, zero, seq_q), Span(batch, zero, seq_k), tl.cast(1.0, tl.float32))


@triton.jit
def first_statistic(queries: Span, head: tl.tensor, heads: tl.tensor, seq_q: tl.tensor) -> tl.tensor:
    """The index of a sequence's first query in a contiguous `[batch, heads, seq_q]` tensor, such as the lse."""
    return (queries.batch * heads + head) * seq_q + queries.start


@triton.jit
def tma_corner(span: Span, head: tl.tensor, row: tl.tensor, column: tl.constexpr, RANK: tl.constexpr) -> tl.tuple:
    """The coordinates of a tile. TMA reads zeros and writes nothing outside the span, so no neighbour leaks in."""
    if RANK == 4:
        corner: tl.tuple = (span.batch, head, row, column)
    else:
        # A ragged descriptor guards only the end of a span, so rows before its start are sent there.
        first, second, ragged_row = to_ragged_indices(span.start, span.length, tl.where(row < 0, span.length, row))
        corner = (first, second, head, ragged_row, column)
    return corner
