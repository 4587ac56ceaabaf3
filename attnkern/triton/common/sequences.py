"""Where a sequence lies in its tensors. A kernel that works from this needs no second form for packed inputs.

The host never reads packed offsets, so they may be anything. Each is clamped to its tensor and raised to the largest
before it, and a sequence that this changes is invalid, as in `semantics/offsets.py`.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from attnkern.triton._compat import INTERPRETED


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
def tma_corner(span: Span, head: tl.tensor, row: tl.tensor, column: tl.tensor, RANK: tl.constexpr) -> tl.tuple:
    """The coordinates of a tile. TMA reads zeros and writes nothing outside the span, so no neighbour leaks in."""
    if RANK == 4:
        corner: tl.tuple = (span.batch, head, row, column)
    else:
        # A ragged descriptor guards only the end of a span, so rows before its start are sent there.
        first, second, ragged_row = to_ragged_indices(span.start, span.length, tl.where(row < 0, span.length, row))
        corner = (first, second, head, ragged_row, column)
    return corner


# Entries read at a time. The interpreter scans element by element.
BLOCK = tl.constexpr(8 if INTERPRETED else 512)


class Offsets(NamedTuple):
    base: tl.tensor | None  # pointer. None is a dense batch, in which every sequence has all the `tokens`
    stride: tl.tensor
    tokens: tl.tensor
    sequences: tl.tensor


@triton.jit
def is_real(offsets: Offsets, number: tl.tensor) -> tl.tensor:
    return (number >= 0) & (number < offsets.sequences)


@triton.jit
def repaired_span(offsets: Offsets, number: tl.tensor, start: "tl.tensor | None" = None) -> tuple[Span, tl.tensor]:
    """Also whether it needed no repair. Given its repaired `start`, `number` may be a vector."""
    zero = tl.cast(0, tl.int32)
    if offsets.base is None:
        span, is_valid = Span(number, zero, tl.where(is_real(offsets, number), offsets.tokens, 0)), zero == 0
    else:
        if start is None:
            reached = 0
            for first in range(0, number + 1, BLOCK):
                reached = tl.maximum(reached, tl.max(clamped(offsets, tl.minimum(first + tl.arange(0, BLOCK), number))))
        else:
            reached = start
        end = tl.maximum(reached, clamped(offsets, number + 1))
        is_valid = (reached == _given(offsets, number)) & (end == _given(offsets, number + 1))
        span = Span(zero, reached, end - reached)
    return span, is_valid


@triton.jit
def packed_sequence(
    q_offsets: Offsets,
    k_offsets: Offsets,
    number: tl.tensor,
    covered: tl.tuple,  # the lengths of `exceeds_mods`
    OF_KEYS: tl.constexpr,  # An invalid sequence keeps its keys and has no queries, and not the other way round
    q_start: "tl.tensor | None" = None,
    k_start: "tl.tensor | None" = None,
) -> Sequence:
    queries, has_valid_queries = repaired_span(q_offsets, number, q_start)
    keys, has_valid_keys = repaired_span(k_offsets, number, k_start)
    is_valid = has_valid_queries & has_valid_keys & ~exceeds_mods(queries.length, keys.length, *covered)
    seen = queries if OF_KEYS else keys
    seen = Span(seen.batch, seen.start, tl.where(is_real(q_offsets, number) & is_valid, seen.length, 0))
    poison = tl.where(is_real(q_offsets, number) & ~is_valid, float("nan"), 1.0)
    return Sequence(number, seen if OF_KEYS else queries, keys if OF_KEYS else seen, poison)


@triton.jit
def repaired_starts(offsets: Offsets, numbers: tl.tensor, reached: tl.tensor) -> tl.tensor:
    """Of a run of sequences. `reached` is the end of the one before them, or its start."""
    return reached if offsets.base is None else raised(clamped(offsets, numbers), reached)


@triton.jit
def raised(starts: tl.tensor, reached: tl.tensor) -> tl.tensor:
    """Each to the largest before it."""
    return tl.maximum(tl.associative_scan(starts, 0, _larger), reached)


@triton.jit
def repaired_lengths(offsets: Offsets, numbers: tl.tensor, reached: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of the next run of sequences. `reached` starts at 0, and is handed from each call to the next."""
    if offsets.base is None:
        lengths = tl.where(is_real(offsets, numbers), offsets.tokens, 0)
    else:
        starts = repaired_starts(offsets, numbers, reached)
        lengths, reached = tl.maximum(clamped(offsets, numbers + 1) - starts, 0), tl.max(starts)
    return lengths, reached


@triton.jit
def clamped(offsets: Offsets, index: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(_given(offsets, index), 0), offsets.tokens).to(tl.int32)


@triton.jit
def _given(offsets: Offsets, index: tl.tensor) -> tl.tensor:
    """The caller's offsets, continued with 0 on the left and with the count of tokens on the right."""
    address = offsets.base + index.to(tl.int64) * offsets.stride
    given = tl.load(address, (index >= 0) & (index <= offsets.sequences), other=0)
    return tl.where(index > offsets.sequences, offsets.tokens, given)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


class Tile(NamedTuple):
    sequence: Sequence
    head: tl.tensor
    row: tl.tensor  # from the start of the sequence


class Rows(NamedTuple):
    """Rows of one KV head of a sequence, with packed GQA: each query in turn, with all the heads of its group."""

    query: tl.tensor
    head: tl.tensor
    inside: tl.tensor


@triton.jit
def rows_at(sequence: Sequence, kv_head: tl.tensor, group: tl.tensor, rows: tl.tensor) -> Rows:
    query, member = divide(rows, group)
    return Rows(query, kv_head * group + member, query < sequence.queries.length)


@triton.jit
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder. A GPU divides in software, and needs fewer instructions without signs."""
    quotient = (tl.cast(dividend, tl.uint32) // tl.cast(divisor, tl.uint32)).to(tl.int32)
    return quotient, dividend - quotient * divisor


@triton.jit
def exceeds_mods(queries: tl.tensor, keys: tl.tensor, covered_q: tl.tensor, covered_k: tl.tensor) -> tl.tensor:
    """Whether a mod's tensor is too short for a sequence of these lengths."""
    return ((queries > covered_q) & (keys > 0)) | ((keys > covered_k) & (queries > 0))
