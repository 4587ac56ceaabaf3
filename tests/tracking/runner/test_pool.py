"""How points are shared among workers, with stand-ins for the processes."""

import itertools
from collections import defaultdict
from pathlib import Path

import pytest

from tests.tracking.runner.test_interpreter import described
from tracking.runner import estimates, pool
from tracking.runner.points import Missing, Point, all_missing, select


class Log:
    def __init__(self):
        self.busy, self.concurrent_sets, self.steps, self.stopped = {}, [], [], set()


@pytest.fixture
def log(monkeypatch):
    log = Log()

    class Worker:
        def __init__(self, python, package_root):
            pass

        def ask(self, step, point):
            log.busy[self] = point
            log.concurrent_sets.append(list(log.busy.values()))
            log.steps.append((step, point, self))

        def answer(self, point):
            del log.busy[self]
            return all_missing(point, Missing("skipped", "no")) if point.variant == "fa4" else {}

        def call(self, step, point):
            assert not log.busy, "something was timed beside other work"
            log.steps.append((step, point, self))
            return dict.fromkeys(point.benchmarks, 1.0)

        def kill(self):
            pass

        def stop(self):
            log.stopped.add(self)

    monkeypatch.setattr(pool, "WorkerProcess", Worker)
    monkeypatch.setattr(pool, "wait_for_any", lambda _: None)
    monkeypatch.setenv("ATTNKERN_BENCH_WORKERS", "16")
    return log


def measure(points, gpu_bytes=79 << 30):
    return pool.measure(points, described(gpu="H100", gpu_bytes=gpu_bytes), Path())


@pytest.mark.parametrize("room", [0, 60 << 30])
def test_points_that_do_not_fit_together_wait_their_turn(log, room):
    points = select("large", "cuda")[::7]
    done = [point for point, _ in measure(points, room + (16 << 30))]

    assert sorted(map(str, done)) == sorted(map(str, points))
    assert all(
        len(concurrent) == 1 or sum(map(estimates.gpu_bytes, concurrent)) <= room for concurrent in log.concurrent_sets
    )
    assert (max(map(len, log.concurrent_sets)) > 1) == (room > 0)


# Peaks of preparing each point, traced on meta tensors.
@pytest.mark.parametrize(
    ("suite", "case", "gibibytes"),
    [("prefill.DtypesGpu", "bf16-to-bf16-causal-32x64-512", 2.1), ("mods.PagedGpu", "custom-paged-32x64-16384", 4.9)],
)
def test_a_small_case_is_given_room_for_its_check(suite, case, gibibytes):
    assert estimates.gpu_bytes(Point(suite, 0, case, "default", (), 1.0)) >= gibibytes * 2**30


def test_a_group_stays_with_one_worker_and_every_worker_has_one(log):
    list(measure(select("default", "cuda")))
    workers = defaultdict(set)
    for _, point, worker in log.steps:
        workers[estimates.group(point)].add(worker)
    assert {len(found) for found in workers.values()} == {1}
    assert set().union(*workers.values()) == log.stopped
    assert len(log.stopped) == 16


def test_results_come_in_phases_so_an_interruption_loses_one_at_most(log, monkeypatch):
    clock = itertools.count(step=pool._PHASE_SECONDS / 3)
    monkeypatch.setattr(pool.time, "monotonic", lambda: next(clock))
    points = select("large", "cuda")[::7]
    done = dict(measure(points))

    phases = [len(list(group)) for step, group in itertools.groupby(log.steps, lambda row: row[0]) if step == "prepare"]
    assert len(phases) > 3
    assert max(phases) <= 4 * 16
    assert done.keys() == set(points)
    assert [point for step, point, _ in log.steps if step == "measure" and point.variant == "fa4"] == []
