"""The axes of a suite, and which of its points each set holds."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.harness.cases import Pass

# On the axis of variants, this stands for `variant=None`.
DEFAULT = "default"

Point = tuple[str, str]  # case, variant


@dataclass(frozen=True)
class Grid:
    device: str  # "cuda" runs where there is a GPU, and "cpu" where there is none
    cases: tuple[str, ...]
    variants: tuple[str, ...]
    default: frozenset[Point] = frozenset()
    # `full` holds every point, and `large` all but these.
    only_full: frozenset[Point] = frozenset()
    pass_: Pass = Pass.FORWARD

    @property
    def axes(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return self.cases, self.variants

    def points(self, set_name: str, device: str) -> frozenset[Point]:
        if device != self.device:
            return frozenset()
        if set_name == "default":
            return self.default
        return cross(*self.axes) - (self.only_full if set_name == "large" else frozenset())


def cross(case_names: Iterable[str], variants: Iterable[str]) -> frozenset[Point]:
    return frozenset(itertools.product(case_names, variants))
