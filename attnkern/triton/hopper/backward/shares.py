"""Which rows and columns of a tile belong to which consumer. A tile is a tuple of parts, as in a ring.

In a tile of 128 keys each consumer has 64. At the widest head dims their dK and dV would not fit the registers: a
tile then has 64 keys, both consumers compute its weights, and each sums every second panel of 64 columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from attnkern.triton.hopper.backward.work import KeyTile, Work
from attnkern.triton.hopper.backward.workspace import CONSUMERS, SIDE
from attnkern.triton.hopper.products import zeros
from attnkern.triton.hopper.ring import slot_of, tile_of
from attnkern.triton.hopper.stores import Target, store_part


@gluon.jit
def own_key(work: Work, tile: KeyTile, INDEX: gl.constexpr) -> gl.tensor:
    """The first of the consumer's keys."""
    return tile.key + INDEX * SIDE % work.keys


@gluon.jit
def own_keys(work: Work, tile: gl.tuple, INDEX: gl.constexpr) -> gl.tuple:
    return [part.slice(INDEX * SIDE % work.keys, SIDE) for part in tile]


@gluon.jit
def own_columns(work: Work, tile: gl.tuple, FIRST_PANEL: gl.constexpr) -> gl.tuple:
    """All of them where the consumers have different keys, and otherwise every second panel."""
    if work.keys == SIDE:
        panels = _panels(tile)
        own: gl.tuple = ()
        for panel in gl.static_range(FIRST_PANEL, len(panels), CONSUMERS):
            own += (panels[panel],)
    else:
        own = tile
    return own


@gluon.jit
def start_late_piece(work: Work, ticket: gl.tensor, PIECE: gl.constexpr, INDEX: gl.constexpr) -> gl.tensor:
    """One piece of the dQ of the block before `ticket`: the scores' gradient for 64 queries, times a panel of K."""
    panels = _panels(tile_of(work.k, ticket))
    d_scores = work.d_scores.index(slot_of(work.d_scores, ticket + 1)).slice(
        INDEX * SIDE if work.keys == SIDE else 0, work.keys
    )
    by_query = d_scores.slice(PIECE // len(panels) * SIDE, SIDE, dim=1).permute((1, 0))
    panel = panels[PIECE % len(panels)]
    return warpgroup_mma(by_query, panel, zeros(panel.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def store_share(
    work: Work,
    tile: KeyTile,
    target: Target,
    share: gl.tuple,
    factor: gl.tensor,
    INDEX: gl.constexpr,
    FIRST_PANEL: gl.constexpr,
) -> None:
    for part in gl.static_range(len(share)):
        store_part(
            target,
            tile.sequence.keys,
            tile.head,
            own_key(work, tile, INDEX),
            (FIRST_PANEL + part * CONSUMERS) * SIDE if work.keys == SIDE else part * share[0].shape[1],
            share[part] * (factor * tile.sequence.poison),
        )


@gluon.jit
def _panels(tile: gl.tuple) -> gl.tuple:
    panels: gl.tuple = ()
    for part in gl.static_range(len(tile)):
        for column in gl.static_range(0, gl.constexpr(tile[part].shape[1]), SIDE):
            panels += (tile[part].slice(column, min(SIDE, tile[part].shape[1]), dim=1),)
    return panels
