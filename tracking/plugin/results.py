"""asv's result files, made safe to stop and to add to."""

import itertools
import math
from pathlib import Path
from typing import Any

from asv import util
from asv.console import log
from asv.results import Results
from asv.runner import BenchmarkResult

from tracking import files
from tracking.messages import Missing, Point, Readings
from tracking.notes import Notes
from tracking.plugin.errors import as_user_errors

Benchmark = dict[str, Any]  # an entry of benchmarks.json


def write_json(path: str, data: Any, api_version: int | None = None, compact: bool = False) -> None:
    if api_version is not None:
        data = {**data, "version": api_version}
    files.write_atomically(Path(path), files.to_json(data, compact=compact))


class StoredResults(Results):
    """The results of one commit: saved after every point, and only ever added to."""

    # asv loads earlier results exactly when it means to save. So a dry run leaves this None.
    _directory: str | None = None

    def load_data(self, result_dir: str) -> None:
        path = Path(result_dir, self._filename)
        if moved := files.set_aside_if_damaged(path):
            log.warning(f"{path} is damaged. It is now {moved.name}, and the commit is measured again.")
        super().load_data(result_dir)
        self._directory = result_dir
        with as_user_errors():
            self._notes = Notes(path)

    def set_build_duration(self, value: float) -> None:
        """Nothing is built, and a run that measures nothing should leave the committed file as it is."""

    def make_room(self, benchmark: Benchmark) -> None:
        """Marks points that the file has never held as not measured. asv would show them as failed."""
        name, params = benchmark["name"], benchmark["params"]
        current = self.benchmark_version.get(name) == benchmark["version"]
        held = set(itertools.product(*self.get_result_params(name))) if current else set()
        if self._measured_points(name) - set(itertools.product(*params) if current else ()):
            raise util.UserError(
                f"{self._filename} holds values of {name} from another version, or for cases or variants that these "
                "suites lack. Measuring would drop them: use newer suites, --machine NAME, or `asv rm`."
            )
        if not current or self.get_result_params(name) != params:
            new = {index for index, values in enumerate(itertools.product(*params)) if values not in held}
            self._put(benchmark, new, math.nan)

    def _measured_points(self, name: str) -> set[tuple[str, ...]]:
        if name not in self.get_all_result_keys():
            return set()
        params = self.get_result_params(name)
        values = self.get_result_value(name, params)
        return {point for point, value in zip(itertools.product(*params), values, strict=True) if not util.is_na(value)}

    def measured(self, benchmark: Benchmark) -> set[int]:
        values = self.get_result_value(benchmark["name"], benchmark["params"])
        return {index for index, value in enumerate(values) if not util.is_na(value)}

    def record(self, benchmarks: Any, point: Point, readings: Readings, setup: dict[str, Any]) -> None:
        news = {}
        for name, reading in readings.items():
            benchmark = benchmarks[name]
            stored = self.get_result_value(name, benchmark["params"])[point.index]
            if not isinstance(reading, Missing):
                self._put(benchmark, {point.index}, reading)
            elif not util.is_na(stored):
                continue
            elif (stored is None) != (reading.status == "failed"):
                self._put(benchmark, {point.index}, None if reading.status == "failed" else math.nan)
            news[name] = reading
        if self._directory is not None and news:
            self.save(self._directory)
            self._notes.record(point, news, setup)

    def _put(self, benchmark: Benchmark, indices: set[int], reading: Any) -> None:
        value, samples, number = reading, None, None
        if isinstance(reading, dict):
            value, samples, number = True, reading["samples"], reading["number"]
        size = math.prod(map(len, benchmark["params"]))

        def column(entry: Any) -> list[Any]:
            return [entry if index in indices else None for index in range(size)]

        result = BenchmarkResult(column(value), column(samples), column(number), errcode=0, stderr="", profile=None)
        self.add_result(benchmark, result, selected_idx=indices, record_samples=True, append_samples=True)
