"""`html/dashboard.html`: the files of `web/`, Plotly and the data that `web/model.js` reads, in one page."""

import base64
import hashlib
import json
import math
import re
import string
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.cases import AnyCase, case_named
from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.cases.dtypes import DTYPES
from benchmarks.harness.sets import GRIDS, LISTED_VARIANTS, SET_NAMES
from tracking import files
from tracking.analysis import accepted, blame, rates, regressions, rules, series, variants
from tracking.analysis.series import Key, Series, Suite
from tracking.publish import diffs
from tracking.results.history import Commit, History
from tracking.results.result_file import Reading, ResultFile

_WEB = Path(__file__).with_name("web")
# They share one scope, in this order.
_SCRIPTS = (
    *("dom", "format", "model", "address", "controls", "table", "chart", "parts", "blame"),
    *("changes", "compare", "standing", "curves", "lengths", "flex", "missing", "overview", "main"),
)
# That of a suite whose cases differ in their reference.
_UNNAMED = series.Reference(None, "the reference")


class Extras(NamedTuple):
    """What the page shows beyond one branch's results."""

    branches: Sequence[History] = ()
    entries: Mapping[str, Sequence[accepted.Entry]] = {}  # of accepted regressions, by branch
    commit_url: str = ""  # what a hash is added to. Without it, links go to the pages of `diffs`


def write(history: History, html_dir: Path, extras: Extras | None = None) -> dict[str, Any]:
    """Returns the page's data."""
    data = page_data(history, extras)
    files.write_atomically(html_dir / "dashboard.html", render(data))
    return data


def suspects(data: dict[str, Any]) -> list[Commit]:
    """The commits whose diffs the page links to."""
    return sorted({data["commits"][index] for change in _changes(data) for index in change["suspects"]})


def outside_suspects(data: dict[str, Any]) -> set[Commit]:
    """Those of them that a step of an outside kernel may be due to."""
    return {
        data["commits"][index]
        for machine in data["machines"]
        for change in machine["changes"]
        if machine["points"][change["point"]]["key"].variant not in LISTED_VARIANTS
        for index in change["suspects"]
    }


def used_entries(data: dict[str, Any]) -> set[int]:
    """The numbers of those in the file of accepted regressions that accept one."""
    return {number for change in _changes(data) for number in change["entries"]}


def _changes(data: dict[str, Any]) -> Iterator[dict[str, Any]]:
    return (change for machine in data["machines"] for change in machine["changes"])


def render(data: dict[str, Any]) -> str:
    # `asv run` imports this module too, and has no need of Plotly.
    from plotly.offline import get_plotlyjs

    plotly = _inside_script(get_plotlyjs())
    script = _inside_script('(() => {\n"use strict";\n' + "\n".join(_read(f"{name}.js") for name in _SCRIPTS) + "})();")
    return string.Template(_read("page.html")).substitute(
        script_hashes=" ".join(map(_hash, (plotly, script))),
        style=_read("page.css"),
        data=_json(data),
        plotly=plotly,
        script=script,
    )


def _read(name: str) -> str:
    return (_WEB / name).read_text(encoding="utf-8")


def _json(value: Any) -> str:
    """Without a `<`, no text can end the script element or open a comment in it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")


def _inside_script(code: str) -> str:
    """In code, these can stand only in a string, a pattern or a comment, where the escape means the same."""
    return re.sub(r"<(?=/?script|!--)", r"\\x3c", code.replace("\r\n", "\n"), flags=re.IGNORECASE)


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


class _Line(NamedTuple):
    history: History
    start: int  # of its commits among the page's
    entries: Sequence[accepted.Entry]


def page_data(history: History, extras: Extras | None = None) -> dict[str, Any]:
    extras, known = extras or Extras(), series.read_suites(history.benchmarks)
    reasons: dict[str, int] = {}  # Each is written once, though a thousand commits may give it.
    commits: list[Commit] = []
    machines: list[dict[str, Any]] = []
    for branch in (history, *extras.branches):
        line = _Line(branch, len(commits), extras.entries.get(branch.branch, ()))
        found = [_machine(line, runs, known, reasons) for runs in branch.series.values()]
        # The page opens on the first: the one measured furthest along, and of two such the one with a GPU.
        machines += sorted(found, key=lambda machine: (-machine["runs"][-1], "cuda" not in machine["devices"]))
        commits += branch.commits
    tried = {point["key"].case for machine in machines for point in machine["points"]}
    names = sorted({variant for suite in known.values() for _, variant in suite.points})
    return {
        "commits": commits,
        "tags": dict(sorted(item for branch in (history, *extras.branches) for item in branch.tags.items())),
        "commitUrl": extras.commit_url,
        "diffs": diffs.DIRECTORY,
        "acceptedFile": accepted.FILE,
        "sets": SET_NAMES,
        "variants": [
            {"name": name, "colour": variants.colour(name), "peer": variants.PEERS.get(name)} for name in names
        ],
        "suites": [_suite(suite, tried) for suite in known.values()],
        "machines": machines,
        "reasons": list(reasons),
        "damaged": history.damaged,
        "offBranch": history.off_branch,
        "isShallow": history.is_shallow,
    }


def _machine(line: _Line, runs: list[ResultFile], known: dict[str, Suite], reasons: dict[str, int]) -> dict[str, Any]:
    tracked = series.gather(runs, known)
    limits = series.Limits(tracked, known)
    indices = {key: index for index, key in enumerate(tracked)}
    outdated = [sorted(series.outdated_suites(result) & known.keys()) for result in runs]
    tried = {key.suite for key in tracked}.union(*outdated)
    setup: dict[str, Any] = next((result.setups[-1] for result in reversed(runs) if result.setups), {})
    return {
        "name": runs[0].machine,
        "environment": runs[0].environment,
        "branch": line.history.branch,
        "torch": runs[0].params.get("torch"),
        "devices": sorted({device for name in tried if (device := known[name].device)}),
        "setup": sorted(
            (name, str(value)) for name, value in setup.items() if value is not None and name != "gpu_bytes"
        ),
        "runs": [line.start + line.history.positions[result.commit] for result in runs],
        "outdated": [(run, names) for run, names in enumerate(outdated) if names],
        "points": [_point(key, own, limits, reasons) for key, own in tracked.items()],
        "changes": [
            _change(change, indices[change.key]) | _cause(change, tracked[change.key], runs, line)
            for change in regressions.ranked(tracked, known)
        ],
    }


def _point(key: Key, own: Series, limits: series.Limits, reasons: dict[str, int]) -> dict[str, Any]:
    measured, latest = own.measured, series.latest_run(key, own)
    limit = None if latest is None else limits.of(key, latest)
    return {
        "key": key,
        "runs": measured,
        "figures": {name: _columns([by_run.get(run) for run in measured]) for name, by_run in own.readings.items()},
        "absences": [
            (run, status, reasons.setdefault(reason, len(reasons))) for run, (status, reason) in own.absences.items()
        ],
        "carried": [(run, source[:8]) for run in measured if (source := own.carried_from(run))],
        "latest": latest,
        "limit": limit and limit._replace(rate=_short(limit.rate))._asdict(),
    }


def _columns(readings: list[Reading | None]) -> list[list[float | None]]:
    """The values and, if some have an interval, how far it reaches below and above each in ten-thousandths."""
    values = [None if found is None or found.value is None else _short(found.value) for found in readings]
    if not any(found and found.interval for found in readings):
        return [values]
    return [values, *([found and _reach(found, side) for found in readings] for side in (0, 1))]


def _reach(reading: Reading, side: int) -> float | None:
    return round(abs(reading.interval[side] / reading.value - 1) * 1e4) if reading.value and reading.interval else None


def _change(change: regressions.Change, point: int) -> dict[str, Any]:
    shift = change.shift
    return shift._replace(
        before=_short(shift.before), after=_short(shift.after), noise=_short(shift.noise)
    )._asdict() | {
        "point": point,
        "kind": change.kind,
        "isWorse": change.is_worse,
        "status": change.status,
    }


def _cause(change: regressions.Change, own: Series, runs: list[ResultFile], line: _Line) -> dict[str, Any]:
    found, shift = blame.of(change, own, runs, line.history), change.shift
    hashes = {line.history.commits[position].hash for position in found.suspects}
    # A failure has the kind "status", which no entry can name.
    kind = "skip" if change.status == series.SKIPPED else change.kind
    is_regression = change.is_worse and shift.verdict in ("real", "gradual")
    entries = [
        entry
        for entry in line.entries
        if is_regression and entry.commit in hashes and entry.covers(change.key, runs[0].machine, kind, change.size - 1)
    ]
    return {
        "suspects": [line.start + position for position in found.suspects],
        "differences": found.differences,
        "accepted": entries[0].reason if entries else None,
        "entries": [entry.number for entry in entries],
    }


def _short(value: float) -> float:
    """Counts stay exact. Digits past the fifth of anything else are noise."""
    return int(value) if value == math.floor(value) else float(f"{value:.5g}")


def _suite(suite: Suite, tried: Container[str]) -> dict[str, Any]:
    """Counting a case's work can be slow, so those that no machine has tried get only their name."""
    names = dict.fromkeys(case for case, _ in suite.points)
    return {
        "name": suite.name,
        "device": suite.device,
        "isLimits": suite.measures_the_machine,
        "reference": suite.reference and suite.reference._asdict(),
        "figures": [figure._asdict() | {"floor": _floor(suite, figure)} for figure in suite.figures],
        "cases": [_case(suite, name) if name in tried else {"name": name} for name in names],
        "variants": list(dict.fromkeys(variant for _, variant in suite.points)),
        "smallestSets": _smallest_sets(suite),
    }


def _floor(suite: Suite, figure: series.Figure) -> float:
    exact = rules.EXACT_FLOORS.get(figure.name, rules.EXACT_FLOORS.get(figure.kind, 0.0))
    return rules.STEP_FLOORS.get((suite.device or "cpu", figure.kind), exact)


def _smallest_sets(suite: Suite) -> str:
    """A character for each point, by case and then variant: the index of the first set that holds it, or a dash."""
    grid = GRIDS.get(suite.name)
    sets = [grid.points(name, grid.device) for name in SET_NAMES] if grid else []
    return "".join(next((str(at) for at, held in enumerate(sets) if point in held), "-") for point in suite.points)


def _case(suite: Suite, name: str) -> dict[str, Any]:
    facts: dict[str, Any] = {"name": name}
    is_timed = any(figure.name == series.SECONDS for figure in suite.figures)
    if is_timed and (work := rates.work(suite.name, name)):
        facts |= {"work": float(f"{work.amount:.7g}"), "unit": work.unit}
    if suite.measures_the_machine:
        return facts
    try:
        case = case_named(name)
    except ValueError:
        return facts
    length = max(case.keys) if isinstance(case, CacheCase) else case.seq
    if name.endswith(f"-{length}"):
        facts |= {"family": name.removesuffix(f"-{length}"), "length": length}
    if rates.plainer_mark(suite.name, name):
        facts["plainerReference"] = True
    if suite.reference == _UNNAMED:
        peer = reference_of(case)
        facts["reference"] = series.Reference(peer, variants.PEERS[peer])._asdict()
    return facts | {"shape": _shape(case)}


def reference_of(case: AnyCase) -> str:
    """The peer that the harness picks on a GPU, which it does from tensors. The results do not say."""
    if isinstance(case, CacheCase):
        is_even = not case.is_packed and len(set(case.keys)) == 1
        return "cudnn" if is_even and not (case.causal and 1 < case.queries[0] != case.keys[0]) else "fa2"
    return "fa2" if case.is_packed or (case.causal and case.seq_k not in (None, case.seq)) else "cudnn"


def _shape(case: AnyCase) -> str:
    heads = f"{case.heads}" if case.heads == case.kv_heads else f"{case.heads} on {case.kv_heads}"
    dim = f"{case.dim}" if case.dim == case.dim_v else f"{case.dim}/{case.dim_v}"
    if isinstance(case, CacheCase):
        length = f"queries {_span(case.queries)}, keys {_span(case.keys)}"
    elif case.seq_k:
        length = f"queries {case.seq}, keys {case.seq_k}"
    else:
        length = f"{'mean ' if case.is_packed or case.has_documents else ''}length {case.seq}"
    dtype = next(short for short, name in DTYPES.items() if name == case.dtype)
    shape = f"batch {case.batch}, heads {heads}, dim {dim}, {length}, {dtype}"
    return f"{shape}, causal" if case.causal else shape


def _span(lengths: tuple[int, ...]) -> str:
    return f"{min(lengths)}" if min(lengths) == max(lengths) else f"{min(lengths)} to {max(lengths)}"
