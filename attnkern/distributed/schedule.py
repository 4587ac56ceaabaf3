"""What each rank computes at each step. At step `s`, rank `r` has the keys of rank `r - s` before it."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from attnkern.distributed.layout import chunks_of


class Sharding(NamedTuple):
    """All that the schedule depends on. With a mask, `seq_q` equals `seq_k`."""

    world_size: int
    layout: str
    seq_q: int  # of one shard
    seq_k: int
    left: int | None  # the window in the whole sequence; None is open
    right: int | None


class Block(NamedTuple):
    """One attention call: some of a rank's queries with some of the keys before it. Each of them sees a key."""

    rows: slice
    keys: slice
    left: int | None = None  # the window of that call, aligned at its bottom right
    right: int | None = None


# A model asks for the same one in every layer.
@functools.lru_cache(maxsize=64)
def steps_of(sharding: Sharding, rank: int) -> tuple[tuple[Block, ...], ...]:
    """The blocks of each step. Every rank has as many steps: they end once no rank has a use for the keys."""
    size = sharding.world_size

    def blocks(rank: int, step: int) -> tuple[Block, ...]:
        return tuple(_blocks(sharding, rank, (rank - step) % size))

    last = next((step for step in reversed(range(size)) if any(blocks(other, step) for other in range(size))), 0)
    return tuple(blocks(rank, step) for step in range(last + 1))


def _blocks(sharding: Sharding, rank: int, owner: int) -> Iterator[Block]:
    _, layout, seq_q, seq_k, left, right = sharding
    if seq_q == 0 or seq_k == 0:
        return
    if left is None and right is None:
        yield Block(slice(0, seq_q), slice(0, seq_k))
    elif left is None and right == 0 and layout == "zigzag":
        yield _causal_zigzag(seq_q, rank, owner)
    else:
        for queries, keys in itertools.product(_chunks(sharding, rank), _chunks(sharding, owner)):
            if (block := _in_window(queries, keys, left, right)) is not None:
                yield block


def _causal_zigzag(length: int, rank: int, owner: int) -> Block:
    """The pairs of chunks make up one call, which is half of the square whoever owns the keys."""
    whole, early, late = slice(0, length), slice(0, length // 2), slice(length // 2, length)
    if owner == rank:
        return Block(whole, whole, right=0)
    # A lower rank's chunks lie on both sides of this rank's, and a higher rank's between them.
    return Block(whole, early) if owner < rank else Block(late, whole)


class _Chunk(NamedTuple):
    start: int  # in the whole sequence
    stop: int
    origin: int  # a position in the whole sequence, less this, is an index into the shard


def _chunks(sharding: Sharding, rank: int) -> list[_Chunk]:
    own = chunks_of(rank, sharding.world_size, sharding.layout)
    length = sharding.seq_q // len(own)
    return [_Chunk(chunk * length, (chunk + 1) * length, (chunk - place) * length) for place, chunk in enumerate(own)]


def _in_window(queries: _Chunk, keys: _Chunk, left: int | None, right: int | None) -> Block | None:
    """Without the queries that see none of these keys, and the keys that none of these queries sees."""
    (first_query, end_query, _), (first_key, end_key, _) = queries, keys
    if left is not None:
        first_key, end_query = max(first_key, queries.start - left), min(end_query, keys.stop + left)
    if right is not None:
        first_query, end_key = max(first_query, keys.start - right), min(end_key, queries.stop + right)
    if first_query >= end_query or first_key >= end_key:
        return None
    # A call takes its last query to sit at its last key. After the cuts above, this leaves neither side negative.
    shift = end_key - end_query
    return Block(
        slice(first_query - queries.origin, end_query - queries.origin),
        slice(first_key - keys.origin, end_key - keys.origin),
        None if left is None else min(left + shift, end_key - first_key),
        None if right is None else min(right - shift, end_query - first_query),
    )
