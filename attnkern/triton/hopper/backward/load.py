"""The warp that claims a tile, and asks TMA for its K and V and for each block of Q and dO."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnkern.triton.block_sparse.device import block_at
from attnkern.triton.common.sequences import Tile
from attnkern.triton.hopper.backward.params import Params
from attnkern.triton.hopper.backward.scheduler import clear_marks, entries_of, locate, next_tile, workspace_block
from attnkern.triton.hopper.backward.workspace import SIDE
from attnkern.triton.hopper.bias.device import is_read, load_box
from attnkern.triton.hopper.pipeline import load_beside, load_stage
from attnkern.triton.scheduler.device import tile_count


@gluon.jit
def produce(params: Params) -> None:
    step, iteration = gl.to_tensor(0), gl.to_tensor(0)
    number = next_tile(params, step)
    while number < tile_count(params.schedule):
        tile = locate(params, number)
        queries, keys = tile.sequence.queries, tile.sequence.keys
        kv_head = tile.head // params.splits
        # V is free first, since the last MMA of a tile reads K.
        load_stage(params.v, step, keys, kv_head, tile.key)
        load_stage(params.k, step, keys, kv_head, tile.key)
        for head in range(tile.head * params.group, (tile.head + 1) * params.group):
            first, end = entries_of(params, tile, head)
            for entry in range(end - 1, first - 1, -1):
                block, clauses = block_at(params.mods, entry)
                load_stage(params.q, iteration, queries, head, block * params.block_m)
                first_term = workspace_block(params, tile, head, block) * params.terms.shape[1]
                load_beside(params.q, iteration, params.workspace.terms, (first_term, 0), params.terms)
                if params.bias is not None:
                    rows, reads = Tile(tile.sequence, head, block * params.block_m), is_read(params.mods, clauses)
                    for box in gl.static_range(params.block_n // SIDE):
                        load_box(params.bias, iteration, box, rows, tile.key + box * SIDE, reads)
                load_stage(params.d_out, iteration, queries, head, block * params.block_m)
                iteration += 1
        step += 1
        number = next_tile(params, step)
    if params.finish is not None:
        clear_marks(params, number)
