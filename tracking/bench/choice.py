"""The points that bench times: cases crossed with variants, or a set that they narrow."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from benchmarks.harness.cases import Pass
from benchmarks.harness.sets import DEFAULT, GRIDS, PASS_NAMES
from tracking import SetupError
from tracking.choice import joined, suites_of, timed_with, usual_variants
from tracking.runner import shards
from tracking.runner.points import Point, benchmarks_of, in_set, select_among, unmatched

_READINGS = ("track_seconds", "track_ratio", "track_error")
_QUICK_CASES = {
    "cuda": ("headline-1024", "headline-4096", "headline-16384"),
    "cpu": ("small-causal-256", "small-causal-1024", "small-full-512"),
}


class Choice(NamedTuple):
    """What is left empty is not narrowed in a set, and otherwise has a default."""

    cases: Sequence[str] = ()
    variants: Sequence[str] = ()
    passes: Sequence[Pass] = ()
    set_name: str | None = None
    shard: shards.Shard | None = None
    patterns: Sequence[re.Pattern[str]] = ()
    names: Sequence[str] = ()  # of the cases as they were typed: one may stand for many
    passes_of: Mapping[str, Sequence[Pass]] = {}  # by case, where a file has named them
    kernels: Sequence[str] = ()  # the outside ones, which join whatever variants are chosen

    def unmet(self, points: Sequence[Point]) -> list[str]:
        """What was asked for by name, and has none of these points."""
        cases, variants = {point.case for point in points}, {point.variant for point in points}
        passes = {GRIDS[point.suite].pass_ for point in points}
        return [
            *(name for name in self.names if not fnmatch.filter(cases, name)),
            *(name for name in self.variants or (() if self.set_name else [DEFAULT]) if name not in variants),
            *(name for name in self.kernels if name not in (*variants, *self.variants)),
            *(f"the {PASS_NAMES[pass_]} pass" for pass_ in self.passes if pass_ not in passes),
            *unmatched(self.patterns, points),
        ]

    def check(self) -> None:
        """Each case must have one of the passes."""
        for case in self.cases if self.set_name is None else ():
            suites_of(case, self._passes(case), "cpu")

    def points(self, device: str, say: Callable[[str], None]) -> list[Point]:
        """Only an empty shard gives none."""
        points = self._from_set(self.set_name, device) if self.set_name else self._crossed(device, say)
        if unmet := self.unmet(points):
            where = f"the {self.set_name} set" if self.set_name else "the choice"
            raise SetupError(f"on a {'GPU' if device == 'cuda' else 'CPU'}, {where} has no point for {unmet[0]}")
        if self.shard is None:
            return points
        if self.set_name:
            cases = self.shard.cases(self.set_name, device)
        else:
            cases = shards.split(Counter(point.case for point in points), self.shard.total)[self.shard.number - 1]
        return [point for point in points if point.case in cases]

    def _from_set(self, set_name: str, device: str) -> list[Point]:
        held = in_set(set_name, device)
        chosen = [
            point
            for point in select_among(joined(held, timed_with(held, self.kernels)), self.patterns)
            if (not self.cases or point.case in self.cases)
            and (not self.variants or point.variant in (*self.variants, *self.kernels))
            and (not self.passes or GRIDS[point.suite].pass_ in self.passes)
        ]
        return points_of([(point.suite, point.case, point.variant) for point in chosen])

    def _crossed(self, device: str, say: Callable[[str], None]) -> list[Point]:
        return points_of(
            [
                (suite, case, variant)
                for case in self.cases or _QUICK_CASES[device]
                for suite in suites_of(case, self._passes(case), device, say)
                for variant in dict.fromkeys([*(self.variants or usual_variants(case, device)), *self.kernels])
            ]
        )

    def _passes(self, case: str) -> Sequence[Pass]:
        return self.passes_of.get(case) or self.passes or [Pass.FORWARD]


def points_of(labels: Sequence[tuple[str, str, str]]) -> list[Point]:
    """With the readings that the table shows. Suites that time nothing are left out."""
    benchmarks = {suite: benchmarks_of(suite) for suite in {suite for suite, _, _ in labels}}
    points = []
    for index, (suite, case, variant) in enumerate(labels):
        if timed := benchmarks[suite].get(f"{suite}.track_seconds"):
            names = tuple(name for reading in _READINGS if (name := f"{suite}.{reading}") in benchmarks[suite])
            points.append(Point(suite, index, case, variant, names, float(timed["timeout"])))
    return points
