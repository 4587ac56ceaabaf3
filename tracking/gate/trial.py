"""One trial: two sides, each in processes of its own, time the same points in alternation."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tracking.runner.interpreter import Interpreter
from tracking.runner.points import Action, Missing, Point, all_missing, first_missing
from tracking.runner.pool import Pool, WorkerProcess, prepare, stopping, worker_limit

# A side's samples, paired by index with the other side's, or why it has none.
Side = list[float] | Missing


class Outcome(NamedTuple):
    base: Side
    head: Side


class Subject(NamedTuple):
    python: Interpreter
    package_root: Path


# A point, and one of its benchmarks.
Figure = tuple[Point, str]


def is_timed(point: Point) -> bool:
    return point.benchmarks == (f"{point.suite}.track_seconds",)


def run(
    points: Sequence[Point],
    subjects: Sequence[Subject],
    rounds: int,
    advance: Callable[[], None],
) -> dict[Figure, Outcome]:
    """`advance` is called three times a point: when each side is checked, and when both are timed."""
    python = subjects[0].python  # Both have one card.
    limit = max(1, worker_limit(python) // 2)
    pools = [Pool(points, subject.python, subject.package_root, limit) for subject in subjects]
    outcomes = {}
    with stopping(pools):
        checks = {}
        for pool, point, readings in prepare(pools, "check", python):
            checks[pool, point] = first_missing(readings)
            advance()
        for point in points:
            sides = [checks[pool, point] or pool.worker_of[point] for pool in pools]
            if is_timed(point):
                outcomes[point, point.benchmarks[0]] = _alternate(point, sides, rounds)
            else:
                outcomes |= _count(point, sides)
            advance()
    return outcomes


def _alternate(point: Point, sides: Sequence[WorkerProcess | Missing], rounds: int) -> Outcome:
    """A side that is missing leaves the other with no samples."""
    lost = {index: side for index, side in enumerate(sides) if isinstance(side, Missing)}
    workers = {index: side for index, side in enumerate(sides) if not isinstance(side, Missing)}

    def ask(index: int, action: Action, *arguments: int) -> list[Any]:
        readings = workers[index].call(action, point, *arguments)
        if missing := first_missing(readings):
            lost[index] = missing
        return [] if missing else list(readings.values())

    counts = [count for index in workers for count in ask(index, "hold")]
    samples: tuple[list[float], list[float]] = ([], [])
    for turn in range(rounds):
        # Whoever goes first may find the card cooler, so they take turns.
        for index in (turn % 2, 1 - turn % 2):
            if not lost:
                samples[index].extend(ask(index, "burst", min(counts)))
    for index in workers.keys() - lost.keys():
        ask(index, "release")
    return Outcome(*(lost.get(index, [] if lost else samples[index]) for index in (0, 1)))


def _count(point: Point, sides: Sequence[WorkerProcess | Missing]) -> dict[Figure, Outcome]:
    """What the compiler reports has no noise, so it is read once."""
    both = [all_missing(point, side) if isinstance(side, Missing) else side.call("measure", point) for side in sides]
    return {
        (point, name): Outcome(*(found[name] if isinstance(found[name], Missing) else [found[name]] for found in both))
        for name in point.benchmarks
    }
