"""Reads committed results, without asv or torch. What it returns has been checked, so callers need not check again."""

import ast
import contextlib
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from benchmarks.harness.sets import Point

MACHINE_FILE = "machine.json"
# The formats that tracking/ reads and writes.
RESULT_VERSION, BENCHMARKS_VERSION, MACHINE_VERSION, NOTES_FORMAT = 2, 2, 1, 1

# Far beyond any measurement, and close enough to 1 that products and quotients of figures stay finite.
_SMALLEST_TIME, _LARGEST = 1e-15, 1e18
_YEAR_3000 = 32_503_680_000_000

_T = TypeVar("_T")


class Damaged(ValueError):
    """The message names the file and what is wrong with it."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} is damaged: {reason}")
        self.path, self.reason = path, reason


class Reading(NamedTuple):
    value: float | None  # None is a failure. Never negative or infinite, and a time or a ratio is never 0
    # The 99% confidence interval of a median of samples. A figure that was read once has none.
    low: float | None = None
    high: float | None = None
    started_at: int | None = None  # of the benchmark's last point, in milliseconds since 1970


@dataclass(frozen=True)
class ResultFile:
    """One commit, measured on one machine with one set of library versions."""

    path: Path
    commit: str
    machine: str
    environment: str
    # By benchmark, as in "forward.Gpu.track_ratio". Points that were skipped or not measured are left out.
    readings: dict[str, dict[Point, Reading]]
    versions: dict[str, str]  # of each benchmark's method
    setups: list[dict[str, Any]]  # the card, driver and libraries
    # The status and reason of each skipped or failed point, by "forward.Gpu(headline-1024, fa4)".
    missing: dict[str, dict[str, str]]
    # What tells one of asv's curves from another: the machine, and the versions of Python, torch and Triton.
    params: dict[str, str] = field(default_factory=dict)
    damaged_notes: Damaged | None = None  # if so, `setups` and `missing` are empty

    @property
    def outdated(self) -> frozenset[str]:
        """The benchmarks whose readings a History has dropped, since today's suites measure them otherwise."""
        return frozenset(self.versions.keys() - self.readings.keys())


def read(path: Path) -> ResultFile:
    """Raises Damaged unless the file is whole. Damaged notes cost only the notes."""
    with _loaded(path, "version", RESULT_VERSION) as data:
        commit, environment = _text(data["commit_hash"]), _text(data["env_name"])
        if not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", commit):
            raise ValueError("its commit is not a hash")
        params = {key: _text("" if value is None else value) for key, value in data["params"].items()}
        # asv's site has a directory for each.
        if not all(re.fullmatch(r"\w[\w.+-]*", key) and len(f"{key}{params[key]}".encode()) < 200 for key in params):
            raise ValueError("it names its machine or libraries in a way that no directory can be named")
        machine, columns = _text(data["params"]["machine"]), _expect(list, data["result_columns"])
        # asv leaves off trailing columns that are empty.
        rows = {
            _text(name): dict(zip(columns, _expect(list, row), strict=False)) for name, row in data["results"].items()
        }
        readings = {name: _readings(name, row) for name, row in rows.items()}
        versions = {name: _text(row["version"]) for name, row in rows.items()}
    try:
        return ResultFile(path, commit, machine, environment, readings, versions, *_notes(path), params)
    except Damaged as error:
        return ResultFile(path, commit, machine, environment, readings, versions, [], {}, params, error)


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
    with _loaded(results_dir / "benchmarks.json", "version", BENCHMARKS_VERSION) as data:
        benchmarks = {_text(name): entry for name, entry in sorted(data.items()) if name != "version"}
        for entry in benchmarks.values():
            for key in ("name", "unit", "version"):
                _text(entry[key])
            if len(_expect(list, entry["param_names"])) != len(entry["params"]):
                raise ValueError("an axis has no name")
            points_of(entry)
    return benchmarks


def notes_path(result_file: Path) -> Path:
    """Its name does not end in `.json`, or asv would read it as results."""
    return result_file.with_suffix(".notes")


def point_name(suite: str, case: str, variant: str) -> str:
    """The point's key in the notes."""
    return f"{suite}({case}, {variant})"


def is_never_zero(benchmark: str) -> bool:
    """Times and ratios, unlike counts and errors."""
    return re.search(r"\.track_(\w*seconds|ratio\w*)$", benchmark) is not None


def points_of(benchmark: dict[str, Any]) -> list[Point]:
    """The case and variant at each of asv's indices, for an entry of benchmarks.json or a row of results."""
    axes = [tuple(_expect(list, axis)) for axis in benchmark["params"]]
    if len(axes) != 2:
        raise ValueError("a benchmark's axes are not a case and a variant")
    return _points(*axes)


@functools.cache
def _points(*axes: tuple[str, ...]) -> list[Point]:
    """asv keeps parameters as their reprs."""
    cases, variants = ([_text(ast.literal_eval(_text(text))) for text in axis] for axis in axes)
    return list(itertools.product(cases, variants))


def _readings(name: str, row: dict[str, Any]) -> dict[Point, Reading]:
    points, started_at = points_of(row), row.get("started_at")
    if started_at is not None and not 0 <= _number(started_at) < _YEAR_3000:
        raise ValueError(f"{name} has an impossible date")
    values, lows, highs = (
        [None] * len(points) if row.get(column) is None else _expect(list, row[column])
        for column in ("result", "stats_ci_99_a", "stats_ci_99_b")
    )
    if not len(points) == len(values) == len(lows) == len(highs):
        raise ValueError(f"{name} does not have one value for each point")
    least = _SMALLEST_TIME if is_never_zero(name) else 0
    readings = {}
    # Most slots hold NaN, which alone differs from itself.
    for index in [index for index, value in enumerate(values) if value == value]:
        value, low, high = values[index], lows[index], highs[index]
        if value is not None and not least <= _number(value) <= _LARGEST:
            raise ValueError(f"{name} has the impossible value {value:.3g}")
        # From a few samples asv makes an interval that is infinite, or reaches below zero.
        if value is None or low is None or high is None or not least <= _number(low) <= _number(high) <= _LARGEST:
            low = high = None
        readings[points[index]] = Reading(value, low, high, started_at)
    return readings


def _notes(result_file: Path) -> tuple[list[dict[str, Any]], dict[str, dict[str, str]]]:
    path = notes_path(result_file)
    if not os.path.lexists(path):
        return [], {}
    with _loaded(path, "format", NOTES_FORMAT) as notes:
        setups = [_expect(dict, setup) for setup in _expect(list, notes["setups"])]
        json.dumps(setups, ensure_ascii=False, allow_nan=False).encode()
        missing = {
            # A reason may quote a worker's output, whose stray bytes are no fault of the file.
            _text(point): {"status": _text(why["status"]), "reason": _mended(_expect(str, why["reason"]))}
            for point, why in notes["missing"].items()
        }
    return setups, missing


@contextlib.contextmanager
def _loaded(path: Path, format_key: str, known_format: int) -> Iterator[dict[str, Any]]:
    """Yields the file's object. Whatever goes wrong in taking it apart becomes Damaged."""
    try:
        if not (text := path.read_bytes().decode("utf-8-sig")).strip():
            raise ValueError("it is empty")
        data = _expect(dict, json.loads(text))
        if _number(data[format_key]) != known_format:
            raise ValueError(f"it has format {data[format_key]}, and this version of tracking/ reads {known_format}")
        yield data
    except OSError as error:
        raise Damaged(path, f"it cannot be read ({error.strerror})") from None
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


def _mended(text: str) -> str:
    return text.encode(errors="replace").decode()
