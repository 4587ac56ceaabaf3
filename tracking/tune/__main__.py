"""Tries launch settings on this card, row by row, and keeps those that are right and faster."""

import argparse
import math
import re
import sys
from collections.abc import Sequence
from functools import partial

import triton

from attnkern.backend import Capability
from benchmarks.harness.cases import case_named
from tracking import SetupError, files, options
from tracking.choice import case_files
from tracking.files import shown
from tracking.text import quiet_on_closed_pipe, say
from tracking.tune import report
from tracking.tune.candidates import chosen_candidates, chosen_points, chosen_rows
from tracking.tune.rows import store
from tracking.tune.shapes import completed
from tracking.tune.sweep import Findings, Sweep
from tracking.tune.workers import OLDEST, Workers, has_gpu, this_machine

_INTERRUPTED = 130


@quiet_on_closed_pipe()
def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return _list(arguments) if arguments.list else _tune(arguments)
    except (SetupError, OSError) as error:
        options.fail(error)
    except KeyboardInterrupt:
        say("Interrupted." + " The rows that were finished are stored." * arguments.write)
        return _INTERRUPTED


def _list(arguments: argparse.Namespace) -> int:
    capability = arguments.sm or (this_machine().capability if has_gpu() else (9, 0))
    rows = chosen_rows(arguments.rows, capability)
    candidates = chosen_candidates(rows, arguments.vary, arguments.max_candidates)
    print(f"Rows for sm_{capability[0]}{capability[1]}\n{report.listing(candidates)}")
    return 0


def _tune(arguments: argparse.Namespace) -> int:
    if arguments.sm:
        raise SetupError("--sm goes with --list: a sweep tunes the card that it runs on")
    machine = this_machine()
    rows = chosen_rows(arguments.rows, machine.capability)
    candidates = chosen_candidates(rows, arguments.vary, arguments.max_candidates)
    names = options.listed(arguments.shapes)
    typed = [name for name in names if not case_files.is_file(name)]
    # A row passes over those calls of a file that are not its own. No row has a part in writing to a cache.
    calls = (call for name in names if name not in typed for call in case_files.read(name, lambda: "cuda"))
    shapes = [*typed, *(completed(case.replace("-write", ""), [f"v{case_named(case).dim_v}"]) for case, _ in calls)]
    points = {row: chosen_points(row, shapes) for row in rows if candidates[row]}
    if not points:
        raise SetupError("--vary leaves nothing to try but the current settings")
    notes = {"card": machine.name, "triton": triton.__version__}
    status, untimed, is_cut_short = 0, typed, False
    with (
        # The lock that asv, the gate and the bench take.
        files.lock_card(f"card {machine.uuid}"),
        Workers(arguments.workers or machine.workers, arguments.timeout) as workers,
    ):
        sweep = Sweep(workers, machine.device, arguments.margin / 100, say)
        for row, own in points.items():
            findings = sweep.tune(row, candidates[row], own, arguments.max_shapes)
            print(report.summary(findings, f"{machine.name} with Triton {triton.__version__}"), flush=True)
            if findings.winner is not None:
                print(_stored(findings, notes) if arguments.write else "  add --write to store it", flush=True)
            status |= findings.error is not None
            untimed = [shape for shape in untimed if row.timed_points([shape])[0] not in findings.points]
            is_cut_short |= len(findings.points) == arguments.max_shapes
    if untimed and not is_cut_short:
        say(f"No row was timed on {', '.join(untimed)}.")
        return 1
    return status


def _stored(findings: Findings, notes: dict[str, str]) -> str:
    try:
        path = shown(store(findings.row, findings.winner, notes))
    except (OSError, ValueError) as error:
        raise SetupError(str(error)) from None
    if findings.winner == findings.row.untuned:
        return f"  these are the table's own settings, so the row is removed from {path}"
    return f"  stored in {path}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nox -s tune --", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="?", default="", metavar="REGEX", help="only the rows whose names match, such as HOPPER:128x128")
    add("--list", action="store_true", help="name the rows and count their candidates; needs no GPU")
    add("--sm", type=_capability, metavar="NN", help="with --list, the rows of that card (default: this one, or 90)")
    add("--write", action="store_true", help="store each winner in this card's file in attnkern/triton/tuned/")
    many = partial(add, nargs="+", action="extend", default=[])
    many("--vary", metavar="FIELD[=V,V]", help="change only these fields: to those values, or else by a step")
    add("--max-candidates", type=_count, metavar="N", help="only the N that change the fewest fields")
    many(
        "--shapes", metavar="SHAPE", help="as for bench, such as b2-h16-s3000-causal; the row adds head dims and dtype"
    )
    add("--max-shapes", type=_count, metavar="N", help="time only the first N shapes that select the row")
    add("--margin", type=_positive, default=2.0, metavar="PERCENT", help="a winner gains more than this (default: 2)")
    add("--timeout", type=_positive, default=300.0, metavar="SECONDS", help="a candidate's time limit (default: 300)")
    add("--workers", type=_count, metavar="N", help="processes (default: what the cores and the card have room for)")
    return parser


def _capability(text: str) -> Capability:
    match = re.fullmatch(r"(?:sm_)?([0-9]{1,2})\.?([0-9])", text)
    if match is None or (capability := (int(match[1]), int(match[2]))) < OLDEST:
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability from 80 up")
    return capability


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _positive(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


if __name__ == "__main__":
    sys.exit(main())
