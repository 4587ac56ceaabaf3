"""A consumer's steps for one block of queries, which both main loops take.

Keys run down and queries across, so the weights and their gradient feed dV and dK straight from registers. dQ needs
that gradient transposed, through shared memory. It runs one block late, when that has long been stored.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from attnkern.triton._compat import SPILLS_LONG_BLOCKS
from attnkern.triton.common.dropout import kept
from attnkern.triton.common.mods import Site
from attnkern.triton.common.softmax_backward import RowTerms, score_gradient, weigh_again
from attnkern.triton.hopper.backward.dq_reducer import send_piece
from attnkern.triton.hopper.backward.params import Params
from attnkern.triton.hopper.backward.scheduler import KeyTile
from attnkern.triton.hopper.backward.workspace import CONSUMERS, SIDE, TERMS
from attnkern.triton.hopper.bias.device import apply_bias, is_read
from attnkern.triton.hopper.bias.gradient import send_bias_gradient
from attnkern.triton.hopper.intrinsics import opaque, reinterpret, sync_role
from attnkern.triton.hopper.mma import WARPGROUP_ROWS, mma_layout, narrow, start_scores, to_registers, zeros
from attnkern.triton.hopper.pipeline import Pipeline, in_every_thread, stage_of, tile_of, wait

# At a time, which is what the registers beside dK and dV can hold.
_ZEROED_ROWS = gl.constexpr(32)
# In place of the last row that needs no mask, it makes every block subtract the row max. A flag takes a register.
ALL_ON_EDGE = gl.constexpr(-(2**31))
# Keeps small weights out of float16's subnormal numbers.
_HALF_SCALE = gl.constexpr(2.0**14)


class Block(NamedTuple):
    tile: KeyTile
    keys: gl.tuple  # the consumer's own, if it holds them in registers
    row: gl.tensor
    site: Site
    slope: gl.tensor
    stream: gl.tensor
    inner: gl.tuple  # the least and the most `row` that needs no mask
    step: gl.tensor  # tiles so far
    iteration: gl.tensor  # blocks so far


@gluon.jit
def start_own_scores(params: Params, block: Block, INDEX: gl.constexpr) -> gl.tensor:
    keys = block.keys if len(block.keys) else _own_rows(params, params.k, block.iteration, INDEX)
    return start_scores(keys, tile_of(params.q, block.iteration))


@gluon.jit
def start_weight_gradient(params: Params, block: Block, INDEX: gl.constexpr) -> gl.tensor:
    wait(params.d_out, block.iteration)
    return start_scores(_own_rows(params, params.v, block.iteration, INDEX), tile_of(params.d_out, block.iteration))


@gluon.jit
def key_in_loop(params: Params, block: Block, INDEX: gl.constexpr) -> gl.tensor:
    # The shift adds 0. It keeps what follows from the key inside the loop, where it takes no registers for long.
    return in_loop(params, own_key(params, block.tile, INDEX) + (block.iteration >> 31))


@gluon.jit
def weights_of(
    params: Params, block: Block, qk: gl.tensor, key: gl.tensor, INDEX: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """As `weigh_again`."""
    by_query: gl.constexpr = gl.SliceLayout(0, mma_layout(params.block_m))
    down, across = _indices(params)
    qk = apply_bias(params.bias, qk, block.iteration, is_read(params.mods, block.site.clauses), INDEX, KEYS_DOWN=True)
    offset = _term(params, block.iteration, 1)
    terms = RowTerms(
        _term(params, block.iteration, 0),
        offset if params.always_subtracts and params.may_subtract_max else offset.load(by_query)[None, :],
    )
    slope, band, row, site = block.slope, block.tile.band, block.row, block.site
    if params.always_subtracts:
        return weigh_again(
            qk, terms, params.scoring, slope, band, key, row, down, across, params.mods, site, params.may_subtract_max
        )
    else:
        least, most = block.inner
        subtracts_max, on_edge = most == ALL_ON_EDGE, (row < least) | (row > most)
        return weigh_again(
            qk, terms, params.scoring, slope, band, key, row, down, across, params.mods, site, subtracts_max, on_edge
        )


@gluon.jit
def to_half(weights: gl.tensor) -> gl.tensor:
    """The 16 bits that lose least of numbers up to 1. A bias's gradient shows the error of each single weight."""
    return (weights * _HALF_SCALE).to(gl.float16)


@gluon.jit
def from_half(weights: gl.tensor) -> gl.tensor:
    return weights.to(gl.float32) * (1 / _HALF_SCALE)


@gluon.jit
def kept_weights(params: Params, block: Block, key: gl.tensor) -> gl.tensor:
    down, across = _indices(params)
    # The `&` shows that a thread's two keys share a patch.
    return kept(params.dropout, block.stream, (block.row + across)[None, :], ((key & -SIDE) + down)[:, None])


@gluon.jit
def gradient_of_scores(
    params: Params, block: Block, sensitivity: gl.tensor, d_weights: gl.tensor, key: gl.tensor
) -> gl.tensor:
    """In 16 bits."""
    delta = _term(params, block.iteration, 2).load(gl.SliceLayout(0, mma_layout(params.block_m)))[None, :]
    d_scores = score_gradient(sensitivity, d_weights, delta, params.scales, None)
    if params.d_bias is not None:
        send_bias_gradient(params.d_bias, d_scores, block.site.sequence, block.site.head, block.row, key)
    return narrow(d_scores, params.k.descriptors[0])


@gluon.jit
def own_d_scores(params: Params, iteration: gl.tensor, INDEX: gl.constexpr) -> gl.shared_memory_descriptor:
    return params.d_scores.index(stage_of(params.d_scores, iteration)).slice(INDEX * SIDE % params.block_n, SIDE)


@gluon.jit
def start_late_piece(params: Params, iteration: gl.tensor, PIECE: gl.constexpr) -> gl.tensor:
    """One piece of the dQ of the block before `iteration`: the scores' gradient for 64 queries, times a panel of K."""
    panels = _panels(tile_of(params.k, iteration))
    d_scores = params.d_scores.index(stage_of(params.d_scores, iteration + 1))
    by_query = d_scores.slice(PIECE // len(panels) * SIDE, SIDE, dim=1).permute((1, 0))
    panel = panels[PIECE % len(panels)]
    return warpgroup_mma(by_query, panel, zeros(panel.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def send_late_pieces(
    params: Params, step: gl.tensor, iteration: gl.tensor, FIRST: gl.constexpr, INDEX: gl.constexpr
) -> None:
    """The consumer's own from FIRST on, one at a time."""
    for piece in gl.static_range(FIRST, params.pieces, CONSUMERS):
        # Already satisfied. It ends the basic block, or ptxas would hold two pieces at once.
        wait(params.k, step)
        send_piece(params, warpgroup_mma_wait(0, deps=[start_late_piece(params, iteration, piece)]), INDEX)


@gluon.jit
def zero_empty_rows(params: Params, iteration: gl.tensor) -> None:
    """Their Q and dO may hold anything, and a weight of 0 would not keep a NaN out of dK and dV.

    Both consumers write the same values, so neither waits for the other.
    """
    wait(params.q, iteration)
    if _term(params, iteration, 3).slice(0, 1).load(in_every_thread(4)).item() != 0:
        wait(params.d_out, iteration)
        parts = tile_of(params.q, iteration) + tile_of(params.d_out, iteration)
        layout: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0])
        for row in gl.static_range(0, params.block_m, _ZEROED_ROWS):
            offset = _term(params, iteration, 1).slice(row, _ZEROED_ROWS).load(gl.SliceLayout(1, layout))
            for part in gl.static_range(len(parts)):
                rows = parts[part].slice(row, _ZEROED_ROWS)
                rows.store(gl.where(offset[:, None] == float("-inf"), 0.0, rows.load(layout)))
        fence_async_shared()
        sync_role()


@gluon.jit
def own_key(params: Params, tile: KeyTile, INDEX: gl.constexpr) -> gl.tensor:
    """The first of the consumer's keys."""
    return tile.key + INDEX * SIDE % params.block_n


@gluon.jit
def keys_in_registers(params: Params, step: gl.tensor, INDEX: gl.constexpr) -> gl.tuple:
    return to_registers(_own_rows(params, params.k, step, INDEX), params.block_m)


@gluon.jit
def in_loop(params: Params, index: gl.tensor) -> gl.tensor:
    return opaque(index) if SPILLS_LONG_BLOCKS and params.block_m > WARPGROUP_ROWS else index


@gluon.jit
def _own_rows(params: Params, pipeline: Pipeline, step: gl.tensor, INDEX: gl.constexpr) -> gl.tuple:
    return [part.slice(INDEX * SIDE % params.block_n, SIDE) for part in tile_of(pipeline, step)]


@gluon.jit
def _indices(params: Params) -> tuple[gl.tensor, gl.tensor]:
    layout: gl.constexpr = mma_layout(params.block_m)
    down = gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, layout))
    return down, gl.arange(0, params.block_m, gl.SliceLayout(0, layout))


@gluon.jit
def _term(params: Params, iteration: gl.tensor, TERM: gl.constexpr) -> gl.shared_memory_descriptor:
    """One of the block's vectors, in the order of `workspace.py`."""
    terms = params.terms.index(stage_of(params.terms, iteration))
    return reinterpret(terms, gl.float32, [TERMS * params.block_m], gl.SwizzledSharedLayout(1, 1, 1, [0])).slice(
        TERM * params.block_m, params.block_m
    )


@gluon.jit
def _panels(tile: gl.tuple) -> gl.tuple:
    panels: gl.tuple = ()
    for part in gl.static_range(len(tile)):
        for column in gl.static_range(0, gl.constexpr(tile[part].shape[1]), SIDE):
            panels += (tile[part].slice(column, min(SIDE, tile[part].shape[1]), dim=1),)
    return panels
