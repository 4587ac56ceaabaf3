"""asv's result files, made safe to stop and to add to."""

import glob
import itertools
import math
import time
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from asv import util
from asv.console import log
from asv.results import Results

from benchmarks.harness import sets
from benchmarks.harness.cases import is_case
from tracking import files, git
from tracking.results import result_file
from tracking.results.result_file import MACHINE_FILE, MACHINE_VERSION, Damaged, Reading, ResultFile, Row, axes_of
from tracking.runner import carrying, shards
from tracking.runner.points import Missing, Point, Readings, Traced, first_missing
from tracking.text import terminal_text

Benchmark = dict[str, Any]  # an entry of benchmarks.json

# The notes of a large set take long to write, and a lost trace costs only a measurement at the next commit.
_SECONDS_BETWEEN_TRACES = 10.0
_stock_get_result_value = Results.get_result_value


def write_json(path: str, data: Any, api_version: int | None = None, compact: bool = False) -> None:
    if api_version is not None:
        data = {**data, "version": api_version}
    target, text = Path(path), files.to_json(data, compact=compact)
    # Every task of an array writes benchmarks.json, and on NFS replacing a file fails those who are reading it.
    if not target.is_file() or target.read_bytes() != text.encode():
        files.write_atomically(target, text)


def get_result_value(results: Results, key: str, params: list[list[str]]) -> list[float | None]:
    """A file lists only the cases that were run. asv would take the others for failures."""
    listed = set(itertools.product(*results.get_result_params(key)))
    values = zip(itertools.product(*params), _stock_get_result_value(results, key, params), strict=True)
    return [value if point in listed else math.nan for point, value in values]


class StoredResults(Results):
    """The results of one commit: saved after every point, and only ever added to."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        keys = ("commit_hash", "env_name", "date", "params", "python", "requirements", "env_vars")
        self.file = ResultFile(Path(), {key: getattr(self, f"_{key}") for key in keys})
        self._merged = ResultFile(Path(), {})  # what results/ holds, when this is a shard's file
        # asv loads earlier results exactly when it means to save. So a dry run leaves this None.
        self.path: Path | None = None
        self._directories: list[Path] = []  # that have this machine's results
        self._notes_written_at, self._has_unsaved_traces = -math.inf, False

    def load_data(self, result_dir: str) -> None:
        self.path = Path(result_dir, self._filename)
        self._directories = [self.path.parent]
        if shard := shards.chosen_shard():
            try:
                self._merged = result_file.read(self.path) if self.path.exists() else self._merged
            except Damaged as error:
                log.warning(terminal_text(f"{error}. Its points count as not measured."))
            self.path = shard.directory / self._filename
            self._directories.append(self.path.parent)
            write_json(str(self.path.with_name(MACHINE_FILE)), {"machine": self.params["machine"]}, MACHINE_VERSION)
        self._lock = files.lock_result_file(self.path)
        try:
            self.file = result_file.read(self.path) if self.path.exists() else self.file
        except Damaged as error:
            log.warning(terminal_text(f"{error.set_aside()} The commit is measured again."))
        if not self.file.rows:
            # Notes outlive values that were removed or set aside.
            self.file.path = self.path
            self.file.read_notes()
        if self.file.damaged_notes:
            log.warning(terminal_text(self.file.damaged_notes.set_aside()))

    def save(self, result_dir: str) -> None:
        """asv is done with the commit. Each point was saved as it came."""
        if self._has_unsaved_traces:
            self._write_notes()
        if self.path is not None:
            self._lock.close()

    def set_build_duration(self, value: float) -> None:
        """Nothing is built."""

    def check(self, benchmark: Benchmark) -> None:
        """Refuses to mix values that today's suites could not have made with theirs."""
        # An ordinary benchmark's version is a hash of its code. As in asv, an edit has it measured anew.
        for file in () if result_file.is_ordinary(benchmark["name"]) else (self.file, self._merged):
            if row := file.rows.get(benchmark["name"]):
                cases = set(axes_of(benchmark)[0])
                is_current = row.version == benchmark["version"]
                if not all(is_current and (case in cases or is_case(case)) for case, _ in row.measured):
                    raise util.UserError(
                        f"{self._filename} holds values of {benchmark['name']} from another version, or for cases "
                        "that these suites lack. Measuring would drop them: use newer suites, --machine NAME, "
                        "or `asv rm`."
                    )

    def readings(self, benchmark: Benchmark) -> dict[sets.Point, Reading]:
        """Values and failures. For a shard, those in results/ too."""
        rows = (file.rows.get(benchmark["name"]) for file in (self._merged, self.file))
        found = [item for row in rows if row and row.version == benchmark["version"] for item in row.readings.items()]
        return dict(sorted(found, key=lambda item: item[1].value is not None))

    def add_points(self, benchmark: Benchmark, points: Collection[sets.Point]) -> None:
        name, order = benchmark["name"], axes_of(benchmark)
        if name not in self.file.rows or self.file.rows[name].version != benchmark["version"]:
            self.file.rows[name] = Row(benchmark["version"])
        self.file.rows[name].widen((case for case, _ in points), order[1], order)

    def others(self) -> list[ResultFile]:
        """Of this machine and environment, whether or not git still has their commits."""
        pattern = "?" * 8 + glob.escape(Path(self._filename).name[8:])
        found = carrying.stored(path for directory in self._directories for path in sorted(directory.glob(pattern)))
        packages = git.packages(file.commit for file in found)
        others = (file for file in found if file.commit != self.file.commit)
        return [replace(file, package=packages.get(file.commit, file.package)) for file in others]

    def has_tried(self, point: Point) -> bool:
        """Whether it was skipped or failed at this very commit."""
        return str(point) in self.file.missing or str(point) in self._merged.missing

    def record(self, point: Point, readings: Readings, setup: dict[str, Any], traced: Traced | None = None) -> None:
        has_new_values, has_new_notes = self._put(point, readings, setup, traced)
        if self.path is not None and has_new_values:
            self.file.write(self.path)
        # The first write also drops the marks of carried values that `asv rm` has removed.
        is_due = has_new_values and time.monotonic() > self._notes_written_at + _SECONDS_BETWEEN_TRACES
        if has_new_notes or is_due:
            self._write_notes()

    def record_carried(self, carried: Iterable[carrying.Carried], setup: dict[str, Any]) -> None:
        """At once, and the notes first: no carried value is ever stored without its mark."""
        changes = [self._put(each.point, each.readings, setup, each.traced) for each in carried]
        if self.path is not None and changes:
            self._write_notes()
            self.file.write(self.path)

    def _write_notes(self) -> None:
        if self.path is not None:
            self.file.write_notes(self.path)
        self._notes_written_at, self._has_unsaved_traces = time.monotonic(), False

    def _put(self, point: Point, readings: Readings, setup: dict[str, Any], traced: Traced | None) -> tuple[bool, bool]:
        """Returns whether the values changed, and whether anything in the notes did beside a trace."""
        key, news, changed, marks_changed = (point.case, point.variant), {}, False, False
        for name, reading in readings.items():
            row = self.file.rows[name]
            stored = row.readings.get(key)
            if not isinstance(reading, Missing):
                new: Reading | None = _with_reading(stored, reading)
            elif stored and stored.value is not None and not (stored.carried_from and reading.status == "failed"):
                continue
            else:
                new = Reading(None) if reading.status == "failed" else None
            news[name] = reading
            # A point that is skipped once more should leave a committed file as it is.
            if new != stored or row.started_at is None:
                marks_changed |= bool(stored and stored.carried_from)
                row.put(key, new)
                row.started_at, changed = int(time.time() * 1000), True
        held = self.file.traces.get(str(point))
        # A carried trace has no results, and must not take the place of one that has.
        if traced and traced.trace != held and (traced.trace.results or not (held and held.results)):
            self.file.traces[str(point)], self._has_unsaved_traces = traced.trace, True
            self.file.launches |= traced.launches
        return changed, bool(news) and (self._note(point, first_missing(news), setup) or marks_changed)

    def _note(self, point: Point, missing: Missing | None, setup: dict[str, Any]) -> bool:
        # Results are committed, and which card this is or where this clone lies is nobody's business.
        setup = {key: value for key, value in setup.items() if key != "gpu_uuid"}
        note = missing and {"status": missing.status, "reason": missing.reason.replace(f"{files.ROOT}/", "")}
        if setup in self.file.setups and self.file.missing.get(str(point)) == note:
            return False
        self.file.setups += [setup] * (setup not in self.file.setups)
        self.file.missing.pop(str(point), None)
        self.file.missing |= {str(point): note} if note else {}
        return True


def _with_reading(stored: Reading | None, reading: Any) -> Reading:
    if isinstance(reading, Reading):
        return reading
    if not isinstance(reading, dict):
        return Reading(reading)
    return Reading.of_samples([*((stored and stored.samples) or ()), *reading["samples"]], reading["number"])
