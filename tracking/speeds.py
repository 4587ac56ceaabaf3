"""Prints stored speeds relative to the reference: `python -m tracking.speeds RESULT_FILE [--cases REGEX]`."""

import argparse
import ast
import itertools
import json
import math
import re
import statistics
from pathlib import Path
from typing import Any

from tabulate import tabulate  # type: ignore[import-untyped]

from benchmarks.harness.sets import Point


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


def table(ratios: dict[Point, float | None]) -> str:
    """Speeds, so that higher is better, with each variant's geometric mean and worst over the cases that it has."""
    cases, variants = (list(dict.fromkeys(axis)) for axis in zip(*ratios, strict=True))
    columns = [["case", *cases, "geometric mean", "worst"]]
    for variant in variants:
        speeds = {case: ratio and 1 / ratio for (case, name), ratio in ratios.items() if name == variant}
        numbers = [speed for speed in speeds.values() if speed]
        # A mean that left failures out would flatter.
        summary = [statistics.geometric_mean(numbers), min(numbers)] if len(numbers) == len(speeds) else [None, None]
        cells = [_cell(speeds[case]) if case in speeds else "" for case in cases]
        columns.append([variant, *cells, *map(_cell, summary)])
    return tabulate(list(zip(*columns, strict=True)), headers="firstrow", disable_numparse=True)


def _cell(speed: float | None) -> str:
    return "failed" if speed is None else f"{speed:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Print the reference's time over each variant's: higher is faster.")
    parser.add_argument("result_file", type=Path, help="results/MACHINE/COMMIT-ENVIRONMENT.json")
    parser.add_argument("--cases", default="", metavar="REGEX", help="keep the cases that this matches")
    arguments = parser.parse_args()
    try:
        pattern = re.compile(arguments.cases)
    except re.error as error:
        parser.error(f"--cases is not a regular expression: {error}")
    try:
        stored = [read(arguments.result_file, f"forward.{suite}.track_ratio") for suite in ("Gpu", "Cpu")]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{arguments.result_file} is not an asv result file: {error!r}")
    ratios = {
        point: ratio
        for point, ratio in (stored[0] | stored[1]).items()
        if pattern.search(point[0]) and (ratio is None or not math.isnan(ratio))
    }
    if not ratios:
        parser.error(f"{arguments.result_file} holds no ratio for those cases")
    print(table(ratios))


if __name__ == "__main__":
    main()
