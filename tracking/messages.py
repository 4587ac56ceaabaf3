"""What the runner and its workers say to each other."""

from dataclasses import dataclass
from typing import Any, Literal

from tracking.stored import point_name


@dataclass(frozen=True)
class Point:
    """One case and variant of one suite. The suite's `track_` methods are readings of that one measurement."""

    suite: str  # "forward.Gpu"
    index: int  # in the product of the suite's axes
    case: str
    variant: str
    benchmarks: tuple[str, ...]  # the readings that are wanted: "forward.Gpu.track_ratio"
    timeout: float

    def __str__(self) -> str:
        return point_name(self.suite, self.case, self.variant)


@dataclass(frozen=True)
class Missing:
    status: Literal["skipped", "failed"]
    reason: str
    output: str = ""  # the traceback, and whatever else the worker printed


# asv prepares a point and measures it. The gate checks it, and holds its call while it asks for bursts.
Step = Literal["prepare", "measure", "check", "hold", "burst", "release"]
# By benchmark: a number, its samples, or Missing. Empty after a step that went well and measures nothing.
Readings = dict[str, Any]


def all_missing(point: Point, missing: Missing) -> Readings:
    return dict.fromkeys(point.benchmarks, missing)


def first_missing(readings: Readings) -> Missing | None:
    return next((value for value in readings.values() if isinstance(value, Missing)), None)


def has_failed(readings: Readings) -> bool:
    return any(isinstance(value, Missing) and value.status == "failed" for value in readings.values())
