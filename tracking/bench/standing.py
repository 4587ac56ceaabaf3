"""The speed of the default kernel, or of an outside one, against the best peer that ran on each case."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.harness.kernels import PEERS
from benchmarks.harness.sets import DEFAULT, GRIDS, PASS_NAMES
from tracking.analysis.variants import default_kernel
from tracking.bench.table import Measured, figure
from tracking.runner.points import Point, has_failed


class Standing(NamedTuple):
    point: Point
    seconds: float | None  # None if it failed or was skipped
    peer: str | None  # None if no peer ran
    speed: float | None
    failed: bool


def standings(measured: Measured, kernel: str | None = None) -> list[Standing]:
    by_case: dict[tuple[str, str], dict[str, Point]] = defaultdict(dict)
    for point in sorted(measured, key=lambda point: point.index):
        by_case[point.suite, point.case][point.variant] = point
    found = []
    for (suite, _), points in by_case.items():
        if ours := points.get(kernel) if kernel else points.get(DEFAULT) or points.get(default_kernel(suite)):
            speeds = {name: _speed(measured, ours, point) for name, point in points.items() if name in PEERS}
            speed, peer = min(((speed, name) for name, speed in speeds.items() if speed), default=(None, None))
            seconds = figure(ours, measured[ours], "seconds")
            found.append(Standing(ours, seconds, peer, speed, has_failed(measured[ours])))
    return found


def _speed(measured: Measured, ours: Point, theirs: Point) -> float | None:
    """Each was timed beside the reference, so a quotient of their ratios is free of drift. Not every case has one."""
    for name in ("ratio", "seconds"):
        own, other = (figure(point, measured[point], name) for point in (ours, theirs))
        if own and other:
            return other / own
    return None


def summary(found: Sequence[Standing], kernel: str | None = None) -> list[str]:
    """A line for each pass. It counts the cases that are left out, which would otherwise flatter."""
    lines = []
    for pass_, name in PASS_NAMES.items():
        in_pass = [each for each in found if GRIDS[each.point.suite].pass_ is pass_]
        if not (speeds := {each: each.speed for each in in_pass if each.speed}):
            continue
        worst, peers = min(speeds, key=speeds.__getitem__), sorted({str(each.peer) for each in speeds})
        failures = sum(each.failed for each in in_pass)
        lines.append(
            f"{kernel or 'The default kernel'} against the best peer ({', '.join(peers)}), {name},"
            f" on {len(speeds)} of {len(in_pass)} cases:"
            f" geometric mean {statistics.geometric_mean(speeds.values()):.3f},"
            f" worst {worst.speed:.3f} ({worst.point.case}, {worst.peer})"
            + f"; it failed on {failures}"
            * bool(failures)
        )
    return lines
