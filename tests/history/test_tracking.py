"""Parts of the runner that need no asv command."""

import json
import re

import pytest

from benchmarks.harness.cases import CASES
from tracking import SetupError
from tracking.results.notes import Notes
from tracking.runner.interpreter import Interpreter, ensure_virtualenv
from tracking.runner.pool import worker_limit


def described(**setup):
    python = Interpreter("python")
    vars(python)["setup"] = setup
    return python


@pytest.mark.parametrize(
    ("setup", "name"),
    [
        ({"gpu": "NVIDIA H100 80GB HBM3", "cpu": "AMD EPYC"}, "NVIDIA-H100-80GB-HBM3"),
        ({"cpu": "Intel(R) Core(TM) i7/X CPU @ 2.50GHz"}, "Intel-Core-i7-X-CPU-2.50GHz"),
    ],
)
def test_a_machine_is_named_after_its_model(setup, name):
    assert described(**setup).machine_name == name


def test_workers_are_limited_by_the_card_and_by_the_user(monkeypatch):
    monkeypatch.delenv("ATTNKERN_BENCH_WORKERS", raising=False)
    small_card = described(gpu="small", gpu_bytes=4 << 30)
    assert worker_limit(small_card) == 1
    monkeypatch.setenv("ATTNKERN_BENCH_WORKERS", "3")
    assert worker_limit(small_card) == 3
    monkeypatch.setenv("ATTNKERN_BENCH_WORKERS", "0")
    with pytest.raises(SetupError, match="ATTNKERN_BENCH_WORKERS is '0'"):
        worker_limit(small_card)


def test_notes_of_a_later_format_are_not_overwritten(tmp_path):
    (tmp_path / "commit.notes").write_text('{"format": 2}')
    with pytest.raises(SetupError, match="has format 2"):
        Notes(tmp_path / "commit.json")


def test_the_virtualenv_is_filled_once_and_again_when_the_requirements_change(tmp_path, monkeypatch, capfd):
    pytest.importorskip("virtualenv")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    home, requirements = tmp_path / "venv", tmp_path / "requirements.txt"
    requirements.write_text("pip\n")
    assert ensure_virtualenv(home, requirements).exists()
    assert "Installing" in capfd.readouterr().out

    ensure_virtualenv(home, requirements)
    assert not capfd.readouterr().out

    requirements.write_text("pip<0\n")
    with pytest.raises(SetupError, match="Could not fill"):
        ensure_virtualenv(home, requirements)


def test_speeds_are_summarised_unless_a_point_failed():
    pytest.importorskip("tabulate")
    from tracking.speeds import table

    lines = table({("a", "ours"): 0.25, ("a", "broken"): None, ("b", "ours"): 1.0}).splitlines()
    assert [line.split() for line in lines[2:]] == [
        ["a", "4.000", "failed"],
        ["b", "1.000"],
        ["geometric", "mean", "2.000", "failed"],
        ["worst", "1.000", "failed"],
    ]


def test_a_backward_suite_prints_its_speeds_and_the_rate_of_its_own_flops(tmp_path):
    pytest.importorskip("tabulate")
    from tracking.speeds import tables

    params = [["'packed-cv1'"], ["'hopper'"]]
    values = {"ratio": 0.5, "ratio_to_dense": 1.25, "seconds": CASES["packed-cv1"].flops / 100e12}
    results = {f"packed.BackwardGpu.track_{name}": [[value], params] for name, value in values.items()}
    path = tmp_path / "commit.json"
    path.write_text(json.dumps({"result_columns": ["result", "params"], "results": results}))

    printed = tables(path, "packed.BackwardGpu", re.compile("cv1"), everything=True)
    assert {title: text.split()[-1] for title, text in printed} == {
        "speed against the reference": "2.000",
        "FLOP rate against a dense batch of the mean length": "0.800",
        "TFLOP/s": "250.0",
    }
