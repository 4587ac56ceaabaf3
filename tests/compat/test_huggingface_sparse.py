"""Layers that select their keys or blocks, and whole models with those or with wide heads, on the kernels."""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_map

from tests.compat.huggingface_models import (
    assert_same,
    assert_within_twice_the_error,
    both_passes,
    decoded,
    inputs_of,
    layer,
    padding,
    watch_calls,
)
from tests.support.machine import DEVICE
from tests.support.plain import assert_as_float64, draw

# isort: split
# These need transformers, which the import above has found.
from tests.compat.architectures import compare, configs


def _by_hand(q, k, v, seen, sinks=None):
    scores = (q.double() @ k.double().mT / 4).masked_fill(~seen, -torch.inf)
    sink = torch.full_like(scores[..., :1], -torch.inf) if sinks is None else sinks[:, None, None].double()
    weights = torch.cat([scores, sink.expand_as(scores[..., :1])], -1).softmax(-1)[..., :-1]
    return (weights @ v.double()).transpose(1, 2)


@pytest.mark.parametrize(("seq_q", "option"), [(2, "key_indices"), (40, "bias")])
def test_selected_keys_are_gathered_where_that_is_less_work(monkeypatch, seq_q, option):
    calls, (q, k, v) = watch_calls(monkeypatch), draw((2, 2, seq_q, 16), *[(2, 1, 40, 16)] * 2)
    indices = torch.tensor([7, -1, 3, 7, 40, 39], device=DEVICE).expand(2, seq_q, 6)
    out, _ = layer.attend(torch.nn.Module(), q, k, v, indices=indices)
    assert_as_float64(out, _by_hand(q, k, v, torch.isin(torch.arange(40, device=DEVICE), indices)))
    assert calls[0][1][option] is not None


def test_a_float_mask_beside_sinks_lets_blocks_be_skipped(monkeypatch):
    calls, (q, k, v, sinks) = watch_calls(monkeypatch), draw(*[(1, 2, 130, 16)] * 3, (2,))
    seen = torch.ones(130, 130, dtype=torch.bool, device=DEVICE).tril(-1)
    mask = torch.where(seen, 0, torch.finfo(torch.float32).min)
    out, _ = layer.attend(torch.nn.Module(), q, k, v, mask, s_aux=sinks)
    assert_as_float64(out, _by_hand(q, k, v, seen, sinks))
    assert calls[0][1]["mask_mod"] is not None


# Every token goes to every expert, or rounding could send it to another one.
_CHANGES = {"index_block_size": 64, "index_topk_blocks": 2, "index_topk": 16, "num_experts_per_tok": 4}


def _model(name, implementation, dtype):
    """With two heads of the released model's dims."""
    settings = next(configs.tiny_settings(name))
    settings |= {key: value for key, value in _CHANGES.items() if settings.get(key) is not None}
    return compare._randomise(compare._build(name, settings, implementation)).to(DEVICE, dtype)


def _trained(model, form):
    counted, inputs = inputs_of(form, 150)
    return both_passes(model.train(), counted, **inputs, use_cache=False)


def _generated(model, form):
    """A prefill, two steps of decoding and a draft."""
    return [decoded(model, "dynamic", (145, 1, 1, 3), padding(form, 150))]


@pytest.mark.parametrize("run", [_trained, _generated])
def test_chosen_blocks_hold_no_later_key_and_no_padding(run, monkeypatch):
    calls = watch_calls(monkeypatch)
    ours, eager = (_model("minimax_m3_vl_text", name, torch.float32) for name in ("attnkern", "eager"))
    assert_same(run(ours, "left"), run(eager, "left"))
    assert calls[0][1]["block_size"] == (1, 64)


@contextlib.contextmanager
def _with_choices(model, choices):
    """The first model fills `choices`, and the others' indexers repeat them: rounding would flip a top-k."""
    turns, repeats = itertools.count(), bool(choices)

    def hook(module, inputs, output):
        if not repeats:
            return choices.append(copy.deepcopy(output))
        return tree_map(lambda own, first: own if own is None else first.to(own), output, choices[next(turns)])

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if type(module).__name__.endswith("Indexer"):
                hooks.enter_context(module.register_forward_hook(hook))
        yield


@pytest.mark.gpu
@pytest.mark.parametrize("run", [_trained, _generated])
@pytest.mark.parametrize(
    ("name", "form", "dims"),
    [
        ("deepseek_v32", "left", (192, 128)),
        ("deepseek_v4", "left", (512, 512)),
        ("glm_moe_dsa", "none", (256, 256)),
        ("minimax_m3_vl_text", "left", (128, 128)),
        ("gemma4_text", "none", (512, 512)),
        ("gemma4_text", "left", (512, 512)),
    ],
)
def test_a_model_matches_eager_on_the_kernels(name, form, dims, run, monkeypatch):
    monkeypatch.setattr("attnkern.dispatch.slow_path._warn_once", mock.Mock(side_effect=pytest.fail))
    calls, choices, results = watch_calls(monkeypatch), [], []
    for kind in (("eager", torch.float32), ("eager", torch.bfloat16), ("attnkern", torch.bfloat16)):
        model = _model(name, *kind)
        with _with_choices(model, choices):
            results.append(run(model, form))
    assert_within_twice_the_error(*reversed(results))
    assert dims in {(q.shape[-1], v.shape[-1]) for (q, _, v, *_), _ in calls}
