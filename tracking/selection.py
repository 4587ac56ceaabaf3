"""Chooses points as `asv run` would, for commands that run without it."""

import argparse
import functools
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from benchmarks.harness import sets
from tracking.files import ROOT
from tracking.interpreter import SetupError
from tracking.messages import Point

_DISCOVERED = ROOT / "results" / "benchmarks.json"


def chosen_set() -> str:
    try:
        return sets.chosen_set()
    except ValueError as error:
        raise SetupError(str(error)) from None


def select(set_name: str, device: str, patterns: Sequence[re.Pattern[str]] = ()) -> list[Point]:
    """The set's points on that device. With patterns, only the readings that one of them finds, as with `-b`."""
    points = []
    for suite, grid in sets.GRIDS.items():
        in_set = grid.points(set_name, device)
        axes = ((case, variant) for case in grid.cases for variant in grid.variants)
        benchmarks = benchmarks_of(suite) if in_set else {}
        for index, (case, variant) in enumerate(axes):
            names = tuple(
                name
                for name in (benchmarks if (case, variant) in in_set else ())
                if not patterns or any(pattern.search(f"{name}({case!r}, {variant!r})") for pattern in patterns)
            )
            if names:
                points.append(Point(suite, index, case, variant, names, float(benchmarks[names[0]]["timeout"])))
    return points


def unmatched(patterns: Iterable[re.Pattern[str]], points: Collection[Point]) -> list[str]:
    """The patterns that find no reading of these points."""
    names = [f"{name}{point.case, point.variant!r}" for point in points for name in benchmarks_of(point.suite)]
    return [f"-b {pattern.pattern!r}" for pattern in patterns if not any(map(pattern.search, names))]


def as_regex(text: str) -> str:
    """A reading's whole name, as asv prints it, stands for itself. As a regular expression it would match nothing."""
    return re.escape(text) if re.fullmatch(r"[\w.]+\('[\w.-]+', '\w+'\)", text) else text


def pattern(text: str) -> re.Pattern[str]:
    """For argparse."""
    try:
        return re.compile(as_regex(text))
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


@functools.cache
def benchmarks_of(suite: str) -> dict[str, dict[str, Any]]:
    """By name. They are read from what asv discovered, since importing a suite would load torch."""
    by_suite: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    try:
        for name, benchmark in json.loads(_DISCOVERED.read_bytes()).items():
            by_suite[name.rpartition(".")[0]][name] = benchmark
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {_DISCOVERED} ({error}). `asv run -b just-discover` writes it.") from None
    if suite not in by_suite:
        raise SetupError(f"{_DISCOVERED} lacks the suite {suite}. `asv run -b just-discover` adds it.")
    return by_suite[suite]
