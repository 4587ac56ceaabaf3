"""The gate's answer, in Markdown."""

from collections import Counter
from collections.abc import Sequence

from tracking.gate.trial import is_timed
from tracking.gate.verdicts import TRIALS, Finding, Verdict
from tracking.text import duration, markdown_text, table

_HEADER = ("Verdict", "Suite", "Case", "Variant", "Base", "Head", "Change", "99% interval", "Trials", "Note")
_UNITS = {"track_spills": "bytes spilled", "track_instructions": "instructions"}


def report(findings: Sequence[Finding], *, base: str, head: str, machine: str, threshold: float) -> str:
    ranked = sorted(findings, key=_rank)
    regressions = [finding for finding in ranked if finding.verdict.is_regression]
    tally = Counter(map(_word, ranked))
    outcome = "passed" if any(finding.verdict.is_judged for finding in ranked) else "could not judge"
    lines = [
        f"## Gate {'failed' if regressions else outcome}: {', '.join(f'{n} {word}' for word, n in tally.items())}",
        "",
        f"- Base: {markdown_text(base)}",
        f"- Head: {markdown_text(head)}",
        f"- On {markdown_text(machine)}, a time must move by over {threshold * 100:g}% in each of {TRIALS} trials.",
        "",
        table(_HEADER, ([*map(markdown_text, _row(finding))] for finding in ranked), markdown=True),
    ]
    if regressions:
        lines += ["", "Regressions:", "", *(f"- {markdown_text(_named(finding))}" for finding in regressions)]
    return "\n".join(lines)


def _rank(finding: Finding) -> tuple[int, float]:
    changed = finding.verdict in (Verdict.WORSE, Verdict.BETTER)
    return list(Verdict).index(finding.verdict), -abs(finding.change or 0) if changed else 0


def _word(finding: Finding) -> str:
    words = {Verdict.WORSE: "slower", Verdict.BETTER: "faster"} if is_timed(finding.figure[0]) else {}
    return words.get(finding.verdict, finding.verdict.value)


def _unit(finding: Finding) -> str:
    return _UNITS.get(finding.figure[1].rpartition(".")[2], "")


def _row(finding: Finding) -> list[str]:
    point = finding.figure[0]
    return [
        _word(finding),
        point.suite,
        point.case,
        point.variant,
        _amount(finding, finding.base),
        _amount(finding, finding.head),
        "" if finding.change is None else f"{finding.change:+.1%}",
        " to ".join(f"{end:+.1%}" for end in finding.interval or ()),
        str(finding.trials),
        finding.reason or _unit(finding),
    ]


def _amount(finding: Finding, value: float | None) -> str:
    if value is None:
        return ""
    return duration(value) if is_timed(finding.figure[0]) else f"{value:.0f}"


def _named(finding: Finding) -> str:
    point = finding.figure[0]
    if finding.verdict is not Verdict.WORSE:
        return f"{point} {finding.verdict.value} ({finding.reason})"
    if is_timed(point):
        return f"{point} takes {finding.change:.1%} longer"
    return f"{point} went from {finding.base:.0f} to {finding.head:.0f} {_unit(finding)}"
