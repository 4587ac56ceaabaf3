"""The suites of `results/benchmarks.json`, with what the harness knows of their cases."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.harness.cases import AnyCase, case_named
from benchmarks.harness.cases.cache import CacheCase
from benchmarks.harness.sets import GRIDS, SET_NAMES, Point
from tracking import rates, stored
from tracking.dashboard import figures
from tracking.dashboard.figures import Figure
from tracking.variants import PEERS

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


class Reference(NamedTuple):
    peer: str | None  # None if it is no peer, or not the same one on every case
    label: str


@dataclass(frozen=True)
class Suite:
    name: str
    figures: list[Figure]
    points: list[Point]

    @property
    def device(self) -> str | None:
        return GRIDS[self.name].device if self.name in GRIDS else None

    @property
    def measures_the_machine(self) -> bool:
        return self.name in rates.LIMIT_SUITES.values()

    @property
    def reference(self) -> Reference | None:
        for figure in self.figures:
            if figure.name == figures.RATIO:
                label = figure.unit.removeprefix("time / ").removesuffix("'s")
                return Reference(next((peer for peer, known in PEERS.items() if known == label), None), label)
        return None


def read(benchmarks: dict[str, dict[str, Any]]) -> dict[str, Suite]:
    """In the harness's order, which begins with the forward pass."""
    by_suite: dict[str, list[str]] = {name: [] for name in GRIDS}
    for benchmark in sorted(benchmarks):
        by_suite.setdefault(figures.split(benchmark)[0], []).append(benchmark)
    return {
        suite: Suite(
            suite,
            sorted((figures.describe(name, benchmarks[name]["unit"]) for name in names), key=figures.best_first),
            stored.points_of(benchmarks[names[0]]),
        )
        for suite, names in by_suite.items()
        if names
    }


def for_page(suite: Suite, tried: Container[str]) -> dict[str, Any]:
    """Counting a case's work can be slow, so those that no machine has tried get only their name."""
    names = dict.fromkeys(case for case, _ in suite.points)
    return {
        "name": suite.name,
        "device": suite.device,
        "isLimits": suite.measures_the_machine,
        "reference": suite.reference and suite.reference._asdict(),
        "figures": [figure._asdict() for figure in suite.figures],
        "cases": [_case(suite, name) if name in tried else {"name": name} for name in names],
        "variants": list(dict.fromkeys(variant for _, variant in suite.points)),
        "smallestSets": _smallest_sets(suite),
    }


def _smallest_sets(suite: Suite) -> str:
    """A character for each point, by case and then variant: the index of the first set that holds it, or a dash."""
    grid = GRIDS.get(suite.name)
    sets = [grid.points(name, grid.device) for name in SET_NAMES] if grid else []
    return "".join(next((str(at) for at, held in enumerate(sets) if point in held), "-") for point in suite.points)


def _case(suite: Suite, name: str) -> dict[str, Any]:
    facts: dict[str, Any] = {"name": name}
    is_timed = any(figure.name == figures.SECONDS for figure in suite.figures)
    if is_timed and (work := rates.work(suite.name, name)):
        facts |= {"work": float(f"{work.amount:.7g}"), "unit": work.unit}
    if suite.measures_the_machine:
        return facts
    try:
        case = case_named(name)
    except ValueError:
        return facts
    length = max(case.keys) if isinstance(case, CacheCase) else case.seq
    if name.endswith(f"-{length}"):
        facts |= {"family": name.removesuffix(f"-{length}"), "length": length}
    if rates.plainer_mark(suite.name, name):
        facts["plainerReference"] = True
    return facts | {"shape": _shape(case)}


def _shape(case: AnyCase) -> str:
    heads = f"{case.heads}" if case.heads == case.kv_heads else f"{case.heads} on {case.kv_heads}"
    dim = f"{case.dim}" if case.dim == case.dim_v else f"{case.dim}/{case.dim_v}"
    if isinstance(case, CacheCase):
        length = f"queries {_span(case.queries)}, keys {_span(case.keys)}"
    elif case.seq_k:
        length = f"queries {case.seq}, keys {case.seq_k}"
    else:
        length = f"{'mean ' if case.is_packed or case.has_documents else ''}length {case.seq}"
    shape = f"batch {case.batch}, heads {heads}, dim {dim}, {length}, {_DTYPES.get(case.dtype, case.dtype)}"
    return f"{shape}, causal" if case.causal else shape


def _span(lengths: tuple[int, ...]) -> str:
    return f"{min(lengths)}" if min(lengths) == max(lengths) else f"{min(lengths)} to {max(lengths)}"
