"""`hopper` fills a tile from any heads of a group, and spreads a last wave that would leave the card idle.

Neither changes a bit of any row, so a result does not depend on the batch or on the other heads.
"""

import random

import pytest
import torch

from attnkern.api.attention import problem_of
from attnkern.triton.config import tables
from attnkern.triton.hopper.forward.launch import tiling_of
from attnkern.triton.runtime.launch import card_of
from tests.support.cases import EVERY_OPTION, Case, assert_identical, attend, attend_and_check, each_variant


def _tiling(batch, heads, kv_heads, seq, consumers, **options):
    q, k = (torch.empty(64, dtype=torch.bfloat16).expand(batch, seq, count, 64) for count in (heads, kv_heads))
    return tiling_of(problem_of(q, k, k, **options), consumers, 132)


@pytest.mark.parametrize(
    ("shape", "options", "tiles", "spread", "programs"),
    [
        # 94 warpgroups' rows in a head. Apart, the heads would make 1344 tiles, and an eleventh wave.
        ((3, 14, 2, 6000, 3), {}, 1320, 0, 132),
        ((3, 14, 14, 6000, 3), {}, 1344, 24, 132),
        ((3, 14, 14, 6000, 3), {"causal": True}, 1344, 0, 132),
        ((1, 8, 8, 1024, 2), {"causal": True}, 64, 64, 128),
        ((1, 66, 66, 128, 2), {}, 66, 66, 132),
        ((1, 67, 67, 128, 2), {}, 67, 0, 67),
        ((1, 5, 1, 1, 2), {}, 3, 3, 6),
        ((1, 5, 1, 1, 1), {}, 5, None, 5),
        ((1, 5, 1, 1, 2), {"mask_mod": lambda b, h, q, k: q >= k}, 5, None, 5),
    ],
)
def test_tiles_and_programs(shape, options, tiles, spread, programs):
    tiling = _tiling(*shape, **options)
    assert (tiling.schedule.tiles, tiling.arguments["spread"], tiling.programs) == (tiles, spread, programs)


def _drawn_cases():
    """Most are less than a wave, and so are spread too."""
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
def test_a_group_gives_what_its_heads_give_apart(variant, case, monkeypatch):
    # Few queries on many keys would be split, which rounds differently.
    monkeypatch.setattr("attnkern.triton.hopper.forward.launch.uses_stream_k", lambda problem, card: False)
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
def test_each_warpgroup_knows_its_own_head_and_row(dtype, options):
    case = SEVERAL_WAVES[0]
    q, k, v, _ = case.inputs()
    results = []
    for tensors in ((q, k, v), (q, *_apart(case, k, v))):
        torch.manual_seed(0)
        results.append(attend("hopper", *(tensor.to(dtype) for tensor in tensors), causal=True, **options))
    assert_identical(*results)


@pytest.mark.gpu
@pytest.mark.parametrize(("consumers", "dim", "seq_k"), [(2, 64, 600), (2, 128, 600), (2, 256, 1), (3, 64, 1700)])
@pytest.mark.parametrize("waves", [0, 1, 2])
def test_a_last_wave_is_the_same_spread_or_not(consumers, dim, seq_k, waves):
    programs = card_of(torch.device("cuda")).sms
    # One tile a head.
    q, k, v, _ = Case(64 * consumers - 5, seq_k, heads=(waves + 1) * programs, dim=dim).inputs()
    assert tables.hopper_settings(problem_of(q, k, v)).consumers == consumers
    out, lse = attend_and_check("hopper", q, k, v)
    most = programs // consumers
    for rest, spread in ((1, 1), (2, 2), (most, most), (most + 1, 0)):
        heads = waves * programs + rest
        fewer = [tensor[:, :, :heads] for tensor in (q, k, v)]
        assert tiling_of(problem_of(*fewer), consumers, programs).arguments["spread"] == spread
        assert_identical(attend("hopper", *fewer), (out[:, :, :heads], lse[:, :heads]))
