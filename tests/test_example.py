"""The example trains, and its comparison with SDPA would notice a wrong gradient."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples import train_transformer as example


def test_the_transformer_follows_sdpa():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, example.__file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"\n{example.STEPS:4}  " in result.stdout


@pytest.fixture(scope="module")
def sdpa_losses():
    return example.train(example.CPU, example.with_sdpa)


@pytest.mark.parametrize("wrong", range(3), ids=["dq", "dk", "dv"])
def test_a_gradient_that_is_a_tenth_too_small_parts_the_losses(sdpa_losses, wrong):
    def attend(*qkv):
        qkv[wrong].register_hook(lambda gradient: 0.9 * gradient)
        return example.with_attnkern(*qkv)

    # The widest gap that the example allows on any device.
    assert "part" in example.complaint(example.train(example.CPU, attend), sdpa_losses, example.GPU.largest_gap)


def test_losses_that_agree_but_do_not_fall_are_refused():
    flat = torch.full((example.STEPS,), 2.7)
    assert "falls" in example.complaint(flat, flat, example.CPU.largest_gap)
