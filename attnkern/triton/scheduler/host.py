"""Divides a problem into tiles, and gives a kernel the numbers from which `device.py` finds them."""

import math
from typing import Any, Literal, NamedTuple

import triton.language as tl

from attnkern.problem import Problem
from attnkern.triton.runtime.launch import Launch
from attnkern.triton.scheduler import varlen

# Triton would compile again for a value of 1 and for multiples of 16. Inside a tuple it always does.
SCHEDULE_PARAMETERS = ("heads", "all_heads", "tiles_per_head", "pairs", "sorted_heads", "seq_q", "seq_k")
SIZE_PARAMETERS = (*SCHEDULE_PARAMETERS, "group", "left", "right")
# Tiles that each program takes from the sorted heads. More would end more evenly, but share less of the L2 cache.
_SORTED_WAVES = 2

# "pairs" is for persistent programs whose tiles are fixed in advance. The others count a program for each tile.
Order = Literal["pairs", "singles", "sections"]


class TileSchedule(NamedTuple):
    programs: int
    arguments: dict[str, Any]  # the SIZE_PARAMETERS and the metadata
    preparation: tuple[Launch, ...]  # fills the metadata, if there is one
    tiles: int  # With varlen metadata, the most that there can be

    def of_heads(self, first_head: int, heads: int) -> tuple[int, dict[str, Any]]:
        """The tiles of some of `all_heads`, and the arguments with which `tile_in_sections` finds them."""
        if heads == self.arguments["all_heads"]:
            # A constant takes no register, and some kernels have none to spare.
            return self.tiles, {"first_head": tl.constexpr(0)}
        return heads * self.arguments["tiles_per_head"], {"first_head": first_head, "all_heads": heads}


def schedule_tiles(problem: Problem, rows: int, resident: int, order: Order) -> TileSchedule:
    """Tiles of `rows` queries, for a card that runs `resident` programs at a time."""
    tiles_per_head = math.ceil(problem.seq_q / rows)
    return _schedule(problem, problem.heads, problem.group, rows, tiles_per_head, resident, order)


def schedule_gqa_tiles(problem: Problem, rows: int, warpgroup_rows: int, resident: int) -> TileSchedule:
    """Of a dense batch, in pairs. The kernel sees a group as one head, which has each member's rows by warpgroup."""
    packed_rows = math.ceil(problem.seq_q / warpgroup_rows) * warpgroup_rows * problem.group
    return _schedule(problem, problem.kv_heads, problem.group, rows, math.ceil(packed_rows / rows), resident, "pairs")


def schedule_key_tiles(
    problem: Problem, keys: int, splits: int, resident: int, order: Order, waves: float = _SORTED_WAVES
) -> TileSchedule:
    """Tiles of keys. The kernel sees each split of a KV head as a head, with a `group` of query heads of its own."""
    heads, group = problem.kv_heads * splits, problem.group // splits
    schedule = _schedule(
        problem, heads, group, keys, math.ceil(problem.seq_k / keys), resident, order, waves, of_keys=True
    )
    return schedule._replace(arguments={**schedule.arguments, "splits": splits})


def _schedule(
    problem: Problem,
    heads: int,
    group: int,
    rows: int,
    tiles_per_head: int,
    resident: int,
    order: Order,
    waves: float = _SORTED_WAVES,
    *,
    of_keys: bool = False,
) -> TileSchedule:
    all_heads = problem.batch * heads
    tiles, sorted_tiles = all_heads * tiles_per_head, math.ceil(waves * resident)
    pairs = sorted_heads = 0
    metadata, preparation = None, []
    if problem.is_packed or problem.is_cached:
        launch, metadata, tiles = varlen.plan_metadata(problem, heads, rows, sorted_tiles, of_keys=of_keys, order=order)
        preparation.append(launch)
    elif order == "sections" or (tiles_per_head > 1 and is_uneven(problem)):
        sorted_heads = min(all_heads, math.ceil(sorted_tiles / tiles_per_head))
        pairs = (all_heads - sorted_heads) * tiles_per_head // 2 if order == "pairs" else 0
    right = problem.seq_q if problem.right is None else problem.right
    numbers = (heads, all_heads, tiles_per_head, pairs, sorted_heads, problem.seq_q, problem.seq_k)
    sizes = dict(zip(SIZE_PARAMETERS, (*numbers, group, problem.left, right), strict=True))
    programs = min(tiles, resident) if order == "pairs" else tiles
    return TileSchedule(programs, {**sizes, "metadata": metadata}, tuple(preparation), tiles)


def is_uneven(problem: Problem) -> bool:
    # Most masks are causal at heart, and the order costs the others little.
    if problem.has_mask:
        return True
    fewest, most = sorted(problem.keys_seen_at_ends)
    return most > 2 * fewest


def count_blocks(problem: Problem, rows: int) -> int:
    """For each head of a buffer in which every sequence is padded to blocks of `rows` queries. See `first_block`."""
    if problem.is_packed:
        return problem.seq_q // rows + problem.sequences + 2
    return math.ceil(problem.seq_q / rows)
