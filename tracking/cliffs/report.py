"""What `cliffs` prints: the calls that lose most to a peer, and those that are far from the machine's limits."""

from collections import Counter
from collections.abc import Iterator

from tracking.analysis import rates
from tracking.bench import standing
from tracking.bench.table import Measured, figure
from tracking.runner.points import Point, first_missing, has_failed
from tracking.text import duration

# A call under this share of the limit is named.
FAR = 0.5
# What a GPU takes for a call that does next to nothing: a launch or two, and a few misses of a cold cache in turn.
_LATENCY_SECONDS = {"cuda": 8e-6, "cpu": 0.0}


def lines(measured: Measured, device: str, most: int) -> Iterator[str]:
    """Each call's line ends in its shape."""
    limits = {point: readings for point, readings in measured.items() if point.suite == rates.LIMIT_SUITES[device]}
    calls = {point: readings for point, readings in measured.items() if point not in limits}
    found = standing.standings(calls)
    shares = {each: _share(each.point, each.seconds, limits, device) for each in found if each.seconds}

    def line(each: standing.Standing) -> str:
        against = f"{each.speed:.3f}x {each.peer}" if each.speed else "no peer"
        share = f"{shares[each]:.0%} of the limit" if shares[each] else ""
        return f"  {against:17} {duration(each.seconds or 0):>9} {share:>17}  {each.point.case}"

    if slowest := sorted((each for each in shares if each.speed), key=lambda each: each.speed or 0)[:most]:
        yield "Slowest against the best peer:"
        yield from map(line, slowest)
    if far := sorted((each for each, share in shares.items() if share and share < FAR), key=lambda e: shares[e] or 0):
        yield f"Under {FAR:.0%} of the limit that bandwidth or the MMA rate sets: {len(far)} of {len(shares)}"
        yield from map(line, far)
    skips: Counter[tuple[str, str]] = Counter()
    for point, readings in measured.items():
        if has_failed(readings) and (why := first_missing(readings)):
            yield f"{point.variant} failed: {why.reason}  {point.case}"
        elif figure(point, readings, "seconds") is None and (why := first_missing(readings)):
            skips[point.variant, why.reason] += 1
    yield from (f"{variant} skipped {count}: {reason}" for (variant, reason), count in skips.items())
    yield from standing.summary(found) or ["No peer ran beside the default kernel."]


def _share(point: Point, seconds: float, limits: Measured, device: str) -> float | None:
    """The least time that the call's bytes and FLOPs allow, over the time that it took."""
    work = rates.counts(point.suite, point.case)
    timed = [(rates.counts(at.suite, at.case), figure(at, readings, "seconds")) for at, readings in limits.items()]
    reached = [(counts.flops / took, counts.bytes_moved / took) for counts, took in timed if counts and took]
    flops = max((flops for flops, _ in reached), default=0)
    bandwidth = max((moved for flops, moved in reached if not flops), default=0)
    if not (work and flops and bandwidth):
        return None
    return (max(work.flops / flops, work.bytes_moved / bandwidth) + _LATENCY_SECONDS[device]) / seconds
