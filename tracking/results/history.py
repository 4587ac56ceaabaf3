"""Stored results joined with the commits that they belong to: all that publishing reads."""

import functools
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tracking import git
from tracking.files import ROOT
from tracking.results import result_file
from tracking.results.result_file import ResultFile


class Commit(NamedTuple):
    hash: str
    subject: str  # any text at all
    date: int  # when it was committed, in seconds since 1970


class LeftOut(NamedTuple):
    path: str  # from the repository's root, as in "results/MACHINE/FILE.json"
    reason: str


@dataclass(frozen=True)
class History:
    """Nothing but `ResultFile.path` depends on where the clone lies, or on commits after the last measured one."""

    # HEAD's first-parent line, oldest first, from the first measured commit to the last. Some between have no results.
    commits: list[Commit]
    # In the order of `commits`, then by machine and environment. Their `readings` are of today's methods alone.
    results: list[ResultFile]
    benchmarks: dict[str, dict[str, Any]]  # results/benchmarks.json, by name
    damaged: list[LeftOut]
    off_branch: list[LeftOut]  # whole files, of commits that are not on that line
    is_shallow: bool = False  # the clone lacks older commits

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        """Each hash's index in `commits`."""
        return {commit.hash: index for index, commit in enumerate(self.commits)}

    @functools.cached_property
    def series(self) -> dict[tuple[str, str], list[ResultFile]]:
        """The results of each machine and environment, oldest first. Only these may share a curve."""
        found: dict[tuple[str, str], list[ResultFile]] = {}
        for result in self.results:
            found.setdefault((result.machine, result.environment), []).append(result)
        return dict(sorted(found.items()))

    def only(self, hashes: Collection[str]) -> "History":
        """The same with the results of those commits alone."""
        results = [result for result in self.results if result.commit in hashes]
        span = slice(self.positions[results[0].commit], self.positions[results[-1].commit] + 1) if results else slice(0)
        return replace(self, commits=self.commits[span], results=results)


def load(root: Path = ROOT, results_dir: Path | None = None) -> History:
    """Raises SetupError only if `root` has no commits, or benchmarks.json is damaged."""
    results_dir = results_dir or root / "results"
    commits, is_shallow = _first_parents(root), git.is_shallow(root)
    benchmarks = result_file.read_benchmarks(results_dir)
    whole, broken = result_file.read_all(results_dir)

    def relative(path: Path) -> str:
        return os.fsencode(path.relative_to(results_dir.parent)).decode(errors="replace")

    damaged, off_branch = [LeftOut(relative(error.path), error.reason) for error in broken], []
    positions = {commit.hash: index for index, commit in enumerate(commits)}
    absent = "is not in this shallow clone" if is_shallow else "is not on the first-parent line of HEAD"
    kept: dict[tuple[int, str, str], ResultFile] = {}
    # Of a file and its copy, the one that asv named comes first.
    for result in sorted(whole, key=lambda result: not _has_its_own_name(result)):
        if result.commit not in positions:
            off_branch.append(LeftOut(relative(result.path), f"commit {result.commit[:8]} {absent}"))
        elif (key := (positions[result.commit], result.machine, result.environment)) in kept:
            damaged.append(LeftOut(relative(result.path), f"it repeats {relative(kept[key].path)}"))
        else:
            kept[key] = _current(result, benchmarks)
    results = [kept[key] for key in sorted(kept)]
    return History(commits, results, benchmarks, sorted(damaged), sorted(off_branch), is_shallow).only(positions)


def _has_its_own_name(result: ResultFile) -> bool:
    return result.path.parts[-2:] == (result.machine, f"{result.commit[:8]}-{result.environment}.json")


def _current(result: ResultFile, benchmarks: dict[str, dict[str, Any]]) -> ResultFile:
    """Figures from another version of a method cannot share a curve with today's."""
    held = ((name, result.rows[name]) for name in benchmarks if name in result.rows)
    rows = {name: row for name, row in held if row.version == benchmarks[name]["version"]}
    return replace(result, rows=rows, outdated=frozenset(result.rows.keys() - rows.keys()))


def _first_parents(root: Path) -> list[Commit]:
    # Unlike `git log`, this prints the same whatever the user has configured.
    log = git.text("rev-list", "--first-parent", "--encoding=UTF-8", "--format=%ct %s%x00", "HEAD", "--", root=root)
    commits = []
    for record in reversed(log.split("\0")[:-1]):
        header, _, line = record.lstrip("\n").partition("\n")
        date, _, subject = line.partition(" ")
        commits.append(Commit(header.removeprefix("commit "), subject, int(date or 0)))
    return commits
