"""Prints stored figures: `python -m tracking.speeds RESULT_FILE [--suites REGEX] [--cases REGEX] [--all]`."""

import argparse
import ast
import itertools
import json
import math
import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tabulate import tabulate  # type: ignore[import-untyped]

from benchmarks.harness.cases import CASES
from benchmarks.harness.sets import GRIDS, Point

Figures = dict[Point, float | None]  # None is a failure

_SPEED_TITLES = {
    "track_ratio": "speed against the reference",
    "track_ratio_to_default": "speed against the default backward pass",
    "track_ratio_to_dense": "FLOP rate against a dense batch of the mean length",
}


def read(result_file: Path, benchmark: str, column: str = "result") -> dict[Point, Any]:
    """One column of one benchmark, by case and variant. A result is NaN if not measured, and None if it failed."""
    data = json.loads(result_file.read_text(encoding="utf-8"))
    if benchmark not in data["results"]:
        return {}
    # asv leaves off trailing columns that are empty.
    row = dict(zip(data["result_columns"], data["results"][benchmark], strict=False))
    cases, variants = ([ast.literal_eval(text) for text in axis] for axis in row["params"])
    points = list(itertools.product(cases, variants))
    return dict(zip(points, row.get(column) or [None] * len(points), strict=True))


def table(ratios: Figures) -> str:
    """Speeds, so that higher is better, with each variant's geometric mean and worst over the cases that it has."""
    speeds = {point: ratio and 1 / ratio for point, ratio in ratios.items()}
    return _table(speeds, ".3f", {"geometric mean": statistics.geometric_mean, "worst": min})


def tables(result_file: Path, suite: str, cases: re.Pattern[str], *, everything: bool) -> Iterator[tuple[str, str]]:
    """A title and a table for each figure that the file holds of that suite and those cases."""

    def stored(method: str) -> Figures:
        return {
            point: value
            for point, value in read(result_file, f"{suite}.{method}").items()
            if cases.search(point[0]) and (value is None or not math.isnan(value))
        }

    for method, title in _SPEED_TITLES.items():
        if ratios := stored(method):
            yield title, table(ratios)
    if seconds := stored("track_seconds"):
        per_forward_flop = GRIDS[suite].pass_.value
        # A file from newer suites may hold cases that these lack.
        rates = {
            (case, variant): time and per_forward_flop * CASES[case].flops / time
            for (case, variant), time in seconds.items()
            if case in CASES
        }
        unit, size = ("TFLOP/s", 1e12) if GRIDS[suite].device == "cuda" else ("GFLOP/s", 1e9)
        yield unit, _table(_in_units_of(size, rates), ".1f", {"best": max})
    if everything and (peaks := stored("track_peak_memory")):
        yield "peak memory in MiB", _table(_in_units_of(2**20, peaks), ".1f", {})
    if everything and (errors := stored("track_error")):
        yield "relative error", _table(errors, ".2e", {"worst": max})


def _in_units_of(size: float, figures: Figures) -> Figures:
    return {point: value and value / size for point, value in figures.items()}


def _table(figures: Figures, style: str, summaries: dict[str, Callable[[list[float]], float]]) -> str:
    def cell(value: float | None) -> str:
        return "failed" if value is None else format(value, style)

    cases = list(dict.fromkeys(case for case, _ in figures))
    columns = [["case", *cases, *summaries]]
    for variant in dict.fromkeys(variant for _, variant in figures):
        own = {case: value for (case, name), value in figures.items() if name == variant}
        numbers = [value for value in own.values() if value is not None]
        # A summary that left failures out would flatter.
        summary = [summarise(numbers) if len(numbers) == len(own) else None for summarise in summaries.values()]
        columns.append([variant, *(cell(own[case]) if case in own else "" for case in cases), *map(cell, summary)])
    return tabulate(list(zip(*columns, strict=True)), headers="firstrow", disable_numparse=True)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from None


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the stored speeds of each timed suite: higher is faster.")
    parser.add_argument("result_file", type=Path, help="results/MACHINE/COMMIT-ENVIRONMENT.json")
    for name in ("suites", "cases"):
        parser.add_argument(f"--{name}", type=_pattern, default="", metavar="REGEX", help=f"keep the {name} it matches")
    parser.add_argument("--all", action="store_true", help="also print peak memory and error")
    arguments = parser.parse_args()
    try:
        sections = [
            f"{suite}: {title}\n\n{text}"
            for suite in filter(arguments.suites.search, GRIDS)
            for title, text in tables(arguments.result_file, suite, arguments.cases, everything=arguments.all)
        ]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{arguments.result_file} is not an asv result file: {error!r}")
    if not sections:
        parser.error(f"{arguments.result_file} holds no time for those suites and cases")
    print("\n\n".join(sections))


if __name__ == "__main__":
    main()
