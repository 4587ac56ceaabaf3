"""`asv publish`: asv's site, the dashboard and the README's charts, from the committed results alone."""

import contextlib
import fcntl
import importlib.util
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asv import util
from asv.console import log
from asv.repo import get_repo

from tracking import SetupError, files, git
from tracking.analysis import accepted
from tracking.plugin import site
from tracking.publish import charts, dashboard, diffs
from tracking.results import history
from tracking.text import terminal_text

# In the site's directory: the list of the files that publishing wrote, and the place where it writes the next ones.
_MANIFEST, _STAGING = ".published", ".published-next"
# git tracks these, so a fresh clone has them without a manifest.
_TRACKED_CHARTS = files.ROOT / "html" / charts.DIRECTORY


def publish(conf: Any, range_spec: str | None = None, pull: bool = True) -> int:
    """Stands in for asv's, which deletes the directory before it reads anything. A local repository needs no pull.

    The status is 1 if the site lacks a damaged file.
    """
    html_dir, results_dir = Path(conf.html_dir).resolve(), Path(conf.results_dir).resolve()
    if results_dir.is_relative_to(html_dir) or html_dir.is_relative_to(results_dir):
        raise util.UserError(f"Cannot publish to {html_dir}: the site needs a directory apart from {results_dir}.")
    if not importlib.util.find_spec("plotly"):
        raise util.UserError("The dashboard needs Plotly: `pip install plotly`.")
    root = Path(conf.repo)
    everything, *_ = branches = list(history.load_branches(root, results_dir, conf.branches).values())
    entries = {branch.branch: _accepted(branch, root) for branch in branches}
    for left_out in everything.damaged:
        log.warning(terminal_text(f"Skipping {left_out.path}, which is damaged: {left_out.reason}"))
    for left_out in everything.off_branch:
        log.warning(terminal_text(f"Leaving out {left_out.path}: {left_out.reason}"))
    repo = get_repo(conf)
    if range_spec is not None:
        hashes = set(git.commits_in(range_spec, root))
        branches = [branch.only(hashes) for branch in branches]
    # asv's default is "#".
    commit_url = conf.show_commit_url if str(conf.show_commit_url).startswith(("https://", "http://")) else ""

    try:
        with _staged(html_dir) as staging:
            log.info(f"Publishing {len({result.path for each in branches for result in each.results})} result files")
            site.write_site(branches, staging, conf, repo)
            data = dashboard.write(branches[0], staging, dashboard.Extras(branches[1:], entries, commit_url))
            if not commit_url:
                diffs.write(dashboard.suspects(data), root, staging, dashboard.outside_suspects(data))
            # The charts are tracked, so a look at a range must not redraw them.
            charts.write(everything, staging)
    except OSError as error:
        raise util.UserError(f"Cannot publish to {html_dir}: {error}") from None
    if range_spec is None:
        _name_idle_entries(root, dashboard.used_entries(data))
    log.info(f"Open {html_dir / 'dashboard.html'}, or serve asv's pages with `asv preview`")
    return int(bool(everything.damaged))


def _accepted(branch: history.History, root: Path) -> list[accepted.Entry]:
    return accepted.on_line(accepted.load(root, branch.branch), branch.positions, branch.branch, root)


def _name_idle_entries(root: Path, used: set[int]) -> None:
    """No error: the gate sees steps that are too small for the dashboard, and commits that were never measured."""
    for entry in accepted.load(root):
        if entry.number in used:
            continue
        if entry.commit:
            why = f"no stored regression of commit {entry.commit[:8]} fits its names, kind and at_most"
        else:
            why = (
                f"this clone has no commit {entry.named}" if entry.named else "it is not committed, and names no commit"
            )
        log.warning(f"{accepted.FILE}, entry {entry.number}, accepts nothing on the dashboard: {why}.")


@contextlib.contextmanager
def _staged(html_dir: Path) -> Iterator[Path]:
    """An empty directory, whose files go to `html_dir` if all goes well. Until then the old site stays whole."""
    html_dir.mkdir(parents=True, exist_ok=True)
    # Inside, where git ignores what a killed process leaves behind.
    staging = html_dir / _STAGING
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, lock := os.open(html_dir, os.O_RDONLY))
        # Some network file systems cannot lock a directory.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        yield staging
        _move_in(staging, html_dir)


def _move_in(staging: Path, html_dir: Path) -> None:
    """Replaces and removes only files that publishing wrote. It never removes a chart."""
    manifest = html_dir / _MANIFEST
    new = {str(path.relative_to(staging)) for path in staging.rglob("*") if path.is_file()}
    if manifest.exists():
        old = {name for name in manifest.read_text("utf-8").splitlines() if _is_inside(html_dir / name, html_dir)}
    else:
        old = new if _is_site(html_dir) else set()
    for name in sorted(new - old):
        if os.path.lexists(target := html_dir / name) and target.parent != _TRACKED_CHARTS:
            raise SetupError(f"Cannot publish to {html_dir}: it would replace {name}, which it did not write.")
    stale = {name for name in old - new if Path(name).parent.name != charts.DIRECTORY}
    # First, so that a run that is killed leaves no file off the list.
    files.write_atomically(manifest, *(f"{name}\n" for name in sorted(old | new)))
    for name in new:
        (html_dir / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(html_dir / name)
    for name in stale:
        (html_dir / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            os.removedirs((html_dir / name).parent)
    files.write_atomically(manifest, *(f"{name}\n" for name in sorted((old | new) - stale)))


def _is_inside(path: Path, directory: Path) -> bool:
    return directory in path.resolve().parents


def _is_site(directory: Path) -> bool:
    """One from asv alone, or one that was copied without its hidden files."""
    info = directory / "info.json"
    return info.is_file() and b'"asv-version"' in info.read_bytes()
