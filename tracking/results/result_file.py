"""The stored format: asv's result files, the notes beside them, and benchmarks.json. What is read has been checked."""

import ast
import contextlib
import functools
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from benchmarks.harness.sets import DEFAULT, GRIDS, Point
from tracking import SetupError
from tracking.files import to_json, write_atomically
from tracking.results import fingerprint
from tracking.results.fingerprint import Launch, Trace

MACHINE_FILE = "machine.json"
# The formats that tracking/ reads and writes.
RESULT_VERSION, BENCHMARKS_VERSION, MACHINE_VERSION, NOTES_FORMAT = 2, 2, 1, 2
# What format 2 added to the notes. Older ones are read as if they had these, and are written as format 2.
_SINCE_FORMAT_1: dict[str, Any] = {"package": None, "carried": {}, "traces": {}, "launches": {}, "kernels": {}}

# Far beyond any measurement, and close enough to 1 that products and quotients of figures stay finite.
_SMALLEST_TIME, _LARGEST = 1e-15, 1e18
_YEAR_3000 = 32_503_680_000_000
_NO_PARAMETERS = "no parameters"
_STATISTICS = ("ci_99_a", "ci_99_b", "q_25", "q_75", "number", "repeat")
_POINT_COLUMNS = ("result", *(f"stats_{name}" for name in _STATISTICS), "samples")
_COLUMNS = ("result", "params", "version", "started_at", "duration", *_POINT_COLUMNS[1:], "profile")

_T = TypeVar("_T")


class Damaged(SetupError):
    """The message names the file and what is wrong with it."""

    def __init__(self, path: Path, reason: str, *, may_be_whole: bool = False) -> None:
        super().__init__(f"{path} {'cannot be used' if may_be_whole else 'is damaged'}: {reason}")
        self.path, self.reason, self.may_be_whole = path, reason, may_be_whole

    def set_aside(self) -> str:
        """Renames the file, and says so. One that is locked away, or from a later release, must stay: that raises."""
        if self.may_be_whole:
            raise self
        names = (f"{self.path.name}.damaged{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
        moved = self.path.replace(next(other for other in map(self.path.with_name, names) if not other.exists()))
        return f"{self}. It is now {moved.name}."


class Reading(NamedTuple):
    """One figure of one point, with asv's statistics if it is a median of samples."""

    value: float | None  # None is a failure. Never negative or infinite, and a time or a ratio is never 0
    ci_99_a: float | None = None
    ci_99_b: float | None = None
    q_25: float | None = None
    q_75: float | None = None
    number: int | None = None
    repeat: int | None = None
    samples: list[float] | None = None
    # The commit at which it was measured, if that is another. The samples stay there, so none is counted twice.
    carried_from: str | None = None

    @classmethod
    def of_samples(cls, samples: Sequence[float], number: int = 1) -> Self:
        from asv_runner.statistics import compute_stats  # Reading needs no asv.

        median, statistics = compute_stats(samples, number)
        # asv rounds its statistics to five digits. A median of two such samples has six.
        spread = (float(f"{statistics[name]:.5g}") for name in _STATISTICS[:4])
        return cls._make((float(f"{median:.7g}"), *spread, number, len(samples), list(samples), None))

    def carried(self, commit: str) -> Self:
        """As another commit holds it, given the one that holds it now."""
        return self._replace(samples=None, carried_from=self.carried_from or commit)

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 99% confidence interval. From a few samples asv makes one that is infinite, or reaches below zero."""
        low, high = self.ci_99_a, self.ci_99_b
        return (low, high) if low and high and _SMALLEST_TIME <= low <= high <= _LARGEST else None


_UNMEASURED = tuple(map(json.dumps, Reading(math.nan)[: len(_POINT_COLUMNS)]))


@dataclass
class Row:
    """One benchmark. It lists only the cases that were run, since every listed point takes room in the file."""

    version: str  # of the benchmark's method
    cases: Sequence[str] = ()
    variants: Sequence[str] = ()
    started_at: int | None = None  # of the last point, in milliseconds since 1970
    # Without the points that were skipped or not measured. Only `put` changes it.
    readings: dict[Point, Reading] = field(default_factory=dict)
    # A point is saved while the card waits, so only its own case is turned into text again.
    _texts: dict[str, tuple[str, ...]] = field(default_factory=dict, compare=False)  # each case's part of each column
    _text: str | None = field(default=None, compare=False)

    @property
    def measured(self) -> set[Point]:
        return {point for point, reading in self.readings.items() if reading.value is not None}

    def put(self, point: Point, reading: Reading | None) -> None:
        self.readings.pop(point, None)
        self._texts.pop(point[0], None)
        self._text = None
        if reading is not None:
            self.readings[point] = reading

    def widen(self, cases: Iterable[str], variants: Iterable[str], order: Sequence[Sequence[str]]) -> None:
        """Adds to the axes. They follow `order`, the suite's axes, and names that it lacks come last."""
        self.cases = _in_order({*self.cases, *cases}, order[0])
        self.variants = _in_order({*self.variants, *variants}, order[1])
        self._texts, self._text = {}, None

    def text(self) -> str:
        if self._text is None:
            for case in set(self.cases) - self._texts.keys():
                readings = (self.readings.get((case, variant)) for variant in self.variants)
                self._texts[case] = tuple(map(",".join, zip(*map(_entries, readings), strict=True)))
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
class ResultFile:
    """One commit, measured on one machine with one set of library versions."""

    path: Path
    header: dict[str, Any]  # the commit, the machine and the environment, as asv has them
    rows: dict[str, Row] = field(default_factory=dict)  # by benchmark, as in "forward.Gpu.track_ratio"
    # The notes, for which asv's format has no place. First the card, driver and libraries.
    setups: list[dict[str, Any]] = field(default_factory=list)
    # The status and reason of each skipped or failed point, by "forward.Gpu(headline-1024, fa4)".
    missing: dict[str, dict[str, str]] = field(default_factory=dict)
    package: str | None = None  # git's hash of the package's tree
    traces: dict[str, Trace] = field(default_factory=dict)  # by point, as `missing` is
    launches: dict[str, Launch] = field(default_factory=dict)  # by id. A carried point's may be in another file
    damaged_notes: Damaged | None = None  # if so, the notes' fields are empty
    # The benchmarks whose rows a History has dropped, since today's suites measure them otherwise.
    outdated: frozenset[str] = frozenset()

    @property
    def commit(self) -> str:
        return self.header["commit_hash"]

    @property
    def machine(self) -> str:
        return self.header["params"]["machine"]

    @property
    def environment(self) -> str:
        return self.header["env_name"]

    @property
    def params(self) -> dict[str, str]:
        """What tells one of asv's curves from another: the machine, the versions and the matrix's variables."""
        variables = {f"env-{name}": value for name, value in self.header.get("env_vars", {}).items()}
        return {key: "" if value is None else value for key, value in (self.header["params"] | variables).items()}

    @property
    def readings(self) -> dict[str, dict[Point, Reading]]:
        return {name: row.readings for name, row in self.rows.items()}

    def write(self, path: Path) -> None:
        header: dict[str, Any] = {"env_vars": {}, "durations": {}} | self.header
        header |= {"version": RESULT_VERSION, "result_columns": _COLUMNS}
        # In pieces: joining megabytes would take as long as writing them.
        pieces = [json.dumps(header, separators=(",", ":"), sort_keys=True)[:-1], ',"results":{']
        for index, name in enumerate(sorted(self.rows)):
            pieces += [f"{',' if index else ''}{json.dumps(name)}:", self.rows[name].text()]
        write_atomically(path, *pieces, "}}")

    def read_notes(self) -> None:
        if not os.path.lexists(path := notes_path(self.path)):
            return
        try:
            with _loaded(path, "format", NOTES_FORMAT, oldest=1) as stored:
                notes = _SINCE_FORMAT_1 | stored
                setups = [_expect(dict, setup) for setup in _expect(list, notes["setups"])]
                json.dumps(setups, ensure_ascii=False, allow_nan=False).encode()
                missing = {
                    # A reason may quote a worker's output, whose stray bytes are no fault of the file.
                    _text(point): {"status": _text(why["status"]), "reason": _encodable(_expect(str, why["reason"]))}
                    for point, why in notes["missing"].items()
                }
                package = None if notes["package"] is None else _hash(notes["package"], "package")
                origins = {
                    (point, _text(method)): _hash(commit, "carried commit")
                    for commit, points in notes["carried"].items()
                    for point, methods in points.items()
                    for method in _expect(list, methods)
                }
                self.traces, self.launches = fingerprint.from_stored(notes)
        except Damaged as error:
            self.damaged_notes = error
            return
        self.setups, self.missing, self.package = setups, missing, package
        for row, point, key in self._places() if origins else ():
            # The notes may lag behind a point that was then measured.
            if key in origins and (reading := row.readings[point]).value is not None and not reading.samples:
                row.readings[point] = reading.carried(origins[key])

    def write_notes(self, result_path: Path) -> None:
        carried: dict[str, dict[str, list[str]]] = {}
        for row, point, (name, method) in sorted(self._places(), key=lambda place: place[2]):
            if origin := row.readings[point].carried_from:
                carried.setdefault(origin, {}).setdefault(name, []).append(method)
        tables: dict[str, dict[str, Any]] = {"missing": self.missing, "carried": carried}
        tables |= fingerprint.to_stored(self.traces, self.launches)
        # An entry a line, which is compact and still makes a short diff.
        lines = [f'"format": {NOTES_FORMAT}', f'"package": {json.dumps(self.package)}']
        lines.append(f'"setups": {json.dumps(self.setups, sort_keys=True)}')
        for name, table in tables.items():
            entries = (f"\n  {json.dumps(key)}: {to_json(table[key], compact=True)}" for key in sorted(table))
            lines.append(f'"{name}": {{{",".join(entries)}}}')
        write_atomically(notes_path(result_path), "{", ",\n ".join(lines), "}\n")

    def _places(self) -> Iterator[tuple[Row, Point, tuple[str, str]]]:
        """Of each reading, with the names that the notes have for its point and its method."""
        for name, row in self.rows.items():
            suite, method = split_name(name)
            yield from ((row, point, (point_name(suite, *point), method)) for point in row.readings)


def read(path: Path) -> ResultFile:
    """Raises Damaged unless the file is whole. Damaged notes cost only the notes."""
    with _loaded(path, "version", RESULT_VERSION) as data:
        columns, result = _expect(list, data.pop("result_columns")), ResultFile(path, data)
        if absent := [key for key in ("date", "python", "requirements") if key not in data]:
            raise KeyError(absent[0])
        for text in (result.machine, result.environment, *result.params.values()):
            _text(text)
        _hash(result.commit, "commit")
        # asv's site has a directory for each.
        for key, value in result.params.items():
            if not re.fullmatch(r"\w[\w.+-]*", key) or len(f"{key}{value}".encode()) >= 200:
                raise ValueError("it names its machine or libraries in a way that no directory can be named")
        for name, row in data.pop("results").items():
            # asv leaves off trailing columns that are empty.
            result.rows[_text(name)] = _row(name, dict(zip(columns, _expect(list, row), strict=False)))
    result.read_notes()
    return result


def read_all(results_dir: Path) -> tuple[list[ResultFile], list[Damaged]]:
    """The whole result files, and every damaged file of results, of notes or of a machine."""
    whole, damaged = [], []
    for path in sorted(results_dir.glob("*/*.json")):
        try:
            if path.name == MACHINE_FILE:
                with _loaded(path, "version", MACHINE_VERSION) as data:
                    _text(data["machine"])
                continue
            whole.append(result := read(path))
            if result.damaged_notes:
                damaged.append(result.damaged_notes)
        except Damaged as error:
            damaged.append(error)
    return whole, damaged


def read_benchmarks(results_dir: Path) -> dict[str, dict[str, Any]]:
    """asv's description of each benchmark, by name."""
    try:
        with _loaded(results_dir / "benchmarks.json", "version", BENCHMARKS_VERSION) as data:
            benchmarks = {_text(name): entry for name, entry in sorted(data.items()) if name != "version"}
            for entry in benchmarks.values():
                for key in ("name", "unit", "version"):
                    _text(entry[key])
                if len(_expect(list, entry["param_names"])) != len(entry["params"]):
                    raise ValueError("an axis has no name")
                axes_of(entry)
    except Damaged as error:
        raise SetupError(f"{error}. Restore it from git, or write it anew with `asv run -b just-discover`.") from None
    return benchmarks


def notes_path(result_file: Path) -> Path:
    """Its name does not end in `.json`, or asv would read it as results."""
    return result_file.with_suffix(".notes")


def is_ordinary(benchmark: str) -> bool:
    """Whether it is written for asv alone, and not for the harness."""
    suite, _, method = benchmark.rpartition(".")
    return suite not in GRIDS or not method.startswith("track_")


def split_name(benchmark: str) -> tuple[str, str]:
    """The suite and the method. An ordinary benchmark has parameters of its own, and so is a suite by itself."""
    suite, _, method = benchmark.rpartition(".")
    return benchmark if is_ordinary(benchmark) else suite, method


def reading_name(benchmark: str, point: Point) -> str:
    """As `-b` sees it."""
    if not is_ordinary(benchmark):
        return f"{benchmark}{point!r}"
    return benchmark if point[0] == _NO_PARAMETERS else f"{benchmark}({point[0]})"


def point_name(suite: str, case: str, variant: str) -> str:
    """The point's key in the notes."""
    return f"{suite}({case}, {variant})"


def is_never_zero(benchmark: str) -> bool:
    """Times and ratios, unlike counts and errors."""
    return re.search(r"\.(track_\w*seconds|track_ratio\w*|time(raw)?_\w*)$", benchmark) is not None


def axes_of(benchmark: dict[str, Any]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The cases and the variants, for an entry of benchmarks.json or a row of results.

    Each combination of an ordinary benchmark's parameters is a case.
    """
    if "name" in benchmark and is_ordinary(benchmark["name"]):
        combinations = itertools.product(*(map(_text, _expect(list, axis)) for axis in benchmark["params"]))
        return tuple(", ".join(each) or _NO_PARAMETERS for each in combinations), (DEFAULT,)
    if len(axes := [_labels(tuple(_expect(list, axis))) for axis in benchmark["params"]]) != 2:
        raise ValueError("a benchmark's axes are not a case and a variant")
    return axes[0], axes[1]


def widened(benchmark: dict[str, Any], cases: Iterable[str], variants: Iterable[str]) -> dict[str, Any]:
    """With those at the end of its axes. A user's cases and kernels are in the results, and not in benchmarks.json."""
    axes = zip(benchmark["params"], (cases, variants), strict=True)
    return benchmark | {"params": [list(dict.fromkeys([*axis, *map(repr, sorted(added))])) for axis, added in axes]}


def points_of(benchmark: dict[str, Any]) -> list[Point]:
    """The case and variant at each of asv's indices."""
    return list(itertools.product(*axes_of(benchmark)))


@functools.cache
def _labels(axis: tuple[str, ...]) -> tuple[str, ...]:
    """asv keeps parameters as their reprs."""
    return tuple(_text(ast.literal_eval(_text(text))) for text in axis)


def _row(name: str, columns: dict[str, Any]) -> Row:
    row, points = Row(_text(columns["version"]), *axes_of(columns), columns.get("started_at")), points_of(columns)
    if row.started_at is not None and not 0 <= _number(row.started_at) < _YEAR_3000:
        raise ValueError(f"{name} has an impossible date")
    table = [
        [None] * len(points) if columns.get(key) is None else _expect(list, columns[key]) for key in _POINT_COLUMNS
    ]
    if any(len(column) != len(points) for column in table):
        raise ValueError(f"{name} does not have one value for each point")
    least = _SMALLEST_TIME if is_never_zero(name) else 0
    # Most slots hold NaN, which alone differs from itself.
    for index in [index for index, value in enumerate(table[0]) if value == value]:
        reading = Reading(None) if table[0][index] is None else Reading(*(column[index] for column in table))
        if reading.value is not None and not least <= _number(reading.value) <= _LARGEST:
            raise ValueError(f"{name} has the impossible value {reading.value:.3g}")
        # math.isnan raises for what is not a number.
        if any(map(math.isnan, [*(entry for entry in reading[1:-2] if entry is not None), *(reading.samples or ())])):
            raise ValueError(f"{name} has samples or statistics that are not numbers")
        row.readings[points[index]] = reading
    return row


def _entries(reading: Reading | None) -> Sequence[str]:
    """As JSON. Only the samples, which come last, hold commas."""
    count = len(_POINT_COLUMNS)
    return to_json(reading[:count], compact=True)[1:-1].split(",", count - 1) if reading else _UNMEASURED


def _in_order(names: set[str], order: Sequence[str]) -> tuple[str, ...]:
    return (*(name for name in order if name in names), *sorted(names.difference(order)))


@contextlib.contextmanager
def _loaded(path: Path, format_key: str, known_format: int, oldest: int | None = None) -> Iterator[dict[str, Any]]:
    """Yields the file's object. Whatever goes wrong in taking it apart becomes Damaged."""
    try:
        if not (text := path.read_bytes().decode("utf-8-sig")).strip():
            raise ValueError("it is empty")
        data = _expect(dict, json.loads(text))
        if _number(data[format_key]) not in range(oldest or known_format, known_format + 1):
            reason = f"it has format {data[format_key]}, and this version of tracking/ reads {known_format}"
            raise Damaged(path, reason, may_be_whole=True)
        yield data
    except OSError as error:
        raise Damaged(path, f"it cannot be read ({error.strerror})", may_be_whole=True) from None
    except UnicodeError:
        raise Damaged(path, "it is not UTF-8") from None
    except json.JSONDecodeError as error:
        raise Damaged(path, f"it is not whole JSON ({error})") from None
    except KeyError as error:
        raise Damaged(path, f"it lacks {error}") from None
    except (TypeError, AttributeError, SyntaxError, OverflowError, RecursionError, MemoryError):
        raise Damaged(path, "its JSON has the wrong shape") from None
    except ValueError as error:
        # ast.literal_eval's message holds an address, which would differ from one publishing to the next.
        raise Damaged(path, re.sub(r": <ast\..*", "", str(error))) from None


def _expect(kind: type[_T], value: Any) -> _T:
    if not isinstance(value, kind):
        raise TypeError
    return value


def _number(value: Any) -> float:
    if type(value) not in (float, int):
        raise TypeError
    return value


def _text(value: Any) -> str:
    """JSON can spell half a surrogate pair, which no page or terminal can be given."""
    _expect(str, value).encode()
    return value


def _hash(value: Any, what: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", value):
        raise ValueError(f"its {what} is not a hash")
    return value


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
