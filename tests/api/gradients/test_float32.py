"""float32 on tensor cores: its error beside that of PyTorch's fused kernel, and values that a split could spoil."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attnkern
from attnkern import replay
from attnkern.triton.portable.wide import launch as wide
from tests.support.cases import assert_identical, attend, each_variant
from tests.support.grading import check_step
from tests.support.mods import Bias, Modded, check_modded
from tests.support.training import Step, train

FP32 = torch.float32
# Heads of one slice, and of several.
HEADS = [Step(dim=dim, dtype=FP32, interpreter=dim == 128) for dim in (64, 128)]


def _sdpa(backend):
    def attention(q, k, v, causal):
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal).transpose(
                1, 2
            )

    return attention


def _results(attention, call, dtype):
    inputs = [tensor.to(dtype) for tensor in call.with_leaves().inputs]
    out = attention(*inputs, causal=call.options["causal"])
    return out.detach(), *torch.autograd.grad(out, inputs, call.d_out.to(dtype))


@pytest.mark.gpu
@pytest.mark.parametrize(("spread", "mean"), [(1, 0), (6, 0), (1, 3)])
@pytest.mark.parametrize(("seq", "causal"), [(48, False), (700, True), (4096, False)])
@pytest.mark.parametrize("dim", [16, 64, 128, 256])
def test_the_error_is_at_most_twice_that_of_memory_efficient_sdpa(dim, seq, causal, spread, mean):
    call = Step(seq, seq, heads=2, dim=dim, dtype=FP32, causal=causal).call()
    # Sharp rows show the error of a score, and values of one sign that of a truncated sum.
    call.q.mul_(spread), call.v.add_(mean)
    exact = _results(_sdpa(SDPBackend.MATH), call, torch.float64)
    ours, theirs = (_results(each, call, FP32) for each in (attnkern.attention, _sdpa(SDPBackend.EFFICIENT_ATTENTION)))
    for found, peer, expected in zip(ours, theirs, exact, strict=True):
        assert (found - expected).norm() <= 2 * (peer - expected).norm()


def _assert_one_key_takes_all_of_d_out(variant, case):
    call = case.call()
    # The last bit of such a score is worth a factor of e**1000 in its weight.
    call.q.mul_(1e5), call.k.mul_(1e5)
    call = call._replace(k=call.k[:, :1], v=call.v[:, :1], d_out=call.d_out.round())
    assert_identical(train(variant, call).dv, call.d_out.sum(1, keepdim=True))


@each_variant(HEADS, ["triton_tma"])
def test_both_passes_give_huge_scores_the_same_bits(variant, case):
    _assert_one_key_takes_all_of_d_out(variant, case)


@each_variant(HEADS, ["triton_tma", "split_kv"])
def test_a_score_of_minus_infinity_hides_its_key(variant, case):
    q, k, v, _ = case.inputs()
    q, k, v = q[:, :3].abs(), k[:, :20], v[:, :20]
    k[:, -1, :, 0] = -math.inf
    torch.testing.assert_close(attend(variant, q, k, v), attend(variant, q, k[:, :-1], v[:, :-1]))


@each_variant(HEADS, ["triton_tma", "split_kv"])
def test_the_largest_and_infinite_values_reach_the_output(variant, case):
    q, k, v, _ = case.inputs()
    v[..., :3] = torch.tensor([torch.finfo(FP32).max, math.inf, -math.inf])
    out, _ = attend(variant, q[:, :1].zero_(), k[:, :1], v[:, :1])
    assert_identical(out, v[:, :1])


@each_variant(
    [
        Modded(Step(70, 100, batch=2, dim=32, dtype=FP32, softcap=4.0, dropout_p=0.25), Bias("hqk")),
        Modded(Step(70, 100, batch=2, dim=128, dtype=FP32, deterministic=True, interpreter=False), Bias("hqk")),
    ],
    ["triton_tma"],
)
def test_a_bias_gets_its_gradient(variant, case):
    check_modded(variant, case)


@each_variant([Step(70, 100, dtype=FP32, causal=True)], ["triton_tma"])
def test_long_rows_compute_their_weights_again_with_the_same_bits(variant, case, monkeypatch):
    monkeypatch.setattr(wide, "MOST_KEYS_BY_CHOICE", 0)
    replay.forget()
    check_step(variant, case)
    _assert_one_key_takes_all_of_d_out(variant, replace(case, causal=False))
    replay.forget()
