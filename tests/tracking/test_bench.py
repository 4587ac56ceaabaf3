"""`nox -s bench`: once for real, and otherwise with made-up readings in place of the workers."""

import csv
import io
import json
import re
import subprocess
import sys

import pytest

pytest.importorskip("rich")

from rich.console import Console

from benchmarks.harness.cases import CASES
from benchmarks.harness.sets import SET_VARIABLE
from tracking.analysis import rates
from tracking.bench import __main__ as bench
from tracking.bench import table
from tracking.bench.choice import Choice
from tracking.runner import shards
from tracking.runner.interpreter import Interpreter
from tracking.runner.points import Missing, all_missing


def made_up(point):
    suite = point.suite
    found = {f"{suite}.track_seconds": {"samples": [2e-3]}, f"{suite}.track_ratio": {"samples": [0.8]}}
    return {name: found.get(name, 0.0015) for name in point.benchmarks}


@pytest.fixture
def outcomes(monkeypatch):
    """A GPU on which every point takes 2 ms, but for the variants that a test gives another outcome."""
    python, outcomes = Interpreter("python"), {}
    vars(python)["setup"] = {"gpu": "Card", "torch": "2.11", "triton": "3.6"}

    def measure(points, *_, on_prepared):
        for point in points:
            if (outcome := outcomes.get(point.variant)) is KeyboardInterrupt:
                raise KeyboardInterrupt
            yield point, all_missing(point, outcome) if outcome else made_up(point)

    monkeypatch.setattr(bench, "interpreter", lambda: python)
    monkeypatch.setattr(bench.checkout, "lock_device", lambda: None)
    monkeypatch.setattr(bench.pool, "measure", measure)
    for name in (SET_VARIABLE, shards.SHARD_VARIABLE):
        monkeypatch.setenv(name, "")
    return outcomes


def cells(output, case, label):
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines())
    return [row[2:] for row in rows if row[:2] == [case, label]]


def test_a_shape_of_ones_own_is_timed_in_the_working_tree_and_nothing_is_stored(scratch):
    scratch.commit_fake({64: "wrong"})
    package = scratch.path / "attnkern/__init__.py"
    package.write_text(package.read_text() + "FAULTS = {32: 'refuse'}\n")
    done = scratch.nox(
        "bench", "h2-s64-d32-causal", "h2-s32-d32", "--variants", "torch,sdpa", ATTNKERN_BENCH_WORKERS="1"
    )

    (times,) = cells(done.stdout, "h2-s64-d32-causal", "time")
    assert len(times) == 2 and all(re.fullmatch(r"[\d.]+ [mu]s", time) for time in times)
    assert "h2-s32-d32, torch: skipped: it would not fit in memory" in done.stdout
    assert "[4/4]" in done.stderr and "nox >" in done.stderr
    assert not re.search(r"nox >|\[4/4\]|\x1b", done.stdout)
    assert not scratch.git("status", "--short", "results")


@pytest.mark.slow
def test_each_timed_point_gets_a_trace_and_our_kernels_their_ir(scratch):
    scratch.commit_real()
    arguments = ("h2-s64-d64", "--variants", "default,sdpa", "--trace", "traces", "--ir", "ir")
    scratch.nox("bench", *arguments, ATTNKERN_BENCH_WORKERS="1")

    for variant in ("default", "sdpa"):
        trace = json.loads((scratch.path / f"traces/h2-s64-d64-{variant}-forward.json").read_text())
        assert [event.get("name") for event in trace["traceEvents"]].count(variant) == 5
    (directory,) = (scratch.path / "ir").iterdir()
    assert directory.name == "h2-s64-d64-default-forward"
    assert {path.suffix for path in directory.iterdir()} >= {".ttgir", ".llir", ".ptx", ".sass"}
    assert any("HGMMA" in path.read_text() for path in directory.glob("*.sass"))


def test_variants_stand_side_by_side_and_a_failure_fails_the_command(outcomes, capsys, tmp_path):
    outcomes |= {"fa2": Missing("failed", "[bold]wrong\x1b[2J", "Traceback\nhere"), "fa4": Missing("skipped", "absent")}
    arguments = [
        "headline-1024",
        "--variants",
        "hopper",
        "fa2,fa4",
        "--pass",
        "fwd",
        "backward",
        "--csv",
        str(tmp_path),
    ]
    assert bench.main(arguments) == 1

    output, errors = capsys.readouterr()
    rate = CASES["headline-1024"].flops / 2e-3 / 1e12
    assert cells(output, "headline-1024", "time") == [["2 ms", "failed", "skipped"]] * 2
    assert [float(row[0]) for row in cells(output, "headline-1024", "TFLOP/s")] == pytest.approx(
        [rate, 2.5 * rate], 1e-3
    )
    assert cells(output, "headline-1024", "speed")[0] == ["1.250x", "", ""]
    assert cells(output, "headline-1024", "error")[0][0] == "1.5e-03"
    assert "headline-1024, fa2: failed: [bold]wrong [2J" in output and "    Traceback" in errors
    rows = [row for path in sorted(tmp_path.iterdir()) for row in csv.DictReader(io.StringIO(path.read_text()))]
    assert [(row["benchmark"], row["compiler"]) for row in rows] == [
        ("backward.Gpu-backward", "hopper"),
        ("forward.Gpu-forward", "hopper"),
    ]


def test_a_speed_against_a_plainer_call_is_marked(outcomes, capsys):
    marked = ["b1-h8-kv1-s256-d64-causal-window128-sinks", "h2-s64-out=fp32", "h2-k64-decode-page16", "h2-s64-e4m3"]
    assert bench.main([*marked, "h2-s64", "--variants=default"]) == 0
    output = capsys.readouterr().out
    assert [cells(output, case, "speed") for case in (*marked, "h2-s64")] == [[["1.250x†"]]] * 4 + [[["1.250x"]]]
    assert "† The reference runs a plainer call" in output
    assert [rates.plainer_mark(f"forward.{kind}", "mod-causal-128") for kind in ("Cpu", "Gpu")] == ["†", ""]


def test_a_name_for_which_nothing_is_timed_fails_the_command(outcomes, capsys):
    outcomes["fa2"] = Missing("skipped", "absent")
    assert bench.main(["headline-1024"]) == 0
    assert bench.main(["headline-1024", "--variants=hopper,fa2"]) == 1
    assert "Nothing was timed for fa2" in capsys.readouterr().err
    for arguments in (["--set=default", "headline-1024", "gqa-128"], ["b4-h8-k64-decode", "--passes=forward,backward"]):
        with pytest.raises(SystemExit, match="2"):
            bench.main(arguments)
    assert re.findall("has no point for (.*)", capsys.readouterr().err) == ["gqa-128", "the backward pass"]


def test_decode_is_in_bytes_a_second_and_is_left_out_of_a_pass_that_it_lacks(outcomes, capsys):
    assert bench.main(["b4-h8-k1024-decode", "h2-s64", "--passes", "forward,backward"]) == 0
    output, errors = capsys.readouterr()
    assert len(cells(output, "b4-h8-k1024-decode", "GB/s")) == 1
    assert "has only a forward pass" in errors


def test_an_interruption_shows_what_was_measured(outcomes, capsys):
    outcomes["cudnn"] = KeyboardInterrupt
    assert bench.main([]) == 130
    assert cells(capsys.readouterr().out, "headline-1024", "time") == [["2 ms"]]


def test_a_narrow_terminal_cuts_no_figure():
    points = Choice(set_name="default").points("cuda", print)
    console = Console(file=io.StringIO(), width=80, force_terminal=True, color_system=None)
    table.show(console, {point: made_up(point) for point in points}, "Card")
    assert console.file.getvalue().count(" 2 ms ") == len(points)


@pytest.mark.parametrize("choice", [Choice(set_name="full"), Choice(cases=["headline-128", "h2-s64", "gqa-128"])])
def test_shards_hold_every_point_once(choice):
    def labels(choice):
        return [str(point) for point in choice.points("cuda", print)]

    parts = [labels(choice._replace(shard=shards.Shard(number, 2))) for number in (1, 2)]
    assert all(parts) and sorted(parts[0] + parts[1]) == sorted(labels(choice))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["headlin-1024"], "did you mean headline-1024"),
        (["--variants", "hoper"], "did you mean hopper"),
        (["--pass", "backwards"], "did you mean backward"),
        (["b4-h32-s0"], "cannot read the shape"),
        (["b4-h8-k64-decode", "--pass", "backward"], "has only a forward pass"),
        (["--shard", "3/2"], "is not a shard"),
        (["--set", "huge"], "invalid choice"),
        (["--timeout", "nan"], "not a positive number"),
        (["-b", "("], "not a regular expression"),
        *(([option, __file__], "cannot make the directory") for option in ("--csv", "--trace", "--ir")),
    ],
)
def test_a_mistake_is_named_before_the_machine_is_asked(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(bench, "interpreter", lambda: pytest.fail("this loads torch"))
    with pytest.raises(SystemExit, match="2"):
        bench.main(arguments)
    assert message in capsys.readouterr().err


def test_no_tool_loads_torch_itself():
    modules = "tracking.bench.__main__, tracking.measure, tracking.report"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"], check=True)
