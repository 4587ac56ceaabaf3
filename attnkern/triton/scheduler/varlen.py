"""The metadata of a packed or cached call, and the small kernel that writes it.

It is one int32 array: the counts of tiles and of pairs, for each tile the index of its sequence's record, and the
records. The costliest sequence comes first. The tokens before the first sequence and after the last are two more
entries, which see nothing, so that the kernels write every row of a result. An invalid sequence sees nothing either.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnkern.problem import Problem
from attnkern.semantics.offsets import covered_lengths
from attnkern.triton.common.paged_kv import Cache, PageTable, cached_length, page_poison, request_at
from attnkern.triton.common.sequences import (
    BLOCK,
    Offsets,
    Sequence,
    Span,
    clamped,
    exceeds_mods,
    is_real,
    packed_sequence,
    repaired_lengths,
)
from attnkern.triton.runtime.arguments import (
    REQUEST_PARAMETERS,
    leaves_short_requests,
    page_table_of,
    request_arguments,
)
from attnkern.triton.runtime.launch import Launch

TILES, PAIRS, FIRST_TILE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# An order of sections has no pairs. That word starts at 0, and counts the tiles that programs have claimed.
CLAIMED = PAIRS
RECORD_SIZE = tl.constexpr(9)


class Numbering(NamedTuple):
    """The tiles of one sequence, which are numbered like those of a batch of one."""

    first_tile: tl.tensor
    tiles_per_head: tl.tensor
    sorted_heads: tl.tensor


@triton.jit
def write_record(record: tl.tensor, sequence: Sequence, numbering: Numbering) -> None:
    number, queries, keys, poison = sequence
    fields = (number, queries.start, queries.length, keys.start, keys.length, poison.to(tl.int32, bitcast=True))
    for field in tl.static_range(RECORD_SIZE):
        tl.store(record + field, fields[field] if field < len(fields) else numbering[field - len(fields)])


@triton.jit
def look_up(metadata: tl.tensor, tile: tl.tensor) -> tuple[Sequence, Numbering]:
    record = metadata + tl.load(metadata + FIRST_TILE + tile)
    fields: tl.tuple = ()
    for field in tl.static_range(RECORD_SIZE):
        fields += (tl.load(record + field),)
    number, q_start, seq_q, k_start, seq_k, poison, first_tile, tiles_per_head, sorted_heads = fields
    batch, poison = tl.cast(0, tl.int32), poison.to(tl.float32, bitcast=True)
    sequence = Sequence(number, Span(batch, q_start, seq_q), Span(batch, k_start, seq_k), poison)
    return sequence, Numbering(first_tile, tiles_per_head, sorted_heads)


_NUMBERS = ("stride_k", "heads", "rows", "sorted_tiles", "capacity", "left", "short", "covered_q", "covered_k")


@triton.jit(
    do_not_specialize=(*REQUEST_PARAMETERS, *_NUMBERS), do_not_specialize_on_alignment=("cu_seqlens_q", "cu_seqlens_k")
)
def write_metadata(
    metadata: tl.tensor,
    cu_seqlens_q: "tl.tensor | None",
    cu_seqlens_k: "tl.tensor | None",
    cache: "Cache | None",
    table: "PageTable | None",
    stride_q: tl.tensor,
    stride_k: tl.tensor,
    seq_q: tl.tensor,
    seq_k: tl.tensor,
    sequences: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    sorted_tiles: tl.tensor,
    capacity: tl.tensor,
    left: "tl.tensor | None",
    short: tl.tensor,  # An entry with no more rows than this gets no tile
    covered_q: tl.tensor,
    covered_k: tl.tensor,
    OF_KEYS: tl.constexpr,
    ORDER: tl.constexpr,
    KEEPS_UNSEEN: tl.constexpr,  # keys left of the window, so that blocks lie at fixed positions
) -> None:
    number = tl.program_id(0) - 1
    q_offsets = Offsets(cu_seqlens_q, stride_q, seq_q, sequences)
    k_offsets = Offsets(cu_seqlens_k, stride_k, seq_k, sequences)
    if cache is None:
        sequence = packed_sequence(q_offsets, k_offsets, number, (covered_q, covered_k), OF_KEYS)
    else:
        _, queries, keys, poison = request_at(cache, q_offsets, number, seq_k, left)
        is_too_long = exceeds_mods(queries.length, keys.start + keys.length, covered_q, covered_k)
        poison = tl.where(is_too_long, float("nan"), poison)
        sequence = Sequence(number, queries, keys, poison * page_poison(table, keys, tl.arange(0, BLOCK), (0, 1, 1)))
        if KEEPS_UNSEEN:
            sequence = Sequence(
                number, queries, request_at(cache, q_offsets, number, seq_k, None).keys, sequence.poison
            )

    before, everything = _tiles_before(
        k_offsets if OF_KEYS else q_offsets, q_offsets if OF_KEYS else k_offsets, cache, number, rows, short
    )
    tiles_per_head = _tiles(sequence.keys.length if OF_KEYS else sequence.queries.length, rows, short)
    first, count, total = before * heads, tiles_per_head * heads, everything * heads
    later = 0 if ORDER == "sections" else total - first - count
    sorted_heads = tl.minimum(tl.cdiv(tl.maximum(sorted_tiles - later, 0), tl.maximum(tiles_per_head, 1)), heads)

    record = FIRST_TILE + capacity + tl.program_id(0) * RECORD_SIZE
    write_record(metadata + record, sequence, Numbering(first, tiles_per_head, sorted_heads))
    for start in range(0, count, BLOCK):
        own = start + tl.arange(0, BLOCK)
        tl.store(metadata + FIRST_TILE + first + own, record, own < count)
    if number < 0:
        tl.store(metadata + TILES, total)
        tl.store(metadata + PAIRS, tl.maximum(total - sorted_tiles, 0) // 2 if ORDER == "pairs" else 0)


@triton.jit
def _tiles_before(
    tiled: Offsets, seen: Offsets, cache: "Cache | None", number: tl.tensor, rows: tl.tensor, short: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The tiles of one head in the entries that are listed before this one, and in all entries."""
    own_cost = _cost(seen, cache, number)
    before, everything, reached = 0, 0, 0
    for first in range(-1, tiled.sequences + 1, BLOCK):
        others = first + tl.arange(0, BLOCK)
        lengths, reached = repaired_lengths(tiled, others, reached)
        tiles, cost = _tiles(lengths, rows, short), _cost(seen, cache, others)
        before += tl.sum(tl.where((cost > own_cost) | ((cost == own_cost) & (others < number)), tiles, 0))
        everything += tl.sum(tiles)
    return before, everything


@triton.jit
def _tiles(length: tl.tensor, rows: tl.tensor, short: tl.tensor) -> tl.tensor:
    return tl.where(length > short, (length + rows - 1) // rows, 0)


@triton.jit
def _cost(seen: Offsets, cache: "Cache | None", number: tl.tensor) -> tl.tensor:
    if cache is None:
        cost = tl.where(is_real(seen, number), clamped(seen, number + 1) - clamped(seen, number), 0)
    else:
        cost = cached_length(cache, seen, number)
    return cost


def plan_metadata(
    problem: Problem, heads: int, rows: int, sorted_tiles: int, *, of_keys: bool, order: str
) -> tuple[Launch, Tensor, int]:
    """The launch, the metadata that it fills, and the most tiles that it can list."""
    tokens, entries = problem.seq_k if of_keys else problem.batch * problem.seq_q, problem.sequences + 2
    capacity = heads * min(tokens, tokens // rows + entries)
    metadata = problem.q.new_empty(FIRST_TILE.value + capacity + entries * RECORD_SIZE.value, dtype=torch.int32)
    stride_k = 0 if problem.cu_seqlens_k is None else problem.cu_seqlens_k.stride(0)
    left = problem.left if problem.is_cached else None
    short = problem.short_queries if leaves_short_requests(problem) else 0
    numbers = (stride_k, heads, rows, sorted_tiles, capacity, left, short, *covered_lengths(problem))
    arguments = {
        "metadata": metadata,
        "cu_seqlens_k": problem.cu_seqlens_k,
        **request_arguments(problem),
        "table": page_table_of(problem),
        **dict(zip(_NUMBERS, numbers, strict=True)),
        "OF_KEYS": of_keys,
        "ORDER": order,
        "KEEPS_UNSEEN": problem.invariant and left is not None,
    }
    return Launch(write_metadata, entries, arguments), metadata, capacity
