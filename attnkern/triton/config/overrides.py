"""What `nox -s tune` has found: for each compute capability, a file of settings that replace rows of the tables."""

import contextlib
import contextvars
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnkern.backend import Capability

Table = Mapping[tuple[int, int], Any]

DIRECTORY = Path(__file__).parents[1] / "tuned"
# The tables that a file may change, by the names that it has for them.
TABLES: dict[str, Table] = {}
_names: dict[int, str] = {}
# Rows that the tables once had. A file that names one still opens.
_RETIRED = {"BACKWARD_FLOAT32:256x256"}

# What the kernels can be built with. Any other value would fail inside Triton, or give a wrong result.
_TILE_SIDES, _PADDED_DIMS = (16, 32, 64, 128, 256, 512, 1024), (16, 32, 64, 96, 128, 192, 256)
_ALLOWED: dict[str, Sequence[int]] = {
    "rows": _TILE_SIDES,
    "keys": _TILE_SIDES,
    "step": _TILE_SIDES,
    "width": _TILE_SIDES,
    "warps": (1, 2, 4, 8, 16, 32),
    "resident": range(1, 33),
    "consumers": (1, 2, 3),
    "producer_registers": range(24, 257, 8),
}


@dataclass
class Trial:
    row: str
    settings: Any
    was_read: bool = False


_trial: contextvars.ContextVar[Trial | None] = contextvars.ContextVar("trial", default=None)


def register(prefix: str = "", /, **tables: Table) -> None:
    for name, table in tables.items():
        TABLES[prefix + name], _names[id(table)] = table, prefix + name


def row_name(table: str, dims: tuple[int, int]) -> str:
    return f"{table}:{dims[0]}x{dims[1]}"


def path_for(capability: Capability) -> Path:
    return DIRECTORY / f"sm_{capability[0]}{capability[1]}.json"


def settings_of(table: Table, dims: tuple[int, int], capability: Capability) -> Any:
    tuned, trial = stored(capability), _trial.get()
    if not (tuned or trial) or id(table) not in _names:
        return table[dims]
    row = row_name(_names[id(table)], dims)
    if trial is not None and trial.row == row:
        trial.was_read = True
        return trial.settings
    return tuned.get(row, table[dims])


@contextlib.contextmanager
def trying(row: str, settings: Any) -> Iterator[Trial]:
    """A Plan that this thread makes meanwhile has those settings for that row, and keeps them afterwards."""
    token = _trial.set(trial := Trial(row, settings))
    try:
        yield trial
    finally:
        _trial.reset(token)


@functools.cache
def stored(capability: Capability) -> Mapping[str, Any]:
    """Settings by row. The file is read once, so that a process never changes kernels."""
    return {row: settings for row, (settings, _) in read(path_for(capability)).items()}


def read(path: Path) -> dict[str, tuple[Any, dict[str, Any]]]:
    """The settings of each row, and its entry as written. Raises ValueError, which says what is wrong."""
    rows = {row_name(name, dims): settings for name, table in TABLES.items() for dims, settings in table.items()}
    try:
        entries = _as_object(json.loads(path.read_bytes()), "the file")
        entries = {row: entry for row, entry in entries.items() if row not in _RETIRED}
        for row, entry in entries.items():
            if row not in rows:
                raise ValueError(f"no table has the row {row!r}")
            if "settings" not in _as_object(entry, row):
                raise ValueError(f'{row} has no "settings"')
        return {row: (changed(rows[row], entry["settings"], row), entry) for row, entry in entries.items()}
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the launch settings in {path}: {error}. Mend the file, or delete it") from None


def changed(settings: Any, fields: Any, place: str) -> Any:
    """A field that is left out keeps the table's value, so that a file outlives the adding of one."""
    changes = {}
    for name, value in _as_object(fields, place).items():
        if name not in settings._fields:
            raise ValueError(f"{place} has the field {name!r}; expected one of {', '.join(settings._fields)}")
        usual = getattr(settings, name)
        if hasattr(usual, "_fields"):
            value = changed(usual, value, f"{place}.{name}")
        elif type(value) is not type(usual):
            raise ValueError(f"{place}.{name} is {json.dumps(value)}; expected a value like {json.dumps(usual)}")
        elif (allowed := _allowed(place, name, usual)) and value not in allowed:
            listed = allowed if len(allowed) < 8 else (*allowed[:3], "...", allowed[-1])
            raise ValueError(f"{place}.{name} is {value}; expected one of {', '.join(map(str, listed))}")
        elif type(value) is int and value < (least := min(1, usual, settings._field_defaults.get(name, 1))):
            raise ValueError(f"{place}.{name} is {value}; expected at least {least}")
        changes[name] = value
    return settings._replace(**changes)


def _allowed(row: str, name: str, usual: int) -> Sequence[int] | None:
    if name in ("columns", "columns_v"):
        # Fewer would drop the end of each head.
        return [dim for dim in _PADDED_DIMS if dim >= usual]
    if row.startswith("HOPPER_BACKWARD:") and name in ("rows", "keys"):
        # Each of its two consumers takes 64 rows of an MMA.
        return 64, 128
    return _ALLOWED.get(name)


def _as_object(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{place} holds {json.dumps(value)[:40]}; expected a JSON object")
    return value
