"""The command line of `nox -s why`. It exits with 1 if a side cannot run the call, and with 2 for a mistake."""

import argparse
import contextlib
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.sets import DEFAULT, GRIDS, PASS_NAMES
from tracking import SetupError, choice, options
from tracking.gate.trial import Subject
from tracking.runner import checkout
from tracking.runner.inspection import Action, Inspector, Target, Unavailable, file_name
from tracking.runner.interpreter import interpreter
from tracking.sides import GRAMMAR, side_named
from tracking.text import quiet_on_closed_pipe, say, terminal_text
from tracking.why import counters, loops, report
from tracking.why.report import Observed

_ROLES = ("base", "head")
_ROUNDS = 16
_INTERRUPTED = 130


@quiet_on_closed_pipe()
def main(arguments: Sequence[str] | None = None) -> int:
    given, status = _parser().parse_intermixed_args(arguments), 0
    try:
        sides, targets = [side_named(given.base), side_named(given.head)], _targets(given)
        checkout.lock_device()
        choice.check_kernels(sides[1].python, at_commits=sides[0].commit != sides[1].commit)
        subjects = [Subject(side.python, side.package_root(role)) for side, role in zip(sides, _ROLES, strict=True)]
        _print(f"Base: {sides[0].label(beside=sides[1])}\nHead: {sides[1].label(beside=sides[0])}")
        with _inspectors(subjects) as inspectors:
            for target in targets:
                try:
                    _explain(target, subjects, inspectors, given)
                except Unavailable as error:
                    for line in (*error.why.output.splitlines(), f"{_named(target)}: {error}"):
                        say(line)
                    status = 1
    except (SetupError, OSError) as error:
        options.fail(error)
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def _explain(target: Target, subjects: list[Subject], inspectors: list[Inspector], given: argparse.Namespace) -> None:
    has_gpu, notes = interpreter().device == "cuda", []
    sides = [Observed(listing) for listing in _ask_both(inspectors, "listing", target)]
    if has_gpu:
        sides = [side._replace(samples=at) for side, at in zip(sides, _alternate(inspectors, target), strict=True)]
    if has_gpu and not given.no_counters:
        try:
            if (ncu := shutil.which("ncu")) is None:
                raise counters.Refused("ncu is not on PATH")
            sides = [
                side._replace(counters=counters.read(ncu, *subject, target))
                for side, subject in zip(sides, subjects, strict=True)
            ]
        except counters.Refused as refusal:
            notes.append(f"No counters from Nsight Compute: {refusal}")
            given.no_counters = True  # It would refuse the next case too.
    variants = loops.arrow(*(side.listing.variant for side in sides))
    where = f"on {interpreter().machine_name}" if has_gpu else "compiled for sm_90 with one SM, and not run"
    _print(f"\n{_named(target._replace(variant=variants))}, {where}")
    for line in (*report.lines(*sides, full=given.full), *notes):
        _print(line)
    for side, role in zip(sides, _ROLES, strict=True) if given.ir else ():
        directory = given.ir / file_name(target.case, target.variant, PASS_NAMES[target.pass_]) / role
        for code in side.listing.codes:
            code.stages["loops"] = loops.annotated(code)
        side.listing.write(directory)
        say(f"Wrote {directory}")


def _alternate(inspectors: Sequence[Inspector], target: Target) -> list[list[list[float]]]:
    count = min(_ask_both(inspectors, "hold", target, at_once=False))
    samples: list[list[list[float]]] = [[], []]
    for turn in range(_ROUNDS):
        for index in (turn % 2, 1 - turn % 2):
            samples[index].append(inspectors[index].call("sample", target, count))
    return samples


def _ask_both(inspectors: Sequence[Inspector], action: Action, target: Target, at_once: bool = True) -> list[Any]:
    """Each is heard out, or its answer would be taken for that to the next question."""
    answers, errors = [], []
    for inspector in inspectors if at_once else ():
        inspector.ask(action, target)
    for inspector, role in zip(inspectors, _ROLES, strict=True):
        try:
            answers.append(inspector.answer() if at_once else inspector.call(action, target))
        except Unavailable as error:
            error.args = (f"{role} {error}",)
            errors.append(error)
    if errors:
        raise errors[0]
    return answers


@contextlib.contextmanager
def _inspectors(subjects: Sequence[Subject]) -> Iterator[list[Inspector]]:
    inspectors = [Inspector(*subject) for subject in subjects]
    try:
        yield inspectors
    finally:
        for inspector in inspectors:
            inspector.stop()


def _targets(given: argparse.Namespace) -> list[Target]:
    """Without a GPU too, a model's calls have the sizes for one."""
    named = [*choice.outside_kernels(given.kernel), *choice.variants_named(options.listed(given.variants))]
    cases = choice.cases_named(options.listed(given.cases), options.passes_named(given.passes), lambda: "cuda")
    return [
        Target(case, variant, GRIDS[suite].pass_)
        for case, passes in cases.items()
        for suite in choice.suites_of(case, passes, "cuda")
        for variant in dict.fromkeys(named or [DEFAULT])
    ]


def _named(target: Target) -> str:
    return f"{target.case}, {target.variant}, {PASS_NAMES[target.pass_]}"


def _print(text: str) -> None:
    print(*map(terminal_text, text.split("\n")), sep="\n", flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nox -s why --",
        description="Shows what differs between the kernels that two commits or environments launch for a call.",
        epilog=GRAMMAR,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("base", metavar="BASE", help="a side, as below")
    add("head", metavar="HEAD", help="another")
    add("cases", nargs="+", metavar="CASE", help=choice.CASE_HELP)
    add("--variants", nargs="+", action="extend", default=[], metavar="NAME", help=f"(default: --kernel, or {DEFAULT})")
    choice.add_kernels(parser)
    options.add_passes(parser, default="those of a file, or forward")
    add("--full", action="store_true", help="every kernel, loop, setting, source line and stall")
    add("--ir", type=Path, metavar="DIR", help="write each side's IR, PTX and SASS there")
    add("--no-counters", action="store_true", help="do not run Nsight Compute")
    return parser


if __name__ == "__main__":
    sys.exit(main())
