"""Turns the command's arguments into rows, candidates and shapes, or says which of them is wrong."""

import re
from collections.abc import Sequence
from typing import Any

from attnkern.backend import Capability
from attnkern.triton import overrides
from benchmarks.harness.cases import grammar
from benchmarks.harness.cases.cache import CacheCase
from tracking import options
from tracking.interpreter import SetupError
from tracking.tune.candidates import candidates, flattened
from tracking.tune.rows import Point, Row, rows_for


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
