"""Which commits can have caused a change, and what they changed in the launches."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tracking.analysis.regressions import LAUNCH_KINDS, Change
from tracking.analysis.series import Series
from tracking.results import fingerprint
from tracking.results.fingerprint import Difference, Launch
from tracking.results.history import History
from tracking.results.result_file import ResultFile


class Blame(NamedTuple):
    suspects: list[int]  # positions in the history's commits, oldest first. Empty if nothing changed
    differences: list[Difference]  # empty unless both ends have their launches stored


def of(change: Change, series: Series, runs: Sequence[ResultFile], history: History) -> Blame:
    """A commit is cleared if it left the package alone, or lies between two points that launched the same."""
    since, run, by_launches = change.shift.since, change.shift.run, change.kind in LAUNCH_KINDS
    if series.is_unchanged(since, run, by_launches=by_launches):
        return Blame([], [])
    suspects: list[int] = []
    for before, after in itertools.pairwise(at for at, _ in series.outcomes() if since <= at <= run):
        if not series.is_unchanged(before, after, by_launches=by_launches):
            span = range(history.positions[runs[before].commit] + 1, history.positions[runs[after].commit] + 1)
            suspects += [at for at in span if series.is_outside or _changes_package(history, at)] or span
    old, new = (_launches(series, at, history) for at in (since, run))
    return Blame(suspects, fingerprint.differences(old, new) if old and new else [])


def _changes_package(history: History, position: int) -> bool:
    before, after = (history.packages.get(commit.hash) for commit in history.commits[position - 1 : position + 1])
    return before != after


def _launches(series: Series, run: int, history: History) -> list[Launch]:
    """The file that a point was carried from holds them, and may have been deleted."""
    keys = series.traces[run].launches if run in series.traces else ()
    return [history.launches[key] for key in keys] if history.launches.keys() >= set(keys) else []
