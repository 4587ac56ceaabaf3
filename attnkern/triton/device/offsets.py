"""The offsets of packed sequences, which the host never reads and which may therefore be anything.

Each is clamped to its tensor and raised to the largest before it; a sequence that this changes is broken, as in
`attnkern/spans.py`. The tokens before the first sequence are number -1, and those after the last are one more.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton._compat import INTERPRETED
from attnkern.triton.device.sequences import Span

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
def repaired_span(offsets: Offsets, number: tl.tensor) -> tuple[Span, tl.tensor]:
    """Also whether it needed no repair."""
    zero = tl.cast(0, tl.int32)
    if offsets.base is None:
        span, is_sound = Span(number, zero, tl.where(is_real(offsets, number), offsets.tokens, 0)), zero == 0
    else:
        start = 0
        for first in range(0, number + 1, BLOCK):
            start = tl.maximum(start, tl.max(clamped(offsets, tl.minimum(first + tl.arange(0, BLOCK), number))))
        end = tl.maximum(start, clamped(offsets, number + 1))
        is_sound = (start == _given(offsets, number)) & (end == _given(offsets, number + 1))
        span = Span(zero, start, end - start)
    return span, is_sound


@triton.jit
def repaired_lengths(offsets: Offsets, numbers: tl.tensor, reached: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of the next run of sequences. `reached` starts at 0, and is handed from each call to the next."""
    if offsets.base is None:
        lengths = tl.where(is_real(offsets, numbers), offsets.tokens, 0)
    else:
        starts = tl.maximum(tl.associative_scan(clamped(offsets, numbers), 0, _larger), reached)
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
