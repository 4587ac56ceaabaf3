"""`hopper` lets a row max lag behind the scores. It walks the keys from last to first."""

import pytest
import torch

import attnkern
from tests.support.cases import assert_identical, attend, attend_and_check, each_variant, require
from tests.support.grading import train_and_check
from tests.support.training import Step

pytestmark = pytest.mark.gpu

BF16, FP16 = torch.bfloat16, torch.float16
# What each key adds to a logit, given its distance from the last.
TRENDS = {
    "slow_rise": lambda back: back / 64,
    "fast_rise": lambda back: back / 8,
    "negative": lambda back: back / 64 - 40,
    "through_zero": lambda back: back / 32 - 16,
    "first_key": lambda back: 9.0 * (back == back.max()),
    "spikes": lambda back: (back % 150 == 0) * back / 16,
}
each_trend = pytest.mark.parametrize("trend", TRENDS)
TWO_CONSUMERS, THREE_CONSUMERS = Step(700, 700, dtype=BF16), Step(300, 1400, dtype=BF16)


def _call(case, trend):
    """Rows follow the trend more or less, so that a warp's rows rise at different blocks. The last defy it."""
    call = case.call()
    gains = torch.rand(case.seq_q, 1, generator=torch.Generator().manual_seed(0)) + 0.25
    gains[-20:] *= -1
    call.q[..., 0] = gains * case.dim**0.5
    call.k[..., 0] = TRENDS[trend](torch.arange(case.seq_k).flip(0))[:, None]
    return call


@each_trend
@each_variant([TWO_CONSUMERS, Step(700, 700, dim=128, dtype=FP16, causal=True)], ["hopper"])
def test_both_passes_match_float64(variant, case, trend):
    train_and_check(variant, _call(case, trend))


@each_trend
@each_variant([TWO_CONSUMERS, THREE_CONSUMERS, Step(130, 700, dim=256, dtype=BF16)], ["hopper"])
def test_a_row_has_the_same_bits_beside_any_others(variant, case, trend):
    q, k, v = _call(case, trend)[:3]
    order = torch.randperm(case.seq_q, generator=torch.Generator().manual_seed(0))
    out, lse = attend_and_check(variant, q, k, v)
    assert_identical(attend(variant, q[:, order], k, v), (out[:, order], lse[..., order]))


@each_trend
@each_variant([THREE_CONSUMERS], ["hopper"])
def test_max_scores_do_not_lag(variant, case, trend):
    q, k, v = _call(case, trend)[:3]
    require(variant, q, k, v)
    out, found = attnkern.attention(q, k, v, return_max_scores=True, variant=variant)
    expected = torch.einsum("bihd,bjhd->bhij", q.double(), k.double()).amax(3) * case.dim**-0.5
    torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=1e-5)
    assert_identical(out, attend(variant, q, k, v)[0])
