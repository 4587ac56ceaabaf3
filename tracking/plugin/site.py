"""asv's own site. Its pages and its search for regressions are asv's; its graphs and feed are made from a History.

asv's graphs would work through every slot of every commit, and most are empty. Its feed would depend on the clock.
"""

import dataclasses
import functools
import graphlib
import html
import itertools
import math
import re
import shutil
import statistics
import urllib.parse
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import asv
from asv import feed, step_detect, util
from asv.graph import Graph, GraphSet, resample_data
from asv.plugins.regressions import Regressions
from asv.plugins.summarygrid import SummaryGrid
from asv.plugins.summarylist import SummaryList

from benchmarks.harness.sets import Point
from tracking.results import result_file
from tracking.results.history import Commit, History
from tracking.results.result_file import MACHINE_VERSION, Reading

# By page: before what a link to the dashboard goes. Without a network, the first page leads to the second.
_LINKS = {
    "index.html": ('<li id="nav-li-graphdisplay">', '<li><a href="dashboard.html">Dashboard</a></li>\n'),
    "error.html": ("</body>", '<p>The <a href="dashboard.html">dashboard</a> needs no network.</p>\n'),
}
# The first revision and the one after the last; the median, the least value and the mean deviation.
_Segment = tuple[int, int, float, float, float]
# Most curves stay within this, a fifth of what asv calls a regression. A search costs as much on them as on any other.
_FLAT = 0.01


class SparseGraph(Graph):
    """One benchmark on one machine and environment. It saves what asv's would, and asv finds its steps."""

    def __init__(self, benchmark: dict[str, Any], params: dict[str, str | None]) -> None:
        super().__init__(benchmark["name"], params)
        self._points = result_file.points_of(benchmark)
        self._is_scalar = not benchmark["params"]
        self._indices = {point: index for index, point in enumerate(self._points)}
        self.values: dict[int, dict[int, float]] = {}  # by revision, then index
        self._curves: dict[int, list[tuple[int, float, float | None]]] = {}  # by index: revision, value and weight
        self._found: list[list[_Segment]] | None = None

    def add(self, revision: int, readings: dict[Point, Reading]) -> None:
        """Revisions must come in order."""
        values = self.values[revision] = {}
        for point, reading in readings.items():
            if reading.value is not None and (index := self._indices.get(point)) is not None:
                values[index], (low, high) = float(reading.value), reading.interval or (0, 0)
                weight = 2 / (high - low) if high > low else None
                self._curves.setdefault(index, []).append((revision, values[index], weight))

    def get_steps(self) -> list[list[_Segment]] | list[_Segment]:
        if self._found is None:
            self._found = [_steps(self._curves.get(index, [])) for index in range(len(self._points))]
        return self._found[0] if self._is_scalar else self._found

    def save(self, html_dir: Path) -> None:
        measured = [revision for revision, values in self.values.items() if values]
        rows = []
        for revision, values in self.values.items():
            if measured and measured[0] <= revision <= measured[-1]:
                row: list[float | None] = [None] * len(self._points)
                for index, value in values.items():
                    row[index] = value
                rows.append((revision, row[0] if self._is_scalar else row))
        util.write_json(html_dir / f"{self.path}.json", rows, compact=True)


class SparseGraphs(GraphSet):
    def __init__(self, graphs: Iterable[SparseGraph]) -> None:
        super().__init__()
        for graph in graphs:
            self._graphs[graph.path] = graph
            self._groups.setdefault(graph.benchmark_name, []).append(graph)

    def get_summary_graphs(self, dots: Any = None) -> Iterable[Graph]:
        for name, graphs in self._groups.items():
            summary = Graph(name, {"summary": ""})
            for revision, level in resample_data(_levels(graphs)):
                summary.add_data_point(revision, level)
            yield summary


def write_site(branches: Sequence[History], html_dir: Path, conf: Any, repo: Any) -> None:
    """A commit's revision is its place in the history. asv would count the commits of every branch in the clone."""
    _copy_pages(html_dir)
    history = _joined(branches)
    graphs = _graphs(branches, history.positions)
    graphs.save(html_dir)

    class RegressionsWithSubjects(Regressions):
        @classmethod
        def _save_feed(cls, _conf: Any, _benchmarks: Any, regressions: list[Any], *_: Any) -> None:
            _write_feed(history, regressions, html_dir / "regressions.xml", conf)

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


def _joined(branches: Sequence[History]) -> History:
    """All their commits, each after those that it follows on some branch."""
    order: graphlib.TopologicalSorter[Commit] = graphlib.TopologicalSorter()
    for branch in branches:
        for index, commit in enumerate(branch.commits):
            order.add(commit, *branch.commits[max(0, index - 1) : index])
    results = [result for branch in branches for result in branch.results]
    return dataclasses.replace(branches[0], commits=list(order.static_order()), results=results)


def _graphs(branches: Sequence[History], revisions: dict[str, int]) -> SparseGraphs:
    keys = sorted({key for branch in branches for result in branch.results for key in result.params})
    graphs: dict[tuple[str, str], SparseGraph] = {}
    for branch in branches:
        for result in branch.results:
            params = {key: _label(result.params[key]) if key in result.params else None for key in keys}
            params["branch"] = _label(branch.branch)
            directory = SparseGraph.get_file_path(params, "")
            for name, readings in result.readings.items():
                if (name, directory) not in graphs:
                    graphs[name, directory] = SparseGraph(branch.benchmarks[name], params)
                graphs[name, directory].add(revisions[result.commit], readings)
    return SparseGraphs(graphs[key] for key in sorted(graphs))


def _index(history: History, graphs: SparseGraphs, conf: Any, repo: Any) -> dict[str, Any]:
    combinations = list({str(graph.params): graph.params for _, graph in graphs}.values())
    params: dict[str, set[str | None]] = {"branch": {_label(history.branch)}, "machine": set()}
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
    rows = (row for result in history.results for row in result.rows.values() if row.readings)
    return max((row.started_at or 0 for row in rows), default=0)


def _label(text: str) -> str:
    """asv's pages put names into their markup as they are."""
    return re.sub(r"""[<>&"']""", "_", text)


def _steps(curve: list[tuple[int, float, float | None]]) -> list[_Segment]:
    if not curve:
        return []
    revisions, values, weights = zip(*curve, strict=True)
    if max(values) <= (1 + _FLAT) * min(values):
        median = statistics.median(values)
        deviation = statistics.fmean(abs(value - median) for value in values)
        return [(revisions[0], revisions[-1] + 1, median, min(values), deviation)]
    return [
        (revisions[start], revisions[stop - 1] + 1, median, least, deviation)
        for start, stop, median, least, deviation in step_detect.detect_steps(values, weights)
    ]


def _levels(graphs: list[SparseGraph]) -> list[tuple[int, float]]:
    """A thumbnail, which moves by the mean change of the points that were measured before.

    asv's is the mean of whatever a commit holds, so that a run of more cases would pass for a change of speed.
    """
    levels, level = [], None
    last: dict[tuple[int, int], float] = {}
    for revision in sorted({revision for graph in graphs for revision in graph.values}):
        logs = {
            (number, index): math.log(value)
            for number, graph in enumerate(graphs)
            for index, value in graph.values.get(revision, {}).items()
            if value > 0
        }
        if not logs:
            continue
        if level is None:
            level = statistics.fmean(logs.values())
        elif changes := [value - last[key] for key, value in logs.items() if key in last]:
            level += statistics.fmean(changes)
        last |= logs
        levels.append((revision, float(f"{math.exp(level):.5g}")))
    return levels


def _write_feed(history: History, regressions: list[Any], path: Path, conf: Any) -> None:
    """`regressions` are the rows of asv's regressions.json."""
    entries = []
    for name, _, graph_params, index, last, best, jumps in regressions:
        benchmark = history.benchmarks[name.partition("(")[0]]
        point = next(itertools.islice(itertools.product(*benchmark["params"]), index or 0, None))
        query = graph_params | {f"p-{axis}": value for axis, value in zip(benchmark["param_names"], point, strict=True)}
        for good, bad, before, after in jumps:
            # `good` is None where one commit is to blame.
            ends = [history.commits[revision] for revision in (good, bad) if revision is not None]
            hashes = [commit.hash for commit in ends]
            link = f"index.html#{benchmark['name']}?{urllib.parse.urlencode(query | {'commits': '-'.join(hashes)})}"
            change = f"{after / before - 1:.2%}" if before else f"{after:.2g} {benchmark['unit']}"
            old, new, now, least = (util.human_value(value, benchmark["unit"]) for value in (before, after, last, best))
            story = f"{_blame(ends)}. From {old} to {new}. It is now {now}, and was {least} at best."
            content = f'<a href="{html.escape(link)}">{html.escape(change)} regression</a> {html.escape(story)}'
            identity = [name, *hashes, *map(str, graph_params.values())]
            entries.append(feed.FeedEntry(f"{change} {name}", _date(ends[-1].date), link, content, identity))
    entries.sort(key=lambda entry: entry.updated, reverse=True)
    feed.write_atom(
        str(path),
        entries,
        title=f"{conf.project} performance regressions",
        author="Airspeed Velocity",
        address=f"{conf.project}.asv",
        updated=entries[0].updated if entries else _date(0),
    )


def _blame(ends: list[Commit]) -> str:
    # XML has no way to spell most control characters.
    subject = "".join(character if character.isprintable() else " " for character in ends[-1].subject)
    start = "in" if len(ends) == 1 else f"after {ends[0].hash[:8]}, up to"
    return f"{start} commit {ends[-1].hash[:8]}: {subject}"


def _date(seconds: int) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
