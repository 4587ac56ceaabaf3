"""The settings that are tried for a row: the neighbours of its current ones."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from attnkern.triton import overrides
from tracking.tune.rows import Row

# For each field that is to change, its values as typed. With none it takes its neighbours.
Varied = Mapping[str, tuple[str, ...]]

# A switch needs no entry. A number that has none stays as it is, unless its values are given.
_LADDERS = {
    "rows": (16, 32, 64, 128, 256),
    "keys": (16, 32, 64, 128, 256),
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
    ladders = _LADDERS
    if row.table == "HOPPER_BACKWARD":
        ladders = ladders | dict.fromkeys(("rows", "keys"), _HOPPER_BACKWARD_SIDES)
    current = row.current
    found = dict.fromkeys(_around(current, ladders, varied, row.use.fixed))
    for each in found:
        # A winner that the package would refuse to read must not reach the file.
        overrides.changed(row.untuned, as_objects(each), row.name)
    return sorted((each for each in found if each != current), key=lambda each: len(changes(each, current)))


def flattened(settings: Any, prefix: str = "") -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in settings._asdict().items():
        fields |= flattened(value, f"{prefix}{name}.") if _is_nested(value) else {prefix + name: value}
    return fields


def as_objects(value: Any) -> Any:
    """Settings as the file has them."""
    return {name: as_objects(part) for name, part in value._asdict().items()} if _is_nested(value) else value


def changes(settings: Any, base: Any) -> dict[str, Any]:
    before = flattened(base)
    return {name: value for name, value in flattened(settings).items() if value != before[name]}


def _around(
    settings: Any, ladders: Mapping[str, tuple[int, ...]], varied: Varied, fixed: Collection[str], prefix: str = ""
) -> Iterator[Any]:
    if all(map(_is_nested, settings)):
        # Each part launches a kernel of its own, so their times add and one is swept at a time.
        for name, part in settings._asdict().items():
            yield from (settings._replace(**{name: new}) for new in _around(part, ladders, varied, fixed, f"{name}."))
        return
    choices, swept = [], set()
    for name, value in settings._asdict().items():
        typed = varied.get(prefix + name, varied.get(name))
        if typed is None and (varied or name in fixed):
            choices.append([value])
            continue
        swept.add(name)
        choices.append([_parsed(name, text, value) for text in typed] if typed else _next_to(value, ladders.get(name)))
    for candidate in map(settings._make, itertools.product(*choices)):
        if {"resident", "warps"} <= set(settings._fields) and "resident" not in swept:
            # More warps must not halve the registers that a persistent launch leaves each thread.
            resident = min(settings.resident, max(1, settings.resident * settings.warps // candidate.warps))
            candidate = candidate._replace(resident=resident)
        yield candidate


def _next_to(value: Any, ladder: tuple[int, ...] | None) -> list[Any]:
    if isinstance(value, bool):
        return [value, not value]
    below, above = [step for step in ladder or () if step < value], [step for step in ladder or () if step > value]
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
