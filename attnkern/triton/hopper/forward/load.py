"""The role that brings Q, K and V to shared memory, as far ahead of the consumers as the rings allow.

It is one warp where TMA does all the work, and a warpgroup where it gathers or converts.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.block_sparse.device import block_at
from attnkern.triton.common.sequences import Span, Tile
from attnkern.triton.hopper.forward.load_kv import convert, fetch
from attnkern.triton.hopper.forward.params import Work
from attnkern.triton.hopper.forward.scheduler import (
    ALL_CONSUMERS,
    Note,
    blocks_of,
    locate,
    next_place,
    no_strip,
    places,
    post,
    strip_of,
)
from attnkern.triton.hopper.intrinsics import opaque
from attnkern.triton.hopper.pipeline import publish, request, wait


@gluon.jit
def produce(work: Work) -> None:
    ticket = 0
    # V runs one block behind K. Its first block lies past the last key, so it is filled with zeros.
    zero = gl.to_tensor(0)
    behind = (Span(zero, zero, zero), zero, work.schedule.seq_k)
    step = 0
    place, end_place = places(work)
    while place < end_place:
        tile, consumer = locate(work, place)
        first, end = blocks_of(work, tile)
        kv_head = tile.head // work.group
        for entry in range(end - 1, first - 1, -1):
            block, _ = block_at(work.mods, entry)
            corner = (tile.sequence.keys, kv_head, block * work.keys)
            # What is converted lands a turn early. The turn before is served first: Q's slot may wait for it.
            if work.k_feed.is_converted:
                fetch(work.k_feed, work.table, ticket, corner)
            if work.v_feed.is_converted:
                fetch(work.v_feed, work.table, ticket, behind)
                _convert_turn(work, ticket - 1)
            if not work.k_feed.is_converted:
                fetch(work.k_feed, work.table, ticket, corner)
            if entry == end - 1:
                _send_strips(work, step, tile, first, end, consumer)
            if not work.v_feed.is_converted:
                fetch(work.v_feed, work.table, ticket, behind)
            behind = corner
            ticket += 1
        place, step = next_place(work, step, end_place), step + 1
    fetch(work.v_feed, work.table, ticket, behind)
    if work.v_feed.is_converted:
        _convert_turn(work, ticket - 1)
        convert(work.v_feed.landing, work.v, ticket)
        publish(work.v, ticket)
    for index in range(opaque(work.consumers)):
        post(work.notes, step * work.consumers + index, Note(no_strip(work.schedule), 0, 0))


@gluon.jit
def _send_strips(
    work: Work, step: gl.tensor, tile: Tile, first: gl.tensor, end: gl.tensor, consumer: gl.tensor
) -> None:
    # Unrolled, it would crowd the consumers out of the instruction cache.
    for index in range(opaque(work.consumers)):
        ticket, strip = step * work.consumers + index, strip_of(work, tile, index)
        computes = (consumer == ALL_CONSUMERS) | (consumer == index)
        post(work.notes, ticket, Note(strip, gl.where(computes, first, end), gl.where(computes, end, first)))
        if computes:
            request(work.q, ticket, strip.sequence.queries, strip.head, strip.row)


@gluon.jit
def _convert_turn(work: Work, ticket: gl.tensor) -> None:
    if ticket >= 0:
        if work.k_feed.is_converted:
            convert(work.k_feed.landing, work.k, ticket)
            publish(work.k, ticket)
        convert(work.v_feed.landing, work.v, ticket)
        if work.is_fp8:
            wait(work.k, ticket)  # These consumers wait for V alone.
        publish(work.v, ticket)
