"""`hopper` fills a tile from any heads of a group.

That changes no bit of any row, so a result does not depend on the batch or on the other heads.
"""

import random

import pytest
import torch

from attnkern.triton.hopper.forward.tiling import tiling_of
from attnkern.validation import validate
from tests.support.cases import EVERY_OPTION, Case, assert_identical, attend, attend_and_check, each_variant


def _tiling(batch, heads, kv_heads, seq, consumers, **options):
    q, k = (torch.empty(64, dtype=torch.bfloat16).expand(batch, seq, count, 64) for count in (heads, kv_heads))
    return tiling_of(validate(q, k, k, **options), consumers, 132)


def test_a_group_has_one_tile_that_is_partly_empty():
    # 94 strips a head. Apart, the heads would make 1344 tiles, and an eleventh wave.
    assert _tiling(3, 14, 2, 6000, 3).deal.tiles == 1320


def _drawn_cases():
    draw = random.Random(0)
    for _ in range(16):
        group, kv_heads = draw.choice((2, 2, 3, 7, 16)), draw.randint(1, 3)
        # The longer keys take three consumers at head dim 64.
        seq_q, seq_k = draw.randint(1, 700), draw.choice((0, 2500)) + draw.randint(513, 900)
        options = draw.choice(({}, {"causal": True}, {"window": (seq_k // 2, 30)}, EVERY_OPTION))
        yield Case(seq_q, seq_k, draw.randint(1, 3), group * kv_heads, kv_heads, draw.choice((64, 128)), **options)


SEVERAL_WAVES = [
    Case(1050, 1050, 3, 21, 7, 128, causal=True),
    Case(2600, 2600, 2, 21, 3, 64, causal=True),
    Case(1500, 600, 2, 21, 3, 128, causal=True),
]


def _apart(case, *tensors):
    return (tensor.repeat_interleave(case.heads // case.kv_heads, 2) for tensor in tensors)


@pytest.mark.gpu
@each_variant([*_drawn_cases(), *SEVERAL_WAVES], ["hopper"])
def test_a_group_gives_what_its_heads_give_apart(variant, case):
    q, k, v, options = case.inputs()
    assert_identical(attend_and_check(variant, q, k, v, **options), attend(variant, q, *_apart(case, k, v), **options))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float8_e4m3fn, {}),
        (torch.bfloat16, {"dropout_p": 0.3}),
        (torch.bfloat16, {"score_mod": lambda score, b, h, q, k: score + (h * q - k) % 5 / 4}),
    ],
    ids=["fp8", "dropout", "score_mod"],
)
def test_each_strip_knows_its_own_head_and_row(dtype, options):
    case = SEVERAL_WAVES[0]
    q, k, v, _ = case.inputs()
    results = []
    for tensors in ((q, k, v), (q, *_apart(case, k, v))):
        torch.manual_seed(0)
        results.append(attend("hopper", *(tensor.to(dtype) for tensor in tensors), causal=True, **options))
    assert_identical(*results)
