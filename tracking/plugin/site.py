"""asv's own site. Its pages and its search for regressions are asv's; what they are given comes from a History."""

import functools
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import asv
from asv import util
from asv.plugins.regressions import Regressions
from asv.plugins.summarygrid import SummaryGrid
from asv.plugins.summarylist import SummaryList

from tracking.history import History
from tracking.plugin import feed
from tracking.plugin.graphs import SparseGraph, SparseGraphs
from tracking.stored import MACHINE_VERSION

_BRANCH = "HEAD"
# By page: before what a link to the dashboard goes. Without a network, the first page leads to the second.
_LINKS = {
    "index.html": ('<li id="nav-li-graphdisplay">', '<li><a href="dashboard.html">Dashboard</a></li>\n'),
    "error.html": ("</body>", '<p>The <a href="dashboard.html">dashboard</a> needs no network.</p>\n'),
}


def write(history: History, html_dir: Path, conf: Any, repo: Any) -> None:
    """A commit's revision is its place in the history. asv would count the commits of every branch in the clone."""
    _copy_pages(html_dir)
    graphs = _graphs(history)
    graphs.save(html_dir)

    class RegressionsWithSubjects(Regressions):
        @classmethod
        def _save_feed(cls, _conf: Any, _benchmarks: Any, regressions: list[Any], *_: Any) -> None:
            feed.write(history, regressions, html_dir / "regressions.xml", conf)

    # A slow commit slows many points, and asv asks git about each.
    repo.get_hashes_from_range = functools.cache(repo.get_hashes_from_range)
    publishers = (SummaryGrid, SummaryList, RegressionsWithSubjects)
    staged_conf = SimpleNamespace(**vars(conf) | {"html_dir": html_dir})
    for publisher in publishers:
        publisher.publish(staged_conf, repo, history.benchmarks, graphs, history.positions)

    index = _index(history, graphs, conf, repo)
    index["pages"] = [[publisher.name, publisher.button_label, publisher.description] for publisher in publishers]
    util.write_json(html_dir / "index.json", index, compact=True)
    # The pages add this to their requests, to get past a browser's cache. asv would give the time of day.
    util.write_json(html_dir / "info.json", {"asv-version": asv.__version__, "timestamp": _last_measured(history)})


def _copy_pages(html_dir: Path) -> None:
    for source in Path(asv.__file__).with_name("www").iterdir():
        if source.name in _LINKS:
            place, link = _LINKS[source.name]
            page = source.read_text(encoding="utf-8").replace(place, link + place)
            (html_dir / source.name).write_text(page, encoding="utf-8")
        elif source.is_file():
            shutil.copyfile(source, html_dir / source.name)


def _graphs(history: History) -> SparseGraphs:
    keys = sorted({key for result in history.results for key in result.params})
    graphs: dict[tuple[str, str], SparseGraph] = {}
    for result in history.results:
        params = {key: _label(result.params[key]) if key in result.params else None for key in keys}
        params["branch"] = _BRANCH
        directory = SparseGraph.get_file_path(params, "")
        for name, readings in result.readings.items():
            if (name, directory) not in graphs:
                graphs[name, directory] = SparseGraph(history.benchmarks[name], params)
            graphs[name, directory].add(history.positions[result.commit], readings)
    return SparseGraphs(graphs[key] for key in sorted(graphs))


def _index(history: History, graphs: SparseGraphs, conf: Any, repo: Any) -> dict[str, Any]:
    combinations = list({str(graph.params): graph.params for _, graph in graphs}.values())
    params: dict[str, set[str | None]] = {"branch": {_BRANCH}, "machine": set()}
    for combination in combinations:
        for key, value in combination.items():
            params.setdefault(key, set()).add(value)
    tags = {_label(tag): history.positions.get(commit) for tag, commit in sorted(repo.get_tags().items())}
    return {
        "project": conf.project,
        "project_url": conf.project_url,
        "show_commit_url": conf.show_commit_url,
        "hash_length": conf.hash_length,
        "revision_to_hash": {revision: commit.hash for revision, commit in enumerate(history.commits)},
        "revision_to_date": {revision: 1000 * commit.date for revision, commit in enumerate(history.commits)},
        "params": {key: sorted(values, key=str) for key, values in params.items()},
        "graph_param_list": combinations,
        "benchmarks": history.benchmarks,
        "machines": {
            name: {"machine": name, "version": MACHINE_VERSION} for name in sorted(params["machine"], key=str)
        },
        "tags": {tag: revision for tag, revision in tags.items() if revision is not None},
    }


def _last_measured(history: History) -> int:
    firsts = (next(iter(found.values())) for result in history.results for found in result.readings.values() if found)
    return max((reading.started_at or 0 for reading in firsts), default=0)


def _label(text: str) -> str:
    """asv's pages put names into their markup as they are."""
    return re.sub(r"""[<>&"']""", "_", text)
