"""Stream-K: every program gets an equal share of the work, whatever the lengths of the requests.

All tiles lie on one line, on which each is as long as it costs, and the line is cut into equal shares. A cut inside a
tile splits its keys. So a program has at most two tiles that are not wholly its own, and needs two slots for their
partial results.

Programs go along the line in gangs, whose members take neighbouring tiles at the same time. Those either read the same
keys, which then come from memory once, or the neighbouring heads of the same tokens.

The costs are estimates, but every program has the same ones, so each block is visited once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.sequences import Sequence, divide, raised
from attnkern.triton.scheduler.work import Place, Sizes, Work, ceiling, entries, given_starts, keys_to_read, sequence_at

# A request with this many tiles for each member of a gang is padded to whole gangs. One with fewer makes gangs smaller.
PADDED_FROM = tl.constexpr(16)


class Shares(NamedTuple):
    gang: tl.tensor
    gangs: tl.tensor
    own: tl.tensor  # this program's gang
    member: tl.tensor  # its place there
    length: tl.tensor  # of a share, on the line
    total: tl.tensor


class _Cursor(NamedTuple):
    number: tl.tensor  # of a request
    position: tl.tensor  # at which it starts on the line
    q_start: tl.tensor
    k_start: tl.tensor


class _Costs(NamedTuple):
    """Of a request's tiles, in keys. Under a causal mask, each of a head's first `ramp` costs more than the last."""

    tiles_per_head: tl.tensor
    tiles: tl.tensor  # with the padding
    first: tl.tensor
    ramp: tl.tensor


class Walk(NamedTuple):
    """How far a program has come along its share."""

    cursor: _Cursor
    tile: tl.tensor  # the next of that request, or -1 if the request is still to be found
    position: tl.tensor
    end: tl.tensor


class Stretch(NamedTuple):
    """The part of the line that a tile takes up, with the others of its gang."""

    opens: tl.tensor
    closes: tl.tensor


@triton.jit
def no_shares(work: Work) -> Shares:
    zero = tl.cast(0, tl.int32)
    return Shares(zero, zero, zero, zero, _wide(work, zero), _wide(work, zero))


@triton.jit
def start_walk(work: Work, sizes: Sizes, shares: Shares) -> Walk:
    zero, position = tl.cast(0, tl.int32), shares.own * shares.length
    cursor = _Cursor(entries(work, sizes)[0], _wide(work, zero), zero, zero)
    return Walk(cursor, zero - 1, position, tl.minimum(position + shares.length, shares.total))


@triton.jit
def next_tile(work: Work, sizes: Sizes, shares: Shares, lanes: tl.tensor, walk: Walk) -> tuple[Place, Stretch, Walk]:
    """The tile has no rows if it only pads a gang, or if its request has none."""
    cursor, tile, position, end = walk
    if tile < 0:
        cursor, tile = _seek(work, sizes, lanes, cursor, position), tile + 1
    sequence = sequence_at(work, sizes, cursor.number, cursor.q_start, cursor.k_start)
    costs = _costs_of(work, sizes, sequence)
    longest = shares.gang * _wide(work, _longest(work, costs))
    opens = tl.where(tile == 0, cursor.position, position)
    # Not `closes = opens`: the compiler would then take `opens = closes` to change nothing, and drop it from the loop.
    closes, passed = opens + 0, tile * 0
    while (closes <= position) & (tile + passed < costs.tiles):
        # Tiles that surely end before the position are passed over in one step.
        tile, opens = tile + passed, closes
        passed = shares.gang * tl.maximum(_quotient(position - opens, longest).to(tl.int32), 1)
        closes = cursor.position + _cost_before(work, costs, tile + passed)
    member = shares.member
    if not work.is_one_tile:
        # Later tiles cost more, so the members take turns at them.
        member = (member + divide(tile, shares.gang)[0]) & (shares.gang - 1)
    kv_head, index = _head_and_index(work, costs, tile + member)
    # A cut in a tile's overhead gives the whole tile to the later share.
    opens += shares.gang * sizes.overhead
    rows = tl.minimum(sequence.queries.length * work.group - index * work.block_m, work.block_m)
    rows = tl.where((costs.tiles > 0) & (opens < end) & (kv_head < sizes.kv_heads), rows, 0)
    tile += passed
    if tile >= costs.tiles:
        q_end, k_end = given_starts(work, sizes, cursor.number + 1)
        cursor = _Cursor(
            cursor.number + 1, closes, tl.maximum(cursor.q_start, q_end), tl.maximum(cursor.k_start, k_end)
        )
        # A request with no tiles may be the first of many.
        tile = tl.where(costs.tiles == 0, -1, 0)
    return Place(sequence, kv_head, index * work.block_m, rows), Stretch(opens, closes), Walk(cursor, tile, closes, end)


@triton.jit
def own_part(shares: Shares, stretch: Stretch, steps: tl.tensor, most_splits: tl.tensor) -> tl.tuple:
    """This program's half-open range of a tile's steps, and the first and last gang that have a part.

    The first is the tile's owner.
    """
    opens, closes = stretch
    cut = shares.own * shares.length - opens
    start, stop, owner, last = steps * 0, steps, shares.own, shares.own
    # Most tiles are whole, and are spared the divisions.
    if (cut > 0) | (cut + shares.length < closes - opens):
        owner, last = _quotient(opens, shares.length).to(tl.int32), _quotient(closes - 1, shares.length).to(tl.int32)
        last = tl.minimum(last, owner + most_splits - 1)
        start = tl.where(shares.own == owner, 0, _scaled(cut, closes - opens, steps))
        stop = tl.where(shares.own == last, steps, _scaled(cut + shares.length, closes - opens, steps))
    return start, stop, owner, last


@triton.jit
def first_cut(shares: Shares, stretch: Stretch, owner: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """Where the owner's part of a tile stops, if another gang has one."""
    opens, closes = stretch
    return _scaled((owner + 1) * shares.length - opens, closes - opens, steps)


@triton.jit
def share_out(work: Work, sizes: Sizes, lanes: tl.tensor) -> Shares:
    total, counts, longest = _survey(work, sizes, lanes)
    # The largest gang that divides every request's count of tiles.
    counts |= sizes.gang
    gang = counts & -counts
    gangs, _ = divide(tl.num_programs(0), gang)
    # In blocks of each program. No tile may lie in more shares than it can have splits.
    length = _wide_ceiling(total, _wide(work, gangs * gang * work.block_n))
    if work.rounding:
        tile = _wide(work, tl.maximum(tl.cdiv(longest, work.block_n), 1))
        rounded = _wide_ceiling(length, tile) * tile
        # Tiles that are all as long as the longest divide the line. Any other length is right too.
        are_alike = _quotient(total, tile * work.block_n) * tile * work.block_n == total
        length = tl.where(are_alike & (rounded <= length + work.rounding), rounded, length)
    longest = ceiling(tl.cdiv(longest, work.block_n), sizes.most_splits)
    length = tl.maximum(length, tl.maximum(longest, sizes.least_blocks))
    own, member = divide(tl.program_id(0), gang)
    return Shares(gang, gangs, own, member, length * work.block_n * gang, total)


@triton.jit
def _survey(work: Work, sizes: Sizes, lanes: tl.tensor) -> tl.tuple:
    """Over all requests: the cost, the OR of their counts of tiles, and the longest tile."""
    zeros = lanes * 0
    total, counts, longest = _wide(work, zeros), zeros, zeros
    q_start, k_start = tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    number, end = entries(work, sizes)
    while number < end:
        sequence, q_ends, k_ends = _run_from(work, sizes, number + lanes, q_start, k_start)
        costs = _costs_of(work, sizes, sequence)
        total += _cost_before(work, costs, costs.tiles)
        counts |= costs.tiles
        longest = tl.maximum(longest, tl.where(costs.tiles > 0, _longest(work, costs), 0))
        number += lanes.shape[0]
        if number < end:
            q_start, k_start = tl.max(q_ends), tl.max(k_ends)
    return tl.sum(total), tl.reduce_or(counts, 0), tl.max(longest)


@triton.jit
def _seek(work: Work, sizes: Sizes, lanes: tl.tensor, cursor: _Cursor, position: tl.tensor) -> _Cursor:
    """The request that holds a position, which is not before the cursor."""
    number, base, q_start, k_start = cursor
    passed = tl.cast(lanes.shape[0], tl.int32)
    while passed == lanes.shape[0]:
        sequence, q_ends, k_ends = _run_from(work, sizes, number + lanes, q_start, k_start)
        costs = _costs_of(work, sizes, sequence)
        ends = base + tl.associative_scan(_cost_before(work, costs, costs.tiles), 0, _add)
        is_passed = ends <= position
        base, passed = tl.max(tl.where(is_passed, ends, base)), tl.sum(is_passed.to(tl.int32))
        if work.cu_seqlens_q is not None:
            q_start = tl.max(tl.where(is_passed, q_ends, q_start))
        if work.cu_seqlens_k is not None:
            k_start = tl.max(tl.where(is_passed, k_ends, k_start))
        number += passed
    return _Cursor(number, base, q_start, k_start)


@triton.jit
def _run_from(
    work: Work, sizes: Sizes, numbers: tl.tensor, q_start: tl.tensor, k_start: tl.tensor
) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """A vector of sequences, and where their packed queries and keys end."""
    q_starts, k_starts = given_starts(work, sizes, numbers)
    q_ends, k_ends = given_starts(work, sizes, numbers + 1)
    if work.cu_seqlens_q is not None:
        q_starts = raised(q_starts, q_start)
    if work.cu_seqlens_k is not None:
        k_starts = raised(k_starts, k_start)
    sequence = sequence_at(work, sizes, numbers, q_starts, k_starts)
    return sequence, tl.maximum(q_starts, q_ends), tl.maximum(k_starts, k_ends)


@triton.jit
def _costs_of(work: Work, sizes: Sizes, sequence: Sequence) -> _Costs:
    queries, keys = sequence.queries.length, sequence.keys.length
    per_head = tl.minimum(queries, 1) if work.is_one_tile else tl.cdiv(queries * work.group, work.block_m)
    if work.is_short_only:
        per_head = tl.where(queries <= sizes.short, per_head, 0)
    tiles = per_head * sizes.kv_heads
    tiles = tl.where(tiles >= sizes.gang * PADDED_FROM, (tiles + sizes.gang - 1) & -sizes.gang, tiles)
    if work.is_one_tile:
        first, ramp = keys_to_read(work, sizes, sequence), keys * 0
    else:
        most = tl.minimum(keys, sizes.left + sizes.right + work.tile_queries) if work.has_window else keys
        first = tl.maximum(tl.minimum(keys - queries + work.tile_queries + sizes.right, most), 0)
        ramp = tl.minimum(divide(most - first, work.tile_queries)[0], tl.maximum(per_head - 1, 0))
    block = tl.where(queries * work.group <= work.block_m // 2, sizes.half_block, work.block_n)
    return _Costs(per_head, tiles, tl.maximum(tl.cdiv(first, work.block_n), 1) * block + sizes.overhead, ramp)


@triton.jit
def _longest(work: Work, costs: _Costs) -> tl.tensor:
    return costs.first + costs.ramp * work.tile_queries


@triton.jit
def _cost_before(work: Work, costs: _Costs, tile: tl.tensor) -> tl.tensor:
    cost = _wide(work, tile) * costs.first
    if not work.is_one_tile:
        heads, index = _head_and_index(work, costs, tile)
        rise = heads * _ramp_sum(work, costs, costs.tiles_per_head) + _ramp_sum(work, costs, index)
        cost += work.tile_queries * rise
    return cost


@triton.jit
def _ramp_sum(work: Work, costs: _Costs, count: tl.tensor) -> tl.tensor:
    """Of `min(index, ramp)` over so many tiles."""
    rising = _wide(work, tl.minimum(count, costs.ramp))
    return (rising * (rising - 1) >> 1) + (count - rising) * costs.ramp


@triton.jit
def _head_and_index(work: Work, costs: _Costs, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return (tile, tile * 0) if work.is_one_tile else divide(tile, tl.maximum(costs.tiles_per_head, 1))


@triton.jit
def _scaled(cut: tl.tensor, cost: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """The step nearest to a cut in a tile. The programs on both sides must round alike, hence the explicit fma."""
    step = tl.fma(cut.to(tl.float32), steps.to(tl.float32) / cost.to(tl.float32), 0.5)
    return tl.minimum(tl.maximum(step, 0.0), steps.to(tl.float32)).to(tl.int32)


@triton.jit
def _wide(work: Work, number: tl.tensor) -> tl.tensor:
    """In the type of a position on the line."""
    return number.to(tl.int64) if work.is_wide else number


@triton.jit
def _wide_ceiling(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Exact up to 2**19, and beyond that never too small. A true division of 64 bits is a long subroutine."""
    quotient = (dividend.to(tl.float32) / divisor.to(tl.float32) * (1 + 2.0**-20)).to(dividend.dtype)
    return quotient + (quotient * divisor < dividend).to(dividend.dtype)


@triton.jit
def _quotient(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Rounded down. Exact up to 2**19, and beyond that never too large."""
    quotient = (dividend.to(tl.float32) / divisor.to(tl.float32) * (1 - 2.0**-20)).to(dividend.dtype)
    return quotient + ((quotient + 1) * divisor <= dividend).to(dividend.dtype)


@triton.jit
def _add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b
