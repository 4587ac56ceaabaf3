"""The warp that claims a tile, and asks TMA for its K and V and for each block of Q and dO."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.block_sparse.device import block_at
from attnkern.triton.hopper.backward.scheduler import Work, claim, entries_of, locate, workspace_block
from attnkern.triton.hopper.pipeline import fill, fill_beside
from attnkern.triton.scheduler.device import tile_count


@gluon.jit
def produce(work: Work) -> None:
    step, ticket = gl.to_tensor(0), gl.to_tensor(0)
    number = claim(work.queue, step)
    while number < tile_count(work.schedule):
        tile = locate(work, number)
        queries, keys = tile.sequence.queries, tile.sequence.keys
        kv_head = tile.head // work.splits
        # V is free first, since the last product of a tile reads K.
        fill(work.v, step, keys, kv_head, tile.key)
        fill(work.k, step, keys, kv_head, tile.key)
        for head in range(tile.head * work.group, (tile.head + 1) * work.group):
            first, end = entries_of(work, tile, head)
            for entry in range(end - 1, first - 1, -1):
                block, _ = block_at(work.mods, entry)
                fill(work.q, ticket, queries, head, block * work.rows)
                first_term = workspace_block(work, tile, head, block) * work.terms.shape[1]
                fill_beside(work.q, ticket, work.workspace.terms, (first_term, 0), work.terms)
                fill(work.d_out, ticket, queries, head, block * work.rows)
                ticket += 1
        step += 1
        number = claim(work.queue, step)
