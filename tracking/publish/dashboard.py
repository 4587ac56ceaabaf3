"""`html/dashboard.html`: the files of `web/`, Plotly and the data that `web/model.js` reads, in one page."""

import base64
import hashlib
import json
import math
import re
import string
from collections.abc import Container
from pathlib import Path
from typing import Any

from benchmarks.harness.cases import AnyCase, case_named
from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.cases.dtypes import DTYPES
from benchmarks.harness.sets import GRIDS, SET_NAMES
from tracking import files
from tracking.analysis import rates, regressions, series, variants
from tracking.analysis.series import Key, Series, Suite
from tracking.results.history import History
from tracking.results.result_file import Reading, ResultFile

_WEB = Path(__file__).with_name("web")
# They share one scope, in this order.
_SCRIPTS = (
    *("dom", "format", "model", "address", "controls", "table", "chart", "parts"),
    *("changes", "standing", "curves", "lengths", "flex", "missing", "overview", "main"),
)


def write(history: History, html_dir: Path) -> None:
    files.write_atomically(html_dir / "dashboard.html", render(history))


def render(history: History) -> str:
    # `asv run` imports this module too, and has no need of Plotly.
    from plotly.offline import get_plotlyjs

    plotly = _inside_script(get_plotlyjs())
    script = _inside_script('(() => {\n"use strict";\n' + "\n".join(_read(f"{name}.js") for name in _SCRIPTS) + "})();")
    return string.Template(_read("page.html")).substitute(
        script_hashes=" ".join(map(_hash, (plotly, script))),
        style=_read("page.css"),
        data=_json(page_data(history)),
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


def page_data(history: History) -> dict[str, Any]:
    known = series.read_suites(history.benchmarks)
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
        "suites": [_suite(suite, tried) for suite in known.values()],
        # The page opens on the first: the one measured furthest along, and of two such the one with a GPU.
        "machines": sorted(machines, key=lambda machine: (-machine["runs"][-1], "cuda" not in machine["devices"])),
        "reasons": list(reasons),
        "damaged": history.damaged,
        "offBranch": history.off_branch,
        "isShallow": history.is_shallow,
    }


def _machine(
    history: History, runs: list[ResultFile], known: dict[str, Suite], reasons: dict[str, int]
) -> dict[str, Any]:
    tracked = series.gather(runs, known)
    limits = series.Limits(tracked, known)
    indices = {key: index for index, key in enumerate(tracked)}
    outdated = [sorted(series.outdated_suites(result) & known.keys()) for result in runs]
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
        "points": [_point(key, own, limits, reasons) for key, own in tracked.items()],
        "changes": [_change(change, indices[change.key]) for change in regressions.ranked(tracked, known)],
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
        "figures": [figure._asdict() for figure in suite.figures],
        "cases": [_case(suite, name) if name in tried else {"name": name} for name in names],
        "variants": list(dict.fromkeys(variant for _, variant in suite.points)),
        "smallestSets": _smallest_sets(suite),
    }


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
    return facts | {"shape": _shape(case)}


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
