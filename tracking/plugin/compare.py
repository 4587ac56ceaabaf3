"""`asv compare` and `asv continuous`. asv's own would list every point of every set, and judge by absolute times."""

import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from asv import util
from asv._stats import is_different
from asv.benchmarks import Benchmarks
from asv.commands.run import Run
from asv.console import log
from asv.environment import get_environments
from asv.results import get_filename

from benchmarks.harness.sets import Point
from tracking import git, options
from tracking.analysis import rules
from tracking.analysis.variants import PEERS, is_ours
from tracking.plugin import pairs, run
from tracking.results import result_file
from tracking.results.result_file import Reading, ResultFile
from tracking.text import table, terminal_text

# asv's marks.
WORSE, BETTER, BROKE, FIXED, SAME = "+", "-", "!", "*", " "
_REFERENCE = ("machine", "torch")
_TITLES = {
    "Benchmarks that have improved:": (BETTER, FIXED),
    "Benchmarks that have stayed the same:": (SAME,),
    "Benchmarks that have got worse:": (WORSE, BROKE),
}


class Rule(NamedTuple):
    factor: float
    use_stats: bool = True

    def mark(self, before: Reading, after: Reading) -> str:
        """Of two values."""
        assert before.value is not None and after.value is not None
        has_stats = self.use_stats and _has_spread(before) and _has_spread(after)
        if has_stats and not is_different(before.samples, after.samples, before._asdict(), after._asdict()):
            return SAME
        return {1: WORSE, 0: SAME, -1: BETTER}[rules.direction(before.value, after.value, self.factor - 1)]


class Change(NamedTuple):
    benchmark: str
    point: Point
    before: Reading | None
    after: Reading | None
    mark: str

    @property
    def name(self) -> str:
        """As `-b` sees it."""
        return result_file.reading_name(self.benchmark, self.point)

    @property
    def ratio(self) -> float | None:
        if self.before and self.before.value and self.after and self.after.value is not None:
            return self.after.value / self.before.value
        return None


def changes(
    before: ResultFile, after: ResultFile, rule: Rule, only: Mapping[str, set[Point]] | None = None
) -> tuple[list[Change], Counter[str]]:
    """The readings that can be compared, and a count of the others for each reason."""
    found: dict[tuple[str, Point], Change] = {}
    others: Counter[str] = Counter()
    kind = "side" if before.header.get("commit_hash") == after.header.get("commit_hash") else "commit"
    for name in sorted(before.rows.keys() | after.rows.keys() if only is None else only):
        rows = before.rows.get(name), after.rows.get(name)
        old, new = (row.readings if row else {} for row in rows)
        for point in old | new:
            if only is not None and point not in only[name]:
                continue
            if rows[0] and rows[1] and rows[0].version != rows[1].version:
                others["of different versions of a benchmark"] += 1
            elif mark := _mark(old.get(point), new.get(point), rule):
                found[name, point] = Change(name, point, old.get(point), new.get(point), mark)
            else:
                others[f"that only the {'first' if point in old else 'second'} {kind} has"] += 1
    # Another card or torch has another reference, and then a time is news whatever its ratio does.
    if any(before.header.get("params", {}).get(key) != after.header.get("params", {}).get(key) for key in _REFERENCE):
        return list(found.values()), others
    return [_without_drift(change, found) for change in found.values()], others


def _mark(before: Reading | None, after: Reading | None, rule: Rule) -> str | None:
    if after and after.value is None:
        return SAME if before and before.value is None else BROKE
    if before is None or after is None:
        return None
    return FIXED if before.value is None else rule.mark(before, after)


def _without_drift(change: Change, found: Mapping[tuple[str, Point], Change]) -> Change:
    """A time counts only if the ratio that judges it agrees."""
    if change.mark not in (WORSE, BETTER):
        return change
    suite, method = result_file.split_name(change.benchmark)
    if not is_ours(suite, change.point[1]):
        return change._replace(mark=SAME)
    if not result_file.is_never_zero(change.benchmark):
        return change
    ratio, host = (found.get((f"{suite}.{name}", change.point)) for name in (rules.judge_of(method), rules.HOST_TIME))
    if ratio is None or not ratio.ratio:
        return change
    is_drift = ratio.mark != change.mark or (host and host.ratio and rules.is_host_drift(host.ratio, ratio.ratio))
    return change._replace(mark=SAME) if is_drift else change


def _has_spread(reading: Reading) -> bool:
    return (reading.repeat or 0) > 1 and reading.ci_99_a is not None and reading.ci_99_b is not None


def compare(
    conf: Any, hash_1: str, hash_2: str, machine: str | None = None, env_spec: Sequence[str] = (), **style: Any
) -> int:
    """Prints a table for each pair of files that the two sides name. Exits with 1 if it had to skip a file."""
    rule, stored, skipped = _rule(style), pairs.stored(Path(conf.results_dir)), list[Path]()
    machines = sorted({file.machine for file in stored})
    if machine is not None and machine not in machines:
        raise options.unknown("measured machine", machine, machines)
    stored = [file for file in stored if machine in (None, file.machine)]
    sides = [pairs.choose(name, stored) for name in (hash_1, hash_2)]
    if names := {*env_spec}:
        if not names <= {file.environment for file in stored}:
            names |= {environment.name for environment in get_environments(conf, env_spec, verbose=False)}
        sides = [side._replace(files=[file for file in side.files if file.environment in names]) for side in sides]

    @functools.cache
    def read(path: Path) -> ResultFile | None:
        try:
            return result_file.read(path)
        except result_file.Damaged as error:
            log.warning(terminal_text(f"{error}. It was skipped."))
            skipped.append(path)
            return None

    # Without a commit, only the files that are compared are worth reading.
    sides = [pairs.of_its_commit(side, read) for side in sides]
    both = [(read(first.path), read(second.path)) for first, second in pairs.paired(*sides)]
    units = {name: benchmark["unit"] for name, benchmark in Benchmarks.load(conf).items()}
    tables = [_print_comparison(old, new, None, rule, units, style) for old, new in both if old and new]
    if not any(tables):
        raise util.UserError("Nothing could be compared: the two sides share no reading.")
    return int(bool(skipped))


def continuous(conf: Any, branch: str | None = None, base: str | None = None, **given: Any) -> int:
    """Exits with 1 if a reading got worse or is gone, and with 2 if a point of `branch` failed or none was compared."""
    style = {key: given.pop(key) for key in ("factor", "use_stats", "split", "only_changed", "sort")}
    rule = _rule(style)
    run.refuse_shard("continuous")
    head = git.commit_named(branch or conf.branches[0])
    parent = git.commit_named(base or f"{head}^")
    ran: dict[str, Any] = {}
    status = Run.run(conf, range_spec=list(dict.fromkeys([head, parent])), _returns=ran, **given)
    # With 2 some points failed, which the table shows.
    if status not in (None, 2):
        return status
    benchmarks, machine = ran["benchmarks"], ran["machine_params"]["machine"]
    units, selected = {name: entry["unit"] for name, entry in benchmarks.items()}, run.selected(benchmarks)
    found, lost = [], set[str]()
    for environment in ran["environments"]:
        paths = (Path(conf.results_dir, get_filename(machine, at, environment.name)) for at in (parent, head))
        old, new = map(result_file.read, paths)
        found += _print_comparison(old, new, selected, rule, units, style)
        # A peer that this host lacks is no work of the commit.
        ours = {name: {at for at in points if at[1] not in PEERS} for name, points in selected.items()}
        lost |= _lost(old, new, ours)
    marks = {change.mark for change in found} | ({WORSE} if lost else set())
    if marks & {WORSE, BROKE}:
        print("\nSOME BENCHMARKS HAVE CHANGED SIGNIFICANTLY.\nPERFORMANCE DECREASED.")
    elif marks & {BETTER, FIXED}:
        print("\nSOME BENCHMARKS HAVE CHANGED SIGNIFICANTLY.\nPERFORMANCE INCREASED.")
    else:
        print("\nBENCHMARKS NOT SIGNIFICANTLY CHANGED." if found else "\nNOTHING COULD BE COMPARED.")
    has_failure = any(change.after and change.after.value is None for change in found)
    compared = [change.name for change in found if change.before]
    patterns = run.checked_patterns(given.get("bench") or [""])
    is_unjudged = not lost and not all(any(re.search(pattern, name) for name in compared) for pattern in patterns)
    if is_unjudged and found:
        print("FOR SOME OF THE SELECTION, NOTHING COULD BE COMPARED.")
    return 2 if has_failure or is_unjudged else int(WORSE in marks)


def _rule(style: Mapping[str, Any]) -> Rule:
    if not style["factor"] >= 1:
        raise util.UserError(f"--factor is {style['factor']}; expected 1 or more, such as 1.05 for a change of 5%.")
    return Rule(style["factor"], style["use_stats"])


def _print_comparison(
    before: ResultFile,
    after: ResultFile,
    only: run.Selection | None,
    rule: Rule,
    units: Mapping[str, str],
    style: Mapping[str, Any],
) -> list[Change]:
    found, others = changes(before, after, rule, only)
    if style["sort"] == "ratio":
        found.sort(key=lambda change: (change.mark != BROKE, -(change.ratio or 0)))
    elif style["sort"] == "name":
        found.sort(key=lambda change: change.name)
    log.flush()
    places = dict.fromkeys(f"{side.path.parent.name}, {side.environment}" for side in (before, after))
    print("\n" + terminal_text(f"On {' (before), and '.join(places)}{' (after)' * (len(places) > 1)}:"))
    header = [
        "Change",
        f"Before [{before.commit[:8]}]",
        f"After [{after.commit[:8]}]",
        "Ratio",
        "Benchmark (Parameter)",
    ]
    every_mark = [mark for marks in _TITLES.values() for mark in marks]
    for title, marks in _TITLES.items() if style["split"] else [("All benchmarks:", tuple(every_mark))]:
        listed = [change for change in found if change.mark in marks]
        if rows := [_row(change, rule, units) for change in listed if change.mark != SAME or not style["only_changed"]]:
            print(f"\n{title}\n" if style["split"] or not style["only_changed"] else "")
            print(table(header, rows, markdown=True))
    worse, better = (sum(change.mark in marks for change in found) for marks in ((WORSE, BROKE), (BETTER, FIXED)))
    print(f"\nOf {len(found)} readings, {worse} got worse and {better} got better.")
    if noise := sum(_is_noise(change, rule) for change in found):
        print(f"{noise} moved but do not count (~): within their noise, a peer's, or not against the reference.")
    for reason, count in others.items():
        print(f"Left out: {count} reading(s) {reason}.")
    if after.damaged_notes:
        print(terminal_text(f"{after.damaged_notes}. It was skipped."))
    # A refusal is no failure, but should not pass unseen.
    for point in sorted(_lost(before, after, only) & after.missing.keys()):
        print(terminal_text("Now {status}: {}: {reason}".format(point, **after.missing[point])))
    return found


def _lost(before: ResultFile, after: ResultFile, only: run.Selection | None) -> set[str]:
    """The points that had a value and have none now."""
    return {
        result_file.point_name(result_file.split_name(name)[0], case, variant)
        for name, row in before.rows.items()
        for case, variant in row.measured - (after.rows[name].measured if name in after.rows else set())
        if only is None or (case, variant) in only.get(name, ())
    }


def _is_noise(change: Change, rule: Rule) -> bool:
    return change.mark == SAME and change.ratio is not None and not 1 / rule.factor <= change.ratio <= rule.factor


def _row(change: Change, rule: Rule, units: Mapping[str, str]) -> list[str]:
    ratio = "n/a" if change.ratio is None else f"{'~' * _is_noise(change, rule)}{change.ratio:.3f}"
    values = (shown(reading, units.get(change.benchmark)) for reading in (change.before, change.after))
    return [change.mark, *values, ratio, change.name]


def shown(reading: Reading | None, unit: str | None) -> str:
    if reading is None or reading.value is None:
        return "failed" if reading else "n/a"
    spread = None if reading.q_25 is None or reading.q_75 is None else (reading.q_75 - reading.q_25) / 2
    value = reading.value if isinstance(reading.value, int) else float(f"{reading.value:.4g}")
    return util.human_value(value, unit, err=spread)
