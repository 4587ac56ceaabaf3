"""The backward pass rebuilds a row's weights at any size of logit, where a float32 lse would lose the row's sum."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnkern
from attnkern.compat.sdpa import scaled_dot_product_attention
from tests.support.cases import each_variant, require
from tests.support.machine import CARD_KERNEL, DEVICE
from tests.support.training import MAIN_AND_FLEX, UNCOMPILED, Packed, Step, attend, each_of, train

BF16, FP32 = torch.bfloat16, torch.float32
PADDING = 4
HIDING = [-1e4, -1e9, -1e30, torch.finfo(FP32).min]


def _expected(call, added=0.0, causal=False):
    """Output, dq, dk, dv and d_sinks in float64, but for the logits, which are rounded to float32 as in any kernel."""
    leaves = [tensor.detach().double().requires_grad_() for tensor in call.inputs]
    q, k, v, *sinks = leaves
    logits = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[3] ** -0.5 + added
    logits = logits + (logits.float() - logits).detach()
    if causal:
        logits = logits.masked_fill(torch.ones_like(logits, dtype=torch.bool).triu(1), -math.inf)
    logits = torch.cat([logits, *(sink[:, None, None].expand(*logits.shape[:3], 1) for sink in sinks)], 3)
    out = torch.einsum("bhij,bjhd->bihd", logits.softmax(3)[..., : k.shape[1]], v)
    return out.detach(), *torch.autograd.grad(out, leaves, call.d_out.double())


def _assert_near(found, expected, tolerance):
    for one, exact in zip(found, expected, strict=True):
        torch.testing.assert_close(one.double(), exact, rtol=0, atol=tolerance * exact.abs().max().item())


def _tolerance(call):
    # A logit of -1e4 has a float32 ulp of 1e-3, and may round either way.
    return 2e-3 if call.q.dtype == FP32 else 2e-2


def _left_padding(length, value):
    return torch.where(torch.arange(length, device=DEVICE) < PADDING, value, 0.0)


@pytest.mark.parametrize("value", HIDING)
@pytest.mark.parametrize("is_a_mod", [False, True], ids=["bias", "score_mod"])
@each_of(
    ([Step(32, 32, dim=16, dtype=FP32, causal=True)], MAIN_AND_FLEX),
    ([Step(32, 32, dtype=BF16, causal=True)], (CARD_KERNEL, "triton_tma")),
)
def test_a_row_of_huge_negative_logits_has_the_gradients_of_its_mean(variant, case, value, is_a_mod):
    added = _left_padding(case.seq_k, value)
    options = {"score_mod": lambda score, b, h, i, j: score + added[j]} if is_a_mod else {"bias": added}
    call = case.call().with_options(**options)
    result = train(variant, call)
    _assert_near((result.out, *result[2:5]), _expected(call, added, causal=True), _tolerance(call))
    torch.testing.assert_close(result.lse[..., 0], torch.full_like(result.lse[..., 0], value), rtol=1e-3, atol=0)


@each_variant([Step(32, 32, dim=16, dtype=FP32, causal=True)], MAIN_AND_FLEX)
def test_a_learned_bias_of_huge_negative_logits_gets_its_gradient(variant, case):
    call = case.call().with_leaves()
    bias = _left_padding(case.seq_k, -1e9).requires_grad_()
    exact = bias.detach().double().requires_grad_()
    require(variant, *call[:3], bias=bias)
    out = attnkern.attention(*call[:3], causal=True, bias=bias, variant=variant)
    logits = torch.einsum("bihd,bjhd->bhij", call.q.double(), call.k.double()) / 4 + exact
    logits = (logits + (logits.float() - logits).detach()).tril() + torch.full_like(logits, -math.inf).triu(1)
    expected = torch.einsum("bhij,bjhd->bihd", logits.softmax(3), call.v.double())
    _assert_near(torch.autograd.grad(out, bias, call.d_out), torch.autograd.grad(expected, exact, call.d_out), 1e-4)


@pytest.mark.parametrize("value", [4096, -4096, 133120, 300])
@each_of(
    ([Step(96, 96, dtype=BF16), Step(96, 96, dim=128, dtype=BF16)], MAIN_AND_FLEX),
    ([Step(300, 300, heads=1, dtype=BF16, interpreter=False)], (CARD_KERNEL, "triton_persistent_tma")),
    ([Packed((96,), dtype=BF16)], MAIN_AND_FLEX),
)
def test_equal_huge_logits_share_d_out_evenly(variant, case, value):
    call = case.call()
    call.q.fill_(abs(value)), call.k.fill_(value)
    dv = train(variant, call).dv
    _assert_near([dv], [call.d_out.double().mean(-3, keepdim=True).expand_as(dv)], 1e-2)


# Unfused FlexAttention rounds its scores to 16 bits, which makes ties.
@each_variant(
    [Step(96, 96, dtype=BF16), Step(96, 96, dim=128, dtype=BF16)], [v for v in MAIN_AND_FLEX if v != "flex_eager"]
)
def test_a_row_with_one_huge_logit_hands_its_d_out_to_that_key(variant, case):
    call = case.call()
    call.q.mul_(1500), call.k.mul_(1500)
    _assert_near([train(variant, call).dv], [_expected(call)[3]], 2**-8)


@each_variant([Step(40, 15, dtype=BF16, sinks=True)], MAIN_AND_FLEX)
def test_a_sink_that_ties_with_huge_logits_takes_one_share(variant, case):
    call = case.call()
    call.q.fill_(4096), call.k.fill_(4096), call.options["sinks"].fill_(2.0**27)
    _assert_near([train(variant, call).dv], [_expected(call)[3]], 1e-2)


@pytest.mark.parametrize("variant", UNCOMPILED)
@settings(max_examples=8, derandomize=True, deadline=None)
@given(powers=st.lists(st.integers(31, 127), min_size=1, max_size=4), seed=st.integers(0, 1000))
def test_each_row_may_have_a_maximum_of_its_own(variant, powers, seed):
    call = Step(len(powers), 9, heads=1, dim=16, dtype=FP32, seed=seed).call()
    levels = torch.tensor([(-1) ** power * 1.3 * 2.0**power for power in powers], device=DEVICE)[:, None]
    call = call.with_options(bias=levels)
    result = train(variant, call)
    _assert_near((result.out, *result[2:5]), _expected(call, levels), 1e-4)


@pytest.mark.parametrize("value", HIDING[1:])
def test_the_sdpa_adapter_needs_no_correction(value):
    call = Step(32, 32, dim=16, dtype=FP32).call().with_leaves()
    mask = torch.where(torch.ones(32, 32, device=DEVICE).tril() > 0, _left_padding(32, value), value)
    out = scaled_dot_product_attention(*(x.transpose(1, 2) for x in call[:3]), mask).transpose(1, 2)
    _assert_near((out.detach(), *torch.autograd.grad(out, call.inputs, call.d_out)), _expected(call, mask), 1e-4)


@each_variant([Step(40, 40, causal=True)], MAIN_AND_FLEX)
def test_saving_the_statistics_changes_neither_the_output_nor_the_lse(variant, case):
    call = case.call()
    torch.testing.assert_close(train(variant, call)[:2], attend(variant, call), rtol=1e-6, atol=1e-6)
