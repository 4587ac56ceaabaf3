"""`asv find`. asv's own would be led by skipped and unselected points, and never looks before the range."""

import bisect
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

from asv import util
from asv.commands.setup import Setup
from asv.console import log
from asv.machine import Machine
from asv.repo import get_repo

from benchmarks.harness.sets import Point
from tracking import SetupError, git
from tracking.analysis import rules
from tracking.analysis.variants import is_ours
from tracking.plugin import run
from tracking.plugin.compare import BETTER, WORSE, Rule, shown
from tracking.plugin.discovery import Discovered
from tracking.plugin.results import StoredResults
from tracking.results.result_file import Reading, reading_name, split_name
from tracking.runner import checkout
from tracking.runner.points import chosen_set
from tracking.text import terminal_text

Key = tuple[str, Point]  # a benchmark, and one of its points
Read = Callable[[str, Sequence[Key]], dict[Key, Reading]]  # gives a commit's values

_RULE = Rule(factor=1 + rules.FIND_FLOOR)


def find(conf: Any, range_spec: str, bench: str, invert: bool = False, skip_save: bool = False, **given: Any) -> int:
    """Exits with 1 if the range has no such change."""
    chosen_set()
    run.refuse_shard("find")
    patterns, repo = run.checked_patterns([bench]), get_repo(conf)
    commits = _commits(range_spec)
    checkout.lock_device()
    machine = Machine.load(machine_name=given.get("machine"))
    env, *_ = Setup.run(conf=conf, env_spec=given.get("env_spec"))
    if not env.can_install_project():
        raise util.UserError("asv find measures commits, so it cannot use an existing environment.")
    benchmarks = Discovered.discover(conf, repo, [env], commits[-1:], regex=patterns)
    if not benchmarks:
        raise util.UserError(f"No benchmark matches {bench!r}.")
    selected = run.selected(benchmarks, patterns)
    keys = _best_keys(selected, bench)
    if not skip_save:
        machine.save(conf.results_dir)

    def read(commit: str, wanted: Sequence[Key]) -> dict[Key, Reading]:
        log.info(terminal_text(f"For {conf.project} commit {repo.get_decorated_hash(commit, 8)}:"))
        params = {**vars(machine), "python": env.python, **env.requirements}
        date = repo.get_date(commit)
        results = StoredResults(params, env.requirements, commit, date, env.python, env.name, env.env_vars)
        if not skip_save:
            results.load_data(conf.results_dir)
        # A point's other selected readings come from the same measurement.
        points = {(split_name(name)[0], point) for name, point in wanted}
        todo = {
            name: {point for point in chosen if (split_name(name)[0], point) in points}
            for name, chosen in selected.items()
        }
        env.install_project(conf, repo, commit)
        with log.indent():
            run.measure(benchmarks, env, results, run.unmeasured(benchmarks, results, todo))
        results.save(conf.results_dir)
        stored = {(name, point): at for name in selected for point, at in results.readings(benchmarks[name]).items()}
        return {key: stored[key] for key in wanted if key in stored and stored[key].value is not None}

    direction = "improvement" if invert else "regression"
    if (found := search(commits, keys, read, invert=invert)) is None:
        log.info(f"No {direction} of {rules.FIND_FLOOR:.0%} or more: the ends of the range agree within their noise.")
        return 1
    (name, point), (first, before), (last, after) = found
    values = (shown(reading, benchmarks[name]["unit"]) if reading else "no value" for reading in (before, after))
    log.info("{} went from {} to {}".format(reading_name(name, point), *values))
    if after is None:
        log.info("It fails or is skipped from there on; the lines above say why.")
    if untested := commits[commits.index(first) + 1 : commits.index(last)]:
        log.warning(
            f"It has no value at {', '.join(commit[:8] for commit in untested)}, which may be the cause instead."
        )
    log.info(terminal_text(f"Greatest {direction} found: {repo.get_decorated_hash(last, 8)}"))
    return 0


def search(
    commits: Sequence[str], keys: Sequence[Key], read: Read, *, invert: bool = False
) -> tuple[Key, tuple[str, Reading], tuple[str, Reading | None]] | None:
    """Bisects on a reading that the last commit has lost, as to a wrong result, or else on the one that rose most.

    In the search for a rise, commits without a value are passed over.
    """
    left = list(commits)

    def end(index: int) -> dict[Key, Reading]:
        while len(left) > 1:
            if readings := read(left[index], keys):
                return readings
            del left[index]
        raise util.UserError("Fewer than two commits of the range have a value for these points.")

    def rise(before: Reading, after: Reading) -> float:
        # A count, such as of spilled bytes, may be 0.
        low, high = (math.log(reading.value or 1e-30) for reading in (before, after))
        return low - high if invert else high - low

    first = end(0)
    keys = list(first)
    last = end(-1) if invert else read(left[-1], keys)
    if not invert and (lost := next((key for key in keys if key not in last), None)):
        at = bisect.bisect_left(left, True, 1, len(left) - 1, key=lambda commit: lost not in read(commit, [lost]))
        return lost, (left[at - 1], read(left[at - 1], [lost]).get(lost, first[lost])), (left[at], None)
    changed = [key for key in last if _RULE.mark(first[key], last[key]) == (BETTER if invert else WORSE)]
    if not changed:
        return None
    key = max(changed, key=lambda key: rise(first[key], last[key]))
    before, after = first[key], last[key]
    while len(left) > 2:
        middle = len(left) // 2
        if (reading := read(left[middle], [key]).get(key)) is None:
            del left[middle]
        elif rise(before, reading) >= rise(reading, after):
            left, after = left[: middle + 1], reading
        else:
            left, before = left[middle:], reading
    return key, (left[0], before), (left[1], after)


def _commits(range_spec: str) -> list[str]:
    """Oldest first, from the commit before the range: its first commit may be the one."""
    if not (commits := git.commits_in(range_spec)[::-1]):
        raise util.UserError("No commit hashes selected")
    with contextlib.suppress(SetupError):
        commits.insert(0, git.commit_named(f"{commits[0]}^"))
    return commits


def _best_keys(selected: run.Selection, bench: str) -> list[Key]:
    """Of all that the pattern selects: our own variants, and their ratios or else their times."""
    keys = [(name, point) for name, points in sorted(selected.items()) for point in sorted(points)]
    keys = [(name, point) for name, point in keys if is_ours(split_name(name)[0], point[1])] or keys
    endings = (bench, ".track_ratio", ".track_seconds", "")
    return next(filter(None, ([key for key in keys if key[0].endswith(ending)] for ending in endings)))
