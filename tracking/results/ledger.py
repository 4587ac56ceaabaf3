"""A result file in asv's format, held in memory to be added to.

A point is saved while the card waits, so only its own case is turned into text again. asv would rebuild the whole file.
"""

import ast
import functools
import itertools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from asv_runner.statistics import compute_stats

from benchmarks.harness.sets import Point
from tracking import SetupError
from tracking.files import to_json, write_atomically
from tracking.results import result_file

_STATISTICS = ("ci_99_a", "ci_99_b", "q_25", "q_75", "number", "repeat")
_POINT_COLUMNS = ("result", *(f"stats_{name}" for name in _STATISTICS), "samples")
_COLUMNS = ("result", "params", "version", "started_at", "duration", *_POINT_COLUMNS[1:], "profile")


class Cell(NamedTuple):
    """One reading of one point."""

    value: float | None  # None is a failure
    ci_99_a: float | None = None
    ci_99_b: float | None = None
    q_25: float | None = None
    q_75: float | None = None
    number: int | None = None
    repeat: int | None = None
    samples: list[float] | None = None

    @classmethod
    def of_samples(cls, samples: Sequence[float], number: int = 1) -> Self:
        median, statistics = compute_stats(samples, number)
        # asv rounds its statistics to five digits. A median of two such samples has six.
        spread = (float(f"{statistics[name]:.5g}") for name in _STATISTICS[:4])
        return cls._make((float(f"{median:.7g}"), *spread, number, len(samples), list(samples)))


_UNMEASURED = tuple(map(json.dumps, Cell(math.nan)))


class Row:
    """One benchmark. It lists only the cases that were run, since every listed point takes room in the file."""

    def __init__(self, version: str, cases: Iterable[str] = (), variants: Iterable[str] = ()) -> None:
        self.version = version
        self.cases, self.variants = tuple(cases), tuple(variants)
        self.started_at: int | None = None  # of the last point, in milliseconds since 1970
        self.cells: dict[Point, Cell] = {}  # without those that were skipped or not measured; changed by `put`
        self._texts: dict[str, tuple[str, ...]] = {}  # each case's part of each column
        self._text: str | None = None

    @property
    def measured(self) -> set[Point]:
        return {point for point, cell in self.cells.items() if cell.value is not None}

    def put(self, point: Point, cell: Cell | None) -> None:
        self.cells.pop(point, None)
        self._texts.pop(point[0], None)
        self._text = None
        if cell is not None:
            self.cells[point] = cell

    def widen(self, cases: Iterable[str], variants: Iterable[str], order: Sequence[Sequence[str]]) -> None:
        """Adds to the axes. They follow `order`, the suite's axes, and names that it lacks come last."""
        self.cases = _in_order({*self.cases, *cases}, order[0])
        self.variants = _in_order({*self.variants, *variants}, order[1])
        self._texts, self._text = {}, None

    def text(self) -> str:
        if self._text is None:
            for case in set(self.cases) - self._texts.keys():
                cells = (self.cells.get((case, variant)) for variant in self.variants)
                self._texts[case] = tuple(map(",".join, zip(*map(_entries, cells), strict=True)))
            empty = ",".join(["null"] * len(self.variants))
            by_column = zip(*(self._texts[case] for case in self.cases), strict=True)
            columns = {
                name: f"[{','.join(column)}]"
                for name, column in zip(_POINT_COLUMNS, by_column, strict=False)
                if name == "result" or column.count(empty) < len(column)
            }
            params = [list(map(repr, axis)) for axis in (self.cases, self.variants)]
            whole = {"params": params, "version": self.version, "started_at": self.started_at}
            columns |= {name: to_json(value, compact=True) for name, value in whole.items()}
            # asv leaves off trailing columns that are empty.
            count = max(map(_COLUMNS.index, columns)) + 1
            self._text = f"[{','.join(columns.get(name, 'null') for name in _COLUMNS[:count])}]"
        return self._text


@dataclass
class Ledger:
    header: dict[str, Any]  # the commit, the machine and the environment
    rows: dict[str, Row] = field(default_factory=dict)  # by benchmark, as in "forward.Gpu.track_ratio"

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises Damaged, or SetupError for a file that may be whole but cannot be used."""
        _refuse_other_format(path)
        result_file.read(path)  # It checks all but the samples and what only asv reads.
        data = json.loads(path.read_bytes())
        if absent := [key for key in ("date", "python", "requirements") if key not in data]:
            raise result_file.Damaged(path, f"it lacks {absent[0]!r}")
        columns = data.pop("result_columns")
        try:
            rows = {name: _row(dict(zip(columns, row, strict=False))) for name, row in data.pop("results").items()}
        except (ValueError, TypeError, OverflowError):
            raise result_file.Damaged(path, "its samples or statistics are not numbers for each point") from None
        return cls(data, rows)

    def write(self, path: Path) -> None:
        header: dict[str, Any] = {"env_vars": {}, "durations": {}} | self.header
        header |= {"version": result_file.RESULT_VERSION, "result_columns": _COLUMNS}
        # In pieces: joining megabytes would take as long as writing them.
        pieces = [json.dumps(header, separators=(",", ":"), sort_keys=True)[:-1], ',"results":{']
        for index, name in enumerate(sorted(self.rows)):
            pieces += [f"{',' if index else ''}{json.dumps(name)}:", self.rows[name].text()]
        write_atomically(path, *pieces, "}}")


def _entries(cell: Cell | None) -> Sequence[str]:
    """As JSON. Only the samples, which come last, hold commas."""
    return to_json(cell, compact=True)[1:-1].split(",", len(cell) - 1) if cell else _UNMEASURED


def _refuse_other_format(path: Path) -> None:
    """A file that is locked away, or from a later version of the tools, must not be set aside as damaged."""
    try:
        found = json.loads(path.read_bytes())["version"]
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        return
    if isinstance(found, int) and found != result_file.RESULT_VERSION:
        raise SetupError(
            f"{path} has format {found}; this version of tracking/ writes format {result_file.RESULT_VERSION}"
        )


def _row(columns: dict[str, Any]) -> Row:
    cases, variants = (tuple(map(label, axis)) for axis in columns["params"])
    row = Row(columns["version"], cases, variants)
    row.started_at = columns.get("started_at")
    points = list(itertools.product(cases, variants))
    by_point = zip(*(columns.get(name) or [None] * len(points) for name in _POINT_COLUMNS), strict=True)
    for point, cell in zip(points, map(Cell._make, by_point), strict=True):
        if cell.value is None:
            row.cells[point] = Cell(None)
        elif not math.isnan(cell.value):
            # math.isnan raises for what is not a number.
            if any(map(math.isnan, [*(entry for entry in cell[1:-1] if entry is not None), *(cell.samples or ())])):
                raise ValueError
            row.cells[point] = cell
    return row


@functools.cache
def label(text: str) -> str:
    """asv keeps parameters as their reprs."""
    return ast.literal_eval(text)


def _in_order(names: set[str], order: Sequence[str]) -> tuple[str, ...]:
    return (*(name for name in order if name in names), *sorted(names.difference(order)))
