"""A tile's query, the keys that it has chosen, and their logits. `semantics/key_indices.py` judges entries alike."""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.problem import Problem
from attnkern.semantics.offsets import covered_lengths
from attnkern.triton.common.load_store import Pointers, row_offsets
from attnkern.triton.common.mask import Band, position, seen_keys
from attnkern.triton.common.paged_kv import Cache, request_at
from attnkern.triton.common.primitives import decode_int, encode_int
from attnkern.triton.common.scoring import Scoring, scale_and_cap
from attnkern.triton.common.sequences import (
    BLOCK,
    Offsets,
    Rows,
    Sequence,
    clamped,
    dense_sequence,
    divide,
    exceeds_mods,
    packed_sequence,
)


class Choices(NamedTuple):
    """The `key_indices`, and all that says which of their entries are keys. Sizes and outer strides are encoded."""

    base: tl.tensor
    batch_stride: tl.tensor
    row_stride: tl.tensor
    head_stride: tl.tensor
    entry_stride: tl.tensor
    entries: tl.tensor
    cu_seqlens_q: tl.tensor | None
    stride_q: tl.tensor
    cu_seqlens_k: tl.tensor | None
    stride_k: tl.tensor
    seq_q: tl.tensor
    seq_k: tl.tensor
    sequences: tl.tensor
    covered_q: tl.tensor
    covered_k: tl.tensor
    kv_heads: tl.tensor
    group: tl.tensor
    left: tl.tensor | None
    right: tl.tensor


def choices_of(problem: Problem) -> Choices:
    assert problem.key_indices is not None
    *outer, entry_stride = problem.key_indices.stride()
    offsets = (problem.cu_seqlens_q, problem.cu_seqlens_k)
    sizes = (
        problem.seq_q,
        problem.seq_k,
        problem.sequences,
        *covered_lengths(problem),
        problem.kv_heads,
        problem.group,
    )
    return Choices._make(
        (
            *(problem.key_indices, *map(encode_int, outer), entry_stride, encode_int(problem.chosen_keys)),
            *(part for each in offsets for part in (each, encode_int(0 if each is None else each.stride(0)))),
            *map(encode_int, sizes),
            None if problem.left is None else encode_int(problem.left),
            encode_int(problem.seq_q if problem.right is None else problem.right),
        )
    )


class Place(NamedTuple):
    """Of one list of keys. Lists are numbered as in a contiguous `[batch, seq_q, kv_heads]`."""

    batch: tl.tensor
    token: tl.tensor
    kv_head: tl.tensor


class Query(NamedTuple):
    sequence: Sequence
    row: tl.tensor  # from the start of the sequence
    position: tl.tensor  # This and the next two count from the start of the span of keys
    first_key: tl.tensor
    end_key: tl.tensor
    origin: tl.tensor  # the entry that names that start


@triton.jit
def place_of(choices: Choices, number: tl.tensor) -> Place:
    query, kv_head = divide(number, decode_int(choices.kv_heads))
    batch, token = divide(query, decode_int(choices.seq_q))
    return Place(batch, token, kv_head)


@triton.jit
def query_at(choices: Choices, cache: "Cache | None", place: Place) -> Query:
    number = place.batch
    if choices.cu_seqlens_q is not None:
        # The first offset past the token ends its sequence, whatever the others need in the way of repair.
        seq_q, sequences = decode_int(choices.seq_q), decode_int(choices.sequences)
        offsets, number = Offsets(choices.cu_seqlens_q, decode_int(choices.stride_q), seq_q, sequences), sequences
        for first in range(0, sequences + 1, BLOCK):
            ends = first + tl.arange(0, BLOCK)
            is_past = clamped(offsets, ends) > place.token
            number = tl.minimum(number, tl.min(tl.where(is_past, ends - 1, sequences)))
    sequence = sequence_at(choices, cache, number)
    row = place.token - sequence.queries.start
    left = None if choices.left is None else decode_int(choices.left)
    band = Band(sequence.queries.length, sequence.keys.length, left, decode_int(choices.right))
    first_key, end_key = seen_keys(band, row, row)
    origin = 0 if cache is None else sequence.keys.start
    return Query(sequence, row, position(band, row), first_key, end_key, origin)


@triton.jit
def sequence_at(choices: Choices, cache: "Cache | None", number: tl.tensor, OF_KEYS: tl.constexpr = False) -> Sequence:
    seq_q, seq_k, sequences = decode_int(choices.seq_q), decode_int(choices.seq_k), decode_int(choices.sequences)
    q_offsets = Offsets(choices.cu_seqlens_q, decode_int(choices.stride_q), seq_q, sequences)
    covered = decode_int(choices.covered_q), decode_int(choices.covered_k)
    if cache is not None:
        left = None if choices.left is None else decode_int(choices.left)
        _, queries, keys, poison = request_at(cache, q_offsets, number, seq_k, left)
        is_too_long = exceeds_mods(queries.length, keys.start + keys.length, *covered)
        sequence = Sequence(number, queries, keys, tl.where(is_too_long, float("nan"), poison))
    elif choices.cu_seqlens_k is not None:
        k_offsets = Offsets(choices.cu_seqlens_k, decode_int(choices.stride_k), seq_k, sequences)
        sequence = packed_sequence(q_offsets, k_offsets, number, covered, OF_KEYS)
    else:
        sequence = dense_sequence(number, seq_q, seq_k)
    return sequence


@triton.jit
def heads_at(choices: Choices, place: Place, row: tl.tensor, members: tl.tensor) -> Rows:
    """A row past the end of the group repeats its last head, so that it needs no mask to load."""
    group = decode_int(choices.group)
    return Rows(row, place.kv_head * group + tl.minimum(members, group - 1), members < group)


@triton.jit
def chosen_keys(choices: Choices, place: Place, query: Query, entries: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys that these entries name, from the start of the span, and whether each is seen. Any other is 0."""
    start = choices.base + place.batch * decode_int(choices.batch_stride, tl.int64)
    start += place.token * decode_int(choices.row_stride, tl.int64)
    start += place.kv_head * decode_int(choices.head_stride, tl.int64)
    named = tl.load(
        start + entries.to(tl.int64) * choices.entry_stride, entries < decode_int(choices.entries), other=-1
    )
    # In the entries' own width: cut to 32 bits, padding could name a key.
    is_seen = (named >= query.origin + query.first_key) & (named < query.origin + query.end_key)
    return tl.where(is_seen, named.to(tl.int32) - query.origin, 0), is_seen


@triton.jit
def load_columns(
    tensor: Pointers,
    batch: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    exists: "tl.tensor | None",
    first: tl.tensor = 0,
    END: tl.constexpr = 0,  # of all the columns that the caller will ask for
) -> tl.tensor:
    """A block of columns of rows that lie anywhere. Zeros stand in for the rest."""
    columns = first + tl.arange(0, tensor.block_dim)[None, :]
    addresses = (tensor.base + row_offsets(tensor, batch, row, head))[:, None] + columns.to(
        tl.int64
    ) * tensor.dim_stride
    if tensor.dim % tensor.block_dim != 0 or tensor.dim < END:
        inside = columns < tensor.dim
        tile = tl.load(addresses, inside if exists is None else exists[:, None] & inside, other=0.0)
    elif exists is not None:
        tile = tl.load(addresses, exists[:, None], other=0.0)
    else:
        tile = tl.load(addresses)
    return tile


@triton.jit
def capped_and_sloped(
    products: tl.tensor, scoring: Scoring, descale: tl.tensor, slopes: tl.tensor, query: Query, keys: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The scores after the soft cap, and after ALiBi too."""
    capped = scale_and_cap(products, scoring, descale)
    scores = capped
    if scoring.slopes is not None:
        scores -= slopes[:, None] * tl.abs(query.position - keys).to(tl.float32)[None, :]
    return capped, scores
