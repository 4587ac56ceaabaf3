"""Turns seconds into the rate that a case is judged by. Only seconds are stored, since asv reads a rise as a loss."""

from typing import NamedTuple

from benchmarks.harness.cache_cases import CacheCase
from benchmarks.harness.cases import case_named
from benchmarks.harness.sets import GRIDS


class Work(NamedTuple):
    """What one call does, in the unit's numerator. Divided by its seconds, `amount` is the rate."""

    amount: float
    unit: str  # "TFLOP/s", "GFLOP/s" on a CPU, or "GB/s" where memory is the limit


def work(suite: str, case_name: str) -> Work | None:
    """None for a suite or case that today's harness lacks: a file may come from newer suites."""
    try:
        grid, case = GRIDS[suite], case_named(case_name)
    except (KeyError, ValueError):
        return None
    if isinstance(case, CacheCase) and case.is_limited_by_memory:
        return Work(case.bytes_moved / 1e9, "GB/s")
    flops = grid.pass_.value * case.flops
    return Work(flops / 1e12, "TFLOP/s") if grid.device == "cuda" else Work(flops / 1e9, "GFLOP/s")
