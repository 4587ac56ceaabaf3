"""Among how many tiles a group of query heads is split.

A tile of keys works through its query heads in turn, so a large group makes few, long tiles, and much of the card
stands idle while the last of them end. Splitting shortens them, but each then writes a part of dK and dV to be summed.
"""

import math

from attnkern.problem import Problem
from attnkern.triton import gradients
from attnkern.triton.dealing import is_uneven

# Tiles for each multiprocessor. From here on the idle end costs less than the memory for more parts is worth.
_ENOUGH_LAPS = 8
# Measured: the idle end of uneven tiles in mean tiles, and the cost of a tile's parts in queries of one head.
_UNEVEN_END, _PARTS_COST = 0.75, 256
# The longest tile of a causal head, in mean tiles.
_LONGEST = 2


def group_splits(problem: Problem, keys: int, multiprocessors: int) -> int:
    if problem.has_mask or problem.is_packed:
        # Only the device knows how long such tiles take.
        return gradients.group_splits(problem, keys, multiprocessors)
    unsplit_laps = problem.batch * problem.kv_heads * math.ceil(problem.seq_k / keys) / multiprocessors
    queries_of_a_key = sum(problem.keys_seen_at_ends) / 2 * problem.seq_q / problem.seq_k

    def time(splits: int) -> float:
        laps = splits * unsplit_laps
        tiles_in_turn = max(_LONGEST, laps + _UNEVEN_END) if is_uneven(problem) else math.ceil(laps)
        return tiles_in_turn * (problem.group / splits * queries_of_a_key + _PARTS_COST * (splits > 1))

    divisors = [splits for splits in range(1, problem.group + 1) if problem.group % splits == 0]
    most = next((splits for splits in divisors if splits * unsplit_laps >= _ENOUGH_LAPS), problem.group)
    return min((splits for splits in divisors if splits <= most), key=time)
