"""Which splits a program takes. It works that out from the lengths, so no kernel runs before it and nothing is kept.

Where the tiles are few and alike, each has the same number of splits and each program takes one, which is the quickest
way to start. Any other batch is shared out by Stream-K.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attnkern.triton.common.chunks import chunk_of, first_block_of
from attnkern.triton.common.primitives import decode_int
from attnkern.triton.common.sequences import dense_sequence, divide
from attnkern.triton.scheduler.partials import Header, clear_header, slot_at, write_header
from attnkern.triton.scheduler.stream_k import (
    Shares,
    Stretch,
    first_cut,
    next_tile,
    no_shares,
    own_part,
    share_out,
    start_walk,
)
from attnkern.triton.scheduler.work import (
    CONTINUED,
    WHOLE,
    Place,
    Sizes,
    Split,
    Work,
    blocks_of,
    ceiling,
    entries,
    given_starts,
    keys_to_read,
    sequence_at,
)


class _Task(NamedTuple):
    split: Split
    rows: tl.tensor  # of the tile. If there are none, the rest means nothing
    first_slot: tl.tensor  # of the tile
    part: tl.tensor  # This program's header names that one of the `parts` of the rows, unless it is negative
    parts: tl.tensor


@triton.jit
def for_each_split(
    work: Work, lanes: tl.tensor, visit: tl.constexpr, context: tl.tuple, state: tl.tuple, resolve: tl.constexpr = None
) -> tl.tuple:
    """Does `state = visit(context, split, state)` for this program's splits. `lanes` counts from 0 to a power of two.

    `visit` is compiled in only once: a launch fetches the start of a kernel ahead, and the rest misses every cache.
    If the `work` only stands for the real sequences, `resolve(context, split)` gives the real split.
    """
    sizes = Sizes(*[decode_int(size) for size in work.sizes])
    if sizes.most_splits > 1:
        clear_header(work.partials, work.width)
    if not work.has_stream_k:
        state = _do(work, sizes, _equal_split(work, sizes), visit, context, state, resolve)
    elif work.has_equal_splits:
        task, is_equal = _no_task(), sizes.splits > 0
        if is_equal:
            task, is_equal = _equal_split(work, sizes), _suits_equal_splits(work, sizes, lanes)
        shares = no_shares(work)
        if not is_equal:
            shares = share_out(work, sizes, lanes)
        walk = start_walk(work, sizes, shares)
        while is_equal | (walk.position < walk.end):
            if not is_equal:
                place, stretch, walk = next_tile(work, sizes, shares, lanes, walk)
                task = _own_split(work, sizes, shares, place, stretch)
            state = _do(work, sizes, task, visit, context, state, resolve)
            # Otherwise the task would hold registers to the end of the loop.
            task, is_equal = _no_task(), is_equal & False
    else:
        shares = share_out(work, sizes, lanes)
        walk = start_walk(work, sizes, shares)
        while walk.position < walk.end:
            place, stretch, walk = next_tile(work, sizes, shares, lanes, walk)
            if not work.is_fixed:
                task = _own_split(work, sizes, shares, place, stretch)
                state = _do(work, sizes, task, visit, context, state, resolve)
            elif place.rows > 0:
                state = _do_fixed_splits(work, sizes, shares, place, stretch, visit, context, state)
    return state


@triton.jit
def _do(
    work: Work,
    sizes: Sizes,
    task: _Task,
    visit: tl.constexpr,
    context: tl.tuple,
    state: tl.tuple,
    resolve: tl.constexpr,
) -> tl.tuple:
    if task.rows > 0:
        if resolve is not None:
            task = _Task(resolve(context, task.split), *task[1:])
        # Without a loop around it, the header can wait until the loads are done.
        if work.has_stream_k:
            _leave_header(work, sizes, task)
        if not work.chunk or task.split.start < task.split.stop:
            state = visit(context, task.split, state)
        if not work.has_stream_k:
            _leave_header(work, sizes, task)
    return state


@triton.jit
def _leave_header(work: Work, sizes: Sizes, task: _Task) -> None:
    split = task.split
    if task.part >= 0:
        tile = Header(
            task.rows, task.first_slot, split.splits, sizes.slot_rows, split.kv_head, split.row, split.sequence
        )
        write_header(work.partials, work.width, tile, task.part, task.parts)


@triton.jit
def _no_task() -> _Task:
    zero = tl.cast(0, tl.int32)
    return _Task(
        Split(dense_sequence(zero, zero, zero), zero, zero, zero, zero, zero, zero, zero, zero), zero, zero, zero, zero
    )


@triton.jit
def _suits_equal_splits(work: Work, sizes: Sizes, lanes: tl.tensor) -> tl.tensor:
    """No offset may need repair, and the longest split must end about when Stream-K would."""
    longest, total = lanes * 0, (lanes * 0).to(tl.float32)
    start, end = entries(work, sizes)
    for first in range(start, end, lanes.shape[0]):
        numbers = first + lanes
        sequence = sequence_at(work, sizes, numbers, *given_starts(work, sizes, numbers))
        _, queries, _, poison = sequence
        tiles = tl.cdiv(queries.length * work.group, work.block_m)
        most = tl.where((numbers >= 0) & (numbers < sizes.sequences), sizes.tiles_per_head, 0)
        seen = tl.where(tiles > 0, keys_to_read(work, sizes, sequence), 0)
        longest = tl.maximum(longest, tl.where((tiles <= most) & (poison == 1), seen, 2**31 - 1))
        total += tiles.to(tl.float32) * seen
    longest = tl.max(longest)
    return (longest < 2**31 - 1) & (longest <= (tl.sum(total) * work.share + sizes.spare) * sizes.splits)


@triton.jit
def _equal_split(work: Work, sizes: Sizes) -> _Task:
    # Neighbours read the same keys, and then the other heads of the same tokens.
    rest, tile = (tl.program_id(0), 0) if work.is_one_tile else divide(tl.program_id(0), sizes.tiles_per_head)
    rest, kv_head = divide(rest, sizes.kv_heads)
    index, number = divide(rest, sizes.sequences)
    sequence = sequence_at(work, sizes, number, *given_starts(work, sizes, number))
    row = tl.cast(tile, tl.int32) * work.block_m
    first_block, blocks = blocks_of(work, sizes, sequence, row)
    size = tl.maximum(ceiling(blocks, sizes.splits), work.chunk if work.chunk else sizes.least_blocks)
    splits = ceiling(blocks, size)
    blocks = size * splits if work.interleaves else blocks
    tiles = sizes.sequences * sizes.kv_heads * sizes.tiles_per_head
    slots = sizes.splits * decode_int(work.slots) if work.chunk else sizes.splits
    first_slot = slot_at((tl.program_id(0) - index * tiles) * slots, sizes.slot_rows)
    slot = tl.where(splits == 1, WHOLE, first_slot + index * sizes.slot_rows)
    steps = (index * size, tl.minimum(index * size + size, blocks))
    rows = tl.where(steps[0] < blocks, tl.minimum(sequence.queries.length * work.group - row, work.block_m), 0)
    split = Split(sequence, kv_head, row, first_block, *steps, blocks, splits, slot)
    task = _Task(split, rows, first_slot, tl.where(splits == 1, -1, index), splits)
    if work.chunk:
        task = _in_chunks(work, sizes, task, index == 0, tl.minimum(size, blocks), slots, work.chunk // 2)
    return task


@triton.jit
def _own_split(work: Work, sizes: Sizes, shares: Shares, place: Place, stretch: Stretch) -> _Task:
    sequence, kv_head, row, rows = place
    first_block, blocks = blocks_of(work, sizes, sequence, row)
    start, stop, owner, last = own_part(shares, stretch, blocks, sizes.most_splits)
    splits, index = last - owner + 1, shares.own - owner
    if work.interleaves:
        blocks = ceiling(blocks, tl.maximum(splits, 1)) * splits
        start, stop, owner, last = own_part(shares, stretch, blocks, sizes.most_splits)
    # The next tile's owner is at least this one's last gang, so their slots do not meet.
    slots = decode_int(work.slots) if work.chunk else 2
    first_slot = slot_at(slots * (shares.member * shares.gangs + owner), sizes.slot_rows)
    slot = tl.where(splits == 1, WHOLE, first_slot + index * sizes.slot_rows)
    split = Split(sequence, kv_head, row, first_block, start, stop, blocks, splits, slot)
    # The owner may need its header for the tile before.
    task = _Task(split, tl.where(index < splits, rows, 0), first_slot, index - 1, splits - 1)
    if work.chunk:
        first_stop = stop
        if index > 0:
            first_stop = first_cut(shares, stretch, owner, blocks)
        task = _in_chunks(work, sizes, task, index == 0, first_stop, tl.maximum((splits - 1) * slots, 1), 0)
    return task


@triton.jit
def _in_chunks(
    work: Work,
    sizes: Sizes,
    task: _Task,
    is_first: tl.tensor,
    first_stop: tl.tensor,
    slots: tl.tensor,
    EARLIER: tl.constexpr,
) -> _Task:
    """Moves each cut EARLIER blocks back, and from there on to the start of a chunk. That may leave a split empty.

    The tile's first split, which stops at `first_stop`, takes the first of its `slots`. It has at least one chunk, and
    all those for which there is no other slot.
    """
    sequence, kv_head, row, first_block, start, stop, blocks, _, _ = task.split
    end = _chunk_after(work, task.split, blocks, EARLIER)
    second = tl.maximum(_chunk_after(work, task.split, first_stop, EARLIER), end - slots + 1)
    opening = tl.maximum(_chunk_after(work, task.split, start, EARLIER), second)
    closing = tl.maximum(_chunk_after(work, task.split, stop, EARLIER), second)
    splits = end - second + 1
    start = tl.where(is_first, 0, first_block_of(opening, work.chunk) - first_block)
    stop = tl.minimum(first_block_of(closing, work.chunk) - first_block, blocks)
    slot = task.first_slot + tl.where(is_first, 0, opening - second + 1) * sizes.slot_rows
    split = Split(sequence, kv_head, row, first_block, start, stop, blocks, splits, tl.where(splits == 1, WHOLE, slot))
    return _Task(split, task.rows, task.first_slot, tl.where(splits == 1, -1, task.part), task.parts)


@triton.jit
def _chunk_after(work: Work, split: Split, cut: tl.tensor, EARLIER: tl.constexpr) -> tl.tensor:
    steps = tl.where(cut < split.blocks, tl.maximum(cut - EARLIER, 1), split.blocks)
    return chunk_of(split.first_block + steps - 1, work.chunk) + 1


@triton.jit
def _do_fixed_splits(
    work: Work,
    sizes: Sizes,
    shares: Shares,
    place: Place,
    stretch: Stretch,
    visit: tl.constexpr,
    context: tl.tuple,
    state: tl.tuple,
) -> tl.tuple:
    """The tile's owner has at least the first split, and sums its own in registers."""
    sequence, kv_head, row, rows = place
    first_block, blocks = blocks_of(work, sizes, sequence, row)
    size = ceiling(blocks, tl.minimum(ceiling(blocks, sizes.least_blocks), sizes.most_splits))
    splits = ceiling(blocks, size)
    blocks = size * splits if work.interleaves else blocks
    start, stop, owner, _ = own_part(shares, stretch, splits, shares.gangs)
    is_owner = shares.own == owner
    start, stop = tl.where(is_owner, 0, tl.maximum(start, 1)), tl.maximum(stop, 1)
    first_slot = slot_at((owner * shares.gang + shares.member) * sizes.most_splits, sizes.slot_rows)
    if is_owner & (stop < splits):
        kept = first_slot + (stop - 1) * sizes.slot_rows
        header = Header(rows, kept, splits - stop + 1, sizes.slot_rows, kv_head, row, sequence)
        write_header(work.partials, work.width, header, 0, 1)
    for index in range(start, stop):
        slot = tl.where(is_owner & (stop == splits), WHOLE, first_slot + index * sizes.slot_rows)
        slot = tl.where(is_owner & (index + 1 < stop), CONTINUED, slot)
        steps = (index * size, tl.minimum(index * size + size, blocks))
        state = visit(context, Split(sequence, kv_head, row, first_block, *steps, blocks, splits, slot), state)
    return state
