"""Prints stored figures: `python -m tracking.speeds RESULT_FILE`. `--help` says how to choose among them."""

import argparse
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks.harness.sets import DEFAULT, GRIDS, Point
from tracking import text
from tracking.analysis import rates
from tracking.analysis.variants import default_kernel
from tracking.results.result_file import Damaged, ResultFile, read
from tracking.runner.points import regex
from tracking.text import quiet_on_closed_pipe

Figures = dict[Point, float | None]  # None is a failure

_SPEED_TITLES = {
    "track_ratio": "speed against the reference",
    "track_ratio_to_default": "speed against the default backward pass",
    "track_ratio_to_dense": "FLOP rate against a dense batch of the mean length",
    "track_ratio_to_contiguous": "speed against a contiguous cache",
    "track_ratio_to_bf16": "speed against bf16",
    "track_ratio_to_copy": "share of a copy's bandwidth",
    "track_ratio_to_all_blocks": "FLOP rate against the same call over all blocks",
    "track_ratio_to_built_in": "speed against causal=True",
    "track_ratio_to_forward": "speed against the forward pass",
    "track_ratio_to_sdpa": "speed of the host against SDPA",
}
# The title, and the size of the unit.
_AMOUNTS = {
    "track_build_seconds": ("microseconds to build the block lists", 1e-6),
    "track_host_seconds": ("microseconds on the host", 1e-6),
    "track_jvp_seconds": ("microseconds for the output and its tangent", 1e-6),
    "track_forward_memory": ("MB beyond inputs and results, forward", 1e6),
    "track_training_memory": ("MB beyond inputs and results, both passes", 1e6),
}


def table(ratios: Figures) -> str:
    """Speeds, so that higher is better, with each variant's geometric mean and worst over the cases that it has."""
    speeds = {point: ratio and 1 / ratio for point, ratio in ratios.items()}
    return _table(speeds, ".3f", {"geometric mean": statistics.geometric_mean, "worst": min})


def against_the_best(ratios: Figures, peers: Sequence[str]) -> tuple[str, str]:
    """A title, and the other variants' speeds against the fastest of the reference and `peers` on each case.

    Every time was taken beside the reference's, so a quotient of two ratios is as free of drift as they are.
    """
    ours = {point: ratio for point, ratio in ratios.items() if point[1] not in peers}
    theirs = _peer_ratios(ratios, peers)
    best = {case: min(found, key=found.__getitem__) for case, found in theirs.items()}
    # A peer that was not measured would flatter, so the title counts.
    counts = (f"{peer} (on {sum(peer in found for found in theirs.values())} of {len(theirs)} cases)" for peer in peers)
    return f"speed against the best of the reference, {', '.join(counts)}", table(
        {
            (f"{case} ({best[case]})", variant): ratio and ratio / theirs[case][best[case]]
            for (case, variant), ratio in ours.items()
        }
    )


def _peer_ratios(ratios: Figures, peers: Sequence[str]) -> dict[str, dict[str, float]]:
    """For each case that has another variant, the ratios of the reference and of those peers that were measured."""
    theirs = {case: {"reference": 1.0} for case, variant in ratios if variant not in peers}
    for (case, variant), ratio in ratios.items():
        if case in theirs and variant in peers and ratio is not None:
            theirs[case][variant] = ratio
    return theirs


def overall(result: ResultFile, suites: Iterable[str], cases: re.Pattern[str], peers: Sequence[str]) -> str | None:
    """The default kernel against the fastest of the reference and `peers`, on the cases that have them all."""
    pooled: Figures = {}
    for suite in suites:
        ratios = _stored(result, f"{suite}.track_ratio", cases)
        kernel = default_kernel(suite)
        for case, theirs in _peer_ratios(ratios, peers).items():
            if (case, kernel) in ratios and theirs.keys() >= set(peers):
                ratio = ratios[case, kernel]
                name = f"{suite}({case}){rates.plainer_mark(suite, case)}"
                pooled[name, DEFAULT] = ratio and ratio / min(theirs.values())
    title = f"{len(pooled)} cases: speed against the best of {', '.join(('the reference', *peers))}"
    return f"{title}\n\n{table(pooled)}" if pooled else None


def against_one(ratios: Figures, peer: str) -> tuple[str, str]:
    """A title, and the other variants' speeds against `peer` on the cases that it has."""
    theirs = {case: ratio for (case, variant), ratio in ratios.items() if variant == peer and ratio is not None}
    ours = {point: ratio for point, ratio in ratios.items() if point[1] != peer and point[0] in theirs}
    return f"speed against {peer}", table({point: ratio and ratio / theirs[point[0]] for point, ratio in ours.items()})


def tables(
    result: ResultFile,
    suite: str,
    cases: re.Pattern[str],
    *,
    everything: bool,
    best_of: Sequence[str] = (),
    against: str | None = None,
) -> Iterator[tuple[str, str]]:
    """A title and a table for each figure that the file holds of that suite and those cases."""

    def stored(method: str) -> Figures:
        return _stored(result, f"{suite}.{method}", cases)

    marked = {(case + rates.plainer_mark(suite, case), name): at for (case, name), at in stored("track_ratio").items()}
    for method, title in _SPEED_TITLES.items():
        if ratios := marked if method == "track_ratio" else stored(method):
            yield title, table(ratios)
    if best_of and marked:
        yield against_the_best(marked, best_of)
    if any(variant == against for _, variant in stored("track_ratio")):
        yield against_one(stored("track_ratio"), str(against))
    for method, (title, size) in _AMOUNTS.items():
        if amounts := stored(method):
            yield title, _table(_in_units_of(size, amounts), ".1f", {"worst": max})
    yield from _rates(stored("track_seconds"), suite)
    if everything and (peaks := stored("track_peak_memory")):
        yield "peak memory in MiB", _table(_in_units_of(2**20, peaks), ".1f", {})
    if everything and (errors := stored("track_error")):
        yield "relative error", _table(errors, ".2e", {"worst": max})


def _stored(result: ResultFile, benchmark: str, cases: re.Pattern[str]) -> Figures:
    readings = result.readings.get(benchmark, {})
    return {point: reading.value for point, reading in readings.items() if cases.search(point[0])}


def _rates(seconds: Figures, suite: str) -> Iterator[tuple[str, str]]:
    """Bytes a second where memory is the limit, and otherwise FLOP/s."""
    by_unit: dict[str, Figures] = defaultdict(dict)
    for point, time in seconds.items():
        if work := rates.work(suite, point[0]):
            by_unit[work.unit][point] = time and work.amount / time
    for unit in sorted(by_unit, key=lambda unit: unit == "GB/s"):
        yield unit, _table(by_unit[unit], ".1f", {"best": max})


def _in_units_of(size: float, figures: Figures) -> Figures:
    return {point: value and value / size for point, value in figures.items()}


def _table(figures: Figures, style: str, summaries: dict[str, Callable[[list[float]], float]]) -> str:
    def cell(value: float | None) -> str:
        return "failed" if value is None else format(value, style)

    cases = list(dict.fromkeys(case for case, _ in figures))
    columns = [["case", *cases, *summaries]]
    for variant in dict.fromkeys(variant for _, variant in figures):
        own = {case: value for (case, name), value in figures.items() if name == variant}
        numbers = [value for value in own.values() if value is not None]
        # A summary that left failures out would flatter.
        summary = [summarise(numbers) if len(numbers) == len(own) else None for summarise in summaries.values()]
        columns.append([variant, *(cell(own[case]) if case in own else "" for case in cases), *map(cell, summary)])
    header, *rows = zip(*columns, strict=True)
    return text.table(header, rows)


def _sections(arguments: argparse.Namespace) -> list[str]:
    result, suites = read(arguments.result_file), filter(arguments.suites.search, GRIDS)
    if arguments.overall:
        pooled = overall(result, suites, arguments.cases, arguments.best_of)
        return [pooled] if pooled else []
    return [
        f"{suite}: {title}\n\n{body}"
        for suite in suites
        for title, body in tables(
            result,
            suite,
            arguments.cases,
            everything=arguments.all,
            best_of=arguments.best_of,
            against=arguments.against,
        )
        if arguments.tables.search(title)
    ]


@quiet_on_closed_pipe()
def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tracking.speeds", description="Print the stored speeds of each timed suite: higher is faster."
    )
    parser.add_argument("result_file", type=Path, help="results/MACHINE/COMMIT-ENVIRONMENT.json")
    for name in ("suites", "cases", "tables"):
        parser.add_argument(f"--{name}", type=regex, default="", metavar="REGEX", help=f"keep the {name} it matches")
    parser.add_argument("--all", action="store_true", help="also print peak memory and error")
    variants = sorted({variant for grid in GRIDS.values() for variant in grid.variants})
    parser.add_argument("--against", choices=variants, metavar="PEER", help="also print speeds against this one")
    parser.add_argument(
        "--best-of",
        nargs="+",
        default=(),
        choices=variants,
        metavar="PEER",
        help="also print speeds against the fastest of these and the reference",
    )
    parser.add_argument(
        "--overall", action="store_true", help="print one table of the default kernel in all the suites"
    )
    arguments = parser.parse_args()
    try:
        sections = _sections(arguments)
    except Damaged as error:
        parser.error(str(error))
    if not sections:
        parser.error(f"{arguments.result_file} holds no time for those suites, cases and tables")
    print("\n\n".join(sections + [rates.PLAINER_NOTE] * any("†" in section for section in sections)))


if __name__ == "__main__":
    main()
