"""asv's result files, made safe to stop and to add to."""

import itertools
import math
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from asv import util
from asv.console import log
from asv.results import Results

from benchmarks.harness import sets
from tracking import files
from tracking.results import result_file
from tracking.results.result_file import MACHINE_FILE, MACHINE_VERSION, Damaged, Reading, ResultFile, Row, axes_of
from tracking.runner import shards
from tracking.runner.points import Missing, Point, Readings, first_missing
from tracking.text import terminal_text

Benchmark = dict[str, Any]  # an entry of benchmarks.json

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

    def load_data(self, result_dir: str) -> None:
        self.path = Path(result_dir, self._filename)
        if shard := shards.chosen_shard():
            try:
                self._merged = result_file.read(self.path) if self.path.exists() else self._merged
            except Damaged as error:
                log.warning(terminal_text(f"{error}. Its points count as not measured."))
            self.path = shard.directory / self._filename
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
        if self.path is not None:
            self._lock.close()

    def set_build_duration(self, value: float) -> None:
        """Nothing is built."""

    def check(self, benchmark: Benchmark) -> None:
        """Refuses to mix values that today's suites could not have made with theirs."""
        for file in (self.file, self._merged):
            if row := file.rows.get(benchmark["name"]):
                known = itertools.product(*axes_of(benchmark)) if row.version == benchmark["version"] else ()
                if row.measured.difference(known):
                    raise util.UserError(
                        f"{self._filename} holds values of {benchmark['name']} from another version, or for cases or "
                        "variants that these suites lack. Measuring would drop them: use newer suites, --machine NAME, "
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

    def record(self, point: Point, readings: Readings, setup: dict[str, Any]) -> None:
        key, news, changed = (point.case, point.variant), {}, False
        for name, reading in readings.items():
            row = self.file.rows[name]
            stored = row.readings.get(key)
            if not isinstance(reading, Missing):
                new: Reading | None = _with_reading(stored, reading)
            elif stored and stored.value is not None:
                continue
            else:
                new = Reading(None) if reading.status == "failed" else None
            news[name] = reading
            # A point that is skipped once more should leave a committed file as it is.
            if new != stored or row.started_at is None:
                row.put(key, new)
                row.started_at, changed = int(time.time() * 1000), True
        if self.path is not None and changed:
            self.file.write(self.path)
        if self.path is not None and news:
            self._note(self.path, point, first_missing(news), setup)

    def _note(self, path: Path, point: Point, missing: Missing | None, setup: dict[str, Any]) -> None:
        # Results are committed, and which card this is or where this clone lies is nobody's business.
        setup = {key: value for key, value in setup.items() if key != "gpu_uuid"}
        note = missing and {"status": missing.status, "reason": missing.reason.replace(f"{files.ROOT}/", "")}
        if setup in self.file.setups and self.file.missing.get(str(point)) == note:
            return
        self.file.setups += [setup] * (setup not in self.file.setups)
        self.file.missing.pop(str(point), None)
        self.file.missing |= {str(point): note} if note else {}
        self.file.write_notes(path)


def _with_reading(stored: Reading | None, reading: Any) -> Reading:
    if not isinstance(reading, dict):
        return Reading(reading)
    return Reading.of_samples([*((stored and stored.samples) or ()), *reading["samples"]], reading["number"])
