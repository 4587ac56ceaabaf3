"""With `deterministic=True`, gradients are right and bit-equal from run to run."""

from dataclasses import replace

import pytest
import torch

from tests.support.cases import KERNELS, assert_identical, each_variant
from tests.support.grading import check, check_step, train_and_check
from tests.support.training import (
    EVERY_SWITCH,
    GROUPED,
    MAIN,
    MAIN_AND_FLEX,
    MAIN_KERNELS,
    Packed,
    Step,
    each_of,
    train,
)

LENGTHS = (700, 0, 1500, 3, 1024, 130, 2000, 77)
WITH_SWITCHES = Packed(LENGTHS, LENGTHS[::-1], heads=16, kv_heads=4, **EVERY_SWITCH)


@pytest.mark.gpu
@each_of(
    (
        [
            Step(1024, 1024, batch=60, heads=4, kv_heads=2, deterministic=True),
            Step(1024, 1024, batch=60, heads=4, kv_heads=2, causal=True, deterministic=True),
            # So few tiles that programs share a group of heads.
            Step(2000, 2000, heads=8, kv_heads=1, causal=True, deterministic=True),
            Step(1500, 2000, batch=4, heads=16, kv_heads=8, dim=128, window=(300, 70), deterministic=True),
            Packed(LENGTHS, heads=16, kv_heads=8, causal=True, deterministic=True),
        ],
        MAIN_KERNELS,
    ),
    ([WITH_SWITCHES], KERNELS),
    ([Packed((300, 0, 77), **GROUPED, **EVERY_SWITCH), Step(300, 1100, **GROUPED, deterministic=True)], ["torch"]),
)
def test_fifty_runs_are_bit_equal(variant, case):
    call = case.call()
    first = train_and_check(variant, call)
    differences = 0
    for _ in range(50):
        pairs = zip(train(variant, call), first, strict=True)
        differences += torch.stack([(found != expected).sum() for found, expected in pairs if found is not None])
    assert not differences.any(), dict(zip(first._fields, differences.tolist(), strict=False))


@pytest.mark.gpu
@each_variant([Step(1024, 1024, batch=5, heads=32, kv_heads=8, dim=128, causal=True)], MAIN_KERNELS)
def test_other_runs_differ_by_rounding_only(variant, case):
    # A missing barrier shows as a rare wrong tile. The run that lies furthest from the first is graded.
    call = case.call()
    first = train(variant, call)

    def distance(result):
        return sum(float((found - other).float().norm()) for found, other in zip(result[2:5], first[2:5], strict=True))

    check(max((train(variant, call) for _ in range(30)), key=distance), call)


# A kernel may order its additions to dq by making programs wait for each other. None may wait for one that has no work.
EDGES = [
    Step(70, 260, heads=1, causal=True, deterministic=True),
    Step(600, 130, **GROUPED, causal=True, deterministic=True, interpreter=False),
    Step(1, 700, **GROUPED, deterministic=True, interpreter=False),
    Step(700, 700, window=(None, 200), deterministic=True, interpreter=False),
    *(
        Step(seq_q, seq_k, **GROUPED, dim=128, window=window, deterministic=True, interpreter=False)
        for seq_q, seq_k, window in [(70, 900, (100, 0)), (900, 300, (0, 0)), (700, 700, (129, None))]
    ),
    Packed((0, 300, 70, 0, 400), (300, 0, 400, 0, 70), causal=True, deterministic=True, interpreter=False),
]


@each_variant(EDGES, MAIN)
def test_deterministic_gradients_match_float64(variant, case):
    check_step(variant, case)


@each_variant([Step(40, 70, **GROUPED, causal=True, deterministic=True)], MAIN_AND_FLEX)
def test_deterministic_changes_no_forward_result(variant, case):
    results = [train(variant, each.call()) for each in (case, replace(case, deterministic=False))]
    assert_identical(results[0][:2], results[1][:2])
