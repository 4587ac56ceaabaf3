"""Writes stored times as CSV: `nox -s report`. It measures nothing, and needs no torch."""

import argparse
import contextlib
import sys
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.harness.cases import Pass
from benchmarks.harness.sets import GRIDS, PASS_NAMES
from tracking import SetupError, git, options
from tracking.analysis import rates
from tracking.files import ROOT, shown
from tracking.publish import spreadsheet
from tracking.results import result_file
from tracking.results.result_file import Reading, ResultFile
from tracking.text import quiet_on_closed_pipe, say, terminal_text

_SECONDS = ".track_seconds"


def _parser(root: Path) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nox -s report --", description="Writes stored times as CSV, a file a pass.")
    add = parser.add_argument
    add("commits", nargs="*", metavar="COMMIT", help="default: the latest that each machine has measured")
    add("--all", action="store_true", help="every measured commit")
    add("--machine", action="append", default=[], metavar="NAME", help="a directory of results/ (default: each)")
    options.add_passes(parser, default="each")
    add("--tag", help="for the column of that name (default: the commit's hash)")
    add("-o", "--output", type=Path, default=root / "reports", metavar="DIR", help="- for stdout (default: reports)")
    return parser


def _readings(result: ResultFile, passes: Sequence[Pass]) -> dict[tuple[str, str, str], Reading]:
    """Times and failures, by suite, case and variant."""
    suites = {name.removesuffix(_SECONDS): found for name, found in result.readings.items() if name.endswith(_SECONDS)}
    return {
        (suite, *point): reading
        for suite, readings in suites.items()
        if not passes or (suite in GRIDS and GRIDS[suite].pass_ in passes)
        for point, reading in readings.items()
    }


def _of_commit(results: Sequence[ResultFile], name: str, root: Path) -> list[ResultFile]:
    if ".." in name:
        raise SetupError(f"{name!r} is a range; name each commit, or pass --all")
    commit = git.commit_or_prefix(name, root)
    found = [result for result in results if len(commit) >= 4 and result.commit.startswith(commit)]
    if not found:
        raise SetupError(f"there are no stored times for the commit {name!r}")
    if len({result.commit for result in found}) > 1:
        raise SetupError(f"{name!r} starts the hashes of several measured commits")
    return found


def _latest(results: Sequence[ResultFile], root: Path) -> list[ResultFile]:
    """Commits that HEAD does not descend from count only where there are no others, by when they were measured."""
    ancestors = []
    # Results can be reported without their commits.
    with contextlib.suppress(SetupError):
        ancestors = git.text("rev-list", "--topo-order", "--reverse", "HEAD", "--", root=root).split()
    positions = {commit: index for index, commit in enumerate(ancestors)}

    def age(result: ResultFile) -> tuple[int, int]:
        started = (result.rows[suite + _SECONDS].started_at or 0 for suite, _, _ in _readings(result, ()))
        return positions.get(result.commit, -1), max(started)

    latest = {result.machine: result.commit for result in sorted(results, key=age)}
    return [result for result in results if result.commit == latest[result.machine]]


def _chosen(
    given: argparse.Namespace, results: list[ResultFile], passes: Sequence[Pass], root: Path
) -> list[ResultFile]:
    machines = sorted({result.machine for result in results})
    for name in given.machine:
        if name not in machines:
            raise options.unknown("measured machine", name, machines)
    results = [
        result
        for result in results
        if result.machine in (given.machine or machines)
        and any(reading.value for reading in _readings(result, passes).values())
    ]
    if not results:
        raise SetupError("there are no such stored times; `nox -s measure` measures HEAD")
    if given.commits:
        by_path = {result.path: result for name in given.commits for result in _of_commit(results, name, root)}
        return list(by_path.values())
    return results if given.all else _latest(results, root)


def _times(result: ResultFile, passes: Sequence[Pass], tag: str | None) -> list[spreadsheet.Time]:
    # The same measurements get the same id in every report.
    identity = uuid.uuid5(uuid.NAMESPACE_OID, f"{result.machine} {result.environment} {result.commit}")
    run = spreadsheet.Run(
        identity, result.commit if tag is None else tag, result.machine, result.setups or [result.params]
    )
    readings, times, failed = _readings(result, passes), [], 0
    for (suite, case, variant), reading in readings.items():
        if reading.value is None:
            failed += 1
        elif rates.counts(suite, case) is not None:
            started_at = result.rows[suite + _SECONDS].started_at
            when = None if started_at is None else datetime.fromtimestamp(started_at / 1000, UTC)
            times.append(spreadsheet.Time(run, suite, case, variant, reading.value, when))
    if failed:
        say(f"{shown(result.path)}: {failed} failed point(s) have no row. Its notes say why they failed.")
    if strange := len(readings) - len(times) - failed:
        say(f"{shown(result.path)}: {strange} point(s) of cases that these suites lack have no row.")
    return times


@quiet_on_closed_pipe()
def main(arguments: Sequence[str] | None = None, root: Path = ROOT) -> int:
    given = _parser(root).parse_intermixed_args(arguments)
    try:
        passes = options.passes_named(given.passes)
        results, damaged = result_file.read_all(root / "results")
        for error in damaged:
            say(f"{error}. It was skipped.")
        status = int(any(error.path.parent.name in given.machine or not given.machine for error in damaged))
        chosen = _chosen(given, results, passes, root)
        reports = [(result, _times(result, passes, given.tag)) for result in chosen]
        found = {name for result, times in reports for time in times for name in (result.machine, time.pass_name)}
        if absent := [name for name in (*given.machine, *map(PASS_NAMES.get, passes)) if name not in found]:
            raise SetupError(f"the chosen commits have no stored times for {absent[0]!r}")
        if str(given.output) == "-":
            text = spreadsheet.text(time for _, times in reports for time in times)
            sys.stdout.write(text.encode(errors="replace").decode())
            return status
        for result, times in reports:
            name = f"{result.machine}-{result.commit[:8]}-{result.environment.removeprefix('checkout-')}"
            for path in spreadsheet.write(times, given.output, name):
                print(terminal_text(str(shown(path))))
    except (SetupError, OSError) as error:
        options.fail(error)
    return status


if __name__ == "__main__":
    sys.exit(main())
