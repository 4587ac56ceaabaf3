"""Chosen keys. A tile is one query with up to 64 heads of its group, and a block is 64 entries of that query's list.

To the scheduler every query is a request of its own, with as many keys as the list has entries.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.common.mask import Band, seen_keys
from attnkern.triton.common.paged_kv import PageTable, find_pages
from attnkern.triton.common.primitives import decode_int
from attnkern.triton.common.sequences import Tile, divide
from attnkern.triton.scheduler.work import Sizes, Split, Work, given_starts, sequence_at


class KeyIndices(NamedTuple):
    base: gl.tensor
    batch_stride: gl.tensor  # These three and the count are encoded
    row_stride: gl.tensor
    head_stride: gl.tensor
    entry_stride: gl.tensor
    count: gl.tensor
    is_cached: gl.constexpr


@gluon.jit
def in_its_sequence(sequences: Work, lanes: gl.tensor, split: Split) -> Split:
    """The same split of the query's real sequence, which `sequences` describes."""
    sizes, token = Sizes(*[decode_int(size) for size in sequences.sizes]), split.sequence.number
    q_start, k_start = token * 0, token * 0
    if sequences.cu_seqlens_q is None:
        number, query = divide(token, sizes.seq_q)
    else:
        # The repaired offsets only rise, so the sequence ends at the first offset that lies past the token.
        number, passed = token * 0 - 1, token * 0 + lanes.shape[0]
        while passed == lanes.shape[0]:
            q_starts, k_starts = given_starts(sequences, sizes, number + 1 + lanes)
            passed = gl.min(gl.where(q_starts > token, lanes, lanes.shape[0]))
            q_start = gl.max(gl.where(lanes < passed, gl.maximum(q_starts, q_start), q_start))
            if sequences.cu_seqlens_k is not None:
                k_start = gl.max(gl.where(lanes < passed, gl.maximum(k_starts, k_start), k_start))
            number += passed
        query = token - q_start
    sequence = sequence_at(sequences, sizes, number, q_start, k_start)
    return Split(sequence, split.kv_head, query * sequences.group + split.row, *split[3:])


@gluon.jit
def load_entries(indices: KeyIndices, tile: Tile, kv_head: gl.tensor, entries: gl.tensor) -> gl.tensor:
    queries = tile.sequence.queries
    start = indices.base + queries.batch * decode_int(indices.batch_stride, gl.int64)
    start += (queries.start + tile.row) * decode_int(indices.row_stride, gl.int64)
    start += kv_head * decode_int(indices.head_stride, gl.int64)
    return gl.load(start + entries.to(gl.int64) * indices.entry_stride, entries < decode_int(indices.count), other=-1)


@gluon.jit
def keys_named(indices: KeyIndices, tile: Tile, band: Band, given: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """From the start of their span, and whether the query sees each."""
    origin = tile.sequence.keys.start if indices.is_cached else 0
    first, end = seen_keys(band, tile.row, tile.row)
    is_seen = (given >= origin + first) & (given < origin + end)
    return gl.where(is_seen, given.to(gl.int32) - origin, 0), is_seen


@gluon.jit
def poison_of(
    indices: KeyIndices, table: "PageTable | None", tile: Tile, band: Band, place: gl.tuple, lanes: gl.tensor
) -> gl.tensor:
    """NaN if a key that the query sees has no page. `place` is a KV head and a half-open range of entries."""
    LOADS: gl.constexpr = 8
    poison = gl.to_tensor(1.0)
    if table is not None:
        kv_head, start, stop = place
        span, bad = tile.sequence.keys, lanes * 0
        for first in range(start, stop, LOADS * lanes.shape[0]):
            given: gl.tuple = ()
            for load in gl.static_range(LOADS):
                given += (load_entries(indices, tile, kv_head, first + load * lanes.shape[0] + lanes),)
            for load in gl.static_range(LOADS):
                keys, is_seen = keys_named(indices, tile, band, given[load])
                bad |= (is_seen & ~find_pages(table, span.batch, span.start + keys, is_seen)[2]).to(gl.int32)
        poison = gl.where(gl.max(bad) == 0, 1.0, float("nan"))
    return poison
