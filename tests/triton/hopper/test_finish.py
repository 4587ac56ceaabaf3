"""On few keys `hopper`'s main backward kernel finishes dQ, and on many another kernel does. Each takes any length."""

import random

import pytest
import torch

from attnkern import replay
from attnkern.triton.config import tables
from attnkern.triton.hopper.backward import launch, workspace
from attnkern.triton.runtime.launch import Launch
from tests.support.cases import assert_identical, each_variant
from tests.support.grading import check_step, train_and_check
from tests.support.training import Packed, Step, train

pytestmark = pytest.mark.gpu


def _drawn(count):
    """Blocks that no tile sees, one tile, or several, of which the first and the last change from block to block."""
    draw = random.Random(0)
    for seed in range(count):
        seq_q, seq_k = draw.randint(1, 900), draw.randint(65, 1000)
        window = draw.choice([0, 100, 300, 2000]), draw.choice([0, 130, None])
        dim, batch, group = draw.choice([32, 128]), draw.choice([1, 20]), draw.choice([1, 2])
        yield Step(seq_q, seq_k, batch, 2 * group, 2, dim=dim, window=window, seed=seed)


@each_variant(list(_drawn(30)), ["hopper"])
def test_the_last_tile_of_any_band_finishes_dq(variant, case):
    check_step(variant, case)


@each_variant(
    [Step(600, 500, batch=9, heads=8, dim=a, dim_v=b, causal=True) for a, b in tables.HOPPER_BACKWARD], ["hopper"]
)
def test_each_row_of_settings_with_a_kernel_that_finishes(monkeypatch, variant, case):
    monkeypatch.setattr(launch, "MOST_FINISHED_KEYS", 0)
    check_step(variant, case)


@each_variant(
    [Packed((300, 0, 2500, 70), (700, 9, 2600, 0), outside=(3, 5), causal=True, deterministic=True)], ["hopper"]
)
def test_both_give_the_same_bits_however_max_seqlen_is_stated(variant, case):
    call = case.call()
    stated = train_and_check(variant, call)
    assert_identical(train(variant, call.with_options(max_seqlen_k=100)), stated)


@each_variant([Step(300, 300, causal=True, scale=100.0, dtype=torch.bfloat16)], ["hopper"])
def test_the_mark_of_a_huge_logit_does_not_outlast_its_call(monkeypatch, variant, case):
    statuses, run = [], Launch.run
    monkeypatch.setattr(Launch, "run", lambda self: (statuses.append(self.arguments.get("status")), run(self)))
    monkeypatch.setattr(replay, "signature_of", lambda *arguments: None)
    train(variant, case.call())
    assert workspace.MARK.value not in statuses[-1].tolist()
