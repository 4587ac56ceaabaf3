"""The regressions and gains of one machine and environment: which steps count, and how they rank."""

import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Literal, NamedTuple

from tracking.analysis import rules, steps
from tracking.analysis.series import FAILED, SKIPPED, Absence, Figure, Key, Series, Suite
from tracking.analysis.steps import Step
from tracking.analysis.variants import PEERS, is_ours
from tracking.results.result_file import Reading

Verdict = Literal["real", "gradual", "noise", "reference", "host"]

# With fewer gaps between runs than these, true steps could pass for scatter: in one curve, and in all together.
# A kernel for the GPU may well be tuned in five commits in a row.
_GAPS_FOR_OWN_SCATTER, _GAPS_FOR_COMMON_SCATTER = {"cuda": 8, "cpu": 5}, 3
# The 99% interval of a median of ten samples reaches about this many of its standard deviations to each side.
_INTERVAL_DEVIATIONS = 3
# One stray sample widens an interval, and a few unlucky gaps a curve's scatter. Neither may hide a doubling.
_MOST_DEVIATION = 0.11
# Runs to each side of a step that are looked at to see whether the reference made it.
_NEARBY = 5
KINDS = ("status", "time", "memory", "error", "compile")
# The launches settle these. The host's code has a part in the others.
LAUNCH_KINDS = ("time", "compile")


class Shift(NamedTuple):
    figure: str
    since: int  # the last run at the old level
    run: int  # the first at the new
    before: float
    after: float
    noise: float  # a relative change must pass this to count
    verdict: Verdict
    undone: int | None  # the run that took it back


class _Curve(NamedTuple):
    figure: Figure
    # A carried value is no new sample, so each entry is a measurement: the first and last run that hold it.
    runs: list[int]
    last_runs: list[int]
    logs: list[float]


class Judge:
    def __init__(self, by_point: dict[Key, Series], suites: dict[str, Suite]) -> None:
        self._by_point, self._suites = by_point, suites
        # The reference's ratio to itself is steadier than any other, and says nothing of what the reference did.
        curves = {
            key: _curve(series, suites[key.suite]) for key, series in by_point.items() if not self._is_reference(key)
        }
        self._curves = {key: curve for key, curve in curves.items() if curve}
        self._seconds = {key: by_point[key].values(_time_figure(suites[key.suite])) for key in self._curves}
        self._host_drifts: dict[tuple[int, int], float] = {}
        gaps: dict[str, list[float]] = {"ratio": [], "time": []}
        for key, curve in self._curves.items():
            if len(curve.runs) > _GAPS_FOR_COMMON_SCATTER or key.variant in PEERS:
                gaps[curve.figure.kind] += steps.gaps(curve.logs)
        self._common_scatter = {kind: steps.scatter(found) for kind, found in gaps.items()}

    def shifts(self, key: Key) -> Iterator[Shift]:
        if (curve := self._curves.get(key)) is None:
            return
        floor = math.log1p(rules.STEP_FLOORS[self._device(key), curve.figure.kind])
        found = steps.find_steps(curve.logs, self._deviations(key, curve))
        for first, last, verdict in _classify(found, floor):
            size = last.after - first.before
            noise = max(floor * (2 if verdict == "gradual" else 1), last.noise)
            since, run = curve.last_runs[first.at - 1], curve.runs[last.at]
            if self._by_point[key].is_unchanged(since, run, by_launches=True):
                verdict = "noise"
            if verdict != "noise" and self._reference_moved(key, curve, first, last, floor):
                verdict = "reference"
            if verdict != "noise" and self._host_moved(key, curve, first, last):
                verdict = "host"
            later = (step for step in found if step.at > last.at)
            undoing = (step.at for step in later if math.copysign(1, size) * (step.after - first.before) < floor)
            undone = None if verdict == "noise" else next(undoing, None)
            yield Shift(
                curve.figure.name,
                since,
                run,
                math.exp(first.before),
                math.exp(last.after),
                math.expm1(noise),
                verdict,
                None if undone is None else curve.runs[undone],
            )

    def _device(self, key: Key) -> str:
        return self._suites[key.suite].device or "cpu"

    def _is_reference(self, key: Key) -> bool:
        reference = self._suites[key.suite].reference
        if reference is None or key.variant not in PEERS:
            return False
        # Where the suite does not name it, it is one of these.
        return key.variant == reference.peer if reference.peer else key.variant in ("cudnn", "fa2")

    def _deviations(self, key: Key, curve: _Curve) -> list[float]:
        has_enough = len(curve.runs) > _GAPS_FOR_OWN_SCATTER[self._device(key)]
        own = steps.scatter(steps.gaps(curve.logs)) if has_enough else 0.0
        common, readings = self._common_scatter[curve.figure.kind], self._by_point[key].readings[curve.figure.name]
        return [max(common, min(max(own, _deviation(readings[run])), _MOST_DEVIATION)) for run in curve.runs]

    def _reference_moved(self, key: Key, curve: _Curve, first: Step, last: Step, floor: float) -> bool:
        """A ratio also steps when what it is divided by does."""
        if curve.figure.kind != "ratio":
            return False
        size = last.after - first.before
        before, after = _around(curve, first, last)
        # No commit changes a peer. So if its ratio took the same step, the reference moved; and if not, we did.
        peers = (self._by_point.get(key._replace(variant=peer)) for peer in PEERS if self._is_control(key, peer))
        shifts = [_shift(peer.values(curve.figure.name), before, after) for peer in peers if peer]
        if shares := [shift / size for shift in shifts if shift is not None]:
            return all(2 / 3 < share < 3 / 2 for share in shares)
        # Otherwise it did if our own time stood still, and so did the host. Times are too unsteady for a small step.
        seconds = self._seconds[key]
        if abs(size) < 2 * floor or not all(run in seconds for run in (*before, *after)):
            return False
        logs = [math.log(seconds[run]) for run in (*before, *after)]
        return max(logs) - min(logs) < abs(size) / 3 and abs(self._host_drift(before[-1], after[0])) < abs(size) / 3

    def _host_moved(self, key: Key, curve: _Curve, first: Step, last: Step) -> bool:
        """The cost of a call on the host depends on the processor and its load, even as a ratio to SDPA's."""
        if curve.figure.kind != "ratio" or f"track_{_time_figure(self._suites[key.suite])}" != rules.HOST_TIME:
            return False
        time = _shift(self._seconds[key], *_around(curve, first, last))
        return time is not None and rules.is_host_drift(math.exp(time), math.exp(last.after - first.before))

    def _host_drift(self, since: int, run: int) -> float:
        """How the typical point's time moved between two runs that share a point."""
        if (since, run) not in self._host_drifts:
            both = (seconds for seconds in self._seconds.values() if since in seconds and run in seconds)
            self._host_drifts[since, run] = statistics.median(math.log(each[run] / each[since]) for each in both)
        return self._host_drifts[since, run]

    def _is_control(self, key: Key, peer: str) -> bool:
        return key._replace(variant=peer) in self._curves


def _curve(series: Series, suite: Suite) -> _Curve | None:
    """The best figure of time that was read twice."""
    for figure in suite.figures:
        if figure.kind in ("ratio", "time") and len(groups := series.measurements(figure.name)) > 1:
            values, by_run = series.values(figure.name), series.readings[figure.name]
            # Samples may have been added to the measured one since it was carried.
            logs = [math.log(values[max(runs, key=lambda run: by_run[run].repeat or 0)]) for runs in groups]
            return _Curve(figure, [runs[0] for runs in groups], [runs[-1] for runs in groups], logs)
    return None


def _time_figure(suite: Suite) -> str:
    return next((figure.name for figure in suite.figures if figure.kind == "time"), "")


def _deviation(reading: Reading) -> float:
    low, high = reading.interval or (1, 1)
    return math.log(high / low) / 2 / _INTERVAL_DEVIATIONS


def _classify(found: list[Step], floor: float) -> Iterator[tuple[Step, Step, Verdict]]:
    """Each change with its first and last step. Steps under the floor count together once they add up to twice it."""
    small: list[Step] = []
    for step in found:
        if abs(step.after - step.before) >= floor:
            yield from ((each, each, "noise") for each in small)
            yield step, step, "real"
            small = []
            continue
        small.append(step)
        starts = [index for index, start in enumerate(small) if abs(step.after - start.before) >= 2 * floor]
        if starts:
            yield from ((each, each, "noise") for each in small[: starts[-1]])
            yield small[starts[-1]], step, "gradual"
            small = []
    yield from ((each, each, "noise") for each in small)


def _around(curve: _Curve, first: Step, last: Step) -> tuple[list[int], list[int]]:
    """The nearest runs at the old level, and at the new."""
    before = curve.runs[max(first.start, first.at - _NEARBY) : first.at]
    return before, curve.runs[last.at : min(last.end, last.at + _NEARBY)]


def _shift(values: dict[int, float], before: list[int], after: list[int]) -> float | None:
    old, new = ([math.log(values[run]) for run in runs if run in values] for runs in (before, after))
    return statistics.median(new) - statistics.median(old) if old and new else None


class Change(NamedTuple):
    key: Key
    kind: str  # one of KINDS
    is_worse: bool
    shift: Shift
    status: str | None = None  # what the point turned into: FAILED, SKIPPED or "works"

    @property
    def size(self) -> float:
        low, high = sorted((self.shift.before, self.shift.after))
        return high / low if low else math.inf


def ranked(by_point: dict[Key, Series], suites: dict[str, Suite]) -> list[Change]:
    """Failures come first and then times. Within a kind, what still holds comes first, and then the largest."""
    judge, changes = Judge(by_point, suites), list[Change]()
    for key, series in by_point.items():
        if not is_ours(key.suite, key.variant):
            continue
        suite = suites[key.suite]
        changes += _of_status(key, series, suite)
        changes += (Change(key, "time", shift.after > shift.before, shift) for shift in judge.shifts(key))
        for figure in suite.figures:
            if figure.kind not in ("ratio", "time"):
                changes += _of_exact_figure(key, series, figure)
    return sorted(changes, key=_rank)


def _rank(change: Change) -> tuple[bool, int, float, int]:
    return change.shift.undone is not None, KINDS.index(change.kind), -change.size, -change.shift.run


def _of_status(key: Key, series: Series, suite: Suite) -> Iterator[Change]:
    outcomes = [(run, _status(absence)) for run, absence in series.outcomes()]
    turns = [(since, run, old, new) for (since, old), (run, new) in itertools.pairwise(outcomes) if old != new]
    has_worked = False
    for index, (since, run, old, new) in enumerate(turns):
        has_worked |= old == "works"
        # A variant is skipped until the commit that adds it, and that is no gain.
        if (old, new) == (FAILED, SKIPPED) or (old == SKIPPED and new == "works" and not has_worked):
            continue
        is_worse = new != "works"
        undone = next((at for _, at, _, later in turns[index + 1 :] if (later == "works") == is_worse), None)
        yield Change(key, "status", is_worse, Shift(suite.figures[0].name, since, run, 1, 1, 0, "real", undone), new)


def _status(absence: Absence | None) -> str:
    return absence.status if absence else "works"


def _of_exact_figure(key: Key, series: Series, figure: Figure) -> Iterator[Change]:
    floor = rules.EXACT_FLOORS.get(figure.name, rules.EXACT_FLOORS.get(figure.kind, 0.0))
    values = list(series.values(figure.name).items())
    for index, ((since, before), (run, after)) in enumerate(itertools.pairwise(values)):
        if sign := rules.direction(before, after, floor):
            later = itertools.islice(values, index + 2, None)
            undone = next((at for at, now in later if rules.direction(before, now, floor) != sign), None)
            is_noise = series.is_unchanged(since, run, by_launches=figure.kind in LAUNCH_KINDS)
            shift = Shift(figure.name, since, run, before, after, floor, "noise" if is_noise else "real", undone)
            yield Change(key, figure.kind, sign > 0, shift)
