"""Adds the results of shards, or of another clone, to results/: `nox -s merge [-- DIR...]`."""

import argparse
import hashlib
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tracking import SetupError, files, options
from tracking.results.combine import Source, combine
from tracking.results.ledger import Ledger
from tracking.results.notes import no_notes, read_notes
from tracking.results.result_file import MACHINE_FILE, MACHINE_VERSION, Damaged, notes_path
from tracking.runner.shards import SHARDS
from tracking.text import say, terminal_text

_RESULT_FILE = re.compile(r"[0-9a-f]{8}-.+\.json")
_LONGEST_ENVIRONMENT = 127  # in a file's name; asv hashes a longer one


def merge(directories: Sequence[Path], results: Path) -> list[str]:
    """Merges all that it can, and never changes its inputs. Returns what it could not merge."""
    problems: list[str] = []
    by_target = defaultdict(list)
    for path in _result_files(directories, results):
        # Only the paths are kept, since a long history would not fit in memory.
        if source := _read(path, problems):
            try:
                by_target[results / _place(source)].append(path)
            except Damaged as error:
                problems.append(f"{error}. It was skipped.")
    for target, paths in sorted(by_target.items()):
        try:
            with files.lock_result_file(target):
                _merge_file(target, paths, problems)
        except (SetupError, OSError) as error:
            problems.append(f"Nothing was merged into {target}: {error}")
    return list(dict.fromkeys(problems))


def _result_files(directories: Sequence[Path], results: Path) -> list[Path]:
    found: set[Path] = set()
    for directory in directories:
        if not directory.is_dir():
            raise SetupError(f"{directory} is not a directory")
        if not (paths := list(_walk(directory))):
            raise SetupError(f"{directory} holds no result files")
        found.update(path for path in paths if path.resolve().parent.parent != results.resolve())
    return sorted(found)


def _walk(directory: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, children, names in os.walk(directory, onerror=refuse, followlinks=True):
        # In a whole clone, these hold caches and environments.
        children[:] = [name for name in children if not name.startswith(".")]
        yield from (Path(parent, name) for name in names if _RESULT_FILE.fullmatch(name))


def _read(path: Path, problems: list[str]) -> Source | None:
    try:
        ledger = Ledger.read(path)
    except (Damaged, SetupError) as error:
        problems.append(f"{error}. It was skipped.")
        return None
    try:
        return Source(path, ledger, read_notes(path))
    except (Damaged, SetupError) as error:
        problems.append(f"{error}. The values were merged without these notes.")
        return Source(path, ledger, no_notes())


def _place(source: Source) -> Path:
    """Where asv looks for that machine, commit and environment, whatever the file is called now."""
    header = source.ledger.header
    machine, environment = header["params"]["machine"], header["env_name"]
    if not all(re.fullmatch(r"[^./\0][^/\0]*", name) for name in (machine, environment)):
        raise Damaged(source.path, "its machine or environment cannot name a file")
    if len(environment) > _LONGEST_ENVIRONMENT:
        environment = f"env-{hashlib.md5(environment.encode(), usedforsecurity=False).hexdigest()}"
    return Path(machine, f"{header['commit_hash'][:8]}-{environment}.json")


def _merge_file(target: Path, paths: Sequence[Path], problems: list[str]) -> None:
    sources = [source for path in paths if (source := _read(path, problems))]
    if not sources:
        return
    held = _read_target(target, problems)
    merged, conflicts = combine(held, sources)
    problems += conflicts
    _merge_machine(target.parent, paths, problems)
    before = _cells(held.ledger) if held else {}
    after = _cells(merged.ledger)
    changed = sum(cell != before.get(key) for key, cell in after.items())
    if not held or changed or merged.ledger.rows.keys() != held.ledger.rows.keys() or merged.notes != held.notes:
        merged.ledger.write(target)
        files.write_atomically(notes_path(target), files.to_json(merged.notes))
    print(
        terminal_text(f"{files.shown(target)}: {changed} of {len(after)} readings are new, from {len(paths)} file(s)")
    )


def _cells(ledger: Ledger) -> dict[Any, Any]:
    return {(name, point): cell for name, row in ledger.rows.items() for point, cell in row.cells.items()}


def _read_target(target: Path, problems: list[str]) -> Source | None:
    try:
        notes = read_notes(target)
    except Damaged as error:
        notes = no_notes()
        problems.append(f"{error}. It is now {files.set_aside(notes_path(target)).name}.")
    try:
        return Source(target, Ledger.read(target), notes) if target.exists() else None
    except Damaged as error:
        problems.append(f"{error}. It is now {files.set_aside(target).name}.")
        if notes_path(target).exists():
            files.set_aside(notes_path(target))  # They belong to values that may yet be rescued.
        return None


def _merge_machine(directory: Path, paths: Sequence[Path], problems: list[str]) -> None:
    """asv passes over a directory without this file."""
    target = directory / MACHINE_FILE
    fields: dict[str, Any] = {}
    for path in (*(path.with_name(target.name) for path in paths), target):
        try:
            fields |= {**json.loads(path.read_bytes())} if path.exists() else {}
        except (ValueError, TypeError):
            fate = f"is now {files.set_aside(path).name}" if path == target else "was skipped"
            problems.append(f"{path} is damaged. It {fate}.")
    text = files.to_json(fields | {"machine": directory.name, "version": MACHINE_VERSION})
    if not target.exists() or json.loads(target.read_bytes()) != json.loads(text):
        files.write_atomically(target, text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="nox -s merge --", description="Adds other results to results/.")
    parser.add_argument(
        "directories",
        nargs="*",
        type=Path,
        default=[SHARDS],
        metavar="DIR",
        help="searched for result files: a shard, a directory of shards, or another clone's results/ (default: shards)",
    )
    try:
        problems = merge(parser.parse_args(arguments).directories, files.ROOT / "results")
    except (SetupError, OSError) as error:
        options.fail(error)
    for problem in problems:
        say(problem)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
