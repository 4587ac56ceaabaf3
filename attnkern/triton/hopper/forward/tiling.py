"""How the host deals the forward pass's tiles, for `tiles.py` to find them."""

from typing import Any, NamedTuple

from attnkern.problem import Problem
from attnkern.triton.dealing import Deal, deal_joined_tiles, deal_tiles
from attnkern.triton.hopper.products import WARPGROUP_ROWS


class Tiling(NamedTuple):
    deal: Deal
    programs: int
    arguments: dict[str, Any]  # the deal's among them


def tiling_of(problem: Problem, consumers: int, resident: int) -> Tiling:
    rows = consumers * WARPGROUP_ROWS.value
    # Only the lists know what a tile costs under a mask. A producer of four warps would have to share each claim.
    has_queue = problem.has_mask and not problem.is_cached and problem.k.itemsize > 1
    # A lone consumer's tile is one strip already. A directory and block lists know only tiles of one head.
    joins_heads = consumers > 1 and not (problem.is_packed or problem.is_cached or problem.has_mask)
    if joins_heads:
        deal = deal_joined_tiles(problem, rows, WARPGROUP_ROWS.value, resident)
    else:
        deal = deal_tiles(problem, rows, resident, "sections" if has_queue else "pairs")
    # Consumers of fp8 cannot stand by, and widened keys would be widened again for each copy.
    spread = _spread(deal, consumers, resident) if joins_heads and problem.k.itemsize > 1 else None
    programs = min(deal.programs + (spread or 0) * (consumers - 1), resident)
    switches = {"spread": spread, "HAS_QUEUE": has_queue, "JOINS_HEADS": joins_heads}
    return Tiling(deal, programs, deal.arguments | switches)


def _spread(deal: Deal, consumers: int, resident: int) -> int:
    """The tiles of the last wave, if there is an idle program for each of their consumers, and otherwise 0."""
    waves, rest = divmod(deal.tiles, resident)
    # Where tiles are sorted, a program that has none in the last wave has had longer ones before.
    others_are_idle = not waves or not deal.arguments["sorted_heads"]
    return rest if others_are_idle and rest * consumers <= resident else 0
