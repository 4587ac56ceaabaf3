"""The oracle's bounds for fp8 and output dtypes hold for a model of the tensor cores, and reject planted faults."""

from dataclasses import replace

import pytest
import torch

from benchmarks.harness.oracles import oracle
from tests.support import fp8_model
from tests.support.formats import BF16, E4M3, E5M2, FP32, TWO_GROUPS, Mixed, filled, through_bits

BARE = Mixed(8, 300, heads=1, dim=128, dtype=E4M3, out_dtype=FP32, descales=False)


def test_descales_multiply_the_values_of_their_own_heads():
    q, k, v, options = Mixed(5, 9, batch=2, **TWO_GROUPS, dtype=E4M3, softcap=2.0).inputs("cpu")
    descales = [options[f"{side}_descale"][:, None, :, None] for side in "qkv"]
    real = (q.double() * descales[0].repeat_interleave(2, 2), k.double() * descales[1], v.double() * descales[2])
    torch.testing.assert_close(oracle.attention(q, k, v, **options), oracle.attention(*real, softcap=2.0))


def test_plain_fp8_rounds_the_weights_after_summing_them():
    # The weights are 1 and 0.3, and 256 * 0.3 rounds to 80.
    q, k, v = (torch.tensor(values).view(1, -1, 1, 1) for values in ([1.0], [0, 0.3], [0.0, 1]))
    k[:, 1].log_()
    out, lse = oracle.attention(q, k, v, dtype=E4M3)
    assert (out.item(), lse.exp().item()) == pytest.approx((80 / 256 / 1.3, 1.3))


INPUTS = {
    "normal": (BARE, lambda x: x),
    "e5m2": (replace(BARE, dtype=E5M2), lambda x: x),
    "one_key_for_each_of_many_rows": (replace(BARE, seq_q=1, seq_k=1, batch=3000), lambda x: x),
    "few_keys": (replace(BARE, seq_q=1, seq_k=3, batch=300, dim=256), lambda x: x),
    "one_sign": (BARE, torch.abs),
    "large_logits": (BARE, lambda x: 3 * x),
    "an_outlier_channel": (BARE, lambda x: x * torch.where(torch.arange(128) == 3, 16, 0.3)),
}


@pytest.mark.parametrize("block", [32, 128])
@pytest.mark.parametrize("kind", INPUTS)
def test_accepts_a_model_of_the_tensor_cores(kind, block):
    case, change = INPUTS[kind]
    *tensors, options = case.inputs("cpu")
    q, k, v = (filled(tensor, change(tensor.float())) for tensor in tensors)
    assert oracle.check(*fp8_model.forward(q, k, v, block=block), q, k, v, **options) < 0.04


def test_rejects_weights_that_underflow():
    q, k, v, options = replace(BARE, seq_q=1, seq_k=4097, dim=64).inputs("cpu")
    q, k, v = filled(q, 1), filled(k, torch.arange(4097)[:, None, None] == 0), filled(v, 1)
    oracle.check(*fp8_model.forward(q, k, v), q, k, v, **options)
    with pytest.raises(AssertionError, match=r"^out\[.* is 0\.42"):
        oracle.check(*fp8_model.forward(q, k, v, top_weight=1), q, k, v, **options)


def test_rejects_a_sum_that_stays_in_13_bits():
    q, k, v, options = replace(BARE, seq_q=1, seq_k=1 << 13, dim=32).inputs("cpu")
    q, v = filled(q, 0), filled(v, (1 + v.float() / 4).clamp(0.5, 1.5))
    assert oracle.check(*fp8_model.forward(q, k, v), q, k, v, **options) < 1e-6
    with pytest.raises(AssertionError, match=r"^out\["):
        oracle.check(*fp8_model.forward(q, k, v, block=1 << 13), q, k, v, **options)


def _rounded(q, k, v, **options):
    """The best that a kernel could return."""
    out, lse = oracle.attention(q, k, v, **options)
    return out.to(oracle.result_dtype(q, options["out_dtype"])), lse.float()


def _swap(tensor):
    return through_bits(lambda rows: rows[:, [1, 0, *range(2, rows.shape[1])]], tensor)


GRADED = Mixed(32, 1024, batch=2, **TWO_GROUPS, dtype=E4M3)
FAULTS = {
    "k_descale of another head": lambda k, v, options: (k, v, options | {"k_descale": options["k_descale"].flip(1)}),
    "q_descale of another entry": lambda k, v, options: (k, v, options | {"q_descale": options["q_descale"].flip(0)}),
    "k_descale is off by a tenth": lambda k, v, options: (k, v, options | {"k_descale": options["k_descale"] * 1.1}),
    "v_descale is off by a quarter": lambda k, v, options: (k, v, options | {"v_descale": options["v_descale"] * 1.25}),
    "two keys of 1024 are swapped": lambda k, v, options: (_swap(k), v, options),
    "a block of 32 is missing": lambda k, v, options: (k[:, 32:], v[:, 32:], options),
}


@pytest.mark.parametrize("out_dtype", [None, FP32, E4M3], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_rejects_a_planted_fault(fault, out_dtype):
    q, k, v, options = replace(GRADED, out_dtype=out_dtype).inputs("cpu")
    out, _ = right = _rounded(q, k, v, **options)
    oracle.check(*right, q, k, v, **options)
    *tensors, wrong_options = FAULTS[fault](k, v, options)
    wrong_out, wrong_lse = _rounded(q, *tensors, **wrong_options)
    with pytest.raises(AssertionError, match=r"^out\["):
        oracle.check(wrong_out, None, q, k, v, **options)
    if not fault.startswith(("v_descale", "two keys")):
        with pytest.raises(AssertionError, match=r"^lse\["):
            oracle.check(out, wrong_lse, q, k, v, **options)


def test_wider_queries_are_held_to_their_own_precision():
    q, k, v, options = replace(GRADED, dtype=torch.float16, kv_dtype=E4M3).inputs("cpu")
    oracle.check(*_rounded(q, k, v, **options), q, k, v, **options)
    with pytest.raises(AssertionError, match=r"^out\["):
        oracle.check(oracle.attention(q, k, v, dtype=E4M3, **options)[0].half(), None, q, k, v, **options)


def test_fp8_output_may_be_rounded_once_and_must_saturate():
    q, k, v, options = Mixed(8, 4, dtype=FP32, out_dtype=E4M3).inputs("cpu")
    out, _ = _rounded(q, k, 400 * v, **options)
    assert out.float().abs().max() == 448
    oracle.check(out, None, q, k, 400 * v, **options)
    towards_zero = through_bits(lambda codes: codes - (codes % 128 > 0).byte(), out)
    with pytest.raises(AssertionError, match=r"^out\["):
        oracle.check(towards_zero, None, q, k, 400 * v, **options)
    with pytest.raises(AssertionError, match=r"^out has dtype"):
        oracle.check(out.to(BF16), None, q, k, 400 * v, **options)
