"""What the sweep prints."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from tracking.text import table, terminal_text
from tracking.tune.candidates import changes, flattened
from tracking.tune.rows import Row
from tracking.tune.sweep import Findings


def listing(candidates: Mapping[Row, Sequence[Any]]) -> str:
    lines = []
    for row, own in candidates.items():
        tuned = " (tuned)" if row.current != row.untuned else ""
        lines.append((row.name, str(len(own)), row.variants[0], _worded(flattened(row.current)) + tuned))
    return table(("row", "candidates", "timed on", "current settings"), lines)


def summary(findings: Findings, card: str) -> str:
    row = findings.row
    lines = [f"{row.name} on {card}, timed on {row.variants[0]}", f"  current: {_worded(flattened(row.current))}"]
    lines += [f"  shape {number}: {point.shape}" for number, point in enumerate(findings.points, 1)]
    timed = {each: speeds for each, speeds in findings.speeds.items() if each not in findings.dropped}
    if timed:
        header, rows = ("mean", "worst", "noise", *map(str, range(1, len(findings.points) + 1)), "change"), []
        for each, speeds in sorted(timed.items(), key=lambda item: item[1].mean, reverse=True):
            figures = (speeds.mean, speeds.worst, speeds.noise, *speeds.ratios)
            rows.append((*(f"{figure:.3f}" for figure in figures), _worded(changes(each, row.current))))
        lines += ["  speed over the current settings (higher is faster):", textwrap.indent(table(header, rows), "  ")]
    for each, reason in findings.dropped.items():
        lines.append(f"  dropped {_worded(changes(each, row.current))}: {terminal_text(reason)}")
    return "\n".join([*lines, f"  {_verdict(findings)}"])


def _verdict(findings: Findings) -> str:
    if findings.error is not None:
        return f"not tuned: {terminal_text(findings.error)}"
    if findings.winner is None:
        return "the current settings stay"
    speeds, change = findings.speeds[findings.winner], changes(findings.winner, findings.row.current)
    return f"winner: {_worded(change)}, at {speeds.mean:.3f} in the mean and {speeds.worst:.3f} at worst"


def _worded(fields: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={str(value).lower()}" for name, value in fields.items())
