"""A page for each suspect of a step, with what it did to the package. They stand in for a host such as GitHub."""

import html
from collections.abc import Container, Iterable
from pathlib import Path

from tracking import git
from tracking.results.history import Commit

DIRECTORY = "diffs"
_CLASSES = {"diff ": "file", "+++ ": "", "--- ": "", "@@": "hunk", "+": "added", "-": "removed"}
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; }
body { margin: 24px; font: 14px/1.45 system-ui, sans-serif; }
h1 { font-size: 19px; }
pre { font: 12.5px/1.45 ui-monospace, Menlo, Consolas, monospace; white-space: pre-wrap; overflow-wrap: anywhere; }
span { display: block; }
.file { margin-top: 20px; padding-top: 8px; border-top: 1px solid #8886; font-weight: 700; }
.hunk { background: #2f6fed1f; }
.added { background: #2ea04329; }
.removed { background: #f8514929; }
</style>
"""


def write(commits: Iterable[Commit], root: Path, html_dir: Path, whole: Container[Commit] = ()) -> None:
    """Those in `whole` also show what they did outside the package."""
    (html_dir / DIRECTORY).mkdir(exist_ok=True)
    for commit in commits:
        (html_dir / DIRECTORY / f"{commit.hash}.html").write_text(
            _page(commit, root, commit in whole), encoding="utf-8"
        )


def _page(commit: Commit, root: Path, is_whole: bool) -> str:
    # Unlike `git show`, these run no diff program that the user has configured.
    body = git.text("rev-list", "-1", "--encoding=UTF-8", "--format=%b", commit.hash, root=root).partition("\n")[2]
    options = ("--patch", "--find-renames", "--full-index", "--root", "--no-commit-id", "--diff-merges=first-parent")
    paths = (":!results", ":!html") if is_whole else (git.PACKAGE,)
    lines = git.text("diff-tree", *options, commit.hash, "--", *paths, root=root).split("\n")
    patch = "".join(_line(line) for line in lines if line and not line.startswith("index "))
    title = html.escape(f"{commit.hash[:8]} {commit.subject}")
    patch = patch or f"It leaves {git.PACKAGE}/ as it was."
    return f"{_HEAD}<title>{title}</title>\n<h1>{title}</h1>\n<pre>{html.escape(body)}</pre>\n<pre>{patch}</pre>\n"


def _line(line: str) -> str:
    style = next((name for start, name in _CLASSES.items() if line.startswith(start)), "")
    return f'<span class="{style}">{html.escape(line)}</span>'
