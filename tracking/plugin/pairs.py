"""Which result files `asv compare` sets side by side. A side names a commit, a machine, an environment or several."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from asv import util

from tracking import SetupError, git
from tracking.results.result_file import ResultFile


class Stored(NamedTuple):
    """What a result file's name tells. Reading them all would take many seconds."""

    machine: str
    environment: str
    commit: str  # its first 8 digits
    path: Path


class Side(NamedTuple):
    files: list[Stored]
    commit: str | None = None  # may be the start of a hash that this clone lacks
    names_machine: bool = False
    names_environment: bool = False


def stored(results: Path) -> list[Stored]:
    names = {path: path.stem.partition("-") for path in sorted(results.glob("*/*-*.json"))}
    return [Stored(path.parent.name, environment, commit, path) for path, (commit, _, environment) in names.items()]


def choose(text: str, files: Sequence[Stored]) -> Side:
    """`text` is words with commas between, such as `HEAD~2,H200,triton==3.7.1`."""
    with contextlib.suppress(SetupError):
        return Side(list(files), git.commit_or_prefix(text))
    side = Side(list(files))
    for word in text.split(","):
        with contextlib.suppress(SetupError):
            side = side._replace(commit=git.commit_or_prefix(word))
            continue
        if names := _environments(word, {file.environment for file in files}):
            side = side._replace(files=[f for f in side.files if f.environment in names], names_environment=True)
        elif names := _machines(word, {file.machine for file in files}):
            side = side._replace(files=[f for f in side.files if f.machine in names], names_machine=True)
        else:
            known = sorted({name for file in files for name in (file.machine, file.environment)})
            try:
                git.commit_named(word)
            except SetupError as error:
                raise SetupError(f"{error}. Nor is it a measured machine or environment: {', '.join(known)}") from None
    return side


def of_its_commit(side: Side, read: Callable[[Path], ResultFile | None]) -> Side:
    """Keeps the whole files of the side's commit, if it names one."""
    if side.commit is None:
        return side
    results = {file: read(file.path) for file in side.files if file.commit.startswith(side.commit[:8])}
    found = {file: at.commit for file, at in results.items() if at and at.commit.startswith(side.commit)}
    if not found:
        raise SetupError(f"Did not find results for commit {side.commit}")
    if len(set(found.values())) > 1:
        raise SetupError(f"{side.commit} starts the hashes of several measured commits")
    return side._replace(files=list(found))


def paired(first: Side, second: Side) -> list[tuple[Stored, Stored]]:
    """What the sides leave open is the same for both, as far as it can be. An open commit is the latest they share."""
    two_commits, two_machines = first.commit and second.commit, first.names_machine and second.names_machine
    may_differ = two_machines or first.names_environment or second.names_environment
    candidates = [
        (old, new)
        for old in first.files
        for new in second.files
        if (two_commits or old.commit == new.commit)
        and (two_machines or old.machine == new.machine)
        and (old != new if may_differ else old.environment == new.environment)
    ]
    if not candidates:
        places = (", ".join(sorted({f"{f.machine}/{f.environment}" for f in side.files})) for side in (first, second))
        cause = "No commit has both sides, so name one on each"
        if two_commits:
            cause = "No chosen machine and environment has measured both commits"
        raise SetupError("{}. The first has {}; the second has {}.".format(cause, *places))
    ages = {} if two_commits else {commit[:8]: age for age, commit in enumerate(git.text("rev-list", "HEAD").split())}

    def distance(pair: tuple[Stored, Stored]) -> tuple[int, int]:
        old, new = (set(file.environment.split("-")) for file in pair)
        return len(old ^ new), ages.get(pair[1].commit, len(ages))

    best: dict[tuple[str, str, str], tuple[Stored, Stored]] = {}
    for old, new in sorted(candidates, key=distance):
        best.setdefault((old.machine, new.machine, new.environment), (old, new))
    # Of two machines, an environment that only the second has is no match while they share another.
    alike = [pair for pair in best.values() if pair[0].environment == pair[1].environment]
    return sorted(alike if alike and not (first.names_environment or second.names_environment) else best.values())


def _environments(word: str, known: set[str]) -> set[str]:
    """By the whole name, or a part such as `triton==3.6.0` or `KNOB=1`. Failing that, `+cu130` may follow."""
    part = re.escape(util.sanitize_filename(re.sub("==?", "", word, count=1)))
    matches = ({name for name in known if re.search(f"(^|-){part}{end}", name)} for end in ("(-|$)", r"\+"))
    return next(filter(None, matches), set()) if word else set()


def _machines(word: str, known: set[str]) -> set[str]:
    """By the whole name, or a part such as `H200`."""
    return {word} & known or {name for name in known if word and f"-{word.lower()}-" in f"-{name.lower()}-"}
