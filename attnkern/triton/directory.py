"""The small kernel that turns the offsets of packed sequences into a directory of tiles, the costliest first.

The host never reads the offsets, so they may be anything. Each is clamped to its tensor and raised to the largest
before it; a sequence that this changes is broken, as in `attnkern/spans.py`. The tokens before the first sequence
and after the last are listed as two more entries, which see nothing, so that the kernels write every row of a result.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkern.problem import Problem
from attnkern.triton.card import INTERPRETED
from attnkern.triton.device.directory import FIRST_TILE, PAIRS, RECORD_SIZE, TILES, Share, write_record
from attnkern.triton.device.sequences import Sequence, Span
from attnkern.triton.launch import Launch

# The interpreter scans element by element.
_BLOCK = tl.constexpr(8 if INTERPRETED else 512)


class _Offsets(NamedTuple):
    base: tl.tensor
    stride: tl.tensor
    tokens: tl.tensor
    sequences: tl.tensor


_NUMBERS = ("stride_q", "stride_k", "seq_q", "seq_k", "sequences", "heads", "rows", "sorted_tiles", "capacity")


@triton.jit(do_not_specialize=_NUMBERS, do_not_specialize_on_alignment=("cu_seqlens_q", "cu_seqlens_k"))
def list_tiles(
    directory: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    stride_q: tl.tensor,
    stride_k: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    sorted_tiles: tl.tensor,
    capacity: tl.tensor,
    OF_KEYS: tl.constexpr,
    ORDER: tl.constexpr,
) -> None:
    number = tl.program_id(0) - 1
    q_offsets = _Offsets(cu_seqlens_q, stride_q, seq_q, sequences)
    k_offsets = _Offsets(cu_seqlens_k, stride_k, seq_k, sequences)
    tiled, tiled_is_sound = _repaired_span(k_offsets if OF_KEYS else q_offsets, number)
    seen, seen_is_sound = _repaired_span(q_offsets if OF_KEYS else k_offsets, number)
    is_real, is_sound = (number >= 0) & (number < sequences), tiled_is_sound & seen_is_sound
    seen = Span(seen.batch, seen.start, tl.where(is_real & is_sound, seen.length, 0))
    poison = tl.where(is_real & ~is_sound, float("nan"), 1.0)

    before, everything = _tiles_before(
        k_offsets if OF_KEYS else q_offsets, q_offsets if OF_KEYS else k_offsets, number, rows
    )
    tiles_per_head = tl.cdiv(tiled.length, rows)
    first, count, total = before * heads, tiles_per_head * heads, everything * heads
    later = 0 if ORDER == "sections" else total - first - count
    sorted_heads = tl.minimum(tl.cdiv(tl.maximum(sorted_tiles - later, 0), tl.maximum(tiles_per_head, 1)), heads)

    record = FIRST_TILE + capacity + tl.program_id(0) * RECORD_SIZE
    sequence = Sequence(number, seen if OF_KEYS else tiled, tiled if OF_KEYS else seen, poison)
    write_record(directory + record, sequence, Share(first, tiles_per_head, sorted_heads))
    for start in range(0, count, _BLOCK):
        own = start + tl.arange(0, _BLOCK)
        tl.store(directory + FIRST_TILE + first + own, record, own < count)
    if number < 0:
        tl.store(directory + TILES, total)
        tl.store(directory + PAIRS, tl.maximum(total - sorted_tiles, 0) // 2 if ORDER == "pairs" else 0)


@triton.jit
def _repaired_span(offsets: _Offsets, number: tl.tensor) -> tuple[Span, tl.tensor]:
    start = 0
    for first in range(0, number + 1, _BLOCK):
        start = tl.maximum(start, tl.max(_clamped(offsets, tl.minimum(first + tl.arange(0, _BLOCK), number))))
    end = tl.maximum(start, _clamped(offsets, number + 1))
    is_sound = (start == _given(offsets, number)) & (end == _given(offsets, number + 1))
    return Span(tl.cast(0, tl.int32), start, end - start), is_sound


@triton.jit
def _tiles_before(tiled: _Offsets, seen: _Offsets, number: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The tiles of one head in the entries that are listed before this one, and in all entries."""
    own_cost = _cost(seen, number)
    before, everything, reached = 0, 0, 0
    for first in range(-1, tiled.sequences + 1, _BLOCK):
        others = first + tl.arange(0, _BLOCK)
        starts = tl.maximum(tl.associative_scan(_clamped(tiled, others), 0, _larger), reached)
        tiles = (tl.maximum(_clamped(tiled, others + 1) - starts, 0) + rows - 1) // rows
        cost = _cost(seen, others)
        before += tl.sum(tl.where((cost > own_cost) | ((cost == own_cost) & (others < number)), tiles, 0))
        everything += tl.sum(tiles)
        reached = tl.max(starts)
    return before, everything


@triton.jit
def _cost(seen: _Offsets, number: tl.tensor) -> tl.tensor:
    length = _clamped(seen, number + 1) - _clamped(seen, number)
    return tl.where((number >= 0) & (number < seen.sequences), length, 0)


@triton.jit
def _given(offsets: _Offsets, index: tl.tensor) -> tl.tensor:
    """The caller's offsets, continued with 0 on the left and with the count of tokens on the right."""
    address = offsets.base + index.to(tl.int64) * offsets.stride
    given = tl.load(address, (index >= 0) & (index <= offsets.sequences), other=0)
    return tl.where(index > offsets.sequences, offsets.tokens, given)


@triton.jit
def _clamped(offsets: _Offsets, index: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(_given(offsets, index), 0), offsets.tokens).to(tl.int32)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


def plan(
    problem: Problem, heads: int, rows: int, sorted_tiles: int, *, of_keys: bool, order: str
) -> tuple[Launch, Tensor, int]:
    """The launch that fills a directory, the directory, and the most tiles that it can list."""
    assert problem.cu_seqlens_q is not None and problem.cu_seqlens_k is not None
    tokens, entries = problem.seq_k if of_keys else problem.seq_q, problem.sequences + 2
    capacity = heads * min(tokens, tokens // rows + entries)
    directory = problem.q.new_empty(FIRST_TILE.value + capacity + entries * RECORD_SIZE.value, dtype=torch.int32)
    strides = problem.cu_seqlens_q.stride(0), problem.cu_seqlens_k.stride(0)
    numbers = (*strides, problem.seq_q, problem.seq_k, problem.sequences, heads, rows, sorted_tiles, capacity)
    arguments = {
        "directory": directory,
        "cu_seqlens_q": problem.cu_seqlens_q,
        "cu_seqlens_k": problem.cu_seqlens_k,
        **dict(zip(_NUMBERS, numbers, strict=True)),
        "OF_KEYS": of_keys,
        "ORDER": order,
    }
    return Launch(list_tiles, entries, arguments), directory, capacity
