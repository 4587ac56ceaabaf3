"""Reads committed results, without asv or torch."""

import ast
import functools
import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.sets import Point

_NOT_RESULTS = ("machine.json",)


class Damaged(ValueError):
    """The message names the file and what is wrong with it."""


class Reading(NamedTuple):
    value: float | None  # None is a failure
    # The 99% confidence interval of a median of samples. A figure that was read once has none.
    low: float | None = None
    high: float | None = None
    started_at: int | None = None  # of the benchmark's last point, in milliseconds since 1970


@dataclass(frozen=True)
class ResultFile:
    """One commit, measured on one machine with one set of library versions."""

    path: Path
    commit: str
    machine: str
    environment: str
    # By benchmark, as in "forward.Gpu.track_ratio". Points that were skipped or not measured are left out.
    readings: dict[str, dict[Point, Reading]]
    versions: dict[str, str]  # of each benchmark's method
    setups: list[dict[str, Any]]  # the card, driver and libraries
    # The status and reason of each skipped or failed point, by "forward.Gpu(headline-1024, fa4)".
    missing: dict[str, dict[str, str]]


def read(path: Path) -> ResultFile:
    """Raises Damaged unless the file, and its notes if it has any, are whole."""
    try:
        data = json.loads(path.read_bytes())
        # asv leaves off trailing columns that are empty.
        rows = {name: dict(zip(data["result_columns"], row, strict=False)) for name, row in data["results"].items()}
        names = (data["commit_hash"], data["params"]["machine"], data["env_name"])
        if not all(isinstance(name, str) for name in names):
            raise TypeError("its commit, machine and environment must be strings")
        readings = {name: _readings(row) for name, row in rows.items()}
        versions = {name: row["version"] for name, row in rows.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SyntaxError) as error:
        raise Damaged(f"{path} is not a whole result file: {error!r}") from None
    return ResultFile(path, *names, readings, versions, *_notes(path.with_suffix(".notes")))


def read_all(results_dir: Path) -> tuple[list[ResultFile], list[Damaged]]:
    whole, damaged = [], []
    for path in sorted(results_dir.glob("*/*.json")):
        if path.name not in _NOT_RESULTS:
            try:
                whole.append(read(path))
            except Damaged as error:
                damaged.append(error)
    return whole, damaged


def _readings(row: dict[str, Any]) -> dict[Point, Reading]:
    points = _points(*map(tuple, row["params"]))
    values, lows, highs = (
        row.get(name) or [None] * len(points) for name in ("result", "stats_ci_99_a", "stats_ci_99_b")
    )
    return {
        point: Reading(value, low, high, row.get("started_at"))
        for point, value, low, high in zip(points, values, lows, highs, strict=True)
        if value is None or not math.isnan(value)
    }


@functools.cache
def _points(cases: tuple[str, ...], variants: tuple[str, ...]) -> list[Point]:
    """asv keeps parameters as their reprs."""
    return list(itertools.product(map(ast.literal_eval, cases), map(ast.literal_eval, variants)))


def _notes(path: Path) -> tuple[list[dict[str, Any]], dict[str, dict[str, str]]]:
    if not path.exists():
        return [], {}
    try:
        notes = json.loads(path.read_bytes())
        return notes["setups"], notes["missing"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Damaged(f"{path} is not a whole file of notes: {error!r}") from None
