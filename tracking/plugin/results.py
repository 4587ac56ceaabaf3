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
from tracking.results.ledger import Cell, Ledger, Row, label
from tracking.results.notes import Notes
from tracking.results.result_file import MACHINE_FILE, MACHINE_VERSION, Damaged
from tracking.runner import shards
from tracking.runner.points import Missing, Point, Readings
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


def axes(benchmark: Benchmark) -> list[list[str]]:
    """The cases and the variants."""
    return [list(map(label, axis)) for axis in benchmark["params"]]


class StoredResults(Results):
    """The results of one commit: saved after every point, and only ever added to."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        keys = ("commit_hash", "env_name", "date", "params", "python", "requirements", "env_vars")
        self.ledger = Ledger({key: getattr(self, f"_{key}") for key in keys})
        self._merged = Ledger({})  # what results/ holds, when this is a shard's file
        # asv loads earlier results exactly when it means to save. So a dry run leaves this None.
        self.path: Path | None = None

    def load_data(self, result_dir: str) -> None:
        self.path = Path(result_dir, self._filename)
        if shard := shards.chosen_shard():
            try:
                self._merged = Ledger.read(self.path) if self.path.exists() else self._merged
            except Damaged as error:
                log.warning(terminal_text(f"{error}. Its points count as not measured."))
            self.path = shard.directory / self._filename
            write_json(str(self.path.with_name(MACHINE_FILE)), {"machine": self.params["machine"]}, MACHINE_VERSION)
        self._lock = files.lock_result_file(self.path)
        try:
            self.ledger = Ledger.read(self.path) if self.path.exists() else self.ledger
        except Damaged as error:
            moved = files.set_aside(self.path)
            log.warning(terminal_text(f"{error}. It is now {moved.name}, and the commit is measured again."))
        self._notes = Notes(self.path)
        if self._notes.set_aside_as:
            log.warning(terminal_text(f"The notes of {self.path} are damaged, and are now {self._notes.set_aside_as}."))

    def save(self, result_dir: str) -> None:
        """asv is done with the commit. Each point was saved as it came."""
        if self.path is not None:
            self._lock.close()

    def set_build_duration(self, value: float) -> None:
        """Nothing is built."""

    def check(self, benchmark: Benchmark) -> None:
        """Refuses to mix values that today's suites could not have made with theirs."""
        for ledger in (self.ledger, self._merged):
            if row := ledger.rows.get(benchmark["name"]):
                known = itertools.product(*axes(benchmark)) if row.version == benchmark["version"] else ()
                if row.measured.difference(known):
                    raise util.UserError(
                        f"{self._filename} holds values of {benchmark['name']} from another version, or for cases or "
                        "variants that these suites lack. Measuring would drop them: use newer suites, --machine NAME, "
                        "or `asv rm`."
                    )

    def cells(self, benchmark: Benchmark) -> dict[sets.Point, Cell]:
        """Values and failures. For a shard, those in results/ too."""
        rows = (ledger.rows.get(benchmark["name"]) for ledger in (self._merged, self.ledger))
        cells = [item for row in rows if row and row.version == benchmark["version"] for item in row.cells.items()]
        return dict(sorted(cells, key=lambda item: item[1].value is not None))

    def make_room(self, benchmark: Benchmark, points: Collection[sets.Point]) -> None:
        name, order = benchmark["name"], axes(benchmark)
        if name not in self.ledger.rows or self.ledger.rows[name].version != benchmark["version"]:
            self.ledger.rows[name] = Row(benchmark["version"])
        self.ledger.rows[name].widen((case for case, _ in points), order[1], order)

    def record(self, point: Point, readings: Readings, setup: dict[str, Any]) -> None:
        key, news, changed = (point.case, point.variant), {}, False
        for name, reading in readings.items():
            row = self.ledger.rows[name]
            stored = row.cells.get(key)
            if not isinstance(reading, Missing):
                cell: Cell | None = _with_reading(stored, reading)
            elif stored and stored.value is not None:
                continue
            else:
                cell = Cell(None) if reading.status == "failed" else None
            news[name] = reading
            # A point that is skipped once more should leave a committed file as it is.
            if cell != stored or row.started_at is None:
                row.put(key, cell)
                row.started_at, changed = int(time.time() * 1000), True
        if self.path is not None and changed:
            self.ledger.write(self.path)
        if self.path is not None and news:
            self._notes.record(point, news, setup)


def _with_reading(stored: Cell | None, reading: Any) -> Cell:
    if not isinstance(reading, dict):
        return Cell(reading)
    return Cell.of_samples([*((stored and stored.samples) or ()), *reading["samples"]], reading["number"])
