"""Turns the command's arguments into rows, shapes and candidates: the neighbours of a row's current settings."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from attnkern.backend import Capability
from attnkern.triton.config import overrides
from benchmarks.harness.cases import grammar
from benchmarks.harness.cases.cache import CacheCase
from tracking import SetupError, options
from tracking.tune.rows import Point, Row, as_objects, rows_for

# For each field that is to change, its values as typed. With none it takes its neighbours.
Varied = Mapping[str, tuple[str, ...]]

# A switch needs no entry. A number that has none stays as it is, unless its values are given.
_STEPS = {
    "rows": (16, 32, 64, 128, 256),
    "keys": (16, 32, 64, 128, 256),
    "step": (16, 32, 64, 128),
    "width": (64, 128, 256),
    "warps": (4, 8),
    "stages": (1, 2, 3, 4, 5),
    "resident": (1, 2, 3, 4),
    "consumers": (1, 2, 3),
    "producer_registers": (24, 32, 40, 56, 72),
    "d_out_stages": (1, 2),
}
# The launcher gives each consumer 64 rows of a product.
_HOPPER_BACKWARD_SIDES = (64, 128)


def candidates(row: Row, varied: Varied) -> list[Any]:
    """Those that change the fewest fields come first. Raises ValueError for a value that a field cannot have."""
    steps = _STEPS
    if row.table == "HOPPER_BACKWARD":
        steps = steps | dict.fromkeys(("rows", "keys"), _HOPPER_BACKWARD_SIDES)
    current = row.current
    found = dict.fromkeys(_around(current, steps, varied, row.use.fixed))
    for each in found:
        # A winner that the package would refuse to read must not reach the file.
        overrides.changed(row.untuned, as_objects(each), row.name)
    return sorted((each for each in found if each != current), key=lambda each: len(changes(each, current)))


def flattened(settings: Any, prefix: str = "") -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in settings._asdict().items():
        fields |= flattened(value, f"{prefix}{name}.") if _is_nested(value) else {prefix + name: value}
    return fields


def changes(settings: Any, base: Any) -> dict[str, Any]:
    before = flattened(base)
    return {name: value for name, value in flattened(settings).items() if value != before[name]}


def _around(
    settings: Any, steps: Mapping[str, tuple[int, ...]], varied: Varied, fixed: Collection[str], prefix: str = ""
) -> Iterator[Any]:
    if all(map(_is_nested, settings)):
        # Each part launches a kernel of its own, so their times add and one is swept at a time.
        for name, part in settings._asdict().items():
            yield from (settings._replace(**{name: new}) for new in _around(part, steps, varied, fixed, f"{name}."))
        return
    choices, swept = [], set()
    for name, value in settings._asdict().items():
        typed = varied.get(prefix + name, varied.get(name))
        if typed is None and (varied or name in fixed):
            choices.append([value])
            continue
        swept.add(name)
        choices.append([_parsed(name, text, value) for text in typed] if typed else _next_to(value, steps.get(name)))
    for candidate in map(settings._make, itertools.product(*choices)):
        if {"resident", "warps"} <= set(settings._fields) and "resident" not in swept:
            # More warps must not halve the registers that a persistent launch leaves each thread.
            resident = min(settings.resident, max(1, settings.resident * settings.warps // candidate.warps))
            candidate = candidate._replace(resident=resident)
        yield candidate


def _next_to(value: Any, values: tuple[int, ...] | None) -> list[Any]:
    if isinstance(value, bool):
        return [value, not value]
    below, above = [step for step in values or () if step < value], [step for step in values or () if step > value]
    return [value, *below[-1:], *above[:1]]


def _parsed(name: str, text: str, like: Any) -> Any:
    if isinstance(like, bool):
        if text.lower() not in ("true", "false"):
            raise ValueError(f"{name} cannot be {text!r}; expected true or false")
        return text.lower() == "true"
    if not text.isdecimal() or int(text) < min(1, like):
        raise ValueError(f"{name} cannot be {text!r}; expected a positive whole number")
    return int(text)


def _is_nested(value: Any) -> bool:
    return hasattr(value, "_fields")


def chosen_rows(pattern: str, capability: Capability) -> list[Row]:
    try:
        overrides.stored(capability)
        search = re.compile(pattern, re.IGNORECASE).search
    except re.error as error:
        raise SetupError(f"{pattern!r} is not a regular expression: {error}") from None
    except ValueError as error:
        raise SetupError(str(error)) from None
    if rows := [row for row in rows_for(capability) if search(row.name)]:
        return rows
    raise SetupError(f"no row for sm_{capability[0]}{capability[1]} matches {pattern!r}. --list names them")


def chosen_candidates(rows: Sequence[Row], vary: Sequence[str], most: int | None) -> dict[Row, list[Any]]:
    varied = {}
    fields = {name for row in rows for path in flattened(row.current) for name in (path, path.rpartition(".")[2])}
    for name, has_values, values in (text.partition("=") for text in vary):
        if name not in fields:
            raise options.unknown("field", name, sorted(fields))
        varied[name] = tuple(values.split(",")) if has_values else ()
    try:
        return {row: candidates(row, varied)[:most] for row in rows}
    except ValueError as error:
        raise SetupError(str(error)) from None


def chosen_points(row: Row, shapes: Sequence[str]) -> list[Point]:
    points = row.timed_points(options.listed(shapes))
    for point in points:
        try:
            case = grammar.parse(point.shape)
        except ValueError as error:
            raise SetupError(f"cannot read the shape {point.shape!r} for {row.name}: {error}") from None
        if case.writes if isinstance(case, CacheCase) else case.mod is not None:
            raise SetupError(f"cannot tune on {point.shape!r}: neither a mod nor a write takes tuned settings")
    return points
