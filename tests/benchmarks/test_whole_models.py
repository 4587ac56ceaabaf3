"""The scripts that time unedited models and continuous batching check their results first."""

import pytest
import torch

import attnkern
from benchmarks import generate_batch, switch
from benchmarks.harness import subject

SIZE = switch.Size(2, 18, 4, 32)


@pytest.mark.parametrize("name", ["diffusers", "encoder", "flash_attn"])
def test_a_model_is_checked_and_timed_with_and_without_the_switch(name):
    if name == "diffusers":
        pytest.importorskip(name)
    comparison = switch.Comparison(switch.MODELS[name][0], SIZE, "cpu")
    for is_training in (False, True):
        assert "2 calls of" in comparison.check(is_training=is_training)
    assert "ms" in switch.described(comparison.timing(is_training=True, seconds=0))


def test_a_switch_that_changes_the_results_is_caught(monkeypatch):
    def never_causal(*tensors, **options):
        return attnkern.attention(*tensors, **options | {"causal": False})

    monkeypatch.setattr("attnkern.compat.flash_attn.attention", never_causal)
    with pytest.raises(AssertionError, match="without the switch"):
        switch.Comparison(switch.MODELS["flash_attn"][0], SIZE, "cpu").check(is_training=True)


def test_continuous_batching_is_checked_and_timed():
    if pytest.importorskip("transformers").__version__.startswith("5.17."):
        pytest.importorskip("psutil", reason="this release finds no memory for the cache without it")
    run = generate_batch.Run(layers=1, heads=4, dim=16, vocabulary=50, requests=2, longest_prompt=16, new_tokens=3)
    model = generate_batch.new_model(run, "cpu").to(torch.float32)
    ours, theirs = (
        generate_batch.generate(model, name, run, has_graphs=False) for name in (subject.transformers_name(), "sdpa")
    )
    generate_batch.check(model, run, ours, theirs)
    assert ours.tokens == theirs.tokens and 0 < ours.seconds < ours.whole_seconds
    with pytest.raises(AssertionError, match="below the best"):
        generate_batch.check(model, run, ours._replace(tokens=[[(t + 1) % 50 for t in ours.tokens[0]]] * 2), theirs)
