"""The gate's command line. It exits with 1 for a regression, and with 2 if it could not judge."""

import argparse
import dataclasses
import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from rich.console import Console
from rich.progress import Progress

from benchmarks.harness import sets
from tracking import SetupError, choice
from tracking.analysis import accepted
from tracking.analysis.rules import GATE_COMPILED, GATE_PERCENT
from tracking.analysis.variants import is_ours
from tracking.gate import table, trial, verdicts
from tracking.gate.verdicts import Finding
from tracking.runner import checkout
from tracking.runner.interpreter import DoesNotLoad, interpreter
from tracking.runner.points import Missing, Point, benchmarks_of, chosen_set, regex, select_among, unmatched
from tracking.sides import GRAMMAR, side_named
from tracking.text import quiet_on_closed_pipe

# Most points need no repeat, so the first trial is the short one.
_FIRST_ROUNDS, _LATER_ROUNDS = 16, 32
# What `git bisect run` reads as "try another commit", and as "stop".
UNTESTABLE, ABORT = 125, 128


@quiet_on_closed_pipe()
def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    try:
        return _main(argv)
    except SystemExit as stop:
        # A mistake would otherwise pass for a bad commit, at every step.
        if stop.code == 2 and "--bisect" in argv:
            sys.exit(ABORT)
        raise


def _main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.bisect:
        # In a linked worktree, `git bisect run` sets it to the repository that it searches.
        os.environ.pop("GIT_DIR", None)
    try:
        base, head = side_named(options.base), side_named(options.head)
        meant = accepted.between(base.commit, head.commit)
        own, python = choice.chosen_own(options), interpreter()
        points = gated_points(options.set or chosen_set(), python.device, options.bench, own)
        checkout.lock_device()
        subjects = [trial.Subject(base.python, base.package_root("base"))]
        try:
            subjects.append(trial.Subject(head.python, head.package_root("head")))
        except DoesNotLoad as error:
            parser.exit(UNTESTABLE, f"{parser.prog}: {error}\n")
        choice.check_kernels(head.python, at_commits=base.commit != head.commit)
        threshold = (options.threshold or GATE_PERCENT[python.device]) / 100
        findings = _gate(points, subjects, threshold)
    except (SetupError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"{parser.prog}: interrupted\n")
    findings = [verdicts.unless_accepted(finding, meant, python.machine_name) for finding in findings]
    labels = {"base": base.label(beside=head), "head": head.label(beside=base)}
    print(table.report(findings, **labels, machine=python.machine_name, threshold=threshold))
    if failing := {finding.verdict for finding in findings if finding.verdict.is_regression}:
        return UNTESTABLE if options.bisect and verdicts.Verdict.WORSE not in failing else 1
    judged = [finding.figure[0] for finding in findings if finding.verdict.is_judged]
    if (unjudged := unmatched(options.bench, judged)) or not judged:
        parser.exit(2, f"{parser.prog}: no point of {' or '.join(unjudged) or 'the set'} runs on both sides\n")
    if idle := sorted(
        {point.variant for point in points if point.variant in own.kernels} - {at.variant for at in judged}
    ):
        parser.exit(2, f"{parser.prog}: no point of {idle[0]} runs on both sides\n")
    return 0


def gated_points(
    set_name: str, device: str, patterns: Sequence[re.Pattern[str]], own: choice.Own = choice.ONLY_THE_SET
) -> list[Point]:
    """The times of our variants and of outside kernels, and what the compiler reports of them."""
    points = []
    for point in select_among(choice.points(own, set_name, device), patterns):
        known = benchmarks_of(point.suite)
        wanted = (f"{point.suite}.{method}" for method in ("track_seconds", *GATE_COMPILED))
        names = tuple(name for name in wanted if name in known)
        if names and is_ours(point.suite, point.variant):
            points.append(dataclasses.replace(point, benchmarks=names))
    if idle := unmatched(patterns, points):
        where = "those cases" if own.cases else f"the {set_name} set"
        raise SetupError(f"{idle[0]} selects nothing of {where} that is gated on {device}; see docs/gate.md")
    return points


def _gate(points: Sequence[Point], subjects: Sequence[trial.Subject], threshold: float) -> list[Finding]:
    trials: dict[trial.Figure, list[trial.Outcome]] = defaultdict(list)
    findings: dict[trial.Figure, Finding] = {}
    console, number = Console(stderr=True), 0
    while points:
        number += 1
        console.print(f"Trial {number} of at most {verdicts.TRIALS}, points: {len(points)}", highlight=False)
        with Progress(console=console, transient=True) as progress:
            task = progress.add_task("Checking, then timing", total=3 * len(points))
            rounds = _FIRST_ROUNDS if number == 1 else _LATER_ROUNDS
            outcomes = trial.run(points, subjects, rounds, partial(progress.advance, task))
        for figure, outcome in outcomes.items():
            trials[figure].append(outcome)
            findings[figure] = verdicts.judge(figure, trials[figure], threshold)
            if isinstance(outcome.head, Missing) and outcome.head.output:
                print(f"{figure[0]}:\n{outcome.head.output}", file=sys.stderr)
        points = [figure[0] for figure in outcomes if verdicts.needs_repeat(findings[figure])]
    return list(findings.values())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nox -s gate --",
        description="Time two commits or environments in alternation, and fail if the second is slower.",
        epilog=GRAMMAR,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("base", nargs="?", default="HEAD", metavar="BASE", help="a side (default: HEAD)")
    parser.add_argument("head", nargs="?", default=".", metavar="HEAD", help="a side (default: the working tree)")
    parser.add_argument(
        "--bisect", action="store_true", help=f"exit with {UNTESTABLE} if a point fails, and {ABORT} for a mistake"
    )
    parser.add_argument(
        "-b", "--bench", action="append", default=[], type=regex, metavar="REGEX", help="as for `asv run`"
    )
    parser.add_argument("--set", choices=sets.SET_NAMES, help=f"of cases (default: {sets.SET_VARIABLE}, or default)")
    choice.add_own(parser)
    parser.add_argument(
        "--threshold",
        type=_percent,
        metavar="PERCENT",
        help="the least change in time that counts (default: {cuda:g} on a GPU, {cpu:g} without)".format_map(
            GATE_PERCENT
        ),
    )
    return parser


def _percent(text: str) -> float:
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return value


if __name__ == "__main__":
    sys.exit(main())
