"""Finds where a series of noisy measurements changes its level.

asv's own detector wants many points on each side of a step, so it misses one in a short history or at its end.
"""

import heapq
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

# A third of the pairs of draws from a normal distribution lie closer than this many standard deviations.
_SMALL_GAP = 0.609
# So that a series without any noise still has weights.
_LEAST_DEVIATION = 1e-4


class Step(NamedTuple):
    """The level of `values[start:at]` gives way to that of `values[at:end]`."""

    start: int
    at: int
    end: int
    before: float
    after: float
    noise: float  # how far apart chance might have put the two levels


def gaps(values: Sequence[float]) -> list[float]:
    return [abs(after - before) for before, after in itertools.pairwise(values)]


def scatter(distances: Sequence[float]) -> float:
    """The standard deviation from run to run, from the smaller gaps between neighbours: true steps are not noise."""
    return sorted(distances)[(len(distances) - 1) // 3] / _SMALL_GAP if distances else 0.0


def find_steps(values: Sequence[float], deviations: Sequence[float]) -> list[Step]:
    """The steps that chance does not explain, given the standard deviation of each value."""
    if len(values) < 2:
        return []
    sums = _Sums(values, deviations)
    # The largest of n normal draws is about √(2 ln n), so a longer history needs more evidence.
    needed = math.sqrt(2 * math.log(len(values))) + 2
    edges = _merge(sums, range(len(values) + 1), needed)
    # Merging is greedy, and may leave a value on the wrong side of an edge: that would blame the wrong commit.
    for index in range(1, len(edges) - 1):
        start, end = edges[index - 1], edges[index + 1]
        edges[index] = max((sums.evidence(start, at, end), at) for at in range(start + 1, end))[1]
    edges = _merge(sums, edges, needed)
    return [
        Step(start, at, end, sums.mean(start, at), sums.mean(at, end), needed * sums.deviation(start, at, end))
        for start, at, end in zip(edges, edges[1:], edges[2:], strict=False)
    ]


class _Sums:
    """Means over any range, in which a noisy value counts for less."""

    def __init__(self, values: Sequence[float], deviations: Sequence[float]) -> None:
        weights = [max(deviation, _LEAST_DEVIATION) ** -2 for deviation in deviations]
        self._weights = [0.0, *itertools.accumulate(weights)]
        self._totals = [0.0, *itertools.accumulate(w * value for w, value in zip(weights, values, strict=True))]

    def mean(self, start: int, end: int) -> float:
        return (self._totals[end] - self._totals[start]) / self._weight(start, end)

    def deviation(self, start: int, at: int, end: int) -> float:
        """Of the difference between the means on the two sides of `at`."""
        return math.sqrt(1 / self._weight(start, at) + 1 / self._weight(at, end))

    def evidence(self, start: int, at: int, end: int) -> float:
        return abs(self.mean(at, end) - self.mean(start, at)) / self.deviation(start, at, end)

    def _weight(self, start: int, end: int) -> float:
        # A tiny weight can vanish in a running sum of huge ones.
        return max(self._weights[end] - self._weights[start], 1e-6)


def _merge(sums: _Sums, edges: Sequence[int], needed: float) -> list[int]:
    """Removes the edge with the least evidence, until each that is left has enough."""
    around = {at: (start, end) for start, at, end in zip(edges, edges[1:], edges[2:], strict=False)}
    heap = [(sums.evidence(start, at, end), at, start, end) for at, (start, end) in around.items()]
    heapq.heapify(heap)
    while heap and heap[0][0] < needed:
        _, at, start, end = heapq.heappop(heap)
        if around.get(at) != (start, end):
            continue
        del around[at]
        for edge in (start, end):
            if edge in around:
                left, right = (around[edge][0], end) if edge == start else (start, around[edge][1])
                around[edge] = left, right
                heapq.heappush(heap, (sums.evidence(left, edge, right), edge, left, right))
    return [edges[0], *sorted(around), edges[-1]]
