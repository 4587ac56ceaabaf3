"""Turns result files, which go by commit, into a series for each point, and finds the run that stands for it today."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from benchmarks.harness.sets import GRIDS, LISTED_VARIANTS, Point
from benchmarks.harness.suite import NOT_INSTALLED
from tracking.analysis import rates
from tracking.analysis.variants import PEERS
from tracking.results import result_file
from tracking.results.fingerprint import Trace
from tracking.results.result_file import Reading, ResultFile, point_name

Kind = Literal["time", "ratio", "memory", "error", "compile"]

RATIO, SECONDS = "ratio", "seconds"
_LABELS = {SECONDS: "Time", "error": "Relative error", "instructions": "SASS instructions", "spills": "Spilled bytes"}
_ORDER: tuple[Kind, ...] = ("ratio", "time", "memory", "error", "compile")
FAILED, SKIPPED = "failed", "skipped"


class Figure(NamedTuple):
    name: str  # the method's, without "track_"
    label: str
    unit: str
    kind: Kind


def split_name(benchmark: str) -> tuple[str, str]:
    """The suite and the figure's name."""
    suite, method = result_file.split_name(benchmark)
    return suite, SECONDS if method.startswith(("time_", "timeraw_")) else method.removeprefix("track_")


def figure_of(benchmark: str, unit: str) -> Figure:
    suite, name = split_name(benchmark)
    if name.startswith(RATIO):
        return Figure(name, unit[:1].upper() + unit[1:].replace(" / ", " ÷ "), unit, "ratio")
    label = _LABELS.get(name, name.replace("_seconds", " time").replace("_", " ").capitalize())
    if unit == "seconds":
        return Figure(name, label, unit, "time")
    if suite.startswith("compiled."):
        return Figure(name, label, unit, "compile")
    return Figure(name, label, unit, "memory" if unit == "bytes" else "error")


def best_first(figure: Figure) -> tuple[int, str]:
    """A sort key. The ratio to the reference is the best judge of a commit."""
    return _ORDER.index(figure.kind), figure.name


class Reference(NamedTuple):
    peer: str | None  # None if it is no peer, or not the same one on every case
    label: str


@dataclass(frozen=True)
class Suite:
    name: str
    figures: list[Figure]
    points: list[Point]

    @property
    def device(self) -> str | None:
        return GRIDS[self.name].device if self.name in GRIDS else None

    @property
    def measures_the_machine(self) -> bool:
        return self.name in rates.LIMIT_SUITES.values()

    @property
    def reference(self) -> Reference | None:
        for figure in self.figures:
            if figure.name == RATIO:
                label = figure.unit.removeprefix("time / ").removesuffix("'s")
                return Reference(next((peer for peer, known in PEERS.items() if known == label), None), label)
        return None


def read_suites(benchmarks: dict[str, dict[str, Any]]) -> dict[str, Suite]:
    """In the harness's order, which begins with the forward pass."""
    by_suite: dict[str, list[str]] = {name: [] for name in GRIDS}
    for benchmark in sorted(benchmarks):
        by_suite.setdefault(split_name(benchmark)[0], []).append(benchmark)
    return {
        suite: Suite(
            suite,
            sorted((figure_of(name, benchmarks[name]["unit"]) for name in names), key=best_first),
            result_file.points_of(benchmarks[names[0]]),
        )
        for suite, names in by_suite.items()
        if names
    }


class Key(NamedTuple):
    suite: str
    case: str
    variant: str


class Absence(NamedTuple):
    status: str  # FAILED or SKIPPED
    reason: str  # empty if the notes give none


@dataclass
class Series:
    """One point on one machine and environment. A *run* is an index into their result files, oldest first."""

    readings: dict[str, dict[int, Reading]] = field(default_factory=dict)  # by figure and run; none is a failure
    # A run may have both: where the reference cannot run a case, only the ratio is skipped.
    absences: dict[int, Absence] = field(default_factory=dict)
    traces: dict[int, Trace] = field(default_factory=dict)  # by run
    files: Sequence[ResultFile] = field(default=(), repr=False, compare=False)  # of every run
    is_outside: bool = False  # its kernel may change while the package stays the same

    @property
    def measured(self) -> list[int]:
        return sorted({run for by_run in self.readings.values() for run in by_run})

    def values(self, figure: str) -> dict[int, float]:
        return {run: found.value for run, found in self.readings.get(figure, {}).items() if found.value is not None}

    def carried_from(self, run: int) -> str | None:
        """The commit at which the run's values were measured, if that is another."""
        found = (by_run[run].carried_from for by_run in self.readings.values() if run in by_run)
        return next(filter(None, found), None)

    def measurements(self, figure: str) -> list[list[int]]:
        """The runs that have the figure. Neighbours that share one measurement, by carrying, are in one list."""
        by_run = self.readings.get(figure, {})
        groups = itertools.groupby(by_run, key=lambda run: by_run[run].carried_from or self.files[run].commit)
        return [list(runs) for _, runs in groups]

    def is_unchanged(self, since: int, run: int, *, by_launches: bool) -> bool:
        """Whether both runs launched the same or, where that is not known or not enough, had the same package."""
        if (by_launches or self.is_outside) and since in self.traces and run in self.traces:
            return self.traces[since].fingerprint == self.traces[run].fingerprint
        package = self.files[since].package
        return not self.is_outside and package is not None and package == self.files[run].package

    def outcomes(self) -> list[tuple[int, Absence | None]]:
        """Each run that tried the point, with None if it gave values and nothing failed."""
        outcomes: dict[int, Absence | None] = dict(self.absences)
        for run in self.measured:
            if run not in self.absences or self.absences[run].status != FAILED:
                outcomes[run] = None
        return sorted(outcomes.items())


def outdated_suites(result: ResultFile) -> set[str]:
    """Those that the file holds only in another version than today's."""
    outdated, current = ({split_name(name)[0] for name in names} for names in (result.outdated, result.readings))
    return outdated - current


def gather(runs: list[ResultFile], suites: dict[str, Suite]) -> dict[Key, Series]:
    """The points that some run tried, in the suites' order. Those that today's axes lack are left out, as asv does."""
    keys = (Key(suite.name, *point) for suite in suites.values() for point in suite.points)
    by_point = {key: Series(files=runs, is_outside=key.variant not in LISTED_VARIANTS) for key in keys}
    by_note = {point_name(*key): key for key in by_point}
    for run, result in enumerate(runs):
        failed = set()
        for benchmark, readings in result.readings.items():
            suite, figure = split_name(benchmark)
            for point, reading in readings.items():
                if (key := Key(suite, *point)) not in by_point:
                    continue
                if reading.value is None:
                    failed.add(key)
                else:
                    by_point[key].readings.setdefault(figure, {})[run] = reading
        for name in result.traces.keys() & by_note.keys():
            by_point[by_note[name]].traces[run] = result.traces[name]
        outdated = outdated_suites(result)
        notes = {by_note[name]: note for name, note in result.missing.items() if name in by_note}
        for key, note in notes.items():
            # The result file says what failed. The notes are written after it, and may lag.
            if note["status"] == SKIPPED and key.suite not in outdated:
                by_point[key].absences[run] = Absence(SKIPPED, note["reason"])
        for key in failed:
            is_explained = key in notes and notes[key]["status"] == FAILED
            by_point[key].absences[run] = Absence(FAILED, notes[key]["reason"] if is_explained else "")
    return {key: series for key, series in by_point.items() if series.readings or series.absences}


class Limit(NamedTuple):
    rate: float  # in the unit of the case that it bounds
    case: str
    run: int


def latest_run(key: Key, series: Series) -> int | None:
    """None if the point was skipped when last tried: its older values no longer hold.

    A peer is the same code at every commit, so its value outlasts a failure, or a host that lacks it.
    """
    outcomes = series.outcomes()
    if key.variant in PEERS and (measured := series.measured):
        later = (absence for run, absence in outcomes if absence and run > measured[-1])
        is_refused = any(absence.status == SKIPPED and NOT_INSTALLED not in absence.reason for absence in later)
        return None if is_refused else measured[-1]
    run, absence = outcomes[-1]
    return run if absence is None or absence.status == FAILED else None


class Limits:
    def __init__(self, by_point: dict[Key, Series], suites: dict[str, Suite]) -> None:
        self._rates: dict[tuple[str | None, str], dict[int, float]] = {}
        for key, series in by_point.items():
            suite = suites[key.suite]
            if suite.measures_the_machine and (work := rates.work(key.suite, key.case)):
                by_run = {run: work.amount / seconds for run, seconds in series.values(SECONDS).items()}
                self._rates[suite.device, key.case] = by_run
        self._suites = suites

    def of(self, key: Key, run: int) -> Limit | None:
        """The best rate among the cases that bound this one, each from that run or else the nearest."""
        limits = []
        for case in rates.limit_cases(key.suite, key.case):
            if by_run := self._rates.get((self._suites[key.suite].device, case)):
                nearest = run if run in by_run else min(by_run, key=lambda other: (abs(other - run), -other))
                limits.append(Limit(by_run[nearest], case, nearest))
        return max(limits, default=None)
