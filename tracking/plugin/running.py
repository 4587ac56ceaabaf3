"""`asv run`: which points are measured, and what is printed of them."""

import ast
import contextlib
import itertools
from typing import Any

from asv import util
from asv.commands.run import Run
from asv.console import log
from asv.environment import Environment
from asv.results import Results

from benchmarks.harness import sets
from tracking import pool
from tracking.interpreter import interpreter
from tracking.messages import Missing, Point, Readings, has_failed
from tracking.plugin.environment import package_root
from tracking.plugin.errors import as_user_errors
from tracking.plugin.results import Benchmark, StoredResults

_stock_run = Run.run


def run(conf: Any, **options: Any) -> int | None:
    _chosen_set()  # A typo should not wait for torch to load.
    # Measured points are always left alone. asv's own test would pass over a suite that was cut short.
    return _stock_run(conf, **options | {"skip_successful": False})


@as_user_errors()
def run_benchmarks(
    benchmarks: Any,
    env: Environment,
    results: StoredResults,
    *,
    extra_params: dict[str, Any] | None = None,
    append_samples: bool = False,
    profile: bool = False,
    **_: Any,
) -> StoredResults:
    """Stands in for asv's loop, which starts a process for each reading of each point and saves only at the end."""
    if profile:
        raise util.UserError("--profile is not supported: it would profile the harness, and not a kernel.")
    python, root = interpreter(), package_root(env)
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
    with contextlib.closing(pool.measure(points, python, root)) as measurements:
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
