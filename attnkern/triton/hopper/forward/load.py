"""The role that brings Q, K and V to shared memory, as far ahead of the consumers as the pipelines allow.

It is one warp where TMA does all the work, and a warpgroup where it gathers or converts.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.block_sparse.device import block_at
from attnkern.triton.common.sequences import Span, Tile
from attnkern.triton.hopper.forward.load_kv import convert, fetch
from attnkern.triton.hopper.forward.params import Params
from attnkern.triton.hopper.forward.scheduler import (
    ALL_CONSUMERS,
    WorkTile,
    blocks_of,
    empty_tile,
    locate,
    next_place,
    places,
    send,
    warpgroup_tile,
)
from attnkern.triton.hopper.intrinsics import opaque
from attnkern.triton.hopper.pipeline import commit, issue_load, wait


@gluon.jit
def produce(params: Params) -> None:
    iteration = 0
    # V runs one block behind K. Its first block lies past the last key, so it is filled with zeros.
    zero = gl.to_tensor(0)
    behind = (Span(zero, zero, zero), zero, params.schedule.seq_k)
    step = 0
    place, end_place = places(params)
    while place < end_place:
        tile, consumer = locate(params, place)
        first, end = blocks_of(params, tile)
        kv_head = tile.head // params.group
        for entry in range(end - 1, first - 1, -1):
            block, _ = block_at(params.mods, entry)
            corner = (tile.sequence.keys, kv_head, block * params.block_n)
            # What is converted is loaded an iteration early. The one before comes first: Q's stage may wait for it.
            if params.k_source.is_converted:
                fetch(params.k_source, params.table, iteration, corner)
            if params.v_source.is_converted:
                fetch(params.v_source, params.table, iteration, behind)
                _convert_blocks(params, iteration - 1)
            if not params.k_source.is_converted:
                fetch(params.k_source, params.table, iteration, corner)
            if entry == end - 1:
                _send_work_tiles(params, step, tile, first, end, consumer)
            if not params.v_source.is_converted:
                fetch(params.v_source, params.table, iteration, behind)
            behind = corner
            iteration += 1
        place, step = next_place(params, step, end_place), step + 1
    fetch(params.v_source, params.table, iteration, behind)
    if params.v_source.is_converted:
        _convert_blocks(params, iteration - 1)
        convert(params.v_source.loaded, params.v, iteration)
        commit(params.v, iteration)
    for index in range(opaque(params.consumers)):
        send(params.work_tiles, step * params.consumers + index, WorkTile(empty_tile(params.schedule), 0, 0))


@gluon.jit
def _send_work_tiles(
    params: Params, step: gl.tensor, tile: Tile, first: gl.tensor, end: gl.tensor, consumer: gl.tensor
) -> None:
    # Unrolled, it would crowd the consumers out of the instruction cache.
    for index in range(opaque(params.consumers)):
        iteration, own = step * params.consumers + index, warpgroup_tile(params, tile, index)
        computes = (consumer == ALL_CONSUMERS) | (consumer == index)
        send(
            params.work_tiles, iteration, WorkTile(own, gl.where(computes, first, end), gl.where(computes, end, first))
        )
        if computes:
            issue_load(params.q, iteration, own.sequence.queries, own.head, own.row)


@gluon.jit
def _convert_blocks(params: Params, iteration: gl.tensor) -> None:
    if iteration >= 0:
        if params.k_source.is_converted:
            convert(params.k_source.loaded, params.k, iteration)
            commit(params.k, iteration)
        convert(params.v_source.loaded, params.v, iteration)
        if params.is_fp8:
            wait(params.k, iteration)  # These consumers wait for V alone.
        commit(params.v, iteration)
