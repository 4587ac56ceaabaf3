"""The command line of `nox -s bench`."""

import argparse
import contextlib
import dataclasses
import os
import sys
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from rich.console import Console

from benchmarks.harness.cases import grammar
from benchmarks.harness.sets import GRIDS, PASS_NAMES
from tracking import SetupError, options
from tracking.analysis.rates import LIMIT_SUITES
from tracking.analysis.variants import is_ours
from tracking.bench import standing, table
from tracking.bench.choice import Choice
from tracking.choice import (
    CASE_HELP,
    add_kernels,
    case_files,
    cases_named,
    check_kernels,
    outside_kernels,
    variants_named,
)
from tracking.files import ROOT, make_directory
from tracking.publish import spreadsheet
from tracking.runner import checkout, pool, shards
from tracking.runner.inspection import Inspector, Target, Unavailable, file_name
from tracking.runner.interpreter import interpreter
from tracking.runner.points import Point, Readings, chosen_set, first_missing, has_failed, regex
from tracking.runner.pool import Progress
from tracking.text import duration, quiet_on_closed_pipe, say, terminal_text

_INTERRUPTED = 130
_UNLIMITED_WIDTH = 10_000


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nox -s bench --",
        description="Times variants of the working tree side by side. Lists take spaces or commas.",
        epilog=grammar.GRAMMAR,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("named", nargs="*", metavar="SHAPE", help=CASE_HELP)
    add("--shapes", "--cases", nargs="+", action="extend", default=[], metavar="SHAPE", help="the same")
    add("--variants", nargs="+", action="extend", default=[], metavar="NAME", help="variants and peers")
    add_kernels(parser)
    options.add_passes(parser, default="those of a file, or forward")
    options.add_set_and_shard(parser)
    add("-b", dest="patterns", type=regex, action="append", default=[], metavar="REGEX", help="as in asv")
    add("--timeout", type=_seconds, metavar="SECONDS", help="a point's time limit (default: its suite's)")
    add("--csv", type=Path, metavar="DIR", help="also write the CSV of `nox -s report` there")
    add("--tag", default="working-tree", help="for the CSV's column of that name")
    add("--trace", type=Path, metavar="DIR", help="write a profiler trace of each timed point there")
    add("--ir", type=Path, metavar="DIR", help="write the IR, PTX and SASS of our Triton kernels there")
    return parser


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _choice(given: argparse.Namespace) -> Choice:
    kernels, names = outside_kernels(given.kernel), options.listed([*given.named, *given.shapes])
    variants, passes = variants_named(options.listed(given.variants)), options.passes_named(given.passes)
    cases = cases_named(names, passes, lambda: interpreter().device)
    set_name = given.set
    if not set_name and (given.patterns or (given.shard and not cases)):
        set_name = chosen_set()
    # A kernel need not take every call of a file.
    typed = [name for name in names if not case_files.is_file(name)]
    choice = Choice(list(cases), variants, passes, set_name, given.shard, given.patterns, typed, cases, kernels)
    choice.check()
    return choice


def measure(points: Sequence[Point], measured: dict[Point, Readings]) -> None:
    """Fills `measured` as it goes, so that an interruption leaves something to show."""
    checkout.lock_device()
    progress = Progress(len(points), say)
    with contextlib.closing(pool.measure(points, interpreter(), ROOT, on_prepared=progress.prepared)) as measurements:
        for point, readings in measurements:
            measured[point] = readings
            seconds, why = table.figure(point, readings, "seconds"), first_missing(readings)
            say(f"{progress.finished(point)} {point}: {duration(seconds) if seconds else why and why.status}")
            for line in why.output.splitlines() if why else ():
                say(f"    {line}")


def _write_csv(measured: table.Measured, destination: Path, tag: str) -> None:
    python, now = interpreter(), datetime.now(UTC)
    run = spreadsheet.Run(uuid.uuid4(), tag, python.machine_name, [python.setup])
    times = [
        spreadsheet.Time(run, point.suite, point.case, point.variant, seconds, now)
        for point, readings in sorted(measured.items(), key=lambda item: item[0].index)
        if (seconds := table.figure(point, readings, "seconds"))
    ]
    for path in spreadsheet.write(times, destination, f"bench-{python.machine_name}-{now:%Y%m%dT%H%M%S}"):
        say(f"Wrote {path}")


def _inspect(measured: table.Measured, traces: Path | None, ir: Path | None) -> bool:
    """In a process of its own, since the profiler slows every later launch. False if something failed to be written."""
    inspector, is_whole = Inspector(interpreter(), ROOT), True
    # Several suites may time one call.
    calls = {
        Target(point.case, point.variant, GRIDS[point.suite].pass_): point
        for point in measured
        if point.suite not in LIMIT_SUITES.values() and not has_failed(measured[point])
    }
    try:
        for target, point in calls.items():
            name = file_name(target.case, target.variant, PASS_NAMES[target.pass_])
            try:
                if traces and table.figure(point, measured[point], "seconds"):
                    # The process runs in another directory.
                    inspector.call("trace", target, str(traces.resolve() / f"{name}.json"))
                    say(f"Wrote {traces / name}.json")
                # Without a GPU, a kernel that was skipped can still be compiled.
                if ir and is_ours(point.suite, point.variant):
                    listing = inspector.call("listing", target)
                    listing.write(ir / name)
                    say(f"Wrote {ir / name}" if listing.codes else f"{point} launches no kernel through Triton")
            except Unavailable as error:
                say(f"{point}: {error}")
                is_whole &= error.why.status != "failed"
    finally:
        inspector.stop()
    return is_whole


@quiet_on_closed_pipe()
def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_intermixed_args(arguments)
    measured: dict[Point, Readings] = {}
    status = 0
    try:
        choice = _choice(given)
        if given.csv:
            spreadsheet.prepare(given.csv)
        for directory in filter(None, (given.trace, given.ir)):
            make_directory(directory)
        check_kernels(interpreter(), at_commits=False)
        # The lock of a processor is named after it.
        os.environ[shards.SHARD_VARIABLE] = str(given.shard or "")
        if not (points := choice.points(interpreter().device, say)):
            say(f"Shard {given.shard} has none of the chosen points.")
            return 0
        try:
            measure([dataclasses.replace(point, timeout=given.timeout or point.timeout) for point in points], measured)
        except KeyboardInterrupt:
            say(f"Interrupted after {len(measured)} of {len(points)} points.")
            status = _INTERRUPTED
        is_terminal = sys.stdout.isatty()
        console = Console(force_terminal=is_terminal, width=None if is_terminal else _UNLIMITED_WIDTH, highlight=False)
        table.show(console, measured, interpreter().machine_name)
        for kernel in (None, *choice.kernels):
            for line in standing.summary(standing.standings(measured, kernel), kernel):
                print(terminal_text(line))
        if given.csv:
            _write_csv(measured, given.csv, given.tag)
        if (given.trace or given.ir) and not status:
            status = int(not _inspect(measured, given.trace, given.ir))
    except (SetupError, OSError) as error:
        options.fail(error)
    except KeyboardInterrupt:
        return _INTERRUPTED
    timed = [point for point, readings in measured.items() if table.figure(point, readings, "seconds")]
    # A shard answers only for its own points.
    untimed = [name for name in choice.unmet(timed) if name not in choice.unmet(points)]
    if untimed and not status:
        say(f"Nothing was timed for {', '.join(untimed)}.")
    return status or int(bool(untimed) or not timed or any(map(has_failed, measured.values())))


if __name__ == "__main__":
    sys.exit(main())
