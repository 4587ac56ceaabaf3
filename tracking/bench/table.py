"""Lays the variants out side by side: a table for each suite, and four lines for each case."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from benchmarks.harness.sets import GRIDS, PASS_NAMES
from tracking.analysis import rates
from tracking.runner.points import Missing, Point, Readings, first_missing
from tracking.text import duration, terminal_text

Measured = Mapping[Point, Readings]

_SPEED = "Speed is the reference's time over the variant's, in the same rounds. Error is relative L2, against float64."
_REFERENCES = {
    "cuda": "The reference is cuDNN, FlashAttention-2 for layouts that cuDNN lacks, or FlexAttention for mods.",
    "cpu": "The reference is PyTorch's SDPA. Both run on one thread.",
}
_FIGURE_WIDTH, _PADDING = 9, 3


def figure(point: Point, readings: Readings, name: str) -> float | None:
    reading = readings.get(f"{point.suite}.track_{name}")
    if isinstance(reading, dict):
        return statistics.median(reading["samples"])
    return None if isinstance(reading, Missing) else reading


def show(console: Console, measured: Measured, machine: str) -> None:
    points = sorted(measured, key=lambda point: point.index)
    for suite in dict.fromkeys(point.suite for point in points):
        in_suite = [point for point in points if point.suite == suite]
        title = f"{suite}: the {PASS_NAMES[GRIDS[suite].pass_]} pass on {machine}"
        console.print(Text(terminal_text(title), style="bold"), soft_wrap=True)
        for variants in _fitting(in_suite, console.width):
            console.print(
                _table({point: measured[point] for point in in_suite}, variants, plain=not console.is_terminal)
            )
        for point in in_suite:
            if why := first_missing(measured[point]):
                outcome = why.status if figure(point, measured[point], "seconds") is None else "no speed"
                line = terminal_text(f"{point.case}, {point.variant}: {outcome}: {why.reason}")
                console.print(Text(line, style="red" if why.status == "failed" else ""), soft_wrap=True)
        console.print()
    if points:
        console.print(Text(f"{_SPEED}\n{_REFERENCES[GRIDS[points[0].suite].device]}", style="dim"), soft_wrap=True)
    if any(rates.plainer_mark(point.suite, point.case) for point in points):
        console.print(Text(rates.PLAINER_NOTE, style="dim"), soft_wrap=True)


def _fitting(points: Sequence[Point], width: int) -> Iterator[list[str]]:
    """As many variants at a time as the terminal has room for, so that no figure is cut."""
    # A shape that lists its sequences is folded.
    room = width - min(width // 2, max(len(point.case) for point in points)) - len("TFLOP/s") - 2 * _PADDING
    group: list[str] = []
    for variant in dict.fromkeys(point.variant for point in points):
        if group and sum(max(len(name), _FIGURE_WIDTH) + _PADDING for name in (*group, variant)) > room:
            yield group
            group = []
        group.append(variant)
    yield group


def _table(measured: Measured, variants: Sequence[str], *, plain: bool) -> Table:
    table = Table(box=box.ASCII if plain else box.ROUNDED)
    table.add_column("case", overflow="fold")
    table.add_column("", no_wrap=True)
    for variant in variants:
        table.add_column(Text(terminal_text(variant)), justify="right", overflow="fold")
    by_case: dict[str, dict[str, Point]] = {}
    for point in measured:
        by_case.setdefault(point.case, {})[point.variant] = point
    for case, points in by_case.items():
        if points.keys().isdisjoint(variants):
            continue
        work = rates.work(next(iter(points.values())).suite, case)
        assert work is not None
        columns = [
            _cells(points[name], measured[points[name]], work) if name in points else [""] * 4 for name in variants
        ]
        for line, label in enumerate(("time", work.unit, "speed", "error")):
            # In a pipe every line names its case, for grep.
            table.add_row(Text(case if plain or not line else ""), label, *(column[line] for column in columns))
        table.add_section()
    return table


def _cells(point: Point, readings: Readings, work: rates.Work) -> Sequence[Text | str]:
    seconds, ratio, error = (figure(point, readings, name) for name in ("seconds", "ratio", "error"))
    if seconds is None:
        why = first_missing(readings)
        assert why is not None
        return [Text(why.status, style="red" if why.status == "failed" else "dim"), "", "", ""]
    return [
        duration(seconds),
        f"{work.amount / seconds:.4g}",
        "" if ratio is None else Text(f"{1 / ratio:.3f}x{rates.plainer_mark(point.suite, point.case)}", style="bold"),
        "" if error is None else f"{error:.1e}",
    ]
