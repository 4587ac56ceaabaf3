"""Points: how they are chosen, as `asv run` would choose them, and what a worker answers for one."""

import argparse
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from benchmarks.harness import sets
from tracking import SetupError
from tracking.files import ROOT
from tracking.results.fingerprint import Launch, Trace
from tracking.results.result_file import point_name, read_benchmarks, split_name


@dataclass(frozen=True)
class Point:
    """One case and variant of one suite. The suite's `track_` methods are readings of that one measurement."""

    suite: str  # "forward.Gpu"
    index: int  # in the product of the suite's axes
    case: str
    variant: str
    benchmarks: tuple[str, ...]  # the readings that are wanted: "forward.Gpu.track_ratio"
    timeout: float

    def __str__(self) -> str:
        return point_name(self.suite, self.case, self.variant)


@dataclass(frozen=True)
class Missing:
    status: Literal["skipped", "failed"]
    reason: str
    output: str = ""  # the traceback, and whatever else the worker printed


class Traced(NamedTuple):
    trace: Trace
    launches: dict[str, Launch]  # by id


# asv traces a point, prepares it and measures it. The gate checks it, and holds its call while it asks for bursts.
Action = Literal["trace", "trace alone", "prepare", "prepare and trace", "measure", "check", "hold", "burst", "release"]
# By benchmark: a number, its samples, or Missing. Empty after an action that went well and measures nothing.
Readings = dict[str, Any]


def all_missing(point: Point, missing: Missing) -> Readings:
    return dict.fromkeys(point.benchmarks, missing)


def first_missing(readings: Readings) -> Missing | None:
    return next((value for value in readings.values() if isinstance(value, Missing)), None)


def has_failed(readings: Readings) -> bool:
    return any(isinstance(value, Missing) and value.status == "failed" for value in readings.values())


def chosen_set() -> str:
    try:
        return sets.chosen_set()
    except ValueError as error:
        raise SetupError(str(error)) from None


def in_set(set_name: str, device: str) -> dict[str, frozenset[sets.Point]]:
    """By suite."""
    return {suite: grid.points(set_name, device) for suite, grid in sets.GRIDS.items()}


def select(set_name: str, device: str, patterns: Sequence[re.Pattern[str]] = ()) -> list[Point]:
    return select_among(in_set(set_name, device), patterns)


def select_among(chosen: Mapping[str, frozenset[sets.Point]], patterns: Sequence[re.Pattern[str]] = ()) -> list[Point]:
    """`chosen` goes by suite. With patterns, only the readings that one of them finds, as with `-b`."""
    points = []
    for suite, grid in sets.GRIDS.items():
        labels = chosen.get(suite, frozenset())
        axes = dict.fromkeys([*itertools.product(*grid.axes), *sorted(labels)])
        benchmarks = benchmarks_of(suite) if labels else {}
        for index, (case, variant) in enumerate(axes):
            names = tuple(
                name
                for name in (benchmarks if (case, variant) in labels else ())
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
    return re.escape(text) if re.fullmatch(r"[\w.]+\('[\w.=-]+', '\w+'\)", text) else text


def regex(text: str) -> re.Pattern[str]:
    """For argparse."""
    try:
        return re.compile(as_regex(text))
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def benchmarks_of(suite: str) -> dict[str, dict[str, Any]]:
    """By name. They are read from what asv discovered, since importing a suite would load torch."""
    if suite not in _discovered():
        raise SetupError(f"results/benchmarks.json lacks the suite {suite}. `asv run -b just-discover` adds it.")
    return _discovered()[suite]


@functools.cache
def _discovered() -> dict[str, dict[str, dict[str, Any]]]:
    by_suite: dict[str, dict[str, dict[str, Any]]] = {}
    for name, benchmark in read_benchmarks(ROOT / "results").items():
        by_suite.setdefault(split_name(name)[0], {})[name] = benchmark
    return by_suite
