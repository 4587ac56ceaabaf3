"""The asv plugin. Every use of asv's internals is in this file, which is why requirements.txt pins asv."""

import ast
import contextlib
import itertools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import asv
from asv import util
from asv.commands import find, publish, run
from asv.console import log
from asv.environment import Environment, ExistingEnvironment
from asv.machine import Machine
from asv.results import Results
from asv.runner import BenchmarkResult

from benchmarks.harness import sets
from tracking import checkout, files, pool
from tracking.interpreter import SetupError, interpreter
from tracking.messages import Missing, Point, Readings, has_failed
from tracking.notes import Notes

ASV_VERSION = "0.6.6"

Benchmark = dict[str, Any]  # an entry of benchmarks.json

_stock_run = run.Run.run
_stock_publish = publish.Publish.run


def setup() -> None:
    """asv calls this before any command."""
    if asv.__version__ != ASV_VERSION:
        raise util.UserError(f"This is asv {asv.__version__}; tracking/ needs `pip install asv=={ASV_VERSION}`.")
    util.write_json = _write_json
    Machine.load = _load_machine
    ExistingEnvironment.run = _run_python
    run.Run.run = _run
    publish.Publish.run = _publish
    for command in (run, find):
        command.Results = _StoredResults
        command.run_benchmarks = _run_benchmarks


@contextlib.contextmanager
def _as_user_errors() -> Iterator[None]:
    """asv prints a UserError without a traceback."""
    try:
        yield
    except SetupError as error:
        raise util.UserError(str(error)) from None
    except KeyboardInterrupt:
        raise util.UserError("Interrupted. The same command goes on from here.") from None


class Checkout(Environment):
    """The measuring interpreter, with one commit's package first on its path."""

    tool_name = "checkout"

    @_as_user_errors()
    def __init__(self, conf: Any, python: str, requirements: dict[str, str], tagged_env_vars: dict[Any, str]) -> None:
        found = interpreter().setup
        version = found["python"].rpartition(".")[0]
        if python != version:
            raise util.UserError(f"Python {python} was asked for, and asv runs on {version}: run asv from {python}.")
        # As requirements these name the result file and the curve, so an upgrade never passes for a commit's work.
        self._requirements = {name: found[name] for name in ("torch", "triton") if name in found}
        super().__init__(conf, version, self._requirements, tagged_env_vars)

    @property
    def installed_commit_hash(self) -> None:
        return None  # Exporting again is cheaper than being sure.

    def create(self) -> None:
        """`interpreter()` has made whatever was needed."""

    @_as_user_errors()
    def install_project(self, conf: Any, repo: Any, commit_hash: str) -> None:
        checkout.export(commit_hash)

    def run(self, args: list[str], **kwargs: Any) -> Any:
        return _run_python(self, args, **kwargs)


def _package_root(env: Environment) -> Path:
    if isinstance(env, Checkout):
        return checkout.CHECKOUT
    if isinstance(env, ExistingEnvironment) and env.python == os.path.abspath(sys.executable):
        return files.ROOT
    raise util.UserError(f"Cannot measure in {env.name}. Name no environment, or --python=same for the working tree.")


def _run_python(env: Environment, args: list[str], /, **kwargs: Any) -> Any:
    """How asv starts its own scripts, such as the one that discovers the suites."""
    kwargs["env"] = interpreter().environment(_package_root(env))
    return util.check_output([interpreter().python, *args], **kwargs)


@_as_user_errors()
def _load_machine(machine_name: str | None = None, **_: Any) -> Machine:
    """Asks nothing. Every field would be a key of the curves, so the name is the only one."""
    machine = Machine()
    machine.machine = machine_name or interpreter().machine_name
    return machine


def _write_json(path: str, data: Any, api_version: int | None = None, compact: bool = False) -> None:
    if api_version is not None:
        data = {**data, "version": api_version}
    files.write_atomically(Path(path), files.to_json(data, compact=compact))


def _run(conf: Any, **options: Any) -> int | None:
    _chosen_set()  # A typo should not wait for torch to load.
    # Measured points are always left alone. asv's own test would pass over a suite that was cut short.
    return _stock_run(conf, **options | {"skip_successful": False})


def _publish(conf: Any, **options: Any) -> int | None:
    """Publishing deletes the directory first, and with it the tracked file that keeps it in a clone."""
    ignore_file = Path(conf.html_dir, ".gitignore")
    rules = ignore_file.read_text() if ignore_file.exists() else None
    try:
        return _stock_publish(conf, **options)
    finally:
        if rules is not None:
            files.write_atomically(ignore_file, rules)


class _StoredResults(Results):
    """The results of one commit: saved after every point, and only ever added to."""

    # asv loads earlier results exactly when it means to save. So a dry run leaves this None.
    _directory: str | None = None

    def load_data(self, result_dir: str) -> None:
        path = Path(result_dir, self._filename)
        if moved := files.set_aside_if_damaged(path):
            log.warning(f"{path} is damaged. It is now {moved.name}, and the commit is measured again.")
        super().load_data(result_dir)
        self._directory = result_dir
        with _as_user_errors():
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


@_as_user_errors()
def _run_benchmarks(
    benchmarks: Any,
    env: Environment,
    results: _StoredResults,
    *,
    extra_params: dict[str, Any] | None = None,
    append_samples: bool = False,
    profile: bool = False,
    **_: Any,
) -> _StoredResults:
    """Stands in for asv's loop, which starts a process for each reading of each point and saves only at the end."""
    if profile:
        raise util.UserError("--profile is not supported: it would profile the harness, and not a kernel.")
    python, package_root = interpreter(), _package_root(env)
    for benchmark in benchmarks.values():
        results.make_room(benchmark)

    wanted = _wanted(benchmarks, python.device)
    if not any(wanted.values()):
        raise util.UserError(
            f"No selected point is in the {_chosen_set()} set for {python.machine_name}. See {sets.SET_VARIABLE} "
            "in docs/measuring.md."
        )
    todo = {
        name: indices if append_samples else indices - results.measured(benchmarks[name])
        for name, indices in wanted.items()
    }
    if todo != wanted:
        log.info("Points that were measured before are kept; --append-samples measures them again.")

    failed: set[str] = set()
    points = _points(benchmarks, todo, (extra_params or {}).get("timeout"))
    with contextlib.closing(pool.measure(points, python, package_root)) as measurements:
        for point, readings in measurements:
            results.record(benchmarks, point, readings, python.setup)
            _report(benchmarks, results, point, readings)
            if has_failed(readings):
                failed.update(readings)
    for name in benchmarks:
        results.errcode[name] = int(name in failed)
        log.step()
    return results


def _chosen_set() -> str:
    try:
        return sets.chosen_set()
    except ValueError as error:
        raise util.UserError(str(error)) from None


def _labels(benchmark: Benchmark) -> list[sets.Point]:
    """The case and variant at each index. asv keeps parameters as their reprs."""
    cases, variants = ([ast.literal_eval(text) for text in axis] for axis in benchmark["params"])
    return list(itertools.product(cases, variants))


def _wanted(benchmarks: Any, device: str) -> dict[str, set[int]]:
    """For each benchmark, the indices that both `--bench` and the set of cases select."""
    wanted = {}
    for name, benchmark in benchmarks.items():
        suite, _, method = name.rpartition(".")
        if suite not in sets.GRIDS or not method.startswith("track_"):
            raise util.UserError(f"{name} is not a track_ method of a suite in benchmarks.harness.sets.GRIDS.")
        in_set, labels = sets.GRIDS[suite].points(_chosen_set(), device), _labels(benchmark)
        wanted[name] = {index for index in benchmarks.benchmark_selection[name] if labels[index] in in_set}
    return wanted


def _points(benchmarks: Any, todo: dict[str, set[int]], timeout: float | None) -> list[Point]:
    points = []
    for suite, group in itertools.groupby(sorted(todo), key=lambda name: name.rpartition(".")[0]):
        names = list(group)
        limit = float(timeout or benchmarks[names[0]]["timeout"])
        for index, (case, variant) in enumerate(_labels(benchmarks[names[0]])):
            if needed := tuple(name for name in names if index in todo[name]):
                points.append(Point(suite, index, case, variant, needed, limit))
    return points


def _report(benchmarks: Any, results: Results, point: Point, readings: Readings) -> None:
    """One line a point. asv's tables would print every point of every set."""
    parts = []
    for name, reading in readings.items():
        if not isinstance(reading, Missing):
            value, unit = (
                results.get_result_value(name, benchmarks[name]["params"])[point.index],
                benchmarks[name]["unit"],
            )
            shown = util.human_value(value, unit) if unit in ("seconds", "bytes") else f"{value:.4g}"
            parts.append(f"{name.rpartition('.track_')[2]} {shown}")
    missing = next((reading for reading in readings.values() if isinstance(reading, Missing)), None)
    if missing:
        parts.append(f"{missing.status}: {missing.reason}")
    if missing and missing.status == "failed":
        log.error(f"{point}: {', '.join(parts)}\n{missing.output}".rstrip())
    else:
        log.info(f"{point}: {', '.join(parts)}")
