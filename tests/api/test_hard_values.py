"""Values and shapes on which attention kernels are known to fail, and which random inputs miss."""

import math

import pytest
import torch

from benchmarks.harness.oracles import oracle
from tests.support.cases import Case, assert_identical, attend, attend_and_check, check_case, each_variant
from tests.support.machine import DEVICE

pytestmark = pytest.mark.as_if_long

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def _assert_rounds(out, expected):
    """`out` is `expected`, but for one rounding of the weights and one of the output."""
    expected = torch.as_tensor(expected, dtype=torch.float64, device=out.device).expand_as(out)
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(out.dtype).eps, atol=0)


def _counting_inputs(case):
    """Equal scores and `v[j] = j + 1`, so that a row's output names the keys that it saw."""
    q, k, v, options = case.inputs()
    v.copy_(torch.arange(1, case.seq_k + 1)[:, None, None])
    return q.zero_(), k, v, options


def _per_row(values):
    return torch.tensor(values)[:, None, None]


@each_variant([Case(130, 1, causal=True, inductor=True), Case(130, 3, window=(1, 2))])
def test_rows_that_see_no_key_give_zero_and_minus_infinity(variant, case):
    out, lse = check_case(variant, case)
    empty = case.seq_q - case.seq_k - (0 if case.causal else case.window[1])
    assert (out[:, :empty] == 0).all()
    assert (lse[:, :, :empty] == -math.inf).all()
    assert lse[:, :, empty:].isfinite().all()


@each_variant([Case(130, 1, causal=True, sinks=True)])
def test_rows_that_see_only_the_sink_give_zero_and_the_sink(variant, case):
    q, k, v, options = case.inputs()
    out, lse = attend_and_check(variant, q, k, v, **options)
    assert (out[:, :129] == 0).all()
    torch.testing.assert_close(lse[0, :, :129], options["sinks"][:, None].expand(-1, 129))


@each_variant([Case(sinks=True)])
def test_an_infinite_sink_takes_all_the_weight_or_none(variant, case):
    q, k, v, _ = case.inputs()
    out, lse = attend(variant, q, k, v, sinks=torch.tensor([math.inf, -math.inf], device=q.device))
    assert (out[:, :, 0] == 0).all()
    assert (lse[:, 0] == math.inf).all()
    oracle.check(out[:, :, 1:], lse[:, 1:], q[:, :, 1:], k[:, :, 1:], v[:, :, 1:])


@each_variant(
    [
        Case(1, 1, dtype=BF16),
        Case(dtype=BF16, inductor=True),
        # Whole blocks, which a kernel may run through code without masks.
        Case(256, 256, dtype=BF16, causal=True, inductor=True),
        Case(dtype=FP32),
        Case(dtype=FP16),
    ]
)
def test_huge_positive_logits(variant, case):
    q, k, v, _ = case.inputs()
    value = 133120 if case.dtype != FP16 else 60000
    out, _ = attend_and_check(variant, q.fill_(value), k.fill_(value), v.fill_(value))
    torch.testing.assert_close(out, torch.full_like(out, value))


@pytest.mark.parametrize("size", [64, 1024])
@each_variant([Case(dim=128, dtype=BF16), Case(dim=128, dtype=BF16, causal=True), Case(dtype=FP16)])
def test_huge_negative_logits_are_not_taken_for_a_mask(variant, case, size):
    q, k, v, options = case.inputs()
    out, _ = attend_and_check(variant, q.fill_(size), k.fill_(-size), v, **options)
    # Equal scores of any size give the mean of V, as scores of zero do.
    oracle.check(out, None, q.zero_(), k, v, **options)


@each_variant([Case(192, 192), Case(65, 65), Case(1, 128), Case(1, 129)])
def test_padding_of_the_last_block_gets_no_weight(variant, case):
    # A padded key is zero, and so would outscore every real one by 128.
    q, k, v, _ = case.inputs()
    attend_and_check(variant, q.fill_(4), k.fill_(-4), v)


@pytest.mark.parametrize("key", [0, 150, 299])
@each_variant([Case(3, 300)])
def test_one_logit_far_above_the_rest_takes_all_the_weight(variant, case, key):
    q, k, v, _ = case.inputs()
    k[:, key] = 16
    out, _ = attend_and_check(variant, q.fill_(16), k, v)
    _assert_rounds(out, v[:, key, None])


@each_variant([Case(causal=True, scale=0.0, inductor=True)])
def test_zero_scale_gives_the_running_mean(variant, case):
    q, k, v, options = case.inputs()
    v.copy_(torch.arange(1, 131)[:, None, None])
    out, _ = attend_and_check(variant, q, k, v, **options)
    _assert_rounds(out, _per_row([row / 2 + 1 for row in range(130)]))


@each_variant([Case(causal=True, scale=-0.125, inductor=True)])
def test_negative_scale_is_a_negated_query(variant, case):
    q, k, v, options = case.inputs()
    oracle.check(*attend(variant, q, k, v, **options), -q, k, v, causal=True, scale=0.125)


@each_variant([Case(causal=True, scale=1e-44), Case(causal=True, scale=1e20, dtype=FP32)])
def test_extreme_scales(variant, case):
    check_case(variant, case)


@each_variant([Case(sinks=True)])
def test_huge_sink_takes_all_the_weight(variant, case):
    q, k, v, options = case.inputs()
    out, lse = attend(variant, q.zero_(), k, v, sinks=options["sinks"].fill_(200))
    assert_identical(out, torch.zeros_like(out))
    torch.testing.assert_close(lse, torch.full_like(lse, 200))


@pytest.mark.parametrize("sink", [-200, -math.inf])
@each_variant([Case(130, 100, causal=True, sinks=True)])
def test_tiny_sink_takes_no_weight(variant, case, sink):
    q, k, v, options = case.inputs()
    options["sinks"].fill_(sink)
    out, _ = attend_and_check(variant, q, k, v, **options)
    oracle.check(out, None, q, k, v, causal=True)


@each_variant([Case(128, 128, dtype=FP32, inductor=True)])
def test_float32_is_not_rounded_to_tf32(variant, case):
    q, k, v, _ = case.inputs()
    # TF32 gives about 5e-4.
    assert oracle.check(*attend(variant, q, k, v), q, k, v) < 2e-6


@each_variant([Case(2, 1 << 17, heads=1, interpreter=False), Case(2, 1 << 10, heads=1)])
def test_long_sums_do_not_drift(variant, case):
    q, k, v, _ = case.inputs()
    v = (1 + v / 8).clamp(0.5, 1.5)
    out, _ = attend_and_check(variant, q.zero_(), k, v)
    _assert_rounds(out, v.double().mean(1, keepdim=True))


@each_variant([Case(256, 256, batch=2, heads=3)])
def test_each_head_returns_its_own_values(variant, case):
    q, k, v, _ = case.inputs()
    constants = torch.arange(1, 7, device=DEVICE).view(2, 1, 3, 1)
    out, _ = attend(variant, q, k, v.copy_(constants))
    _assert_rounds(out, constants)


@each_variant([Case(2, 5, causal=True), Case(5, 2, causal=True)])
def test_causal_mask_is_aligned_bottom_right(variant, case):
    q, k, v, options = _counting_inputs(case)
    expected = {2: [2.5, 3], 5: [0, 0, 0, 1, 1.5]}[case.seq_q]
    _assert_rounds(attend(variant, q, k, v, **options)[0], _per_row(expected))


@each_variant([Case(window=(0, 0))])
def test_window_of_one_key_returns_v(variant, case):
    q, k, v, options = case.inputs()
    _assert_rounds(attend(variant, q, k, v, **options)[0], v)


@each_variant([Case(window=(2, 0)), Case(window=(0, 2))])
def test_window_includes_both_ends(variant, case):
    q, k, v, options = _counting_inputs(case)
    expected = {(2, 0): [1, 1.5, *range(2, 130)], (0, 2): [*range(2, 130), 129.5, 130]}[case.window]
    _assert_rounds(attend(variant, q, k, v, **options)[0], _per_row(expected))


@each_variant([Case(5, 0, inductor=True), Case(5, 0, sinks=True), Case(0, 5), Case(batch=0), Case(0, 0, dim_v=32)])
def test_empty_tensors(variant, case):
    out, _ = check_case(variant, case)
    assert_identical(out, out.new_zeros(case.batch, case.seq_q, case.heads, case.dim_v or case.dim))


@pytest.mark.parametrize("garbage", [math.nan, math.inf])
@each_variant([Case(70, 70, batch=2, causal=True)])
def test_garbage_in_one_head_stays_there(variant, case, garbage):
    q, k, v, options = case.inputs()
    clean_out, clean_lse = attend(variant, q, k, v, **options)
    for tensor in (q, k, v):
        tensor[0, :, 1] = garbage
    out, lse = attend(variant, q, k, v, **options)
    assert not out[0, :, 1].isfinite().any()
    for batch, head in ((0, 0), (1, 0), (1, 1)):
        assert_identical((out[batch, :, head], lse[batch, head]), (clean_out[batch, :, head], clean_lse[batch, head]))
