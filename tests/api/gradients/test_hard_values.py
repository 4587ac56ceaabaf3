"""Values and shapes on which backward passes are known to fail, and which random inputs miss."""

import math
from dataclasses import replace

import pytest
import torch

from benchmarks.harness.oracles import gradient_oracle
from tests.support.cases import assert_identical, each_variant
from tests.support.grading import check, check_step, train_and_check
from tests.support.training import (
    EVERY_SWITCH,
    EVERY_TERM,
    MAIN,
    MAIN_AND_FLEX,
    UNCOMPILED,
    Packed,
    Step,
    each_of,
    forward,
    train,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
WIDE_HEADS = [(96, 96), (128, 128), (192, 128), (256, 256)]


def _fill(call, q, k):
    call.q.fill_(q), call.k.fill_(k)
    return call


@each_variant(
    [
        Step(130, 1, heads=1, causal=True),
        Step(130, 3, heads=1, window=(1, 0)),
        Step(130, 3, heads=1, causal=True, softcap=5.0, d_lse=True),
        Step(130, 3, heads=1, causal=True, **EVERY_TERM),
    ],
    MAIN_AND_FLEX,
)
def test_rows_that_see_no_key_have_no_gradient(variant, case):
    result = check_step(variant, case)
    assert (result.dq[:, : case.seq_q - case.seq_k] == 0).all()


@each_variant([Step(3, 300, heads=1, window=(20, 0))], MAIN_AND_FLEX)
def test_keys_that_no_row_sees_have_no_gradient(variant, case):
    result = check_step(variant, case)
    assert (result.dk[:, :277] == 0).all()
    assert (result.dv[:, :277] == 0).all()
    assert (result.dv[:, 277] != 0).any()


@each_variant([Step(heads=1, window=(0, 0))], MAIN_AND_FLEX)
def test_window_of_one_key_hands_d_out_to_v(variant, case):
    call = case.call()
    torch.testing.assert_close(train_and_check(variant, call).dv, call.d_out)


@each_variant([Step(192, 192, heads=1), Step(65, 65, heads=1), Step(1, 128), Step(1, 129)], MAIN_AND_FLEX)
def test_padding_of_the_last_tile_has_no_gradient(variant, case):
    # A padded key is zero, so its weight would be exp(128) and overflow. The true dq is 0, since all keys are equal.
    train_and_check(variant, _fill(case.call(), 4, -4))


@each_variant([Step(65, 65, heads=1)], MAIN_AND_FLEX)
def test_padded_queries_have_no_weight(variant, case):
    train_and_check(variant, _fill(case.call(), 4, 4))


@each_of(([Step(1, 1, dtype=BF16), Step(1, 1, dtype=FP16)], MAIN), ([Step(1, 1, dtype=FP32)], UNCOMPILED))
def test_one_key_with_a_huge_logit_takes_all_of_d_out(variant, case):
    value = 133120 if case.dtype != FP16 else 60000
    call = _fill(case.call(), value, value)
    result = train(variant, call)
    assert_identical(result.dv, call.d_out)
    assert result.dq.isfinite().all()
    assert result.dk.isfinite().all()


@pytest.mark.parametrize(("q", "k"), [(133120, 133120), (1024, -1024), (64, -64)])
@each_variant([Step(70, 70, heads=1, dtype=BF16), Step(256, 256, dim=128, dtype=BF16, interpreter=False)], MAIN)
def test_huge_logits_give_finite_gradients(variant, case, q, k):
    # The oracle requires that, and as much precision as a logit of this size has.
    train_and_check(variant, _fill(case.call(), q, k))


@each_variant([Step(70, 30, causal=True, softcap=2.0, d_lse=True)], MAIN)
def test_a_row_that_sees_no_key_ignores_the_gradient_of_its_lse(variant, case):
    call = case.call()
    is_empty = forward(variant, call).lse == -math.inf
    assert is_empty.any()
    # What autograd sends for torch.where(lse.isfinite(), lse**2, 0).
    result = train(variant, call._replace(d_lse=call.d_lse.masked_fill(is_empty, math.nan)))
    check(result, call._replace(d_lse=call.d_lse.masked_fill(is_empty, 0)))


@each_variant([Step(3, 300, heads=1)], MAIN)
def test_one_logit_far_above_the_rest_takes_all_the_gradient(variant, case):
    call = case.call()
    call.q.fill_(16)
    call.k[:, 150] = 16
    result = train_and_check(variant, call)
    assert result.dv.any(3).flatten().nonzero().flatten().tolist() == [150]


@each_variant([Step(heads=1, causal=True, scale=0.0)], MAIN_AND_FLEX)
def test_zero_scale_leaves_q_and_k_without_a_gradient(variant, case):
    result = check_step(variant, case)
    assert not result.dq.any()
    assert not result.dk.any()


@each_variant([Step(heads=1, causal=True, scale=-0.125)], MAIN_AND_FLEX)
def test_negative_scale_is_a_negated_query(variant, case):
    call = case.call()
    result = train(variant, call)
    check(result._replace(dq=-result.dq), call._replace(q=-call.q).with_options(scale=0.125))


@each_variant([Step(70, 70, sinks=True), Step(70, 70, **EVERY_TERM)], MAIN_AND_FLEX)
def test_huge_sink_takes_all_the_gradient(variant, case):
    call = case.call()
    call.q.zero_(), call.options["sinks"].fill_(200)
    result = train_and_check(variant, call)
    for gradient in (result.dq, result.dk, result.dv):
        assert not gradient.float().any()
    expected = call.d_lse.sum((0, 2)) if case.d_lse else torch.zeros_like(result.d_sinks)
    # A float32 lse of 200 is good to 2e-5, and so is the weight of the sink.
    torch.testing.assert_close(result.d_sinks, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("sink", [-200, -math.inf])
@each_variant([Step(70, 40, causal=True, sinks=True)], MAIN_AND_FLEX)
def test_tiny_sink_takes_no_gradient(variant, case, sink):
    call = case.call()
    call.options["sinks"].fill_(sink)
    assert not train_and_check(variant, call).d_sinks.any()


@each_variant([Step(70, 70, sinks=True)], MAIN)
def test_infinite_sink_leaves_no_gradient(variant, case):
    call = case.call()
    call.options["sinks"].fill_(math.inf)
    result = train(variant, call)
    for gradient in (result.dq, result.dk, result.dv):
        assert not gradient.any()


@each_variant([Step(70, 100, dtype=FP32, **EVERY_TERM)], MAIN_AND_FLEX)
def test_float32_gradients_are_not_rounded_to_tf32(variant, case):
    call = case.call()
    options = {name: value for name, value in call.options.items() if name != "deterministic"}
    # TF32 gives about 5e-4.
    assert gradient_oracle.check(train(variant, call)[2:5], *call[:5], **options) < 1e-5


@each_variant(
    [Step(5, 0), Step(5, 0, sinks=True, d_lse=True), Step(0, 5, sinks=True), Step(batch=0), Step(0, 0, dim_v=32)]
)
def test_empty_tensors_have_gradients_of_zero(variant, case):
    call = case.call()
    result = train_and_check(variant, call)
    assert_identical(result[2:5], tuple(map(torch.zeros_like, call[:3])))


@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@each_variant([Step(40, 70, batch=2, causal=True, deterministic=True)], MAIN_AND_FLEX)
def test_garbage_in_one_head_stays_out_of_the_other_gradients(variant, case, garbage):
    call = case.call()
    clean = train(variant, call)
    for tensor in call[:4]:
        tensor[0, :, 1] = garbage
    for found, expected in zip(train(variant, call)[2:5], clean[2:5], strict=True):
        assert not found[0, :, 1].isfinite().any()
        assert_identical((found[0, :, 0], found[1]), (expected[0, :, 0], expected[1]))


@pytest.mark.parametrize("dropout_p", [0.0, 0.25])
@each_variant([Step(130, 130, causal=True, dtype=FP16)], MAIN_AND_FLEX)
def test_a_gradient_of_the_scores_beyond_float16_is_scaled_before_it_is_rounded(variant, case, dropout_p):
    call = replace(case, dropout_p=dropout_p).call()
    # The second query sees two keys alike, whose values are opposed: dS is 2048 * 2 * 64 / 2 for each.
    call.q[:, 1], call.v[:, ::2], call.v[:, 1::2], call.d_out[:, 1] = 0, 2, -2, 2048
    call.k[:, :2] *= 0.25
    result = train_and_check(variant, call)
    assert all(gradient.isfinite().all() for gradient in result[2:5])
    assert dropout_p or result.dq.abs().max() > 10_000


@each_variant([Step(3, 70, heads=1, dtype=FP16)], MAIN)
def test_a_huge_delta_does_not_overflow_in_the_keys_past_the_end(variant, case):
    call = case.call()
    call.q.zero_(), call.v.fill_(256), call.d_out.fill_(8192)
    assert train(variant, call).dq.isfinite().all()


@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@each_of(
    ([Step(70, 70, deterministic=True), Step(150, 40, causal=True, deterministic=True)], MAIN_AND_FLEX),
    ([Packed((150, 9), (40, 9), causal=True, deterministic=True)], MAIN_AND_FLEX),
    ([Step(150, 40, causal=True, **EVERY_SWITCH)], MAIN),
    ([Step(150, 40, causal=True, deterministic=True, dim=a, dim_v=b) for a, b in WIDE_HEADS], ("hopper",)),
)
def test_garbage_in_a_row_that_sees_no_key_reaches_no_gradient(variant, case, garbage):
    call, rows = case.call(), [3, 4, 65, 69]
    if not case.causal:
        is_seen = torch.ones(case.seq_q, 1, dtype=torch.bool, device=call.q.device)
        is_seen[rows] = False
        call = call.with_options(bias=is_seen)
    clean = train_and_check(variant, call)
    call.q[..., rows, :, :], call.d_out[..., rows, :, :] = garbage, garbage
    assert_identical(train(variant, call), clean)
