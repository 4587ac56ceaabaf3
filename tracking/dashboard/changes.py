"""The regressions and gains of one machine and environment, ranked."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tracking.dashboard.figures import Figure
from tracking.dashboard.suites import Suite
from tracking.dashboard.timings import Judge, Move
from tracking.dashboard.tracks import FAILED, SKIPPED, Absence, Key, Track
from tracking.variants import is_ours

KINDS = ("status", "time", "memory", "error", "compile")
# These figures have no noise, but small changes in some are of no interest. In the others any change counts.
_FLOORS = {"memory": 0.02, "error": 0.25, "instructions": 0.02}


class Change(NamedTuple):
    key: Key
    kind: str  # one of KINDS
    is_worse: bool
    move: Move
    status: str | None = None  # what the point turned into: FAILED, SKIPPED or "works"

    @property
    def size(self) -> float:
        low, high = sorted((self.move.before, self.move.after))
        return high / low if low else math.inf


def ranked(tracks: dict[Key, Track], suites: dict[str, Suite]) -> list[Change]:
    """Failures come first and then times. Within a kind, what still holds comes first, and then the largest."""
    judge, changes = Judge(tracks, suites), list[Change]()
    for key, track in tracks.items():
        if not is_ours(key.suite, key.variant):
            continue
        suite = suites[key.suite]
        changes += _of_status(key, track, suite)
        changes += (Change(key, "time", move.after > move.before, move) for move in judge.moves(key))
        for figure in suite.figures:
            if figure.kind not in ("ratio", "time"):
                changes += _of_exact_figure(key, track, figure)
    return sorted(changes, key=_rank)


def _rank(change: Change) -> tuple[bool, int, float, int]:
    return change.move.undone is not None, KINDS.index(change.kind), -change.size, -change.move.run


def _of_status(key: Key, track: Track, suite: Suite) -> Iterator[Change]:
    outcomes = [(run, _status(absence)) for run, absence in track.outcomes()]
    turns = [(since, run, old, new) for (since, old), (run, new) in itertools.pairwise(outcomes) if old != new]
    has_worked = False
    for index, (since, run, old, new) in enumerate(turns):
        has_worked |= old == "works"
        # A variant is skipped until the commit that adds it, and that is no gain.
        if (old, new) == (FAILED, SKIPPED) or (old == SKIPPED and new == "works" and not has_worked):
            continue
        is_worse = new != "works"
        undone = next((at for _, at, _, later in turns[index + 1 :] if (later == "works") == is_worse), None)
        yield Change(key, "status", is_worse, Move(suite.figures[0].name, since, run, 1, 1, 0, "real", undone), new)


def _status(absence: Absence | None) -> str:
    return absence.status if absence else "works"


def _of_exact_figure(key: Key, track: Track, figure: Figure) -> Iterator[Change]:
    floor = _FLOORS.get(figure.name, _FLOORS.get(figure.kind, 0.0))
    values = list(track.values(figure.name).items())
    for index, ((since, before), (run, after)) in enumerate(itertools.pairwise(values)):
        if not _exceeds(after, before, floor) and not _exceeds(before, after, floor):
            continue
        is_worse = after > before
        later = itertools.islice(values, index + 2, None)
        undoing = (
            at for at, now in later if not (_exceeds(now, before, floor) if is_worse else _exceeds(before, now, floor))
        )
        move = Move(figure.name, since, run, before, after, floor, "real", next(undoing, None))
        yield Change(key, figure.kind, is_worse, move)


def _exceeds(value: float, other: float, floor: float) -> bool:
    return value > other * (1 + floor)
