"""Commits by name and by range, with errors that name the cause."""

import re
import shlex
import subprocess
from collections.abc import Iterable
from pathlib import Path

from tracking import SetupError
from tracking.files import ROOT

PACKAGE = "attnkern"


def output(*arguments: str, root: Path = ROOT, stdin: bytes | None = None) -> bytes:
    done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, input=stdin)
    if done.returncode:
        raise SetupError(f"Cannot read the commits of {root}: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def text(*arguments: str, root: Path = ROOT) -> str:
    return output(*arguments, root=root).decode(errors="replace").strip()


def is_shallow(root: Path = ROOT) -> bool:
    return text("rev-parse", "--is-shallow-repository", root=root) == "true"


def commit_named(name: str, root: Path = ROOT) -> str:
    try:
        found = text("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}", root=root)
    except (SetupError, ValueError):
        found = ""
    # A negated name verifies too.
    if not found.isalnum():
        raise _unknown(f"{name!r} is not a commit of this repository", root)
    return found


def commit_or_prefix(name: str, root: Path = ROOT) -> str:
    """For stored results, which may be of a commit that this clone lacks."""
    try:
        return commit_named(name, root)
    except SetupError:
        if re.fullmatch("[0-9a-f]+", name):
            return name
        raise


def commits_in(range_spec: str, root: Path = ROOT) -> list[str]:
    """The first-parent line, newest first, as asv reads a range."""
    try:
        return text("rev-list", "--first-parent", *shlex.split(range_spec), "--", root=root).split()
    except (SetupError, ValueError):
        raise _unknown(f"{range_spec!r} is not a range of this repository's commits", root) from None


def packages(commits: Iterable[str], root: Path = ROOT) -> dict[str, str]:
    """The hash of the package's tree, which depends on its content alone, for each known commit that has one."""
    hashes = list(commits)
    questions = "".join(f"{commit}:{PACKAGE}\n" for commit in hashes).encode()
    answers = output("cat-file", "--batch-check=%(objectname)", root=root, stdin=questions).decode().splitlines()
    return {commit: tree for commit, tree in zip(hashes, answers, strict=True) if tree.isalnum()}


def tags(root: Path = ROOT) -> dict[str, list[str]]:
    """Their names, by commit."""
    found: dict[str, list[str]] = {}
    listing = text("tag", "--no-column", "--format=%(objectname) %(*objectname) %(refname:strip=2)", root=root)
    for own, annotated, name in (line.split(" ") for line in listing.split("\n") if line):
        found.setdefault(annotated or own, []).append(name)
    return {commit: sorted(names) for commit, names in found.items()}


def _unknown(message: str, root: Path) -> SetupError:
    return SetupError(message + ", which is a shallow clone: run `git fetch --unshallow`" * is_shallow(root))
