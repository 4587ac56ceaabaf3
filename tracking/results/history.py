"""Stored results joined with the commits that they belong to: all that publishing reads."""

import functools
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness.cases import is_case
from benchmarks.harness.kernels import VARIANT_NAME
from benchmarks.harness.sets import LISTED_VARIANTS
from tracking import git
from tracking.files import ROOT
from tracking.results import result_file
from tracking.results.fingerprint import Launch
from tracking.results.result_file import ResultFile, Row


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

    # The branch's first-parent line, oldest first, from the first measured commit to the last. Some have no results.
    commits: list[Commit]
    # In the order of `commits`, then by machine and environment. Their `readings` are of today's methods alone.
    results: list[ResultFile]
    benchmarks: dict[str, dict[str, Any]]  # results/benchmarks.json, by name, with the cases and kernels of users
    damaged: list[LeftOut]
    off_branch: list[LeftOut]  # whole files, of a package that no commit on that line has
    is_shallow: bool = False  # the clone lacks older commits
    branch: str = "HEAD"
    tags: dict[str, list[str]] = field(default_factory=dict)  # by commit
    packages: dict[str, str] = field(default_factory=dict)  # the hash of the package's tree, by commit
    launches: dict[str, Launch] = field(default_factory=dict)  # of every file, by id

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
        commits = self.commits[span]
        kept = {commit.hash for commit in commits}
        tags = {commit: names for commit, names in self.tags.items() if commit in kept}
        packages = {commit: tree for commit, tree in self.packages.items() if commit in kept}
        return replace(self, commits=commits, results=results, tags=tags, packages=packages)


def load(root: Path = ROOT, results_dir: Path | None = None, branch: str = "HEAD") -> History:
    """Raises SetupError only if the branch has no commits, or benchmarks.json is damaged."""
    return load_branches(root, results_dir, [branch])[branch]


def load_branches(root: Path, results_dir: Path | None, branches: Iterable[str | None]) -> dict[str, History]:
    """For asv's `branches`, where None is HEAD. A file is off the branch only if none of them has a use for it."""
    results_dir = results_dir or root / "results"
    lines = {branch or "HEAD": _first_parents(root, branch or "HEAD") for branch in branches}
    is_shallow, tags, benchmarks = git.is_shallow(root), git.tags(root), result_file.read_benchmarks(results_dir)
    whole, broken = result_file.read_all(results_dir)
    benchmarks = _with_stored_points(benchmarks, whole)
    on_lines = {commit.hash for line in lines.values() for commit in line}
    packages = git.packages(on_lines | {result.commit for result in whole}, root)

    def relative(path: Path) -> str:
        return os.fsencode(path.relative_to(results_dir.parent)).decode(errors="replace")

    damaged = [LeftOut(relative(error.path), error.reason) for error in broken]
    kept: dict[tuple[str, str, str], ResultFile] = {}
    # Of a file and its copy, the one that asv named comes first.
    for result in sorted(whole, key=lambda result: not _has_its_own_name(result)):
        if (key := (result.commit, result.machine, result.environment)) in kept:
            damaged.append(LeftOut(relative(result.path), f"it repeats {relative(kept[key].path)}"))
        else:
            kept[key] = replace(_current(result, benchmarks), package=packages.get(result.commit, result.package))
    used = on_lines | {packages[commit] for commit in on_lines & packages.keys()}
    absent = "in this shallow clone" if is_shallow else f"on the first-parent line of {' or '.join(lines)}"
    off_branch = sorted(
        LeftOut(relative(result.path), f"commit {result.commit[:8]} is not {absent}")
        for result in kept.values()
        if used.isdisjoint((result.commit, result.package))
    )
    launches = {key: launch for result in whole for key, launch in result.launches.items()}
    shared = History([], [], benchmarks, sorted(damaged), off_branch, is_shallow, "", tags, packages, launches)
    histories = (
        replace(shared, branch=branch, commits=line, results=_on_line(kept.values(), line, packages))
        for branch, line in lines.items()
    )
    return {history.branch: history.only(history.positions) for history in histories}


def _with_stored_points(benchmarks: dict[str, Any], results: Iterable[ResultFile]) -> dict[str, dict[str, Any]]:
    cases: dict[str, set[str]] = defaultdict(set)
    variants: dict[str, set[str]] = defaultdict(set)
    for name, row in (item for result in results for item in result.rows.items()):
        cases[result_file.split_name(name)[0]].update(row.cases)
        variants[result_file.split_name(name)[0]].update(row.variants)

    def widened(name: str) -> dict[str, Any]:
        suite = result_file.split_name(name)[0]
        known = filter(is_case, cases[suite]), filter(VARIANT_NAME.fullmatch, variants[suite])
        return benchmarks[name] if result_file.is_ordinary(name) else result_file.widened(benchmarks[name], *known)

    return {name: widened(name) for name in benchmarks}


def _on_line(results: Iterable[ResultFile], line: Sequence[Commit], packages: dict[str, str]) -> list[ResultFile]:
    """Results follow the package's content, so those of a rewritten or merged commit go to one with the same package.

    Each goes to the oldest such commit that has no file, or else fills the gaps in the oldest one's.
    """
    positions = {commit.hash: index for index, commit in enumerate(line)}
    with_package: dict[str | None, list[int]] = defaultdict(list)
    for commit in filter(packages.__contains__, positions):
        with_package[packages[commit]].append(positions[commit])
    placed: dict[tuple[int, str, str], ResultFile] = {}
    for result in sorted(results, key=lambda result: (result.commit not in positions, str(result.header["date"]))):
        if result.commit in positions:
            placed[positions[result.commit], result.machine, result.environment] = result
        elif keys := [(position, result.machine, result.environment) for position in with_package[result.package]]:
            key = next((key for key in keys if key not in placed), keys[0])
            placed[key] = _moved(result, line[key[0]], placed.get(key))
    return [placed[key] for key in sorted(placed)]


def _moved(result: ResultFile, commit: Commit, held: ResultFile | None) -> ResultFile:
    """The result as that commit's, beneath whatever it holds already. An outside kernel may differ there, and stays."""
    header = result.header | {"commit_hash": commit.hash, "date": 1000 * commit.date}
    held = held or replace(result, header=header, rows={}, missing={}, traces={})
    rows = dict(held.rows)
    for name, row in result.rows.items():
        readings = {at: found.carried(result.commit) for at, found in row.readings.items() if at[1] in LISTED_VARIANTS}
        own = rows.get(name, Row(row.version))
        rows[name] = Row(row.version, started_at=own.started_at or row.started_at, readings=readings | own.readings)
        rows[name].widen((*row.cases, *own.cases), (*row.variants, *own.variants), (row.cases, row.variants))
    missing, traces = _of_listed(result.missing) | held.missing, _of_listed(result.traces) | held.traces
    return replace(held, rows=rows, missing=missing, traces=traces)


def _of_listed(notes: dict[str, Any]) -> dict[str, Any]:
    return {point: note for point, note in notes.items() if point[:-1].rpartition(", ")[2] in LISTED_VARIANTS}


def _has_its_own_name(result: ResultFile) -> bool:
    return result.path.parts[-2:] == (result.machine, f"{result.commit[:8]}-{result.environment}.json")


def _current(result: ResultFile, benchmarks: dict[str, dict[str, Any]]) -> ResultFile:
    """Figures from another version of a method cannot share a curve with today's."""
    held = ((name, result.rows[name]) for name in benchmarks if name in result.rows)
    rows = {name: row for name, row in held if row.version == benchmarks[name]["version"]}
    return replace(result, rows=rows, outdated=frozenset(result.rows.keys() - rows.keys()))


def _first_parents(root: Path, branch: str) -> list[Commit]:
    # Unlike `git log`, this prints the same whatever the user has configured.
    options = ("--first-parent", "--encoding=UTF-8", "--format=%ct %s%x00", "--end-of-options")
    log = git.text("rev-list", *options, branch, "--", root=root)
    commits = []
    for record in reversed(log.split("\0")[:-1]):
        header, _, line = record.lstrip("\n").partition("\n")
        date, _, subject = line.partition(" ")
        commits.append(Commit(header.removeprefix("commit "), subject, int(date or 0)))
    return commits
