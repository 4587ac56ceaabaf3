"""Which readings changed from one commit to another, for `asv compare`, `asv continuous` and `asv find`."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from asv._stats import is_different

from benchmarks.harness.sets import Point
from tracking import stored
from tracking.ledger import Cell, Ledger
from tracking.variants import is_ours

# asv's marks.
WORSE, BETTER, BROKE, MENDED, SAME = "+", "-", "!", "*", " "
_HOST_TIME, _HOST_RATIO = "track_host_seconds", "track_ratio_to_sdpa"


class Rule(NamedTuple):
    factor: float
    use_stats: bool = True

    def mark(self, before: Cell, after: Cell) -> str:
        """Of two values."""
        assert before.value is not None and after.value is not None
        has_stats = self.use_stats and _has_spread(before) and _has_spread(after)
        if has_stats and not is_different(before.samples, after.samples, before._asdict(), after._asdict()):
            return SAME
        if before.value < after.value / self.factor:
            return WORSE
        return BETTER if after.value < before.value / self.factor else SAME


class Change(NamedTuple):
    benchmark: str
    point: Point
    before: Cell | None
    after: Cell | None
    mark: str

    @property
    def name(self) -> str:
        """As `-b` sees it."""
        return f"{self.benchmark}{self.point!r}"

    @property
    def ratio(self) -> float | None:
        if self.before and self.before.value and self.after and self.after.value is not None:
            return self.after.value / self.before.value
        return None


def changes(
    before: Ledger, after: Ledger, rule: Rule, only: Mapping[str, set[Point]] | None = None
) -> tuple[list[Change], Counter[str]]:
    """The readings that can be compared, and a count of the others for each reason."""
    found: dict[tuple[str, Point], Change] = {}
    others: Counter[str] = Counter()
    for name in sorted(before.rows.keys() | after.rows.keys() if only is None else only):
        rows = before.rows.get(name), after.rows.get(name)
        old, new = (row.cells if row else {} for row in rows)
        for point in old | new:
            if only is not None and point not in only[name]:
                continue
            if rows[0] and rows[1] and rows[0].version != rows[1].version:
                others["of different versions of a benchmark"] += 1
            elif mark := _mark(old.get(point), new.get(point), rule):
                found[name, point] = Change(name, point, old.get(point), new.get(point), mark)
            else:
                others[f"that only the {'first' if point in old else 'second'} commit has"] += 1
    return [_without_drift(change, found) for change in found.values()], others


def _mark(before: Cell | None, after: Cell | None, rule: Rule) -> str | None:
    if after and after.value is None:
        return SAME if before and before.value is None else BROKE
    if before is None or after is None:
        return None
    return MENDED if before.value is None else rule.mark(before, after)


def _without_drift(change: Change, found: Mapping[tuple[str, Point], Change]) -> Change:
    """A time counts only if its ratio to the reference agrees, since clocks, heat and load move both alike.

    So does a ratio to another call of ours, which also rises when that call gets faster.
    """
    if change.mark not in (WORSE, BETTER):
        return change
    suite, _, method = change.benchmark.rpartition(".")
    if not is_ours(suite, change.point[1]):
        return change._replace(mark=SAME)
    if not stored.is_never_zero(change.benchmark):
        return change
    judge = _HOST_RATIO if method in (_HOST_TIME, _HOST_RATIO) else "track_ratio"
    ratio, host_time = (found.get((f"{suite}.{name}", change.point)) for name in (judge, _HOST_TIME))
    if ratio is None or not ratio.ratio:
        return change
    # A slow or busy host costs Python and autograd's threads more than it costs SDPA, so this ratio drifts too.
    # In the stored H100 results it drifts by less than SDPA's own time does.
    host_drift = abs(math.log(host_time.ratio / ratio.ratio)) if host_time and host_time.ratio else 0
    is_drift = ratio.mark != change.mark or abs(math.log(ratio.ratio)) <= host_drift
    return change._replace(mark=SAME) if is_drift else change


def _has_spread(cell: Cell) -> bool:
    return (cell.repeat or 0) > 1 and cell.ci_99_a is not None and cell.ci_99_b is not None
