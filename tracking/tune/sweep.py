"""The stages of one row's sweep, and the rule by which a candidate wins."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tracking.tune.rows import Point, Row
from tracking.tune.workers import Failure, Workers
from tracking.tune.workload import fault_of, selects_row, speeds_on

# No mean makes up for a shape that is slower than this.
LEAST_SPEED = 0.95
# Each holds its own results and workspace on the card.
_TIMED_TOGETHER = 8
_FINALISTS = 4


class Speeds(NamedTuple):
    """Over those of the current settings, on each shape. Higher is faster."""

    ratios: tuple[float, ...]
    noise: float  # how far from 1 the mean of the current settings came out, timed against themselves

    @property
    def mean(self) -> float:
        return statistics.geometric_mean(self.ratios)

    @property
    def worst(self) -> float:
        return min(self.ratios)

    def wins(self, margin: float) -> bool:
        return self.mean > 1 + max(margin, 2 * self.noise) and self.worst >= LEAST_SPEED


@dataclass
class Findings:
    row: Row
    points: list[Point] = field(default_factory=list)  # that were timed
    speeds: dict[Any, Speeds] = field(default_factory=dict)
    dropped: dict[Any, str] = field(default_factory=dict)
    winner: Any = None
    error: str | None = None  # why the row could not be tuned


@dataclass(frozen=True)
class Sweep:
    workers: Workers
    device: str
    margin: float
    say: Callable[[str], None]

    def tune(self, row: Row, candidates: Sequence[Any], points: Sequence[Point], most_points: int | None) -> Findings:
        findings = Findings(row)
        try:
            self._tune(findings, candidates, points, most_points)
        except _RowError as error:
            findings.error = str(error)
        return findings

    def _tune(
        self, findings: Findings, candidates: Sequence[Any], points: Sequence[Point], most_points: int | None
    ) -> None:
        row, checked = findings.row, findings.row.checked_points()
        selecting = self._selecting(row, [*points, *checked])
        findings.points = [point for point in points if point in selecting][:most_points]
        if not findings.points:
            raise _RowError(f"none of these shapes selects it: {', '.join(point.shape for point in points)}")

        self.say(f"{row.name}: compiling and checking {len(candidates)} candidates on {len(findings.points)} shapes")
        own_fault, *faults = self._faults(row, [(each, findings.points) for each in (row.current, *candidates)])
        findings.dropped = {each: fault for each, fault in zip(candidates, faults, strict=True) if fault}
        if own_fault:
            raise _RowError(f"its current settings give nothing to compare with: {own_fault}")

        survivors = [each for each in candidates if each not in findings.dropped]
        self.say(f"{row.name}: timing the {len(survivors)} that passed")
        for first in range(0, len(survivors), _TIMED_TOGETHER):
            self._time(findings, survivors[first : first + _TIMED_TOGETHER])
        if all(each in findings.dropped for each in candidates):
            raise _RowError("every candidate was dropped")
        # The best of many is partly the luckiest, so it has to win twice.
        finalists = self._winning(findings, survivors)[:_FINALISTS]
        self._time(findings, finalists)

        checked = [point for point in checked if point in selecting and point not in findings.points]
        for finalist in self._winning(findings, finalists):
            self.say(f"{row.name}: checking the fastest on {len(checked)} other calls")
            fault = next(filter(None, self._faults(row, [(finalist, [point]) for point in checked])), None)
            if fault is None:
                findings.winner = finalist
                return
            findings.dropped[finalist] = fault

    def _selecting(self, row: Row, points: Sequence[Point]) -> set[Point]:
        answers = self.workers.run([partial(selects_row, row, point, self.device) for point in points])
        for point, answer in zip(points, answers, strict=True):
            if isinstance(answer, Failure):
                raise _RowError(f"planning {point.shape} {answer.reason}")
        return {point for point, answer in zip(points, answers, strict=True) if answer}

    def _faults(self, row: Row, checks: Sequence[tuple[Any, Sequence[Point]]]) -> list[str | None]:
        answers = self.workers.run([partial(fault_of, row, each, points, self.device) for each, points in checks])
        return [answer.reason if isinstance(answer, Failure) else answer for answer in answers]

    def _time(self, findings: Findings, group: Sequence[Any]) -> None:
        """One job at a time, so that it has the card alone."""
        if not group:
            return
        row, by_point = findings.row, []
        for point in findings.points:
            job = partial(speeds_on, row, point, (row.current, row.current, *group), self.device)
            if isinstance(answer := self.workers.run([job])[0], Failure):
                if len(group) == 1:
                    findings.dropped[group[0]] = f"{answer.reason} (while timed on {point.shape})"
                else:
                    for each in group:
                        self._time(findings, [each])
                return
            by_point.append(answer)
        itself, *others = zip(*by_point, strict=True)
        noise = abs(statistics.geometric_mean(itself) - 1)
        findings.speeds |= {each: Speeds(ratios, noise) for each, ratios in zip(group, others, strict=True)}

    def _winning(self, findings: Findings, among: Sequence[Any]) -> list[Any]:
        winning = (each for each in among if each not in findings.dropped and findings.speeds[each].wins(self.margin))
        return sorted(winning, key=lambda each: findings.speeds[each].mean, reverse=True)


class _RowError(Exception):
    pass
