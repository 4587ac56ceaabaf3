"""What each tracked figure is called, and what sort of thing it measures."""

from typing import Literal, NamedTuple

Kind = Literal["time", "ratio", "memory", "error", "compile"]

RATIO, SECONDS = "ratio", "seconds"
_LABELS = {SECONDS: "Time", "error": "Relative error", "instructions": "SASS instructions", "spills": "Spilled bytes"}
_ORDER: tuple[Kind, ...] = ("ratio", "time", "memory", "error", "compile")


class Figure(NamedTuple):
    name: str  # the method's, without "track_"
    label: str
    unit: str
    kind: Kind


def split(benchmark: str) -> tuple[str, str]:
    """The suite and the figure's name."""
    suite, _, method = benchmark.rpartition(".")
    return suite, method.removeprefix("track_")


def describe(benchmark: str, unit: str) -> Figure:
    suite, name = split(benchmark)
    if name.startswith(RATIO):
        return Figure(name, unit[:1].upper() + unit[1:].replace(" / ", " ÷ "), unit, "ratio")
    label = _LABELS.get(name, name.replace("_seconds", " time").replace("_", " ").capitalize())
    if unit == "seconds":
        return Figure(name, label, unit, "time")
    if suite.startswith("compiled."):
        return Figure(name, label, unit, "compile")
    return Figure(name, label, unit, "memory" if unit == "bytes" else "error")


def best_first(figure: Figure) -> tuple[int, str]:
    """A sort key. The ratio to the reference is the best judge of a commit."""
    return _ORDER.index(figure.kind), figure.name
