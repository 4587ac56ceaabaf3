"""Turns the names on the command line into points. Nothing here loads torch, so a typo is reported at once."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks.harness.cases import CASES, Case, Pass, case_named
from benchmarks.harness.kernels import PEERS
from benchmarks.harness.sets import DEFAULT, GRIDS, PASS_NAMES, suite_for
from tracking import SetupError
from tracking.files import ROOT
from tracking.git import PACKAGE
from tracking.options import unknown
from tracking.runner import shards
from tracking.runner.points import Point, benchmarks_of, select, unmatched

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

    def unmet(self, points: Sequence[Point]) -> list[str]:
        """What was asked for by name, and has none of these points."""
        cases, variants = {point.case for point in points}, {point.variant for point in points}
        passes = {GRIDS[point.suite].pass_ for point in points}
        return [
            *(name for name in self.names if not fnmatch.filter(cases, name)),
            *(name for name in self.variants or (() if self.set_name else [DEFAULT]) if name not in variants),
            *(f"the {PASS_NAMES[pass_]} pass" for pass_ in self.passes if pass_ not in passes),
            *unmatched(self.patterns, points),
        ]

    def check(self) -> None:
        """Each case must have one of the passes."""
        for case in self.cases if self.set_name is None else ():
            refusals: list[str] = []
            if not self._suites(case, "cpu", refusals.append):
                raise SetupError(refusals[0])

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
        chosen = [
            point
            for point in select(set_name, device, self.patterns)
            if (not self.cases or point.case in self.cases)
            and (not self.variants or point.variant in self.variants)
            and (not self.passes or GRIDS[point.suite].pass_ in self.passes)
        ]
        return points_of([(point.suite, point.case, point.variant) for point in chosen])

    def _crossed(self, device: str, say: Callable[[str], None]) -> list[Point]:
        return points_of(
            [
                (suite, case, variant)
                for case in self.cases or _QUICK_CASES[device]
                for suite in self._suites(case, device, say)
                for variant in self.variants or _usual_variants(case, device)
            ]
        )

    def _suites(self, case: str, device: str, refuse: Callable[[str], None]) -> list[str]:
        suites = []
        for pass_ in self.passes or (Pass.FORWARD,):
            try:
                suites.append(suite_for(case, pass_, device))
            except ValueError as error:
                refuse(str(error))
        return suites


def cases_named(names: Sequence[str]) -> list[str]:
    """Named cases, patterns such as `headline-*`, and shapes."""
    cases = []
    for name in names:
        if found := fnmatch.filter(CASES, name):
            cases += found
            continue
        try:
            case_named(name)
        except ValueError as error:
            raise SetupError(str(error)) from None
        cases.append(name)
    return list(dict.fromkeys(cases))


def variants_named(names: Sequence[str]) -> list[str]:
    known = sorted({*PEERS, *(variant for grid in GRIDS.values() for variant in grid.variants)})
    for name in names:
        # A variant that is still being written is on no suite's axis yet.
        sources = (path.read_text(encoding="utf-8") for path in (ROOT / PACKAGE).rglob("backends.py"))
        if name not in known and not any(f'"{name}"' in source for source in sources):
            raise unknown("variant or peer", name, known)
    return list(dict.fromkeys(names))


def _usual_variants(case_name: str, device: str) -> tuple[str, ...]:
    case = case_named(case_name)
    if isinstance(case, Case) and case.mod is not None:
        return DEFAULT, "flex"
    if device == "cpu":
        return DEFAULT, "sdpa"
    if isinstance(case, Case):
        return DEFAULT, "cudnn", "fa2"
    if case.latent:
        return DEFAULT, "fa3", "flash_mla"
    return (DEFAULT, "fa3") if case.page_size else (DEFAULT, "cudnn", "fa2", "fa3")


def points_of(labels: Sequence[tuple[str, str, str]]) -> list[Point]:
    """With the readings that the table shows. Suites that time nothing are left out."""
    benchmarks = {suite: benchmarks_of(suite) for suite in {suite for suite, _, _ in labels}}
    points = []
    for index, (suite, case, variant) in enumerate(labels):
        if timed := benchmarks[suite].get(f"{suite}.track_seconds"):
            names = tuple(name for reading in _READINGS if (name := f"{suite}.{reading}") in benchmarks[suite])
            points.append(Point(suite, index, case, variant, names, float(timed["timeout"])))
    return points
