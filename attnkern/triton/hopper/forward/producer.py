"""The warp that asks TMA for Q, K and V, as far ahead of the consumers as the rings allow."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.device.schedule import step_count
from attnkern.triton.device.sequences import Span
from attnkern.triton.hopper.forward.work import Work, locate
from attnkern.triton.hopper.products import WARPGROUP_ROWS
from attnkern.triton.hopper.ring import fill


@gluon.jit
def produce(work: Work) -> None:
    ticket = 0
    # V runs one block behind K. Its first block lies past the last key, so TMA fills it with zeros.
    zero = gl.to_tensor(0)
    behind = (Span(zero, zero, zero), zero, work.schedule.seq_k)
    for step in range(step_count(work.schedule)):
        tile, first, end = locate(work, step)
        kv_head = tile.head // work.group
        for block in range(end - 1, first - 1, -1):
            corner = (tile.sequence.keys, kv_head, block * work.keys)
            fill(work.k, ticket, *corner)
            if block == end - 1:
                for index in gl.static_range(work.consumers):
                    row = tile.row + index * WARPGROUP_ROWS
                    fill(work.q, step * work.consumers + index, tile.sequence.queries, tile.head, row)
            fill(work.v, ticket, *behind)
            behind = corner
            ticket += 1
    fill(work.v, ticket, *behind)
