"""The examples train and generate, and their comparisons with SDPA would notice a wrong gradient or a wrong cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples import generate, same_bits
from examples import train_transformer as example
from tests.support.machine import ON_GPU


def test_the_transformer_follows_sdpa():
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "TRITON_INTERPRET": "0"}
    # Its threads would spin against the other workers of the test run.
    environment["OMP_NUM_THREADS"] = "1"
    result = subprocess.run([sys.executable, example.__file__], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"\n{example.STEPS:4}  " in result.stdout


@pytest.fixture(scope="module")
def sdpa_losses():
    return example.train(example.CPU, example.with_sdpa)


@pytest.mark.parametrize("wrong", range(3), ids=["dq", "dk", "dv"])
@pytest.mark.slow
def test_a_gradient_that_is_a_tenth_too_small_parts_the_losses(sdpa_losses, wrong):
    def attend(*qkv):
        qkv[wrong].register_hook(lambda gradient: 0.9 * gradient)
        return example.with_attnkern(*qkv)

    # The widest gap that the example allows on any device.
    assert "part" in example.complaint(example.train(example.CPU, attend), sdpa_losses, example.GPU.largest_gap)


def test_losses_that_agree_but_do_not_fall_are_refused():
    flat = torch.full((example.STEPS,), 2.7)
    assert "falls" in example.complaint(flat, flat, example.CPU.largest_gap)


def test_generation_follows_full_recomputation(capsys):
    # In this process, which saves a GPU the seconds that a new one takes to start.
    with pytest.raises(SystemExit) as stopped:
        generate.main()
    assert stopped.value.code is None
    assert f"of {len(generate.PROMPT_LENGTHS) * (generate.STEPS + 1)} places" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["a lost key", "two pages of values swapped"])
def test_a_fault_in_the_longest_request_parts_the_logits(monkeypatch, fault):
    prefill = generate.prefill

    def corrupted(model, cache, prompts):
        logits = prefill(model, cache, prompts)
        first, second = cache.page_table[-1, :2].tolist()
        if fault == "a lost key":
            cache.pool[:, 0, first, 0] = 0
        else:
            cache.pool[:, 1, [first, second]] = cache.pool[:, 1, [second, first]]
        return logits

    monkeypatch.setattr(generate, "prefill", corrupted)
    # The widest gap that the example allows on any device.
    assert "part" in generate.complaint(*generate.both_logits(generate.CPU), generate.GPU.largest_gap)


def test_sampling_and_training_give_the_same_bits():
    pytest.importorskip("triton")
    setup = same_bits.GPU if ON_GPU else same_bits.CPU._replace(steps=2)
    differing, total = same_bits.count_differences(setup, invariant=True)
    assert (differing, total > 0) == (0, True)
