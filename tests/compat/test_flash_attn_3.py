"""Every argument of the FlashAttention-3 adapter, against the float64 oracles."""

import inspect
import math
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnkern
from attnkern.compat import flash_attn_3 as fa3
from benchmarks.harness.oracles import oracle
from tests.compat.flash_calls import FlashCached, chunk_mask, keywords, train_and_check
from tests.support import grading
from tests.support.cases import Case, assert_identical
from tests.support.formats import E4M3, TWO_GROUPS, Mixed, bits
from tests.support.machine import DEVICE, HALF, ON_GPU
from tests.support.training import PACKING, Packed, Result, Step, backward

EVERY = {"scale": 0.3, "window": (40, 9), "softcap": 4.0, "deterministic": True}
HINTS = {"num_splits": 3, "pack_gqa": True, "sm_margin": 8}
DESCALES = "q_descale=None, k_descale=None, v_descale=None"
MASKS = "window_size=(-1, -1), attention_chunk=0, softcap=0.0"
OPTIONS = (
    f"softmax_scale=None, causal=False, qv=None, {DESCALES}, {MASKS}, num_splits=1, pack_gqa=None, "
    "deterministic=False, sm_margin=0, return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}",
    "flash_attn_varlen_func": f"q, k, v, {', '.join(PACKING)}, seqused_q=None, seqused_k=None, {OPTIONS}",
    "flash_attn_qkvpacked_func": (
        f"qkv, softmax_scale=None, causal=False, {DESCALES}, {MASKS}, deterministic=False, num_heads_q=None, "
        "sm_margin=0, return_attn_probs=False"
    ),
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, cu_seqlens_k_new=None, "
        f"max_seqlen_q=None, rotary_seqlens=None, {DESCALES}, softmax_scale=None, causal=False, {MASKS}, "
        "rotary_interleaved=True, scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, "
        "return_softmax_lse=False"
    ),
    "get_scheduler_metadata": (
        "batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, cache_seqlens, "
        "qkv_dtype=torch.bfloat16, headdim_v=None, cu_seqlens_q=None, cu_seqlens_k_new=None, cache_leftpad=None, "
        "page_size=None, max_seqlen_k_new=0, causal=False, window_size=(-1, -1), attention_chunk=0, "
        "has_softcap=False, num_splits=0, pack_gqa=None, sm_margin=0"
    ),
    "flash_attn_combine": "out_partial, lse_partial, out=None, out_dtype=None",
}

dense = partial(fa3.flash_attn_func, return_attn_probs=True)
packed = partial(fa3.flash_attn_varlen_func, return_attn_probs=True)


@pytest.mark.parametrize("name", fa3.__all__)
def test_order_and_defaults_are_the_originals(name):
    parameters = inspect.signature(getattr(fa3, name)).parameters.values()
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == SIGNATURES[name]


def _function_and_mask(case, chunk):
    is_packed = isinstance(case, Packed)
    lengths = (case.seq_q, case.seq_k) if is_packed else ([case.seq_q], [case.seq_k])
    function = partial(packed if is_packed else dense, attention_chunk=chunk, **HINTS)
    return function, {"bias": chunk_mask(chunk, *lengths)} if chunk else {}


@pytest.mark.parametrize(
    ("case", "chunk"),
    [
        (Step(70, 30, batch=2, heads=4, kv_heads=2, causal=True), 0),
        (Step(50, 70, **EVERY), 0),
        (Step(50, 70, dim_v=256), 0),
        (Step(300, 300), 130),
        (Step(50, 90, batch=2, causal=True, window=(9, None)), 17),
        (Step(90, 50), 17),
        (Packed((30, 0, 50), (70, 5, 20), causal=True), 0),
        (Packed((30, 50), (70, 20), **EVERY), 17),
    ],
    ids=str,
)
def test_both_passes_match_float64(case, chunk):
    function, expected = _function_and_mask(case, chunk)
    train_and_check(function, case.call(), expected)


@pytest.mark.parametrize("kv_heads", [4, 1])
def test_qkvpacked_takes_either_layout(kv_heads):
    def attend(q, k, v, **options):
        qkv, heads = (torch.stack([q, k, v], 2), None) if kv_heads == 4 else (torch.cat([q, k, v], 2), 4)
        return fa3.flash_attn_qkvpacked_func(
            qkv, **options, attention_chunk=17, num_heads_q=heads, sm_margin=8, return_attn_probs=True
        )

    case = Step(50, 50, heads=4, kv_heads=kv_heads, causal=True, **EVERY)
    train_and_check(attend, case.call(), {"bias": chunk_mask(17, [50], [50])})


def _in_slots(call, spare_q, spare_k):
    """The keywords of the same call with NaN after each sequence, and where its tokens went."""
    given, places = keywords(call.options), {}
    for side, spare in (("q", spare_q), ("k", spare_k)):
        offsets = given[f"cu_seqlens_{side}"]
        gaps = torch.tensor([0, *(spare or [0] * (len(offsets) - 1))], device=DEVICE).cumsum(0)
        places[side] = torch.arange(int(offsets[-1]), device=DEVICE) + gaps[:-1].repeat_interleave(offsets.diff())
        given[f"cu_seqlens_{side}"] = (offsets + gaps).int()
        given[f"seqused_{side}"] = offsets.diff() if spare else None

    def spread(tensor, side):
        slots = torch.full((int(given[f"cu_seqlens_{side}"][-1]), *tensor.shape[1:]), math.nan, device=DEVICE)
        return slots.index_copy(0, places[side], tensor.float()).to(tensor.dtype)

    return given, places, spread


@pytest.mark.parametrize(
    ("spare_q", "spare_k", "chunk"), [((70, 3, 0), (0, 9, 140), 0), (None, (5, 9, 1), 17), ((1, 0, 2), None, 0)]
)
def test_unused_tokens_may_hold_anything_and_get_zeros(spare_q, spare_k, chunk):
    case = Packed((30, 4, 50), (70, 0, 20), causal=True)
    function, expected = _function_and_mask(case, chunk)
    call = case.call()
    given, places, spread = _in_slots(call, spare_q, spare_k)
    slotted = call._replace(
        **{name: spread(x, side) for name, x, side in zip(call._fields, call, "qkkq", strict=False)}
    )
    slotted = slotted.with_leaves()
    out, lse, *gradients = backward(Result(*function(*slotted[:3], **given)), slotted)[:5]
    tensors = list(zip((out, *gradients), "qqkk", strict=True))
    used = [tensor[places[side]] for tensor, side in tensors]
    grading.check(Result(used[0], lse[:, places["q"]], *used[1:]), call.with_options(**expected))
    assert all((tensor.index_fill(0, places[side], 0) == 0).all() for tensor, side in tensors)


@pytest.mark.parametrize(
    ("case", "has_qv", "chunk"),
    [
        (Step(20, 70, batch=2, dim_v=256, causal=True), True, 0),
        (Step(20, 70, dim_v=512), False, 17),
        (Packed((20, 0, 9), (70, 5, 3), dim_v=512, causal=True), True, 17),
        (Packed((20, 9), (70, 0), dim_v=512, scale=0.2), False, 0),
    ],
    ids=str,
)
def test_qv_and_wide_values_run_and_only_qv_refuses_a_backward_pass(case, has_qv, chunk):
    function, expected = _function_and_mask(case, chunk)
    call = case.call().with_leaves()
    given, tensors, rows, qv = keywords(call.options), call[:3], slice(None), call.d_out if has_qv else None
    if call.is_packed:
        given, places, spread = _in_slots(call, (3,) * len(case.seq_q), (90,) * len(case.seq_q))
        tensors, rows, qv = map(spread, tensors, "qkk"), places["q"], None if qv is None else spread(qv, "q")
    out, lse = function(*tensors, **given, qv=qv)
    if has_qv:
        call = call._replace(q=torch.cat([call.q, call.d_out], -1), k=torch.cat([call.k, call.v], -1))
    grading.check(Result(out[rows], lse[..., rows]), call.with_options(**expected))
    if has_qv:
        with pytest.raises(attnkern.Unsupported, match="qv has no backward"):
            (lse if chunk else out).sum().backward()
    else:
        gradients = torch.autograd.grad(out[rows], call[:3], call.d_out)
        grading.check(Result(out[rows], lse[..., rows], *gradients), call.with_options(**expected))


@pytest.mark.parametrize("descales", [False, True])
def test_fp8_may_require_grad_until_a_backward_pass(descales):
    q, k, v, options = Mixed(70, 70, batch=2, **TWO_GROUPS, dtype=E4M3, causal=True, descales=descales).inputs()
    given = keywords(options)
    out, lse = dense(q.detach().requires_grad_(), k, v, **given)
    oracle.check(out.detach(), lse, q, k, v, **options)
    with pytest.raises(attnkern.Unsupported, match="fp8 has no backward"):
        out.sum().backward()

    qkv = torch.cat([bits(x) for x in (q, k, v)], 2).view(E4M3)
    oracle.check(fa3.flash_attn_qkvpacked_func(qkv, **given, num_heads_q=4), None, q, k, v, **options)

    offsets, used = torch.tensor([0, 70, 140], device=DEVICE), torch.tensor([50, 50], device=DEVICE)
    out, _ = packed(*(x.flatten(0, 1) for x in (q, k, v)), offsets, offsets, 70, 50, None, used, **given)
    oracle.check(out.unflatten(0, (2, 70)), None, q, k[:, :50], v[:, :50], **options)


def test_call_without_keys_gives_zeros_and_the_originals_lse():
    q, k, v, _ = Case(3, 0).inputs()
    out, lse = dense(q, k, v)
    assert (out == 0).all() and (lse == math.inf).all()
    assert_identical(fa3.flash_attn_func(q, k, v), out)


def _serve(**given):
    metadata = fa3.get_scheduler_metadata(3, 1, 70, 2, 1, 64, given["cache_seqlens"], HALF, causal=True)
    assert metadata.dtype == torch.int32
    return fa3.flash_attn_with_kvcache(
        **given, scheduler_metadata=metadata, pack_gqa=True, sm_margin=8, return_softmax_lse=True
    )


DECODE = FlashCached(1, (70, 1, 33), append=True, page_size=4)
MIXED = FlashCached((1, 0, 40), (33, 20, 75), causal=True)


@pytest.mark.parametrize(
    "case",
    [
        replace(DECODE, append=False, seq_k=(70, 0, 33), num_splits=3, scale=0.3, softcap=4.0, window=(20, 0)),
        replace(DECODE, shuffled=True, leftpad=(37, 0, 5), pairs=16, rotary_seqlens=(9, 50, 0)),
        replace(DECODE, page_size=1, leftpad=(37, 0, 5), chunk=17, causal=True),
        replace(DECODE, page_size=None, shuffled=True, dim_v=256, qv=True),
        replace(DECODE, append=5, seq_k=(70, 5, 33), pairs=32, interleaved=False, causal=True),
        replace(DECODE, append=False, new=(3, 0, 20), pairs=16),
        replace(DECODE, **TWO_GROUPS, dtype=E4M3, page_size=128),
        replace(DECODE, dtype=E4M3, descales=False, page_size=None, pairs=16),
        replace(MIXED, append=True, pairs=16, leftpad=(17, 3, 5), chunk=17),
        replace(MIXED, new=(7, 0, 2), pairs=16, interleaved=False),
        replace(MIXED, seq_q=(1, 3, 40), new=2, causal=False, pairs=16, rotary_seqlens=(9, 50, 0)),
        replace(MIXED, append=True, dim_v=512, qv=True),
    ],
    ids=str,
)
def test_cache_matches_float64(case):
    case.serve_and_check(_serve, "page_table")


@st.composite
def _cached_cases(draw):
    requests = draw(st.integers(1, 3))
    each = partial(st.tuples, *[st.integers(0, 9)] * requests)
    pads, old, queries = draw(each()), draw(each()), draw(st.one_of(st.integers(1, 5), each().filter(any)))
    # The cases give a request without queries no pages.
    new = tuple(count * (isinstance(queries, int) or queries[at] > 0) for at, count in enumerate(draw(each())))
    return FlashCached(
        queries,
        tuple(map(sum, zip(pads, old, new, strict=True))),
        causal=draw(st.booleans()),
        page_size=draw(st.sampled_from([None, 4])),
        leftpad=pads,
        new=new,
        # On a GPU each size would compile.
        chunk=draw(st.sampled_from([0, 3] if ON_GPU else range(7))),
        capacity=28,
        pairs=draw(st.sampled_from([0, 8])),
        interleaved=draw(st.booleans()),
    )


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(_cached_cases())
def test_random_cached_calls_match_float64(case):
    case.serve_and_check(_serve, "page_table")


@pytest.mark.parametrize("where", ["new", "cast", "out"])
def test_combine_gives_attention_over_all_the_keys(where):
    q, k, v, _ = Case(5, 30, batch=2, heads=3).inputs()
    parts = [oracle.attention(q, k[:, keys], v[:, keys]) for keys in (slice(0, 9), slice(9, 9), slice(9, 30))]
    outs, lses = (torch.stack(side).float() for side in zip(*parts, strict=True))
    target = torch.empty_like(q) if where == "out" else None
    out, lse = fa3.flash_attn_combine(outs, lses.mT, target, HALF if where == "cast" else None)
    assert target is None or out is target
    oracle.check(out, lse.mT, q, k, v, out_dtype=torch.float32 if where == "new" else None)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("seqused_q", torch.tensor([3, 6]), ValueError),
        ("seqused_k", torch.tensor([-1, 2]), ValueError),
        ("seqused_k", torch.tensor([1]), ValueError),
        ("attention_chunk", -1, ValueError),
        ("attention_chunk", 2.5, TypeError),
        ("qv", torch.zeros(8, 2, 32, dtype=HALF), ValueError),
        ("q_descale", torch.ones(2, 2), ValueError),
        ("cu_seqlens_q", None, TypeError),
        ("cu_seqlens_k", torch.tensor([0, 9, 8]), ValueError),
        ("max_seqlen_k", "8", TypeError),
        ("dropout_p", 0.1, TypeError),
    ],
)
def test_bad_argument_is_named(name, value, error):
    call = Packed((3, 5)).call("cpu")
    with pytest.raises(error, match=rf"^{name} .*; expected |keyword argument '{name}'"):
        packed(*call[:3], **keywords(call.options) | {name: value})


@pytest.fixture
def unchecked():
    """As on a GPU, where no value is read."""
    with mock.patch("attnkern.semantics.offsets.has_values", return_value=False):
        yield


@pytest.mark.parametrize("used", [9, -1])
@pytest.mark.parametrize("name", ["seqused_q", "seqused_k"])
def test_unchecked_use_beyond_a_slot_gives_nan_there_only(unchecked, name, used):
    call = Packed((4, 5, 3), (6, 7, 8)).call()
    given = keywords(call.options)
    lengths = given[f"cu_seqlens_{name[-1]}"].diff()
    lengths[1] = used
    out, lse = packed(*call[:3], **given, **{name: lengths})
    assert out[4:9].isnan().all()
    grading.check(Result(out, lse), call, ignored=[1])


@pytest.mark.parametrize(("name", "index", "value"), [("cache_seqlens", 2, -1), ("cu_seqlens_k_new", 3, 4)])
def test_unchecked_fault_in_a_write_of_its_own_gives_nan_there_only(unchecked, name, index, value):
    given = keywords(FlashCached(1, (70, 9, 33), append=True).call(filler=0))
    given |= {"k": given["k"][:, 0], "v": given["v"][:, 0], "cu_seqlens_k_new": torch.arange(4, device=DEVICE).int()}
    given[name][index] = value
    out, _ = _serve(**given)
    assert out.isnan().flatten(1).all(1).tolist() == [False, False, True]


def test_packed_results_without_gradients_may_be_changed_in_place():
    call = MIXED.call()
    out, _ = _serve(**keywords(call))
    out += torch.zeros((), dtype=HALF, device=DEVICE, requires_grad=True)
    assert out.requires_grad
