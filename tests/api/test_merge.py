"""Attending to parts of the keys and merging is the same as attending to them all."""

import itertools
import math

import pytest
import torch

import attnkern
from attnkern import merge_attention
from benchmarks.harness.oracles import gradient_oracle, oracle
from tests.support.cases import Case, assert_identical
from tests.support.machine import DEVICE


def _randn_like(tensor):
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(1)).to(tensor)


def _partial_results(dtype=torch.float32):
    """Three parts, stacked."""
    generator = torch.Generator().manual_seed(0)
    outs, lses = torch.randn(3, 2, 5, 4, 8, generator=generator), torch.randn(3, 2, 4, 5, generator=generator)
    return outs.to(DEVICE, dtype), lses.to(DEVICE)


def _both_passes(outs, lses, merge=merge_attention):
    leaves = [x.detach().requires_grad_() for x in (outs, lses)]
    results = merge(*leaves)
    return *results, *torch.autograd.grad(results, leaves, [_randn_like(x) for x in results])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_merged_parts_equal_one_call(dtype, sinks, packed):
    q, k, v, options = Case(37, 90, heads=4, kv_heads=2, dim=32, dtype=dtype, softcap=4.0, sinks=sinks).inputs()
    leaves = [x.requires_grad_() for x in (q, k, v, options.get("sinks")) if x is not None]
    parts = []
    for first, end in itertools.pairwise([0, 20, 20, 21, 90]):
        its_options = options if first == 0 else options | {"sinks": None}
        out, lse = attnkern.attention(
            q, k[:, first:end], v[:, first:end], return_lse=True, variant="torch", **its_options
        )
        parts.append((out[0], lse[0]) if packed else (out, lse))
    out, lse = (x[None] if packed else x for x in merge_attention(*zip(*parts, strict=True)))
    oracle.check(out.detach(), lse.detach(), q, k, v, **options)
    d_results = _randn_like(out), _randn_like(lse)
    gradient_oracle.check(torch.autograd.grad((out, lse), leaves, d_results), q, k, v, *d_results, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_float32_parts_of_narrow_inputs_merge_as_accurately_as_float32(dtype):
    q, k, v = (x.to(dtype) for x in Case(9, 30, batch=2).inputs()[:3])
    options = {"out_dtype": torch.float32, "return_lse": True, "variant": "torch"}
    parts = [attnkern.attention(q, k[:, keys], v[:, keys], **options) for keys in (slice(0, 11), slice(11, 30))]
    oracle.check(*merge_attention(*zip(*parts, strict=True)), q.float(), k.float(), v.float())


def test_float64_is_exact():
    q, k, v, _ = Case(9, 30, batch=2, dtype=torch.float64).inputs()
    parts = [oracle.attention(q, k[:, keys], v[:, keys]) for keys in (slice(0, 11), slice(11, 30))]
    merged = merge_attention(*zip(*parts, strict=True))
    torch.testing.assert_close(merged, oracle.attention(q, k, v), rtol=1e-13, atol=1e-13)


def test_gradcheck():
    outs, lses = _partial_results()
    assert torch.autograd.gradcheck(merge_attention, [x[:, 0].double().requires_grad_() for x in (outs, lses)])


def test_stacked_parts_equal_listed_ones():
    outs, lses = _partial_results()
    assert_identical(merge_attention(outs, lses), merge_attention(list(outs), tuple(lses)))


def test_one_part_comes_back_unchanged():
    outs, lses = _partial_results(torch.bfloat16)
    assert_identical(merge_attention(outs[:1], lses[:1]), (outs[0], lses[0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_parts_are_rounded_once(dtype):
    outs, lses = (x.to(dtype) for x in _partial_results())
    expected = tuple(x.to(dtype) for x in merge_attention(outs.float(), lses.float()))
    assert_identical(merge_attention(outs, lses), expected)


def test_an_empty_part_adds_nothing_and_gets_no_gradient():
    outs, lses = _partial_results()
    outs[2], lses[2] = math.nan, -math.inf
    out, lse, d_outs, d_lses = _both_passes(outs, lses)
    assert_identical((out, lse, d_outs[:2], d_lses[:2]), _both_passes(outs[:2], lses[:2]))
    assert not d_outs[2].any() and not d_lses[2].any()


def test_a_row_that_is_empty_in_every_part_stays_empty():
    outs, lses = _partial_results()
    out, lse, d_outs, d_lses = _both_passes(outs.fill_(math.nan), lses.fill_(-math.inf))
    assert (lse == -math.inf).all() and not any(x.any() for x in (out, d_outs, d_lses))


@pytest.mark.parametrize("huge", [1e4, 3e38, math.inf])
def test_a_huge_lse_takes_all_the_weight(huge):
    outs, lses = _partial_results()
    lses[0], lses[1] = -3e38, huge
    out, lse, d_outs, d_lses = _both_passes(outs, lses)
    assert_identical((out, lse, d_outs[1]), (outs[1], lses[1], _randn_like(out)))
    torch.testing.assert_close(d_lses[1], _randn_like(lse))
    assert not d_outs[::2].any() and not d_lses[::2].any()


def test_the_nan_of_an_invalid_sequence_is_not_hidden():
    outs, lses = _partial_results()
    lses[1, 0] = math.nan
    assert all(x[0].isnan().all() and x[1].isfinite().all() for x in merge_attention(outs, lses))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(dtype):
    outs, lses = _partial_results(dtype)
    under_autocast = torch.autocast(DEVICE, torch.bfloat16)(merge_attention)
    assert_identical(_both_passes(outs, lses, under_autocast), _both_passes(outs, lses))


@pytest.mark.parametrize("form", [list, lambda stacked: stacked], ids=["listed", "stacked"])
def test_it_compiles_to_one_graph(form):
    outs, lses = _partial_results()
    outs[1], lses[1], lses[:, 0] = math.nan, -math.inf, -math.inf
    compiled = torch.compile(merge_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    actual = _both_passes(outs, lses, lambda outs, lses: compiled(form(outs), form(lses)))
    torch.testing.assert_close(actual, _both_passes(outs, lses))


OUT, LSE = torch.zeros(2, 5, 4, 8), torch.zeros(2, 4, 5)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        (None, [LSE], TypeError, "outs is a NoneType"),
        ([OUT], [1.0], TypeError, r"lses\[0\] is a float"),
        ([OUT.to_sparse()], [LSE], TypeError, "expected a dense one"),
        ([OUT.int()], [LSE], TypeError, r"outs\[0\] has dtype torch.int32"),
        ([OUT.to(torch.float8_e4m3fn)], [LSE], TypeError, r"outs\[0\] has dtype .*e4m3fn; .*out_dtype=torch.float32"),
        (OUT[None].to(torch.float8_e5m2), [LSE], TypeError, "outs has dtype .*e5m2; .*out_dtype=torch.float32"),
        ([OUT, OUT.half()], [LSE, LSE], TypeError, r"outs\[1\] has dtype torch.float16"),
        ([], [], ValueError, "outs has no parts"),
        (torch.zeros(()), [LSE], ValueError, "first axis"),
        ([OUT, OUT], [LSE], ValueError, "lses has 1 parts; expected 2"),
        ([OUT, OUT[:1]], [LSE, LSE], ValueError, r"outs\[1\] has shape \(1, 5, 4, 8\)"),
        ([OUT[0, 0]], [LSE[0, 0]], ValueError, r"outs\[0\] has shape \(4, 8\)"),
        ([OUT], [LSE.mT], ValueError, r"\[batch, heads, seq\] = \(2, 4, 5\)"),
        ([OUT[0]], [LSE], ValueError, r"\[heads, tokens\] = \(4, 5\)"),
        ([OUT, OUT.to("meta")], [LSE, LSE], ValueError, r"outs\[1\] is on device meta"),
        ([OUT], [LSE.to("meta")], ValueError, r"lses\[0\] is on device meta"),
    ],
)
def test_malformed_arguments_are_named(outs, lses, error, message):
    with pytest.raises(error, match=message):
        merge_attention(outs, lses)
