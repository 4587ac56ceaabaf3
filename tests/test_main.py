"""`python -m attnkern`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

import attnkern
from attnkern.__main__ import main
from tests.support.machine import DEVICE


def _rows(printed):
    return dict(re.findall(r"^(\w+)  +(.+)$", printed, re.MULTILINE))


def test_it_prints_the_versions_the_device_and_what_explain_says(capsys):
    assert main(["--device", DEVICE]) == 0
    head, table = map(_rows, capsys.readouterr().out.split("\n\n"))
    assert (head["torch"], head["triton"]) == (torch.__version__, triton.__version__)
    assert head["device"].startswith(DEVICE)
    assert tuple(table) == attnkern.variants()
    q = torch.zeros(1, 256, 2, 64, dtype=torch.bfloat16, device=DEVICE)
    for name, reasons in attnkern.explain(q, q, q).items():
        assert table[name].startswith("cannot run" if reasons else "runs")
        assert all(reason in table[name] for reason in reasons)


@pytest.mark.gpu
def test_the_gpu_is_the_default_device(capsys):
    assert main([]) == 0
    rows = _rows(capsys.readouterr().out)
    assert torch.cuda.get_device_name() in rows["device"]
    assert (rows["hopper"] == "runs (the default)") == (torch.cuda.get_device_capability() == (9, 0))


def test_a_default_that_fails_is_reported(capsys, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(attnkern, "attention", fail)
    assert main(["--device", "cpu"]) == 1
    assert _rows(capsys.readouterr().out)["torch"] == "failed (the default): RuntimeError: no C compiler"


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_a_device_that_is_not_there_is_refused(capsys, device):
    with pytest.raises(SystemExit, match="2"):
        main(["--device", device])
    assert f"torch cannot use {device!r}" in capsys.readouterr().err


def test_it_needs_neither_a_gpu_nor_triton():
    script = "import runpy, sys; sys.modules['triton'] = None; runpy.run_module('attnkern', run_name='__main__')"
    environment, root = os.environ | {"CUDA_VISIBLE_DEVICES": ""}, Path(attnkern.__file__).parents[1]
    rows = _rows(subprocess.check_output([sys.executable, "-c", script], cwd=root, env=environment, text=True))
    assert "no CUDA GPU" in rows["device"]
    assert rows["hopper"] == rows["triton"] == "cannot run: Triton is not installed"
    assert rows["torch"] == "runs (the default)"


_SCRIPT = """
import sys, torch, neighbour
from flash_attn import flash_attn_func
from torch.nn.functional import scaled_dot_product_attention

print(__name__, *sys.argv[1:])
q = torch.ones(1, 2, 4, 8)
scaled_dot_product_attention(q, q, q), scaled_dot_product_attention(q, q, q), flash_attn_func(q, q, q)
sys.exit(3)
"""


@pytest.mark.parametrize("is_module", [False, True], ids=["script", "module"])
def test_run_runs_a_script_as_python_does_and_counts_its_calls(tmp_path, is_module):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "train.py").write_text(_SCRIPT.replace("\n", "\r\n"), encoding="utf-8-sig")
    script, folder = (["-m", "train"], tmp_path) if is_module else ([tmp_path / "train.py"], tmp_path.parent)
    done = subprocess.run(
        [sys.executable, "-m", "attnkern", "run", *script, "--device", "a b", "--", "-h"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(Path(attnkern.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (3, "__main__ --device a b -- -h\n"), done.stderr
    assert done.stderr.splitlines()[-3:] == [
        "attnkern: where attention ran",
        "  2 calls of scaled_dot_product_attention: the original (the tensors are on cpu)",
        "  1 call of flash_attn.flash_attn_func: attnkern's torch variant (the tensors are on cpu)",
    ]


@pytest.mark.parametrize(("words", "message"), [([], "name a script"), (["absent.py"], "there is no file 'absent.py'")])
def test_run_needs_a_script(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *words])
    assert message in capsys.readouterr().err
