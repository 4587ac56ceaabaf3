"""Everything that the page shows, as the JSON that `web/model.js` reads."""

import math
from typing import Any

from benchmarks.harness.sets import SET_NAMES
from tracking import variants
from tracking.dashboard import changes, standing, suites, tracks
from tracking.dashboard.suites import Suite
from tracking.dashboard.tracks import Key, Track
from tracking.history import History
from tracking.stored import Reading, ResultFile


def shape(history: History) -> dict[str, Any]:
    known = suites.read(history.benchmarks)
    reasons: dict[str, int] = {}  # Each is written once, though a thousand commits may give it.
    machines = [_machine(history, runs, known, reasons) for runs in history.series.values()]
    tried = {point["key"].case for machine in machines for point in machine["points"]}
    names = sorted({variant for suite in known.values() for _, variant in suite.points})
    return {
        "commits": history.commits,
        "sets": SET_NAMES,
        "variants": [
            {"name": name, "colour": variants.colour(name), "peer": variants.PEERS.get(name)} for name in names
        ],
        "suites": [suites.for_page(suite, tried) for suite in known.values()],
        # The page opens on the first: the one measured furthest along, and of two such the one with a GPU.
        "machines": sorted(machines, key=lambda machine: (-machine["runs"][-1], "cuda" not in machine["devices"])),
        "reasons": list(reasons),
        "damaged": history.damaged,
        "strays": history.strays,
        "isShallow": history.is_shallow,
    }


def _machine(
    history: History, runs: list[ResultFile], known: dict[str, Suite], reasons: dict[str, int]
) -> dict[str, Any]:
    tracked = tracks.gather(runs, known)
    limits = standing.Limits(tracked, known)
    indices = {key: index for index, key in enumerate(tracked)}
    outdated = [sorted(tracks.outdated_suites(result) & known.keys()) for result in runs]
    tried = {key.suite for key in tracked}.union(*outdated)
    setup: dict[str, Any] = next((result.setups[-1] for result in reversed(runs) if result.setups), {})
    return {
        "name": runs[0].machine,
        "environment": runs[0].environment,
        "devices": sorted({device for name in tried if (device := known[name].device)}),
        "setup": sorted(
            (name, str(value)) for name, value in setup.items() if value is not None and name != "gpu_bytes"
        ),
        "runs": [history.positions[result.commit] for result in runs],
        "outdated": [(run, names) for run, names in enumerate(outdated) if names],
        "points": [_point(key, track, limits, reasons) for key, track in tracked.items()],
        "changes": [_change(change, indices[change.key]) for change in changes.ranked(tracked, known)],
    }


def _point(key: Key, track: Track, limits: standing.Limits, reasons: dict[str, int]) -> dict[str, Any]:
    measured, latest = track.measured, standing.latest_run(key, track)
    limit = None if latest is None else limits.of(key, latest)
    return {
        "key": key,
        "runs": measured,
        "figures": {name: _columns([by_run.get(run) for run in measured]) for name, by_run in track.readings.items()},
        "absences": [
            (run, status, reasons.setdefault(reason, len(reasons))) for run, (status, reason) in track.absences.items()
        ],
        "latest": latest,
        "limit": limit and limit._replace(rate=_short(limit.rate))._asdict(),
    }


def _columns(readings: list[Reading | None]) -> list[list[float | None]]:
    """The values and, if some have an interval, how far it reaches below and above each in ten-thousandths."""
    values = [None if found is None or found.value is None else _short(found.value) for found in readings]
    if not any(found and found.low is not None for found in readings):
        return [values]
    below = [found and _reach(found.value, found.low) for found in readings]
    above = [found and _reach(found.value, found.high) for found in readings]
    return [values, below, above]


def _reach(value: float | None, edge: float | None) -> float | None:
    return round(abs(edge / value - 1) * 1e4) if value and edge is not None else None


def _change(change: changes.Change, point: int) -> dict[str, Any]:
    move = change.move
    return move._replace(before=_short(move.before), after=_short(move.after), noise=_short(move.noise))._asdict() | {
        "point": point,
        "kind": change.kind,
        "isWorse": change.is_worse,
        "status": change.status,
    }


def _short(value: float) -> float:
    """Counts stay exact. Digits past the fifth of anything else are noise."""
    return int(value) if value == math.floor(value) else float(f"{value:.5g}")
