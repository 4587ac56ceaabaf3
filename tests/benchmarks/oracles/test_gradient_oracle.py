"""The gradient oracle must accept what any flash backward pass rounds, and reject what one gets wrong."""

import math
from dataclasses import replace

import pytest
import torch

from benchmarks.harness.oracles import gradient_oracle, oracle
from tests.support import flash_model
from tests.support.cases import EVERY_OPTION, Case

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


def _inputs(case, dropout_p=0.0):
    """q, k, v, d_out and d_lse; and the options."""
    q, k, v, options = case.inputs("cpu")
    generator = torch.Generator().manual_seed(case.seed + 1)
    d_out = torch.randn(*q.shape[:3], v.shape[3], generator=generator).to(q.dtype)
    d_lse = torch.randn(case.batch, case.heads, case.seq_q, generator=generator)
    if dropout_p:
        keep = torch.rand(*d_lse.shape, case.seq_k, generator=generator) >= dropout_p
        options |= {"keep": keep, "dropout_p": dropout_p}
    return (q, k, v, d_out, d_lse), options


def test_gradients_are_the_slopes_of_the_forward_oracle():
    case = Case(30, 50, batch=2, heads=4, kv_heads=2, dim=8, dim_v=5, dtype=torch.float64, **EVERY_OPTION)
    (q, k, v, d_out, d_lse), options = _inputs(case, dropout_p=0.3)
    point = {"q": q, "k": k, "v": v, "sinks": options.pop("sinks").double()}

    def loss(**changed):
        out, lse = oracle.attention(**point | changed, **options)
        return float((out * d_out).sum() + (lse * d_lse).sum())

    gradients = gradient_oracle.gradients(**point, d_out=d_out, d_lse=d_lse, **options)
    for (name, tensor), gradient in zip(point.items(), gradients, strict=True):
        step = 1e-6 * tensor.flip(0)
        rise = loss(**{name: tensor + step}) - loss(**{name: tensor - step})
        assert float((gradient * step).sum()) == pytest.approx(rise / 2, rel=1e-6)


def test_dropout_scales_the_kept_weights_and_leaves_the_lse():
    q, k, v = torch.zeros(1, 1, 1, 1), torch.zeros(1, 4, 1, 1), torch.tensor([1.0, 10, 100, 1000]).view(1, 4, 1, 1)
    keep = torch.tensor([True, False, True, False]).view(1, 1, 1, 4)
    out, lse = oracle.attention(q, k, v, keep=keep, dropout_p=0.2)
    assert (out.item(), lse.item()) == pytest.approx((101 / 4 / 0.8, math.log(4)))
    with pytest.raises(AssertionError, match="without keep"):
        oracle.attention(q, k, v, dropout_p=0.2)


def test_cutting_batch_and_rows_changes_nothing(monkeypatch):
    tensors, options = _inputs(Case(40, 90, batch=3, heads=4, kv_heads=2, **EVERY_OPTION), dropout_p=0.3)
    whole = gradient_oracle.gradients(*tensors, **options)
    monkeypatch.setattr(gradient_oracle, "_BUDGET", 4 * 90 * 7)
    torch.testing.assert_close(gradient_oracle.gradients(*tensors, **options), whole)
    gradient_oracle.check(flash_model.backward(*tensors, **options), *tensors, **options)


ACCEPTED = [
    Case(1, 1),
    Case(130, 1, heads=6, kv_heads=1),
    Case(130, 3, causal=True),
    Case(130, 3, causal=True, sinks=True),
    Case(1, 2000),
    Case(300, 300, causal=True, dim=1),
    Case(window=(0, 0)),
    Case(70, 400, window=(20, 0)),
    Case(scale=4.0),
    Case(scale=0.0),
    Case(scale=1e-3),
    Case(softcap=30.0, scale=4.0),
    Case(softcap=50.0, causal=True),
    Case(70, 150, batch=2, heads=4, kv_heads=2, **EVERY_OPTION),
]


@DTYPES
@pytest.mark.parametrize("case", ACCEPTED, ids=str)
def test_accepts_the_roundings_of_a_flash_backward_pass(case, dtype):
    for dropout_p, used in ((0.0, 4), (0.4, 5)):
        tensors, options = _inputs(replace(case, dtype=dtype), dropout_p)
        gradient_oracle.check(flash_model.backward(*tensors[:used], **options), *tensors[:used], **options)


EQUAL_ERRORS = {
    "q=4,k=-4": lambda q, k, v, d_out: (q.fill_(4), k.fill_(-4)),
    "equal rows": lambda q, k, v, d_out: (q.fill_(0.1), d_out.fill_(1)),
    "equal values": lambda q, k, v, d_out: (v.fill_(1.3), d_out.fill_(1)),
    "values far from 0": lambda q, k, v, d_out: v.add_(20),
    "v is k": lambda q, k, v, d_out: v.copy_(k),
    "heads cancel": lambda q, k, v, d_out: (q.zero_(), d_out.fill_(1), d_out[:, :, 1].fill_(-0.99)),
}


@DTYPES
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("values", EQUAL_ERRORS)
def test_accepts_errors_that_add_up_where_terms_cancel(values, sinks, dtype):
    (*tensors, _), options = _inputs(Case(192, 193, kv_heads=1, sinks=sinks, dtype=dtype))
    EQUAL_ERRORS[values](*tensors)
    gradient_oracle.check(flash_model.backward(*tensors, **options), *tensors, **options)


@DTYPES
def test_returns_the_relative_error(dtype):
    tensors, options = _inputs(Case(causal=True, dtype=dtype))
    rounded = [gradient.to(dtype) for gradient in gradient_oracle.gradients(*tensors, **options)[:3]]
    assert 1 / 8 < gradient_oracle.check(rounded, *tensors, **options) / torch.finfo(dtype).eps < 1 / 2


def _with(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


# The intermediate tensor, and what becomes of it. Late causal rows have the smallest gradients.
FAULTS = {
    "one tile is lost": ("weights", lambda p: _with(p, (0, 1, slice(960, None), slice(128, 256)), 0)),
    "one tile is lost in dq alone": ("dq_scores", lambda ds: _with(ds, (0, 1, slice(960, None), slice(128, 192)), 0)),
    "one key is missed": ("weights", lambda p: _with(p, (..., 500), 0)),
    "one query is missed": ("weights", lambda p: _with(p, (0, 0, 1000), 0)),
    "the diagonal is missed in late rows": (
        "weights",
        lambda p: p.tril(-1) + _with(p.triu(), (..., slice(900, None)), 0),
    ),
    "the scale is off by a tenth": ("d_scores", lambda ds: 1.1 * ds),
    "the cap has no derivative": ("slope", torch.ones_like),
    "delta is left out": ("delta", torch.zeros_like),
    "delta is that of the next row": ("delta", lambda delta: delta.roll(1, 2)),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_rejects_a_planted_fault(fault, dtype):
    (*tensors, _), options = _inputs(Case(1024, 1024, kv_heads=1, causal=True, softcap=5.0, dtype=dtype))
    target, corrupt = FAULTS[fault]
    grads = flash_model.backward(*tensors, fault=lambda name, t: corrupt(t) if name == target else t, **options)
    with pytest.raises(AssertionError, match=r"^d[qkv]\[.* out of bounds"):
        gradient_oracle.check(grads, *tensors, **options)


def test_rejects_float32_that_was_computed_in_11_bits():
    (q, *others), _ = _inputs(Case(dtype=torch.float32))
    with pytest.raises(AssertionError, match=r"^dq\["):
        gradient_oracle.check(flash_model.backward(q.half().float(), *others), q, *others)


@DTYPES
def test_rejects_a_lost_d_lse_and_another_dropout_mask(dtype):
    tensors, options = _inputs(Case(dtype=dtype), dropout_p=0.1)
    shifted = options | {"keep": options["keep"].roll(1, 3)}
    for grads in (flash_model.backward(*tensors[:4], **options), flash_model.backward(*tensors, **shifted)):
        with pytest.raises(AssertionError, match=r"^dq\["):
            gradient_oracle.check(grads, *tensors, **options)


# Causal, with 6 queries and 4 keys: rows 0 and 1 see nothing.
CORRUPTED = {
    "dq has shape": lambda dq, dk, dv, d_sinks: (dq[:, :1], dk, dv),
    "dk has dtype": lambda dq, dk, dv, d_sinks: (dq, dk.float(), dv),
    "dv holds NaN": lambda dq, dk, dv, d_sinks: (dq, dk, _with(dv, (0, 0, 0, 0), math.nan)),
    "dq.* is not 0": lambda dq, dk, dv, d_sinks: (_with(dq, (0, 0, 0, 0), 1e-7), dk, dv),
    "d_sinks is missing": lambda dq, dk, dv, d_sinks: (dq, dk, dv, None),
    r"d_sinks\[head\] at": lambda dq, dk, dv, d_sinks: (dq, dk, dv, 1.05 * d_sinks),
    "there are 2 gradients": lambda dq, dk, dv, d_sinks: (dq, dk),
}


@pytest.mark.parametrize("message", CORRUPTED)
def test_rejects_a_corrupted_result(message):
    tensors, options = _inputs(Case(6, 4, dtype=torch.float16, causal=True, sinks=True))
    grads = flash_model.backward(*tensors, **options)
    gradient_oracle.check(grads, *tensors, **options)
    with pytest.raises(AssertionError, match=message):
        gradient_oracle.check(CORRUPTED[message](*grads), *tensors, **options)
