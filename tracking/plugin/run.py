"""`asv run`: which points are measured, and what is printed of them."""

import functools
import itertools
import math
import re
import statistics
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from asv import util
from asv.commands import run as run_command
from asv.console import log
from asv.environment import Environment

from benchmarks.harness import sets
from tracking import SetupError, choice, files, git
from tracking.plugin import discovery
from tracking.plugin.environment import interpreter_of, package_root
from tracking.plugin.results import StoredResults
from tracking.results import result_file
from tracking.results.result_file import is_ordinary, reading_name, split_name
from tracking.runner import carrying, checkout, pool, shards
from tracking.runner.interpreter import Interpreter, interpreter
from tracking.runner.points import Missing, Point, Readings, Traced, as_regex, chosen_set, first_missing, has_failed
from tracking.runner.pool import Progress
from tracking.text import terminal_text

Selection = dict[str, set[sets.Point]]  # by benchmark

_stock_run = run_command.Run.run


def run(conf: Any, range_spec: str | list[str] | None = None, **options: Any) -> int | None:
    """Exits with 2 if a point failed, or if all that the run or one of its patterns selected was skipped."""
    # A typo should not wait for torch to load.
    chosen_set()
    choice.chosen_own()
    shard = shards.chosen_shard()
    if options.get("profile"):
        refuse_profile()
    options["bench"] = patterns = checked_patterns(options.get("bench") or ())
    commits = _commits(range_spec)
    checkout.lock_device()
    answered: dict[str, bool] = {}
    # asv's own tests of what to skip would pass over a whole suite that was cut short, or had one failure.
    run_command.run_benchmarks = functools.partial(
        run_benchmarks, patterns=patterns, answered=answered, skip_failed=options.get("skip_failed", False)
    )
    status = _stock_run(conf, commits, **options | {"skip_successful": False, "skip_failed": False})
    for pattern in patterns or [""]:
        if (found := [has for name, has in answered.items() if re.search(pattern, name)]) and not any(found):
            log.error(terminal_text(f"Nothing was measured{f' for -b {pattern!r}' * bool(pattern)}: all was skipped."))
            status = 2
    if shard and any(shard.directory.glob("*/*-*.json")):
        log.info(f"Shard {shard} is in {files.shown(shard.directory)}. `nox -s merge` adds it to {conf.results_dir}.")
    return status


def refuse_profile(*_: Any, **__: Any) -> NoReturn:
    raise util.UserError("Profiling is not supported: it would profile the harness, and not a kernel.")


def _commits(range_spec: str | list[str] | None) -> str | list[str] | None:
    """asv would pass over a line that names no commit, and store a tag's results under its name and not its hash."""
    if not isinstance(range_spec, str) or range_spec in ("ALL", "EXISTING", "HEAD", "NEW"):
        return range_spec
    if range_spec == "TAGS":
        names = [f"refs/tags/{tag}" for tag in git.text("tag", "--list", "--sort=-creatordate").split()]
    elif range_spec.startswith("HASHFILE:"):
        source = range_spec.removeprefix("HASHFILE:")
        contents = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
        names = contents.decode("utf-8-sig", errors="replace").splitlines()
    else:
        return git.commits_in(range_spec)
    return list(dict.fromkeys(git.commit_named(name.strip()) for name in names if name.strip()))


def run_benchmarks(
    benchmarks: Any,
    env: Environment,
    results: StoredResults,
    *,
    patterns: Sequence[str],
    answered: dict[str, bool],
    extra_params: dict[str, Any] | None = None,
    append_samples: bool = False,
    skip_failed: bool = False,
    quick: bool = False,
    **_: Any,
) -> StoredResults:
    """Stands in for asv's loop, which starts a process for each reading of each point and saves only at the end.

    `answered` gathers, by the name that `-b` sees, whether a reading has a value or a failure at some commit.
    """
    wanted = selected(benchmarks, patterns)
    todo = unmeasured(benchmarks, results, wanted, again=append_samples, skip_failed=skip_failed)
    if todo != wanted:
        log.info("Points that were measured before are kept; --append-samples measures them again.")
    elif not wanted:
        log.info(f"Shard {shards.chosen_shard()} has none of the selected points.")
    failed = measure(benchmarks, env, results, todo, extra_params, afresh=append_samples, quick=quick)
    for name in benchmarks:
        results.errcode[name] = int(name in failed)
        stored = results.readings(benchmarks[name])
        for point in wanted.get(name, ()):
            answered[reading_name(name, point)] = point in stored or answered.get(reading_name(name, point), False)
    return results


def unmeasured(
    benchmarks: Any, results: StoredResults, wanted: Selection, *, again: bool = False, skip_failed: bool = False
) -> Selection:
    todo = {}
    for name, points in wanted.items():
        results.check(benchmarks[name])
        stored = results.readings(benchmarks[name]).items()
        todo[name] = points - {key for key, reading in stored if (skip_failed if reading.value is None else not again)}
    return todo


def measure(
    benchmarks: Any,
    env: Environment,
    results: StoredResults,
    todo: Selection,
    attributes: dict[str, Any] | None = None,
    *,
    afresh: bool = False,
    quick: bool = False,
) -> set[str]:
    """Records each point as it comes. Returns the benchmarks that had a failure."""
    python, root = interpreter_of(env), package_root(env)
    checkout.lock_device()
    for name in filter(todo.get, todo):
        results.add_points(benchmarks[name], todo[name])
    # The working tree need not be the commit that its results are stored under.
    is_commit = root != files.ROOT
    if is_commit:
        results.file.package = git.packages([results.commit_hash]).get(results.commit_hash)
    ordinary = {name: points for name, points in todo.items() if points and is_ordinary(name)}
    points = _points(
        benchmarks, {name: todo[name] for name in todo if not is_ordinary(name)}, (attributes or {}).get("timeout")
    )
    workers = pool.Pool(points, python, root, pool.worker_limit(python))
    failed: set[str] = set()
    # asv's percentage expects a step for each benchmark in each round. Its own runner takes those of its rounds.
    rounds = {name: int((attributes or {}).get("rounds", entry.get("rounds", 1))) for name, entry in benchmarks.items()}
    steps, total = 0, len(benchmarks) * max(rounds.values()) - sum(map(rounds.__getitem__, ordinary))
    with pool.stopping([workers]):
        if points and is_commit and not afresh:
            points = _not_carried(points, benchmarks, results, workers, python)
        if points:
            progress = Progress(len(points), _say)
            for point, readings in pool.measure_on(workers, points, python, "prepare and trace", progress.prepared):
                readings = {name: _checked(name, reading) for name, reading in readings.items()}
                results.record(point, readings, python.setup, _trace_of(point, readings, workers))
                count = progress.finished(point)
                while steps < total * progress.done // progress.total:
                    log.step()
                    steps += 1
                _report(benchmarks, results, count, point, readings)
                if has_failed(readings):
                    failed.update(readings)
    for _ in range(steps, total):
        log.step()
    for name, chosen in ordinary.items():
        options = {"extra_params": attributes, "quick": quick}
        for label, found in discovery.run_ordinary(benchmarks, name, chosen, env, options).items():
            readings = {name: _checked(name, found)}
            results.record(Point(name, 0, *label, (name,), math.inf), readings, python.setup)
            if has_failed(readings):
                log.error(terminal_text(f"{reading_name(name, label)} failed: {readings[name].reason}"))
                failed.add(name)
    return failed


def _not_carried(
    points: list[Point], benchmarks: Any, results: StoredResults, workers: pool.Pool, python: Interpreter
) -> list[Point]:
    """Records what can be carried over from other commits, and returns the rest."""

    def trace(chosen: list[Point]) -> dict[Point, Traced | Missing | None]:
        _say(f"Fingerprinting {len(chosen)} point{'s' * (len(chosen) != 1)}")
        return carrying.trace_all(workers, python, chosen)

    versions = {name: benchmark["version"] for name, benchmark in benchmarks.items()}
    sources = carrying.Sources(results.commit_hash, results.others(), versions, python.setup)
    untried = [point for point in points if not results.has_tried(point)]
    carried = carrying.carry(untried, results.file.package, sources, trace)
    results.record_carried(carried, python.setup)
    if carried:
        origins = ", ".join(sorted({origin[:8] for each in carried for origin in each.origins or [each.source.commit]}))
        _say(f"Carried {len(carried)} of {len(points)} points over from {origins}; --append-samples measures them.")
    done = {each.point for each in carried}
    return [point for point in points if point not in done]


def _trace_of(point: Point, readings: Readings, workers: pool.Pool) -> Traced | None:
    """Only of a point that passed its check, since later commits are held against it."""
    if has_failed(readings) or all(isinstance(reading, Missing) for reading in readings.values()):
        return None
    if isinstance(traced := carrying.trace_alone(workers, point), Missing):
        log.warning(terminal_text(f"{point} has no fingerprint, so the next commit measures it too: {traced.reason}"))
        return None
    return traced


def refuse_shard(command: str) -> None:
    if shards.chosen_shard():
        raise util.UserError(f"asv {command} needs all of a commit's points: unset {shards.SHARD_VARIABLE}.")


def checked_patterns(patterns: Sequence[str]) -> list[str]:
    patterns = list(map(as_regex, patterns))
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise util.UserError(f"{pattern!r} is not a regular expression: {error}") from None
    return patterns


def selected(benchmarks: Any, patterns: Sequence[str] = ()) -> Selection:
    """The points that `--bench`, the shard and the set or the user's own choice all select. No value is empty."""
    python, set_name, own, shard = interpreter(), chosen_set(), choice.chosen_own(), shards.chosen_shard()
    chosen, wanted = choice.points(own, set_name, python.device), {}
    for name, benchmark in benchmarks.items():
        labels = result_file.points_of(benchmark)
        matched = {labels[index] for index in benchmarks.benchmark_selection[name] or [0]}
        # An ordinary benchmark is in every set.
        wanted[name] = (
            matched if is_ordinary(name) and own.keeps_set else matched & chosen.get(split_name(name)[0], set())
        )
    names = [reading_name(name, point) for name, points in wanted.items() for point in points]
    for pattern in patterns or [""]:
        if not any(re.search(pattern, name) for name in names):
            where = "those cases" if own.cases else f"the {set_name} set"
            raise SetupError(
                f"No point of {where} for {python.machine_name} matches -b {pattern!r}. "
                f"See {sets.SET_VARIABLE} in docs/measuring.md."
            )
    if shard:
        weights = Counter(case for points in chosen.values() for case, _ in points)
        cases = (
            shards.split(weights, shard.total)[shard.number - 1] if own.cases else shard.cases(set_name, python.device)
        )
        for name, points in wanted.items():
            wanted[name] = {at for at in points if (shard.number == 1 if is_ordinary(name) else at[0] in cases)}
    return {name: points for name, points in wanted.items() if points}


def _points(benchmarks: Any, todo: Selection, timeout: float | None) -> list[Point]:
    points = []
    for suite, group in itertools.groupby(sorted(todo), key=lambda name: name.rpartition(".")[0]):
        names = list(group)
        limit = float(timeout or benchmarks[names[0]]["timeout"])
        for index, (case, variant) in enumerate(result_file.points_of(benchmarks[names[0]])):
            if needed := tuple(name for name in names if (case, variant) in todo[name]):
                points.append(Point(suite, index, case, variant, needed, limit))
    return points


def _checked(name: str, reading: Any) -> Any:
    """One impossible figure, such as a difference of times that came out negative, would invalidate the whole file."""
    if isinstance(reading, Missing):
        return reading
    value = statistics.median(reading["samples"]) if isinstance(reading, dict) else reading
    if value is None or value < 0 or (value == 0 and result_file.is_never_zero(name)):
        return Missing("failed", f"{name.rpartition('.')[2]} gave the impossible value {value}")
    return reading


def _say(line: str) -> None:
    log.info(line)
    log.flush()  # asv would hold the end of the line back until the next one.


def _report(benchmarks: Any, results: StoredResults, count: str, point: Point, readings: Readings) -> None:
    """One line a point. asv's tables would print every point of every set."""
    parts = []
    for name, reading in readings.items():
        if not isinstance(reading, Missing):
            value, unit = results.file.rows[name].readings[point.case, point.variant].value, benchmarks[name]["unit"]
            shown = util.human_value(value, unit) if unit in ("seconds", "bytes") else f"{value:.4g}"
            parts.append(f"{name.rpartition('.track_')[2]} {shown}")
    missing = first_missing(readings)
    if missing:
        parts.append(f"{missing.status}: {missing.reason}")
    line = terminal_text(f"{count} {point}: {', '.join(parts)}")
    if missing and missing.status == "failed":
        log.error("\n".join([line, *map(terminal_text, missing.output.splitlines())]))
        log.flush()
    else:
        _say(line)
