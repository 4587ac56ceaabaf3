"""Everything else is graded by the oracle, so it is checked by known values, by SDPA and by planted faults."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.harness.oracles import oracle
from tests.support.cases import EVERY_OPTION, Case

LN2, LN3 = math.log(2), math.log(3)
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def _column(*values):
    return torch.tensor(values, dtype=torch.float64).view(1, -1, 1, 1)


def _one(value):
    return torch.tensor([value], dtype=torch.float64)


# Head dim 1 and q = 1, so the keys are the scores. V is 1, 10, 100. Each row is the weights of the keys and the sink.
KNOWN = [
    ((0, LN2, LN3), {}, [(1, 2, 3, 0)]),
    ((0, LN2, LN3), {"scale": 2.0}, [(1, 4, 9, 0)]),
    ((0, LN2, LN3), {"scale": -1.0}, [(1, 1 / 2, 1 / 3, 0)]),
    ((0, LN2, LN3), {"causal": True}, [(1, 2, 0, 0), (1, 2, 3, 0)]),
    ((0, LN2, LN3), {"causal": True}, [(0, 0, 0, 0), (1, 0, 0, 0), (1, 2, 0, 0), (1, 2, 3, 0)]),
    ((0, LN2, LN3), {"window": (0, 1)}, [(1, 2, 0, 0), (0, 2, 3, 0), (0, 0, 3, 0)]),
    ((0, LN2, LN3), {"window": (1, 1), "causal": True}, [(1, 0, 0, 0), (1, 2, 0, 0), (0, 2, 3, 0)]),
    ((0, 0, 0), {"alibi_slopes": _one(LN2)}, [(1 / 2, 1, 1 / 2, 0), (1 / 4, 1 / 2, 1, 0)]),
    ((0, 1e3, -1e3), {"softcap": LN2, "scale": 5.0}, [(1, 2, 1 / 2, 0)]),
    ((0, 1e3, -1e3), {"softcap": LN2, "alibi_slopes": _one(LN2)}, [(1 / 4, 1, 1 / 2, 0)]),
    ((0, LN2, LN3), {"sinks": _one(LN2), "scale": 2.0}, [(1, 4, 9, 2)]),
    ((0, 0, 0), {"sinks": _one(LN3), "window": (0, 0)}, [(0, 0, 0, 3), (1, 0, 0, 3), (0, 1, 0, 3), (0, 0, 1, 3)]),
]


@pytest.mark.parametrize(("keys", "options", "weights"), KNOWN)
def test_values_in_closed_form(keys, options, weights):
    out, lse = oracle.attention(_column(*[1] * len(weights)), _column(*keys), _column(1, 10, 100), **options)
    assert out.flatten().tolist() == pytest.approx(
        [(a + 10 * b + 100 * c) / (a + b + c + s or 1) for a, b, c, s in weights]
    )
    assert lse.exp().flatten().tolist() == pytest.approx([sum(row) for row in weights])


@pytest.mark.parametrize("causal", [False, True])
def test_matches_sdpa(causal):
    q, k, v, _ = Case(37, 50, batch=2, heads=6, kv_heads=2, dim=24, dim_v=8, dtype=torch.float64).inputs("cpu")
    mask = causal_lower_right(37, 50) if causal else None
    expected = scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), attn_mask=mask, enable_gqa=True)
    torch.testing.assert_close(oracle.attention(q, k, v, causal=causal)[0], expected.transpose(1, 2))


def test_chosen_rows_and_a_cut_batch_change_nothing(monkeypatch):
    q, k, v, options = Case(100, 150, batch=3, heads=4, kv_heads=2, **EVERY_OPTION).inputs("cpu")
    out, lse = oracle.attention(q, k, v, **options)
    rows = torch.tensor([99, 0, 41])
    monkeypatch.setattr(oracle, "_BUDGET", 1)
    torch.testing.assert_close(oracle.attention(q, k, v, rows=rows, **options), (out[:, rows], lse[..., rows]))


def _rounded(q, k, v, **options):
    """The best that a kernel could return."""
    out, lse = oracle.attention(q, k, v, **options)
    return out.to(q.dtype), lse.float()


GRADED = Case(100, 300, heads=4, kv_heads=2, causal=True, window=(250, 0), softcap=5.0, alibi="heads", sinks=True)
WRONG_OPTIONS = {
    "sees one key too many": lambda options: {"causal": False, "window": (250, 1)},
    "scale is off by a tenth": lambda options: {"scale": 1.1 / 8},
    "no cap": lambda options: {"softcap": None},
    "slopes in the wrong order": lambda options: {"alibi_slopes": options["alibi_slopes"].flip(0)},
    "no sinks": lambda options: {"sinks": None},
}


@DTYPES
def test_accepts_a_rounded_result_and_returns_its_error(dtype):
    q, k, v, options = replace(GRADED, dtype=dtype).inputs("cpu")
    eps = torch.finfo(dtype).eps
    assert eps / 8 < oracle.check(*_rounded(q, k, v, **options), q, k, v, **options) < eps / 2


@DTYPES
@pytest.mark.parametrize("fault", WRONG_OPTIONS)
def test_rejects_the_answer_to_a_slightly_different_question(dtype, fault):
    q, k, v, options = replace(GRADED, dtype=dtype).inputs("cpu")
    out, _ = _rounded(q, k, v, **options)
    wrong_out, wrong_lse = _rounded(q, k, v, **{**options, **WRONG_OPTIONS[fault](options)})
    with pytest.raises(AssertionError, match=r"^out\["):
        oracle.check(wrong_out, None, q, k, v, **options)
    with pytest.raises(AssertionError, match=r"^lse\["):
        oracle.check(out, wrong_lse, q, k, v, **options)


@DTYPES
def test_rejects_one_lost_key_in_late_causal_rows(dtype):
    # These errors are smaller than the rounding of the first rows.
    q, k, v, _ = Case(512, 512, heads=1, dtype=dtype).inputs("cpu")
    out, _ = _rounded(q, k, v, causal=True)
    out[:, 500:] = _rounded(q[:, 500:], k[:, 1:], v[:, 1:], causal=True)[0]
    with pytest.raises(AssertionError, match=r"^out\[batch, row, head, dim\] at \[0, 5\d\d,"):
        oracle.check(out, None, q, k, v, causal=True)


def test_rejects_float32_that_was_computed_in_11_bits():
    q, k, v, _ = Case(dtype=torch.float32).inputs("cpu")
    with pytest.raises(AssertionError, match=r"^out\["):
        oracle.check(_rounded(q.half().float(), k, v)[0], None, q, k, v)


def test_overflow_in_plain_float16_excuses_nothing():
    q, k, v, _ = Case(dim=128, dtype=torch.float16).inputs("cpu")
    q.fill_(64), k.fill_(-64)
    assert oracle.attention(q, k, v, dtype=torch.float16)[0].isnan().all()
    out, lse = _rounded(q, k, v)
    oracle.check(out, lse, q, k, v)
    with pytest.raises(AssertionError, match=r"^out\["):
        oracle.check(out * 1.01, None, q, k, v)


def _with(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


# Causal, with 6 queries and 4 keys: rows 0 and 1 see nothing.
CORRUPTED = {
    "out has shape": lambda out, lse: (out[:, :1], lse),
    "out has dtype": lambda out, lse: (out.float(), lse),
    "out holds NaN": lambda out, lse: (_with(out, (0, 4, 0, 0), math.nan), lse),
    "out is not 0": lambda out, lse: (_with(out, (0, 0, 0, 0), 1e-7), lse),
    "lse has shape": lambda out, lse: (out, lse.transpose(1, 2)),
    "lse has dtype": lambda out, lse: (out, lse.half()),
    "lse holds NaN": lambda out, lse: (out, _with(lse, (0, 0, 4), math.nan)),
    r"or \+inf": lambda out, lse: (out, _with(lse, (0, 0, 0), math.inf)),
    "lse is not -inf": lambda out, lse: (out, _with(lse, (0, 0, 0), -3e38)),
    "in exactly the rows": lambda out, lse: (out, _with(lse, (0, 0, 5), -math.inf)),
    r"lse\[batch, head, row\] at \[0, 1,": lambda out, lse: (out, _with(lse, (0, 1, 5), lse[0, 1, 5] + 0.02)),
}


@pytest.mark.parametrize("rows", [None, torch.tensor([0, 5])], ids=["whole", "sample"])
@pytest.mark.parametrize("message", CORRUPTED)
def test_rejects_a_corrupted_result(message, rows):
    q, k, v, options = Case(6, 4, dtype=torch.float16, causal=True).inputs("cpu")
    result = _rounded(q, k, v, **options)
    oracle.check(*result, q, k, v, rows=rows, **options)
    with pytest.raises(AssertionError, match=message):
        oracle.check(*CORRUPTED[message](*result), q, k, v, rows=rows, **options)
