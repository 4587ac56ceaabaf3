import json
import math

import pytest

from tests.tracking.synthetic import Step, Synthetic
from tracking import SetupError
from tracking.analysis import regressions, series
from tracking.results import history

HOPPER = ("forward.Gpu", "headline-4096", "hopper")
# A case with no peer but the reference.
ALONE = ("forward.Gpu", "gqa-4096", "hopper")


def ranked(found):
    (runs,) = found.series.values()
    known = series.read_suites(found.benchmarks)
    return regressions.ranked(series.gather(runs, known), known)


def counting(found):
    return [change for change in ranked(found) if change.shift.verdict in ("real", "gradual")]


def measured(path, commits, **options):
    synthetic = Synthetic(path, commits)
    synthetic.paths = synthetic.measure(**{"suites": ["forward.Gpu"]} | options)
    return synthetic


def edit(paths, benchmark, change):
    """`change(case, variant, value)` gives each new value. The intervals are dropped."""
    for path in paths:
        data = json.loads(path.read_text())
        values, (cases, variants), *rest = data["results"][benchmark]
        points = [(case.strip("'"), variant.strip("'")) for case in cases for variant in variants]
        values = [change(*point, value) for point, value in zip(points, values, strict=True)]
        data["results"][benchmark] = [values, [cases, variants], *rest[:2]]
        path.write_text(json.dumps(data))


@pytest.mark.parametrize(("commits", "at"), [(2, 1), (3, 2), (5, 1), (5, 4), (40, 17), (40, 39)])
def test_a_planted_slowdown_is_the_only_change(tmp_path, commits, at):
    (change,) = counting(measured(tmp_path, commits, steps=[Step(at, *HOPPER, 1.04)]).load())
    assert (change.key, change.is_worse, change.shift.since, change.shift.run) == (HOPPER, True, at - 1, at)
    assert change.shift.figure == "ratio"
    assert change.size == pytest.approx(1.04, abs=0.01)


def test_scatter_between_runs_is_noise_though_each_run_is_sure(tmp_path):
    synthetic = measured(tmp_path, 12, noise=0.03, steps=[Step(7, *HOPPER, 1.3)])
    edit(synthetic.paths, "forward.Gpu.track_ratio", lambda case, variant, value: value)
    assert [(change.key, change.shift.run) for change in counting(synthetic.load())] == [(HOPPER, 7)]


def test_a_step_that_another_host_could_make_does_not_count(tmp_path):
    found = ranked(measured(tmp_path, 6, noise=0.001, steps=[Step(3, *HOPPER, 1.02)]).load())
    assert [change.shift.verdict for change in found if change.key == HOPPER] == ["noise"]


def test_small_steps_count_once_they_add_up(tmp_path):
    creep = [Step(at, *HOPPER, 1.015) for at in (4, 8, 12, 16)]
    (change,) = counting(measured(tmp_path, 20, noise=0.001, steps=creep).load())
    assert (change.shift.verdict, change.shift.since, change.shift.run) == ("gradual", 3, 16)


def test_what_still_holds_outranks_what_was_undone(tmp_path):
    planted = [Step(1, *HOPPER, 2), Step(2, *HOPPER, 0.5), Step(3, *ALONE, 1.1)]
    found = [change for change in counting(measured(tmp_path, 5, steps=planted).load()) if change.is_worse]
    assert [(change.key, change.shift.undone) for change in found] == [(ALONE, None), (HOPPER, 2)]


def test_peers_and_limits_do_not_regress(tmp_path):
    planted = [Step(2, "forward.Gpu", "headline-4096", "fa2", 2), Step(2, "limits.Gpu", "copy", "torch", 2)]
    assert not counting(measured(tmp_path, 4, suites=["forward.Gpu", "limits.Gpu"], steps=planted).load())


def test_a_faster_reference_is_not_our_regression(tmp_path):
    synthetic = measured(tmp_path, 6)
    edit(synthetic.paths[3:], "forward.Gpu.track_ratio", lambda _, name, ratio: ratio * (1 if name == "cudnn" else 1.2))
    found = synthetic.load()
    assert not counting(found)
    assert {HOPPER, ALONE} <= {change.key for change in ranked(found) if change.shift.verdict == "reference"}


def test_a_faster_host_is_no_gain_and_hides_no_slowdown(tmp_path):
    synthetic = measured(tmp_path, 6, steps=[Step(3, *HOPPER, 1.2), Step(3, *ALONE, 1.2)])
    edit(synthetic.paths[3:], "forward.Gpu.track_seconds", lambda case, variant, seconds: seconds / 1.2)
    assert {change.key for change in counting(synthetic.load())} == {HOPPER, ALONE}


@pytest.mark.parametrize(("sdpa", "verdict"), [(1.64, "host"), (1.05, "real")])
def test_host_time_that_moved_with_sdpas_own_does_not_count(tmp_path, sdpa, verdict):
    point = ("host.TrainingGpu", "small-causal-256", "default")
    synthetic = measured(tmp_path, 6, set_name="widest", suites=[point[0]], steps=[Step(3, *point, 1.35)])
    edit(synthetic.paths[3:], f"{point[0]}.track_host_seconds", lambda case, variant, seconds: seconds * sdpa)
    assert [change.shift.verdict for change in ranked(synthetic.load()) if change.key == point] == [verdict]


def test_without_a_ratio_the_time_is_judged(tmp_path):
    synthetic = measured(tmp_path, 4, steps=[Step(2, *HOPPER, 1.2), Step(2, *ALONE, 1.04)])
    edit(synthetic.paths, "forward.Gpu.track_ratio", lambda *_: math.nan)
    assert [(change.key, change.shift.figure) for change in counting(synthetic.load())] == [(HOPPER, "seconds")]


@pytest.mark.parametrize(
    ("statuses", "expected"),
    [
        ("works failed failed", [(1, "failed", None)]),
        ("works failed works", [(2, "works", None), (1, "failed", 2)]),
        ("works skipped skipped", [(1, "skipped", None)]),
        ("skipped failed skipped", [(1, "failed", None)]),
        ("skipped works works", []),
        ("failed failed failed", []),
    ],
)
def test_a_point_that_stops_working_is_a_regression(tmp_path, statuses, expected):
    synthetic = Synthetic(tmp_path, 3)
    for index, status in enumerate(statuses.split()):
        synthetic.measure([index], suites=["forward.Gpu"], missing={} if status == "works" else {HOPPER: (status, "")})
    found = counting(synthetic.load())
    assert [(change.shift.run, change.status, change.shift.undone) for change in found] == expected
    assert all(change.is_worse == (change.status != "works") for change in found)


def test_compile_figures_have_no_noise(tmp_path):
    synthetic = measured(tmp_path, 3, device="cpu", suites=["compiled.Sm90"])
    for figure, more in (("spills", 8), ("registers", -1), ("instructions", 3)):
        add = lambda _, variant, value, more=more: value + more * (variant == "hopper")  # noqa: E731
        edit(synthetic.paths[2:], f"compiled.Sm90.track_{figure}", add)
    found = counting(synthetic.load())
    assert [(change.shift.figure, change.is_worse) for change in found] == [("spills", True), ("registers", False)]


def test_results_of_another_version_are_not_compared(tmp_path):
    synthetic = measured(tmp_path, 4, steps=[Step(2, *HOPPER, 2)])
    for path in synthetic.paths[:2]:
        data = json.loads(path.read_text())
        for row in data["results"].values():
            row[2] = "older"
        path.write_text(json.dumps(data))
    assert not counting(synthetic.load())


def test_the_first_twenty_h100_runs_raise_no_false_alarm():
    try:
        everything = history.load()
    except SetupError as error:
        pytest.skip(str(error))
    runs = [result for result in everything.results if result.machine == "NVIDIA-H100-80GB-HBM3"]
    runs = [result for result in runs if result.environment == runs[0].environment][:20]
    if not runs or not runs[0].commit.startswith("7089ec4c"):
        pytest.skip("this clone lacks those commits")
    known = series.read_suites(everything.benchmarks)
    slower = {
        (runs[change.shift.run].commit[:8], change.key.variant)
        for change in regressions.ranked(series.gather(runs, known), known)
        if change.kind == "time" and change.is_worse and change.shift.verdict == "real"
    }
    # Later commits won back the time of the first two. The third has stayed in every run since.
    assert slower == {
        ("f2db8410", "triton_persistent"),
        ("ba8f009b", "triton_persistent"),
        ("b1805f0c", "flex_inductor"),
    }
