"""Every argument of the FlashAttention-2 adapter, against the float64 oracles."""

import inspect
import math
from dataclasses import replace

import pytest
import torch

import attnkern
from attnkern.compat import flash_attn as fa2
from benchmarks.harness.oracles import cache_oracle, oracle
from tests.compat.flash_calls import FlashCached, keywords, train_and_check, with_negative_infinity
from tests.support.cases import Case, assert_identical
from tests.support.machine import DEVICE, OTHER_HALF
from tests.support.serving import Cached, only_appending
from tests.support.training import Packed, Step

EVERY = {"scale": 0.3, "window": (40, 9), "softcap": 4.0, "alibi": "batch", "deterministic": True, "dropout_p": 0.25}
OPTIONS = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
PACKING = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}",
    "flash_attn_kvpacked_func": f"q, kv, {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv, {OPTIONS}",
    "flash_attn_varlen_func": f"q, k, v, {PACKING}, {OPTIONS}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {PACKING}, {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False"
    ),
}


@pytest.mark.parametrize("name", fa2.__all__)
def test_order_and_defaults_are_the_originals(name):
    parameters = inspect.signature(getattr(fa2, name)).parameters.values()
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == SIGNATURES[name]


def _three_results(function, stacked):
    def attend(q, k, v, **options):
        tensors = {0: (q, k, v), 2: (q, torch.stack([k, v], -3))}.get(stacked) or (torch.stack([q, k, v], -3),)
        if stacked == 3 and "cu_seqlens_q" in options:
            tensors += (options.pop("cu_seqlens_q"), options.pop("max_seqlen_q"))
            del options["cu_seqlens_k"], options["max_seqlen_k"]
        out, lse, weights = function(*tensors, **options, return_attn_probs=True)
        assert weights.numel() == 0
        return out, with_negative_infinity(lse)

    return attend


@pytest.mark.parametrize(
    ("function", "stacked", "case"),
    [
        (fa2.flash_attn_func, 0, Step(50, 70, batch=2)),
        (fa2.flash_attn_func, 0, Step(70, 30, heads=4, kv_heads=2, causal=True)),
        (fa2.flash_attn_func, 0, Step(70, 50, window=(None, 3))),
        (fa2.flash_attn_func, 0, Step(40, 40, dim=59, dtype=OTHER_HALF, window=(0, None), alibi="heads")),
        (fa2.flash_attn_func, 0, Step(50, 70, batch=2, **EVERY)),
        (fa2.flash_attn_kvpacked_func, 2, Step(50, 70, batch=2, causal=True, **EVERY)),
        (fa2.flash_attn_qkvpacked_func, 3, Step(70, 70, batch=2, causal=True, **EVERY)),
        (fa2.flash_attn_varlen_func, 0, Packed((30, 0, 50), (70, 5, 20), causal=True)),
        (fa2.flash_attn_varlen_func, 0, Packed((30, 50), (70, 20), **EVERY)),
        (fa2.flash_attn_varlen_kvpacked_func, 2, Packed((30, 50), (70, 20), causal=True, **EVERY)),
        (fa2.flash_attn_varlen_qkvpacked_func, 3, Packed((30, 50), causal=True, **EVERY)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_both_passes_match_float64(function, stacked, case):
    train_and_check(_three_results(function, stacked), case.call())


def test_output_alone_is_returned_and_numbers_may_be_tensors():
    call = Packed((30, 50), (70, 20), causal=True, scale=0.25, window=(9, 5)).call()
    given = keywords(call.options)
    expected, *_ = fa2.flash_attn_varlen_func(*call[:3], **given, return_attn_probs=True)
    tensors = {name: torch.as_tensor(value) for name, value in given.items()}
    assert_identical(fa2.flash_attn_varlen_func(*call[:3], **tensors), expected)
    sides = {"window_size": tuple(tensors["window_size"]), "causal": 1}
    assert_identical(fa2.flash_attn_varlen_func(*call[:3], **given | sides), expected)


def test_slopes_that_require_grad_get_the_gradient_that_attention_gives():
    q, k, v, options = Case(9, 9, alibi="heads").inputs()
    slopes = options["alibi_slopes"].requires_grad_()
    outs = (
        function(q, k, v, alibi_slopes=slopes, deterministic=True)
        for function in (fa2.flash_attn_func, attnkern.attention)
    )
    found, expected = (torch.autograd.grad(out.square().sum(), slopes)[0] for out in outs)
    assert_identical(found, expected)
    assert found.all()


def test_varlen_reads_pages_and_refuses_a_backward_pass():
    call = Cached((30, 1, 9), (70, 33, 4), causal=True, alibi="batch").call()
    cu_seqlens_k = torch.nn.functional.pad(call["cache_seqlens"].cumsum(0), (1, 0)).int()
    tensors = (call["q"].requires_grad_(), call["k_cache"], call["v_cache"], call["cu_seqlens_q"], cu_seqlens_k)
    options = {"causal": True, "alibi_slopes": call["alibi_slopes"], "block_table": call["page_table"]}
    out, lse, _ = fa2.flash_attn_varlen_func(*tensors, 30, 70, **options, return_attn_probs=True)
    cache_oracle.check(out.mul_(1).detach(), with_negative_infinity(lse), **call)
    with pytest.raises(attnkern.Unsupported, match="block_table has no backward"):
        out.sum().backward()
    with pytest.raises(ValueError, match=r"^dropout_p"):
        fa2.flash_attn_varlen_func(*tensors, 30, 70, 0.1, **options)


def _serve(**given):
    out, lse = fa2.flash_attn_with_kvcache(**given, return_softmax_lse=True)
    return out, with_negative_infinity(lse)


DECODE = FlashCached(1, (70, 1, 33), append=True, page_size=None)
PREFILL = FlashCached(40, (90, 45), append=True, causal=True)


@pytest.mark.parametrize(
    "case",
    [
        FlashCached(3, (70, 0, 2), causal=True, num_splits=3),
        DECODE,
        replace(DECODE, shuffled=True, leftpad=(37, 0, 5), pairs=16),
        replace(DECODE, seq_q=3, append=2, seq_k=(70, 2, 33), pairs=32, interleaved=False),
        replace(DECODE, seq_q=3, append=2, seq_k=(70, 2, 33), pairs=8, window=(None, 1)),
        replace(DECODE, scale=0.3, window=(20, 0), softcap=4.0, alibi="batch"),
        replace(PREFILL, pairs=16, interleaved=False),
        replace(PREFILL, page_size=None, shuffled=True, leftpad=(21, 5)),
    ],
    ids=str,
)
def test_cache_matches_float64(case):
    case.serve_and_check(_serve, "block_table")


@pytest.mark.parametrize("length", [None, 7])
def test_lengths_may_be_one_number_or_the_whole_cache_and_rows_may_be_spare(length):
    q, k, v, _ = Case(2, 20, batch=3).inputs()
    out = fa2.flash_attn_with_kvcache(q[:2].requires_grad_(), k, v, cache_seqlens=length)
    assert not out.requires_grad
    oracle.check(out, None, q[:2], k[:2, :length], v[:2, :length])


@pytest.mark.parametrize("append", [False, True])
def test_block_table_may_be_exactly_full_and_no_fuller(append):
    case = FlashCached(1, (5, 48), capacity=48, append=append)
    case.serve_and_check(_serve, "block_table")
    call = case.call()
    call["cache_seqlens"][1] += 1
    with only_appending(call, writes=False), pytest.raises(RuntimeError, match=r"^block_table has room for 48"):
        _serve(**keywords(call, page_table="block_table"))


COS = torch.ones(80, 8)


@pytest.mark.parametrize(
    ("name", "given", "error"),
    [
        ("window_size", {"window_size": 5}, TypeError),
        ("a side of window_size", {"window_size": (1.5, 0)}, TypeError),
        ("causal", {"causal": "yes"}, TypeError),
        ("softcap", {"softcap": math.nan}, ValueError),
        ("v", {"v": None}, ValueError),
        ("k", {"k": torch.zeros(2, 1, 1, 64)}, ValueError),
        ("cache_seqlens", {"cache_seqlens": None}, ValueError),
        ("cache_seqlens", {"cache_seqlens": [1, 2, 3]}, TypeError),
        ("cache_batch_idx", {"cache_batch_idx": torch.tensor([0, 1, 3])}, ValueError),
        ("cache_batch_idx", {"cache_batch_idx": torch.tensor([0, 1])}, ValueError),
        ("block_table", {"block_table": torch.zeros(2, 4).int()}, ValueError),
        ("rotary_sin", {"rotary_cos": COS}, TypeError),
        ("rotary_sin", {"rotary_cos": COS, "rotary_sin": COS[:, :4]}, ValueError),
        ("rotary_cos", {"rotary_cos": COS[:69], "rotary_sin": COS[:69]}, ValueError),
        ("rotary_cos", {"rotary_cos": COS.repeat(1, 5), "rotary_sin": COS.repeat(1, 5)}, ValueError),
        ("rotary_cos", {"rotary_cos": COS, "rotary_sin": COS, "k": None, "v": None}, ValueError),
    ],
)
def test_bad_argument_is_named_and_nothing_is_written(name, given, error):
    call = DECODE.call("cpu")
    with only_appending(call, writes=False), pytest.raises(error, match=rf"^{name} .*; expected "):
        _serve(**keywords(call) | given)


def test_stacked_tensor_of_another_shape_is_named():
    with pytest.raises(ValueError, match=r"^qkv has shape .*; expected \[batch, seq, 3, heads, dim\]"):
        fa2.flash_attn_qkvpacked_func(torch.zeros(1, 4, 2, 2, 8, device=DEVICE))
