"""A vision tower that packs its windows, or its images, calls attention once in each layer."""

import copy

import pytest
import torch

from tests.compat.huggingface_models import (
    assert_same,
    assert_within_twice_the_error,
    gradients,
    transformers,
    watch_calls,
)
from tests.support.machine import DEVICE

# Frames, height and width in patches. A window has 4 x 4, so some are cut short.
GRIDS = [[1, 6, 10], [2, 4, 2]]
_SIZES = {"depth": 2, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1, "initializer_range": 0.1}
_WIDTHS = {"hidden_size": 128, "intermediate_size": 32, "out_hidden_size": 32}
TOWERS = {
    "qwen2_vl": ("Qwen2VisionTransformerPretrainedModel", {"embed_dim": 128, "hidden_size": 32}, [60, 60]),
    "qwen2_5_vl": (
        "Qwen2_5_VisionTransformerPretrainedModel",
        {**_WIDTHS, "window_size": 8, "fullatt_block_indexes": [1]},
        [16, 60],
    ),
}


def _tower(name):
    class_name, settings, _ = TOWERS[name]
    tower_class = getattr(getattr(getattr(transformers.models, name), f"modeling_{name}"), class_name)
    torch.manual_seed(0)
    return tower_class(tower_class.config_class(**_SIZES, **settings, attn_implementation="eager")).to(DEVICE)


def _both_passes(tower, implementation, dtype=torch.float32, **keywords):
    tower, grids = copy.deepcopy(tower).to(dtype), torch.tensor(GRIDS, device=DEVICE)
    tower.set_attn_implementation(implementation)
    patches = torch.randn(int(grids.prod(1).sum()), 12, generator=torch.Generator().manual_seed(1))
    out = tower(patches.to(DEVICE, dtype), grids, **keywords).pooler_output
    return out.detach(), gradients(tower, out)


@pytest.fixture(autouse=True)
def _without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


@pytest.mark.parametrize("name", TOWERS)
def test_each_layer_makes_one_call_and_gives_eagers_values(monkeypatch, name):
    calls, tower = watch_calls(monkeypatch), _tower(name)
    assert_same(_both_passes(tower, "attnkern"), _both_passes(tower, "eager"))
    assert [tensors[5] for tensors, _ in calls] == TOWERS[name][2]


def test_the_texts_offsets_do_not_reach_the_windows(monkeypatch):
    watch_calls(monkeypatch)
    tower, offsets = _tower("qwen2_5_vl"), torch.tensor([0, 3, 76], dtype=torch.int32, device=DEVICE)
    of_text = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 73, "max_length_k": 73}
    assert_same(_both_passes(tower, "attnkern", **of_text), _both_passes(tower, "eager"))


@pytest.mark.gpu
def test_windows_on_the_kernels():
    tower = _tower("qwen2_5_vl")
    ours, rounded = (_both_passes(tower, name, torch.bfloat16) for name in ("attnkern", "eager"))
    assert_within_twice_the_error(ours, rounded, _both_passes(tower, "eager"))
