"""Turns result files, which go by commit, into the history of each point."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tracking.dashboard import figures
from tracking.dashboard.suites import Suite
from tracking.stored import Reading, ResultFile, point_name

FAILED, SKIPPED = "failed", "skipped"


class Key(NamedTuple):
    suite: str
    case: str
    variant: str


class Absence(NamedTuple):
    status: str  # FAILED or SKIPPED
    reason: str  # empty if the notes give none


@dataclass
class Track:
    """One point on one machine and environment. A *run* is an index into their result files, oldest first."""

    readings: dict[str, dict[int, Reading]] = field(default_factory=dict)  # by figure and run; none is a failure
    # A run may have both: where the reference cannot run a case, only the ratio is skipped.
    absences: dict[int, Absence] = field(default_factory=dict)

    @property
    def measured(self) -> list[int]:
        return sorted({run for by_run in self.readings.values() for run in by_run})

    def values(self, figure: str) -> dict[int, float]:
        return {run: found.value for run, found in self.readings.get(figure, {}).items() if found.value is not None}

    def outcomes(self) -> list[tuple[int, Absence | None]]:
        """Each run that tried the point, with None if it gave values and nothing failed."""
        outcomes: dict[int, Absence | None] = dict(self.absences)
        for run in self.measured:
            if run not in self.absences or self.absences[run].status != FAILED:
                outcomes[run] = None
        return sorted(outcomes.items())


def outdated_suites(result: ResultFile) -> set[str]:
    """Those that the file holds only in another version than today's."""
    outdated, current = ({figures.split(name)[0] for name in names} for names in (result.outdated, result.readings))
    return outdated - current


def gather(runs: list[ResultFile], suites: dict[str, Suite]) -> dict[Key, Track]:
    """The points that some run tried, in the suites' order. Those that today's axes lack are left out, as asv does."""
    tracks = {Key(suite.name, *point): Track() for suite in suites.values() for point in suite.points}
    by_note = {point_name(*key): key for key in tracks}
    for run, result in enumerate(runs):
        failed = set()
        for benchmark, readings in result.readings.items():
            suite, figure = figures.split(benchmark)
            for point, reading in readings.items():
                if (key := Key(suite, *point)) not in tracks:
                    continue
                if reading.value is None:
                    failed.add(key)
                else:
                    tracks[key].readings.setdefault(figure, {})[run] = reading
        outdated = outdated_suites(result)
        notes = {by_note[name]: note for name, note in result.missing.items() if name in by_note}
        for key, note in notes.items():
            # The result file says what failed. The notes are written after it, and may lag.
            if note["status"] == SKIPPED and key.suite not in outdated:
                tracks[key].absences[run] = Absence(SKIPPED, note["reason"])
        for key in failed:
            is_explained = key in notes and notes[key]["status"] == FAILED
            tracks[key].absences[run] = Absence(FAILED, notes[key]["reason"] if is_explained else "")
    return {key: track for key, track in tracks.items() if track.readings or track.absences}
