"""The curves of asv's site. asv's own graphs work through every slot of every commit, and most slots are empty."""

import math
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from asv import step_detect, util
from asv.graph import Graph, GraphSet, resample_data

from benchmarks.harness.sets import Point
from tracking import stored
from tracking.stored import Reading

# The first revision and the one after the last; the median, the least value and the mean deviation.
Step = tuple[int, int, float, float, float]
# Most curves stay within this, a fifth of what asv calls a regression. A search costs as much on them as on any other.
_FLAT = 0.01


class SparseGraph(Graph):
    """One benchmark on one machine and environment. It saves what asv's would, and asv finds its steps."""

    def __init__(self, benchmark: dict[str, Any], params: dict[str, str | None]) -> None:
        super().__init__(benchmark["name"], params)
        self._points = stored.points_of(benchmark)
        self._indices = {point: index for index, point in enumerate(self._points)}
        self.values: dict[int, dict[int, float]] = {}  # by revision, then index
        self._curves: dict[int, list[tuple[int, float, float | None]]] = {}  # by index: revision, value and weight
        self._found: list[list[Step]] | None = None

    def add(self, revision: int, readings: dict[Point, Reading]) -> None:
        """Revisions must come in order."""
        values = self.values[revision] = {}
        for point, (value, low, high, _) in readings.items():
            if value is not None and (index := self._indices.get(point)) is not None:
                values[index] = float(value)
                weight = 2 / (high - low) if low is not None and high is not None and high > low else None
                self._curves.setdefault(index, []).append((revision, float(value), weight))

    def get_steps(self) -> list[list[Step]]:
        if self._found is None:
            self._found = [_steps(self._curves.get(index, [])) for index in range(len(self._points))]
        return self._found

    def save(self, html_dir: Path) -> None:
        measured = [revision for revision, values in self.values.items() if values]
        rows = []
        for revision, values in self.values.items():
            if measured and measured[0] <= revision <= measured[-1]:
                row: list[float | None] = [None] * len(self._points)
                for index, value in values.items():
                    row[index] = value
                rows.append((revision, row))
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


def _steps(curve: list[tuple[int, float, float | None]]) -> list[Step]:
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
