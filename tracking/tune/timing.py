"""Times candidates beside a row's current settings, in one process. This runs in a worker."""

import functools
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks.harness import timer
from tracking.tune.rows import Point, Row
from tracking.tune.workload import Workload, carry_out


def speeds_on(row: Row, point: Point, settings: Sequence[Any], device: str) -> list[float]:
    """Of each of the settings but the first, over that of the first: the median of the rounds' ratios."""
    workload = Workload(row, point, device)
    calls = {str(place): functools.partial(carry_out, workload.plan(each)) for place, each in enumerate(settings)}
    base, *others = timer.side_by_side(calls, device=device, clean_l2=workload.inputs.is_cached).values()
    del calls, workload
    torch.cuda.empty_cache()
    return [statistics.median(old / new for old, new in zip(base, seconds, strict=True)) for seconds in others]
