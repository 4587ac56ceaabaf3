"""Makes one result file of several for the same commit. Their order does not matter, nor does a repeat."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import reduce

from benchmarks.harness.sets import GRIDS
from tracking.results.result_file import Reading, ResultFile, Row, point_name, split_name

# The samples of one measurement. A file does not mark where one ends and the next begins.
_ROUNDS = 10


def combine(held: ResultFile | None, others: Sequence[ResultFile]) -> tuple[ResultFile, list[str]]:
    """Also returns a message for whatever had to be left out. Nothing of `held` is."""
    first = held or min(others, key=lambda source: json.dumps(source.header, sort_keys=True))
    sources, conflicts = [], []
    for source in (held, *others) if held else others:
        if source.commit == first.commit:
            sources.append(source)
        else:
            conflicts.append(f"{source.path} is of another commit than {first.path}, so it was skipped.")
    merged = ResultFile(first.path, first.header)
    for name in sorted({name for source in sources for name in source.rows}):
        rows = {source.path: source.rows[name] for source in sources if name in source.rows}
        version = _version(rows.get(held.path) if held else None, list(rows.values()))
        merged.rows[name] = _row(name, [row for row in rows.values() if row.version == version])
        conflicts += [
            f"{path} has version {row.version} of {name}, and the merged file has version {version}. "
            "Their methods differ, so its values were left where they are."
            for path, row in rows.items()
            if row.version != version and row.measured
        ]
    _add_notes(merged, sources)
    return merged, conflicts


def _version(held: Row | None, rows: Sequence[Row]) -> str:
    if held and held.measured:
        return held.version
    return max(rows, key=lambda row: (bool(row.measured), len(row.version), row.version)).version


def _row(name: str, rows: Sequence[Row]) -> Row:
    grid = GRIDS.get(split_name(name)[0])
    merged = Row(rows[0].version)
    merged.started_at = max((row.started_at for row in rows if row.started_at is not None), default=None)
    readings = defaultdict(list)
    for row in rows:
        merged.widen(row.cases, row.variants, grid.axes if grid else ((), ()))
        for point, reading in row.readings.items():
            readings[point].append(reading)
    for point, found in readings.items():
        merged.put(point, reduce(_reading, found))
    return merged


def _reading(one: Reading, other: Reading) -> Reading:
    if one.samples and other.samples and one.samples != other.samples:
        return Reading.of_samples(_samples(one.samples, other.samples), max(one.number or 1, other.number or 1))
    return max(one, other, key=_worth)


def _worth(reading: Reading) -> tuple[bool, bool, bool, float, str]:
    """A measured value beats a carried one, and that a failure. Of two without samples, such as errors, the worse."""
    has_value = reading.value is not None
    return has_value, not reading.carried_from, bool(reading.samples), reading.value or 0, str(reading)


def _samples(one: list[float], other: list[float]) -> list[float]:
    """Every measurement once. Whole measurements are compared, since a timer's ticks make single samples repeat."""
    if len(one) % _ROUNDS or len(other) % _ROUNDS:
        shorter, longer = sorted((one, other), key=lambda samples: (len(samples), samples))
        return longer if Counter(shorter) <= Counter(longer) else sorted(one + other)
    ours, theirs = (
        Counter(tuple(samples[start : start + _ROUNDS]) for start in range(0, len(samples), _ROUNDS))
        for samples in (one, other)
    )
    return [sample for measurement in sorted((ours | theirs).elements()) for sample in measurement]


def _add_notes(merged: ResultFile, sources: Sequence[ResultFile]) -> None:
    setups = {json.dumps(setup, sort_keys=True): setup for source in sources for setup in source.setups}
    merged.setups = [setups[key] for key in sorted(setups)]
    merged.package = max((source.package for source in sources if source.package), default=None)
    merged.launches = {key: launch for source in sources for key, launch in source.launches.items()}
    # The last of a point's traces stays. Only one that was measured has results.
    traces = (item for source in sources for item in source.traces.items())
    merged.traces = dict(sorted(traces, key=lambda item: (bool(item[1].results), str(item))))
    outcomes, readings = _outcomes(merged), Counter(split_name(name)[0] for name in merged.rows)
    candidates = defaultdict(list)
    for source in sources:
        theirs = _outcomes(source)
        for key, note in source.missing.items():
            values, failures = outcomes[key]["value"], outcomes[key]["failure"]
            if note["status"] == "failed":
                holds = failures or not values
            else:
                # Beside values, it must explain the one reading that is absent, such as a ratio without a reference.
                holds = not values or (theirs[key]["value"] and values < readings[key.partition("(")[0]])
            if holds:
                candidates[key].append(note)
    for key, found in candidates.items():
        merged.missing[key] = max(found, key=lambda note: (note["status"] == "failed", note["reason"]))


def _outcomes(result: ResultFile) -> defaultdict[str, Counter[str]]:
    """How many values and failures each point has, by its name in the notes."""
    outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, row in result.rows.items():
        for point, reading in row.readings.items():
            outcomes[point_name(split_name(name)[0], *point)]["failure" if reading.value is None else "value"] += 1
    return outcomes
