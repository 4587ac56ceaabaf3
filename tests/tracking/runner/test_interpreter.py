"""Parts of the runner that need no asv command."""

import pytest

from tracking import SetupError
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


def test_the_virtualenv_is_filled_once_and_again_when_the_requirements_change(tmp_path, monkeypatch, capfd):
    pytest.importorskip("virtualenv")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    home = tmp_path / "venv"
    assert ensure_virtualenv(home, [["pip"]], "first").exists()
    assert "Installing" in capfd.readouterr().err

    ensure_virtualenv(home, [["pip"]], "first")
    assert not capfd.readouterr().err

    with pytest.raises(SetupError, match="Could not fill"):
        ensure_virtualenv(home, [["pip<0"]], "second")
