"""Which run speaks for a point today, and the machine's limit to hold it against."""

from typing import NamedTuple

from benchmarks.harness.suite import NOT_INSTALLED
from tracking import rates
from tracking.dashboard.figures import SECONDS
from tracking.dashboard.suites import Suite
from tracking.dashboard.tracks import FAILED, SKIPPED, Key, Track
from tracking.variants import PEERS


class Limit(NamedTuple):
    rate: float  # in the unit of the case that it bounds
    case: str
    run: int


def latest_run(key: Key, track: Track) -> int | None:
    """None if the point was skipped when last tried: its older values no longer hold.

    A peer is the same code at every commit, so its value outlasts a failure, or a host that lacks it.
    """
    outcomes = track.outcomes()
    if key.variant in PEERS and (measured := track.measured):
        later = (absence for run, absence in outcomes if absence and run > measured[-1])
        is_refused = any(absence.status == SKIPPED and NOT_INSTALLED not in absence.reason for absence in later)
        return None if is_refused else measured[-1]
    run, absence = outcomes[-1]
    return run if absence is None or absence.status == FAILED else None


class Limits:
    def __init__(self, tracks: dict[Key, Track], suites: dict[str, Suite]) -> None:
        self._rates: dict[tuple[str | None, str], dict[int, float]] = {}
        for key, track in tracks.items():
            suite = suites[key.suite]
            if suite.measures_the_machine and (work := rates.work(key.suite, key.case)):
                by_run = {run: work.amount / seconds for run, seconds in track.values(SECONDS).items()}
                self._rates[suite.device, key.case] = by_run
        self._suites = suites

    def of(self, key: Key, run: int) -> Limit | None:
        """The best rate among the cases that bound this one, each from that run or else the nearest."""
        limits = []
        for case in rates.limit_cases(key.suite, key.case):
            if by_run := self._rates.get((self._suites[key.suite].device, case)):
                nearest = run if run in by_run else min(by_run, key=lambda other: (abs(other - run), -other))
                limits.append(Limit(by_run[nearest], case, nearest))
        return max(limits, default=None)
