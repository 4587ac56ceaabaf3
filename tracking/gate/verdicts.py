"""Judges a figure by its trials."""

import enum
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from benchmarks.harness.suite import median_interval
from tracking.analysis import accepted, rules
from tracking.gate.trial import Figure, Outcome, is_timed
from tracking.runner.points import Missing

# A time is judged to have changed only if it does so in this many trials, each with new processes.
TRIALS = 3


class Verdict(enum.Enum):
    """From the gravest down."""

    FAILS = "fails"
    LOST = "no longer runs"
    WORSE = "worse"
    UNSETTLED = "unsettled"
    ACCEPTED = "accepted"
    BETTER = "better"
    NEW = "new"
    SAME = "same"
    SKIPPED = "skipped"

    @property
    def is_regression(self) -> bool:
        return self in (Verdict.FAILS, Verdict.LOST, Verdict.WORSE, Verdict.UNSETTLED)

    @property
    def is_judged(self) -> bool:
        return self not in (Verdict.NEW, Verdict.SKIPPED)


_BY_DIRECTION = {1: Verdict.WORSE, 0: Verdict.SAME, -1: Verdict.BETTER}


@dataclass(frozen=True)
class Finding:
    figure: Figure
    verdict: Verdict
    trials: int
    base: float | None = None
    head: float | None = None
    change: float | None = None  # 0.03 is 3% more time, or more of what is counted
    interval: tuple[float, float] | None = None
    reason: str = ""


def judge(figure: Figure, trials: Sequence[Outcome], threshold: float) -> Finding:
    """WORSE and BETTER stand only once `needs_repeat` is false."""
    base, head = trials[-1]
    if isinstance(head, Missing):
        ran_before = not isinstance(base, Missing)
        verdict = Verdict.FAILS if head.status == "failed" else Verdict.LOST if ran_before else Verdict.SKIPPED
        return Finding(figure, verdict, len(trials), reason=head.reason)
    if isinstance(base, Missing):
        if len(trials) > 1:
            # A time has moved, and without the base the repeats cannot say whether that was noise.
            return Finding(figure, Verdict.UNSETTLED, len(trials), reason=f"base {base.status}: {base.reason}")
        return Finding(figure, Verdict.NEW, 1, reason=f"base {base.status}: {base.reason}")
    point, benchmark = figure
    if not is_timed(point):
        return _judge_count(figure, base[0], head[0], rules.GATE_COMPILED[benchmark.rpartition(".")[2]])
    whole = [(base, head) for base, head in trials if not isinstance(base, Missing) and not isinstance(head, Missing)]
    return _judge_times(figure, whole, threshold)


def unless_accepted(finding: Finding, entries: Sequence[accepted.Entry], machine: str) -> Finding:
    """A failure is never accepted."""
    point = finding.figure[0]
    if finding.verdict is Verdict.WORSE:
        kind, rise = "time" if is_timed(point) else "compile", math.inf if finding.change is None else finding.change
    elif finding.verdict is Verdict.LOST:
        kind, rise = "skip", 0.0
    else:
        return finding
    names = point.suite, point.case, point.variant
    entry = next((entry for entry in entries if entry.covers(names, machine, kind, rise)), None)
    return replace(finding, verdict=Verdict.ACCEPTED, reason=entry.reason) if entry else finding


def needs_repeat(finding: Finding) -> bool:
    changed = finding.verdict in (Verdict.WORSE, Verdict.BETTER)
    return changed and is_timed(finding.figure[0]) and finding.trials < TRIALS


def _judge_times(figure: Figure, trials: Sequence[tuple[list[float], list[float]]], threshold: float) -> Finding:
    ratios = [[after / before for before, after in zip(base, head, strict=True)] for base, head in trials]
    medians = [statistics.median(trial) for trial in ratios]
    pooled = [ratio for trial in ratios for ratio in trial]
    low, high = median_interval(pooled)
    # Until the last trial a wide interval is a reason to repeat, and not to pass.
    is_noise = len(trials) >= TRIALS and low <= 1 <= high
    signs = {rules.direction(1, median, threshold) for median in medians}
    verdict = _BY_DIRECTION[0 if is_noise or len(signs) > 1 else signs.pop()]
    base, head = (statistics.median(value for trial in trials for value in trial[side]) for side in (0, 1))
    return Finding(figure, verdict, len(trials), base, head, statistics.median(pooled) - 1, (low - 1, high - 1))


def _judge_count(figure: Figure, base: float, head: float, allowed: float) -> Finding:
    verdict = _BY_DIRECTION[rules.direction(base, head, allowed)]
    return Finding(figure, verdict, 1, base, head, head / base - 1 if base else None)
