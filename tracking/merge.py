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
from tracking.results import result_file
from tracking.results.combine import combine
from tracking.results.result_file import MACHINE_FILE, MACHINE_VERSION, Damaged, ResultFile, notes_path
from tracking.runner.shards import SHARDS
from tracking.text import quiet_on_closed_pipe, say, terminal_text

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


def _read(path: Path, problems: list[str]) -> ResultFile | None:
    try:
        source = result_file.read(path)
    except Damaged as error:
        problems.append(f"{error}. It was skipped.")
        return None
    if source.damaged_notes:
        problems.append(f"{source.damaged_notes}. The values were merged without these notes.")
    return source


def _place(source: ResultFile) -> Path:
    """Where asv looks for that machine, commit and environment, whatever the file is called now."""
    machine, environment = source.machine, source.environment
    if not all(re.fullmatch(r"[^./\0][^/\0]*", name) for name in (machine, environment)):
        raise Damaged(source.path, "its machine or environment cannot name a file")
    if len(environment) > _LONGEST_ENVIRONMENT:
        environment = f"env-{hashlib.md5(environment.encode(), usedforsecurity=False).hexdigest()}"
    return Path(machine, f"{source.commit[:8]}-{environment}.json")


def _merge_file(target: Path, paths: Sequence[Path], problems: list[str]) -> None:
    sources = [source for path in paths if (source := _read(path, problems))]
    if not sources:
        return
    held = _read_target(target, problems)
    merged, conflicts = combine(held, sources)
    problems += conflicts
    _merge_machine(target.parent, paths, problems)
    before, after = _readings(held) if held else {}, _readings(merged)
    changed = sum(reading != before.get(key) for key, reading in after.items())
    is_same = held and _beside_readings(held) == _beside_readings(merged)
    if changed or not is_same:
        # The notes first, so that no carried value is ever without its mark.
        merged.write_notes(target)
        merged.write(target)
    summary = f"{files.shown(target)}: {changed} of {len(after)} readings are new, from {len(paths)} file(s)"
    print(terminal_text(summary))


def _readings(result: ResultFile) -> dict[Any, Any]:
    return {(name, point): reading for name, row in result.rows.items() for point, reading in row.readings.items()}


def _beside_readings(result: ResultFile) -> tuple[Any, ...]:
    return result.rows.keys(), result.setups, result.missing, result.package, result.traces


def _read_target(target: Path, problems: list[str]) -> ResultFile | None:
    try:
        held = result_file.read(target) if target.exists() else None
    except Damaged as error:
        problems.append(error.set_aside())
        if notes_path(target).exists():
            Damaged(notes_path(target), "they belong to values that may yet be rescued").set_aside()
        return None
    if held and held.damaged_notes:
        problems.append(held.damaged_notes.set_aside())
    return held


def _merge_machine(directory: Path, paths: Sequence[Path], problems: list[str]) -> None:
    """asv passes over a directory without this file."""
    target = directory / MACHINE_FILE
    fields: dict[str, Any] = {}
    for path in (*(path.with_name(target.name) for path in paths), target):
        try:
            fields |= {**json.loads(path.read_bytes())} if path.exists() else {}
        except (ValueError, TypeError):
            error = Damaged(path, "it is not a JSON object")
            problems.append(error.set_aside() if path == target else f"{error}. It was skipped.")
    text = files.to_json(fields | {"machine": directory.name, "version": MACHINE_VERSION})
    if not target.exists() or json.loads(target.read_bytes()) != json.loads(text):
        files.write_atomically(target, text)


@quiet_on_closed_pipe()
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
