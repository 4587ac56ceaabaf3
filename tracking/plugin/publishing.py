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

from tracking import charts, dashboard, files, history
from tracking.plugin import site
from tracking.plugin.errors import as_user_errors
from tracking.text import terminal_text

# git ignores all of it but the charts, so only here is it safe to delete what an earlier publishing left.
_OWN_DIRECTORY = files.ROOT / "html"


@as_user_errors()
def publish(conf: Any, range_spec: str | None = None, pull: bool = True) -> None:
    """Stands in for asv's, which deletes the directory before it reads anything. A local repository needs no pull."""
    html_dir, results_dir = Path(conf.html_dir).resolve(), Path(conf.results_dir).resolve()
    if results_dir.is_relative_to(html_dir) or html_dir.is_relative_to(results_dir):
        raise util.UserError(f"Cannot publish to {html_dir}: the site needs a directory apart from {results_dir}.")
    if not importlib.util.find_spec("plotly"):
        raise util.UserError("The dashboard needs Plotly: `pip install plotly`.")
    everything = history.load(Path(conf.repo), results_dir)
    for left_out in everything.damaged:
        log.warning(terminal_text(f"Skipping {left_out.path}, which is damaged: {left_out.reason}"))
    for left_out in everything.strays:
        log.warning(terminal_text(f"Leaving out {left_out.path}: {left_out.reason}"))
    repo = get_repo(conf)
    chosen = everything if range_spec is None else everything.only(_hashes(repo, range_spec))

    try:
        with _staged(html_dir) as staging:
            log.info(f"Publishing {len(chosen.results)} result files")
            site.write(chosen, staging, conf, repo)
            dashboard.write(chosen, staging)
            # The charts are tracked, so a look at a range must not redraw them.
            charts.write(everything, staging)
    except OSError as error:
        raise util.UserError(f"Cannot publish to {html_dir}: {error}") from None
    log.info(f"Open {html_dir / 'dashboard.html'}, or serve asv's pages with `asv preview`")


def _hashes(repo: Any, range_spec: str) -> set[str]:
    try:
        return set(repo.get_hashes_from_range(range_spec))
    except (util.ProcessError, ValueError):
        raise util.UserError(f"{range_spec!r} is not a range of commits.") from None


@contextlib.contextmanager
def _staged(html_dir: Path) -> Iterator[Path]:
    """An empty directory, whose files go to `html_dir` if all goes well. Until then the old site stays whole."""
    html_dir.mkdir(parents=True, exist_ok=True)
    # Inside, where git ignores what a killed process leaves behind.
    staging = html_dir / ".staging"
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, lock := os.open(html_dir, os.O_RDONLY))
        # Some network file systems cannot lock a directory.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        _remove(staging)
        staging.mkdir()
        stack.callback(_remove, staging)
        yield staging
        _move_in(staging, html_dir)


def _move_in(staging: Path, html_dir: Path) -> None:
    """Each chart is replaced in one step, and none is ever deleted."""
    for chart in sorted(staging.glob(f"{charts.DIRECTORY}/*")):
        (html_dir / charts.DIRECTORY).mkdir(exist_ok=True)
        chart.replace(html_dir / charts.DIRECTORY / chart.name)
    new = {path.name for path in staging.iterdir()} - {charts.DIRECTORY}
    for old in list(html_dir.iterdir()):
        if old.name in new or (html_dir == _OWN_DIRECTORY and old.name not in (staging.name, charts.DIRECTORY)):
            _remove(old)
    for name in new:
        (staging / name).replace(html_dir / name)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
