"""In tiles of 64 keys, one consumer of `hopper`'s backward kernel sums dK and the other dV."""

import random

import pytest
import torch

from attnkern import replay
from attnkern.triton.config import overrides, tables
from tests.support.cases import assert_identical, each_variant
from tests.support.grading import check_step, train_and_check
from tests.support.machine import HALF, OTHER_HALF
from tests.support.mods import Bias, Modded, check_modded, curved, documents
from tests.support.training import EVERY_SWITCH, EVERY_TERM, Packed, Step, train

pytestmark = pytest.mark.gpu

# More tiles than the GPU has programs.
MANY = {"batch": 3, "heads": 12, "kv_heads": 6}
LENGTHS = (700, 0, 1500, 3, 130, 77)


def _drawn(count):
    """Tiles of no block, one or several, on both sides of the length up to which the main kernel finishes dQ."""
    draw = random.Random(0)
    for seed in range(count):
        seq_q, seq_k = draw.randint(1, 900), draw.randint(1, 1500)
        window = draw.choice([0, 100, 300, 2000]), draw.choice([0, 130, None])
        dim, batch, group = draw.choice([192, 256]), draw.choice([1, 12]), draw.choice([1, 2])
        yield Step(seq_q, seq_k, batch, 2 * group, 2, dim=dim, window=window, seed=seed)


@each_variant(
    [
        *_drawn(24),
        Step(500, 700, **MANY, dim=136, dim_v=160, dtype=OTHER_HALF, **EVERY_TERM),
        Step(500, 700, **MANY, dim=64, dim_v=256, causal=True),
        Step(500, 1100, **MANY, dim=192, dropout_p=0.25),
        Step(300, 300, dim=256, causal=True, scale=100.0),
    ],
    ["hopper"],
)
def test_gradients_match_float64(variant, case):
    check_step(variant, case)


@pytest.mark.parametrize(
    "case",
    [
        Modded(Step(333, 700, **MANY, dim=192, causal=True), Bias("hqk", torch.float32)),
        Modded(Step(333, 700, **MANY, dim=256, dtype=OTHER_HALF, dropout_p=0.2), Bias("bhqk", OTHER_HALF)),
        Modded(Step(333, 1100, **MANY, dim=256), Bias("b1qk", torch.bool)),
        Modded(Step(700, 700, **MANY, dim=192, deterministic=True), documents),
        Modded(Step(333, 700, **MANY, dim=256, dtype=HALF), curved),
    ],
    ids=str,
)
def test_mods_match_float64(case):
    check_modded("hopper", case)


@each_variant(
    [
        Step(1024, 1024, **MANY, dim=256, causal=True, deterministic=True),
        Step(1500, 1500, **MANY, dim=192, deterministic=True),
        Packed(LENGTHS, LENGTHS[::-1], heads=16, kv_heads=4, dim=192, **EVERY_SWITCH),
    ],
    ["hopper"],
)
def test_no_run_differs(variant, case):
    call = case.call()
    first = train_and_check(variant, call)
    for _ in range(30):
        assert_identical(train(variant, call), first)


@pytest.mark.parametrize(("dim", "rows"), [(64, 64), (64, 128), (128, 64)])
def test_a_tuned_row_may_have_such_tiles_at_any_head_dim(monkeypatch, dim, rows):
    monkeypatch.setattr(replay, "signature_of", lambda *arguments: None)
    settings = tables.HOPPER_BACKWARD[dim, dim]._replace(rows=rows, keys=64)
    tuned = {overrides.row_name("HOPPER_BACKWARD", (dim, dim)): settings}
    monkeypatch.setattr(overrides, "stored", lambda capability: tuned)
    for seq_k in (500, 1100):
        check_step("hopper", Step(600, seq_k, **MANY, dim=dim, causal=True))
