"""asv's list of benchmarks, with the user's cases and kernels on its axes, and its ordinary benchmarks."""

import math
from collections.abc import Collection, Sequence
from typing import Any, Self

from asv import runner
from asv.benchmarks import Benchmarks
from asv.console import log
from asv.environment import Environment

from benchmarks.harness import sets
from tracking import choice
from tracking.plugin.environment import interpreter_of
from tracking.results import result_file
from tracking.runner.interpreter import interpreter
from tracking.runner.points import Missing, chosen_set


class Discovered(Benchmarks):
    def __init__(self, conf: Any, benchmarks: Any, regex: Sequence[str] | None = None) -> None:
        super().__init__(conf, benchmarks, regex)
        self.patterns = regex or ()

    @classmethod
    def discover(
        cls, conf: Any, repo: Any, environments: list[Environment], commit_hash: list[str], regex: Sequence[str] = ()
    ) -> Self:
        log.flush()  # Or what is said of the cases and kernels would join asv's last line.
        own = choice.chosen_own()
        chosen = choice.points(own, chosen_set(), interpreter().device) if own != choice.ONLY_THE_SET else {}
        for env in environments:
            choice.check_kernels(interpreter_of(env), at_commits=env.can_install_project())

        def widened(entry: dict[str, Any]) -> dict[str, Any]:
            points = chosen.get(result_file.split_name(entry["name"])[0])
            return result_file.widened(entry, *zip(*points, strict=True)) if points else entry

        found = cls._disc_benchmarks(conf, repo, environments, commit_hash, check=False)
        benchmarks = cls(conf, map(widened, found), regex)
        # This is what goes to benchmarks.json, which is the same for every user.
        benchmarks._all_benchmarks = {entry["name"]: entry for entry in found}
        return benchmarks


def run_ordinary(
    benchmarks: Any, name: str, points: Collection[sets.Point], env: Environment, options: dict[str, Any]
) -> dict[sets.Point, Any]:
    """asv's own runner measures them and prints them. Returns what a worker would answer for each."""
    entry, labels = benchmarks[name], result_file.points_of(benchmarks[name])
    alone = benchmarks.filter_out(benchmarks.keys() - {name})
    if entry["params"]:
        alone.benchmark_selection[name] = [index for index, point in enumerate(labels) if point in points]
    # A process that has started CUDA cannot be forked.
    found = runner.run_benchmarks(alone, env, show_stderr=True, record_samples=True, launch_method="spawn", **options)
    columns = (get(name, entry["params"]) for get in (found.get_result_value, found.get_result_samples))
    statistics = found.get_result_stats(name, entry["params"])
    readings = dict(zip(labels, zip(*columns, statistics, strict=True), strict=True))
    return {point: _reading(entry["unit"], *readings[point]) for point in labels if point in points}


def _reading(unit: str, value: Any, samples: list[float] | None, statistics: dict[str, Any] | None) -> Any:
    if value is None:
        return Missing("failed", "it raised an exception or ran out of time")
    if isinstance(value, float) and math.isnan(value):
        return Missing("skipped", "it skipped itself")
    if type(value) not in (int, float) or math.isinf(value) or (unit == "seconds" and not value):
        return Missing("failed", f"it gave the impossible value {value!r}")
    return {"samples": samples, "number": statistics["number"]} if samples and statistics else value
