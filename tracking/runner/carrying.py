"""Spares a commit the points that another commit has measured: those of the same package, or the same launches."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.sets import LISTED_VARIANTS
from tracking.analysis import rules
from tracking.analysis.rates import LIMIT_SUITES
from tracking.analysis.variants import is_ours
from tracking.results import result_file
from tracking.results.fingerprint import Trace
from tracking.results.result_file import Damaged, ResultFile
from tracking.runner import pool
from tracking.runner.interpreter import Interpreter
from tracking.runner.points import Missing, Point, Readings, Traced, first_missing

# What our device times and their references depend on, beside what names the machine and the environment.
_DEVICE_SETUP = ("driver", "cuda", "cudnn")
# A peer's depend on the rest of the setup too, which has its version.
_HOST_SETUP = ("cpu", "gpu_uuid", "python")


class Carried(NamedTuple):
    point: Point
    readings: Readings  # each a Reading, or Missing if it was skipped
    source: ResultFile
    traced: Traced | None  # with only the launches that the source lacks

    @property
    def origins(self) -> set[str]:
        return {reading.carried_from for reading in self.readings.values() if not isinstance(reading, Missing)}


def stored(paths: Iterable[Path]) -> list[ResultFile]:
    """The whole ones among those files. Each is read once in a run of many commits, unless it changes."""
    found = []
    for path in paths:
        with contextlib.suppress(Damaged, FileNotFoundError):
            stats = (each.stat() for each in (path, result_file.notes_path(path)))
            found.append(_read(path, *((stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats)))
    return found


@functools.cache
def _read(path: Path, *_: object) -> ResultFile:
    return result_file.read(path)


class Sources:
    """The results of other commits on this machine and environment. A failure is never carried."""

    def __init__(
        self, commit: str, files: Iterable[ResultFile], versions: Mapping[str, str], setup: Mapping[str, Any]
    ) -> None:
        # The last measured first, so that neighbouring commits pick the same one.
        self._files = sorted(files, key=lambda file: (_last_measured(file), file.commit), reverse=True)
        self._commit, self._versions, self._setup = commit, versions, setup

    def by_package(self, point: Point, package: str | None) -> Carried | None:
        return next(self._offers(point, package), None) if package and point.variant in LISTED_VARIANTS else None

    def by_trace(self, point: Point, traced: Traced) -> Carried | None:
        for offer in self._offers(point):
            if offer.origins and (theirs := offer.source.traces.get(str(point))) and _agree(theirs, traced.trace):
                launches = {key: launch for key, launch in traced.launches.items() if key not in theirs.launches}
                return offer._replace(traced=Traced(_bare(traced.trace), launches))
        return None

    def for_peer(self, point: Point, origins: set[str]) -> Carried | None:
        """If possible from one of `origins`, where it was measured beside ours."""
        return max(self._offers(point), key=lambda offer: offer.source.commit in origins, default=None)

    def has_trace(self, point: Point) -> bool:
        traces = (offer.source.traces.get(str(point)) for offer in self._offers(point))
        return any(trace and trace.results for trace in traces)

    def has_skip(self, point: Point) -> bool:
        return not all(offer.origins for offer in self._offers(point))

    def _offers(self, point: Point, package: str | None = None) -> Iterator[Carried]:
        """From each file that has a value for every reading of the point, or says why it was skipped."""
        keys = _DEVICE_SETUP if is_ours(point.suite, point.variant) else self._setup.keys() - _HOST_SETUP
        for file in (file for file in self._files if package in (None, file.package)):
            readings = {name: self._reading(file, name, point) for name in point.benchmarks}
            is_alike = any(all(setup.get(key) == self._setup.get(key) for key in keys) for setup in file.setups)
            if is_alike and None not in readings.values():
                trace = file.traces.get(str(point))
                yield Carried(point, readings, file, Traced(_bare(trace), {}) if trace else None)

    def _reading(self, file: ResultFile, name: str, point: Point) -> Any:
        if (row := file.rows.get(name)) is None or row.version != self._versions[name]:
            return None
        if reading := row.readings.get((point.case, point.variant)):
            carried = reading.carried(file.commit)
            # What was measured at this commit and then deleted must not come back.
            return None if carried.value is None or carried.carried_from == self._commit else carried
        note = file.missing.get(str(point), {})
        return Missing("skipped", note["reason"]) if note.get("status") == "skipped" else None


def carry(
    points: Sequence[Point],
    package: str | None,
    sources: Sources,
    trace: Callable[[list[Point]], Mapping[Point, Traced | Missing | None]],
) -> list[Carried]:
    """Those of the points that need no measuring. `trace` starts workers, so it is called only if that may pay."""
    found = {point: carried for point in points if (carried := sources.by_package(point, package))}
    ours = [point for point in points if point not in found and is_ours(point.suite, point.variant)]
    traces: Mapping[Point, Traced | Missing | None] = {}
    if any(map(sources.has_trace, ours)):
        traces = trace([point for point in ours if sources.has_trace(point) or sources.has_skip(point)])
    for point, traced in traces.items():
        if isinstance(traced, Traced) and (carried := sources.by_trace(point, traced)):
            found[point] = carried
    skipped = {point for point, traced in traces.items() if isinstance(traced, Missing) and traced.status == "skipped"}
    timed = [point for point in ours if point not in found and point not in skipped]
    spared = [each for each in found.values() if is_ours(each.point.suite, each.point.variant)]
    # No commit changes a peer or the machine's limits, but beside a new time they show what the card did meanwhile.
    for point in points:
        if point in found or is_ours(point.suite, point.variant):
            continue
        if point.suite in LIMIT_SUITES.values():
            beside, is_needed = spared, any(other in traces for other in timed)
        else:
            beside = [each for each in spared if _share_a_case(each.point, point)]
            is_needed = any(_share_a_case(other, point) for other in timed)
        origins = {origin for each in beside for origin in each.origins}
        if origins and not is_needed and (carried := sources.for_peer(point, origins)):
            found[point] = carried
    return list(found.values())


def trace_all(workers: pool.Pool, python: Interpreter, points: list[Point]) -> dict[Point, Traced | Missing | None]:
    """Many at once, and then one at a time those that need the whole card."""
    workers.assign(points)
    answers = {point: readings for _, point, readings in pool.prepare([workers], "trace", python)}
    return {point: _traced(answers[point]) or trace_alone(workers, point) for point in points}


def trace_alone(workers: pool.Pool, point: Point) -> Traced | Missing | None:
    return _traced(workers.worker_of[point].call("trace alone", point))


def _traced(readings: Readings) -> Traced | Missing | None:
    return readings["trace"][0] if "trace" in readings else first_missing(readings)


def _agree(measured: Trace, now: Trace) -> bool:
    """The same launches may be given the wrong tensors, or hold memory for longer. Results and peak show that."""
    return (
        measured.fingerprint == now.fingerprint
        and 0 < len(measured.results) == len(now.results)
        and all(theirs.agrees(ours) for theirs, ours in zip(measured.results, now.results, strict=True))
        and not rules.direction(measured.peak_bytes or 0, now.peak_bytes or 0, rules.EXACT_FLOORS["memory"])
    )


def _bare(trace: Trace) -> Trace:
    """Only a trace that was checked has results. So every commit is held against that one, and no drift adds up."""
    return Trace(trace.fingerprint, trace.launches)


def _share_a_case(one: Point, other: Point) -> bool:
    return (one.suite, one.case) == (other.suite, other.case)


def _last_measured(file: ResultFile) -> int:
    return max((row.started_at or 0 for row in file.rows.values()), default=0)
