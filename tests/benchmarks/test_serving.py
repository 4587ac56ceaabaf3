"""Measuring caches and other dtypes, on cases small enough for a CPU."""

import collections
import sys
import types
from dataclasses import replace

import pytest
import torch

from benchmarks.harness import cases, checks, kernels, measure, subject, timer
from benchmarks.harness.cases import CASES, Pass, shape
from benchmarks.harness.cases import cache as cache_cases
from benchmarks.harness.cases.cache import E4M3, E5M2, CacheCase
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.passes import make_call
from benchmarks.harness.peers import cache as cache_peers
from benchmarks.harness.suite import Skip
from tests.support.planted import plant_peer

DECODE = CacheCase(queries=(1, 1, 1), keys=(40, 40, 40), heads=4, kv_heads=2, dim=16, dim_v=16)
APPEND = replace(DECODE, queries=(4, 4, 4))
UNEVEN = replace(DECODE, keys=(17, 40, 5))
MIXED = replace(UNEVEN, queries=(1, 9, 5))
CONTIGUOUS = {
    "decode": DECODE,
    "append": APPEND,
    "unmasked": replace(APPEND, causal=False),
    "prefill": replace(DECODE, queries=DECODE.keys),
    "uneven": UNEVEN,
    "uneven-append": replace(UNEVEN, queries=APPEND.queries),
    "mixed": MIXED,
}
PAGED = {f"paged-{name}": replace(case, page_size=16) for name, case in CONTIGUOUS.items()}
OURS_ONLY = {
    "fp8-cache": replace(UNEVEN, cache_dtype=E4M3),
    "fp8-paged": replace(MIXED, dtype=E4M3, cache_dtype=E4M3, page_size=16),
    "writes": replace(APPEND, writes=True),
    "writes-mixed": replace(MIXED, writes=True, page_size=16),
}
LATENT = replace(DECODE, kv_heads=1, dim=24, latent=True)
EVERY = CONTIGUOUS | PAGED | OURS_ONLY | {"latent": LATENT, "window": replace(MIXED, left=3, page_size=16)}


def each(named):
    return pytest.mark.parametrize("case", named.values(), ids=named)


pytestmark = pytest.mark.usefixtures("afresh")


def visible(case, inputs):
    """The page and slot of the key of every pair that counts, one pair at a time."""
    table = inputs.options.get("page_table")
    for request, (queries, cached) in enumerate(
        zip(case.queries, inputs.options["cache_seqlens"].tolist(), strict=True)
    ):
        keys = cached + queries * ("k_new" in inputs.options)
        for query in range(queries):
            for key in range(keys):
                behind = query + keys - queries - key
                if (behind >= 0 or not case.causal) and (case.left is None or behind <= case.left):
                    column, slot = divmod(key, inputs.k.shape[1])
                    yield (request if table is None else int(table[request, column])), slot


@each(EVERY)
def test_flops_and_bytes_agree_with_brute_force(case):
    inputs = make_inputs(case, "cpu")
    pairs = list(visible(case, inputs))
    assert case.flops == 2 * case.heads * len(pairs) * (case.dim + case.dim_v)

    # By address, so that what K and V share counts once. A new key is written there, and a cached one read.
    addresses = {
        address
        for page, slot in set(pairs)
        for cache in (inputs.k, inputs.v)
        for row in cache[page, slot]
        for address in range(row.data_ptr(), row.data_ptr() + row.nbytes)
    }
    whole = [inputs.q, make_call("default", inputs, Pass.FORWARD)()]
    whole += [inputs.options[name] for name in ("k_new", "v_new") if name in inputs.options]
    assert case.bytes_moved == len(addresses) + sum(tensor.nbytes for tensor in whole)
    assert (
        case.bytes_held == inputs.k.nbytes + (0 if case.latent else inputs.v.nbytes) + whole[0].nbytes + whole[1].nbytes
    )


def test_pages_are_shuffled_and_each_has_one_owner():
    case = CASES["small-page16-mixed"]
    _, pool, _, options = make_inputs(case, "cpu")
    used = [page for row, count in zip(options["page_table"].tolist(), case.pages, strict=True) for page in row[:count]]
    assert used != sorted(used) == list(range(len(pool)))


def test_the_mixed_batch_has_248_decodes_of_the_eight_lengths_and_8_prefills():
    mixed, uneven = CASES["page16-mixed-32on8"], CASES["page16-uneven-32on8"]
    requests = collections.Counter(zip(mixed.queries, mixed.keys, strict=True))
    assert requests == {(256, 256): 8} | {(1, keys): 31 for keys in uneven.keys}


def test_no_two_cases_share_a_name():
    groups = cases._WITHOUT_A_CACHE, cache_cases.CACHE_CASES, cases.SERVING_CASES, cases.CHOSEN, cases.CHOSEN_DECODE
    assert len(CASES) == sum(map(len, (*groups, cases.INVARIANT_CACHED)))


@each(CONTIGUOUS | PAGED | OURS_ONLY)
def test_the_default_choice_is_checked_and_timed_beside_the_reference(case):
    assert 0 < measure.checked(case, "default", "cpu", Pass.FORWARD).error < 0.03
    assert len(measure.timing(case, "default", "cpu", Pass.FORWARD).ratios()) == 10


@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(E4M3, None), (E5M2, E5M2), (E4M3, "float32"), ("float16", "float32"), ("bfloat16",) * 2]
)
def test_another_dtype_is_checked_and_timed_beside_bf16(dtype, out_dtype):
    case = replace(shape(1, 2, 24, 16), dtype=dtype, out_dtype=out_dtype)
    assert case.baseline == shape(1, 2, 24, 16)
    assert 0 < measure.checked(case, "torch", "cpu", Pass.FORWARD).error < 0.1
    timing = measure.timing(case, "torch", "cpu", Pass.FORWARD)
    assert len(timing.ratios()) == len(timing.baseline_ratios()) == 10


@pytest.mark.parametrize("name", ["e4m3-out=e4m3", "e5m2-out=fp32-k50", "fp16-out=fp32"])
def test_another_dtype_is_checked_when_packed(monkeypatch, name):
    case = cases.case_named(f"b4-h4-kv2-s20-d16-causal-cv0.5-{name}")
    assert 0 < measure.checked(case, "torch", "cpu", Pass.FORWARD).error < 0.1

    def unmasked(inputs):
        return subject.attention("torch", inputs._replace(options=inputs.options | {"causal": False}))

    plant_peer(monkeypatch, "faulty", unmasked)
    with pytest.raises(AssertionError, match=r"out\[batch"):
        measure.checked(case, "faulty", "cpu", Pass.FORWARD)


def test_an_fp16_cache_is_timed_beside_the_reference_in_fp16():
    case = CASES["fp16-decode-32on8-b16-1088"]
    assert (case.baseline, case.for_reference) == (None, case)


def test_a_baseline_differs_in_one_thing():
    assert CASES["page16-decode-32on8-b16-4096"].baseline == CASES["decode-32on8-b16-4096"]
    assert CASES["fp8kv-decode-32on8-b16-4096"].baseline == CASES["decode-32on8-b16-4096"]
    assert CASES["fp8-headline-4096"].baseline == CASES["headline-4096"]
    assert CASES["page16-fp8-prefill-32on8"].baseline.cache_dtype == E4M3


def test_a_copy_of_the_same_bytes_is_timed_in_the_same_rounds(monkeypatch):
    case = replace(LATENT, beside_copy=True)

    def side_by_side(calls, *, clean_l2, **_):
        assert clean_l2 and 2 * calls["copy"]().nbytes == case.bytes_moved
        return {"measured": [5.0], "copy": [4.0]}

    monkeypatch.setattr(timer, "side_by_side", side_by_side)
    timing = measure.timing(case, "default", "cpu", Pass.FORWARD)
    assert timing.copy_ratios() == [1.25]
    with pytest.raises(Skip, match="the reference cannot run"):
        timing.ratios()


@pytest.mark.parametrize(
    ("case", "corrupt"),
    [
        (APPEND, lambda options: {"causal": False}),
        (PAGED["paged-decode"], lambda options: {"page_table": options["page_table"].roll(1, 0)}),
        (OURS_ONLY["fp8-cache"], lambda options: {"v_descale": None}),
        (OURS_ONLY["writes"], lambda options: {"k_new": -options["k_new"]}),
        # Only the request in the middle, which has the most keys.
        (UNEVEN, lambda options: {"cache_seqlens": options["cache_seqlens"].clamp(max=30)}),
    ],
    ids=["mask", "pages", "descale", "write", "length"],
)
def test_a_wrong_result_is_never_timed(monkeypatch, case, corrupt):
    def faulty(inputs):
        return subject.attention("torch", inputs._replace(options=inputs.options | corrupt(inputs.options)))

    plant_peer(monkeypatch, "faulty", faulty)
    monkeypatch.setattr(timer, "side_by_side", lambda *_, **__: pytest.fail("it was timed"))
    with pytest.raises(AssertionError, match=r"request \d"):
        measure.timing(case, "faulty", "cpu", Pass.FORWARD)


@each(CONTIGUOUS)
def test_sdpa_computes_the_same_function(case):
    assert checks.cached_error(case, "sdpa", make_inputs(case, "cpu")) < 0.01


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@each({name: EVERY[name] for name in ("decode", "uneven-append", "paged-uneven", "paged-append")})
def test_flex_computes_the_same_function(monkeypatch, case):
    compile_ = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_(function, **options | {"backend": "eager"})
    )
    monkeypatch.setattr(cache_peers, "forbid_eager_fallback", torch._dynamo.reset)
    assert checks.cached_error(case, "flex", make_inputs(case, "cpu")) < 0.01


def test_flex_lists_the_pages_of_each_request():
    """Unfused, FlexAttention reads only the mask's function. Its kernels read these lists."""
    case = PAGED["paged-uneven"]
    inputs = make_inputs(case, "cpu")
    listed = cache_peers.flex_block_mask(inputs).to_dense()[:, 0, 0]
    for row, pages, count in zip(listed, inputs.options["page_table"].tolist(), case.pages, strict=True):
        assert row.nonzero().flatten().tolist() == sorted(pages[:count])


@pytest.mark.parametrize("peer", ["cudnn", "fa2", "fa4", "flash_mla", "flex", "sdpa"])
@each(OURS_ONLY)
def test_a_peer_never_drops_an_option(peer, case):
    with pytest.raises(Skip, match=r"is not called with .*(descale|k_new)"):
        kernels.peer_function(peer, is_cached=True)(make_inputs(case, "cpu"))


@pytest.mark.parametrize("peer", ["cudnn", "fa2"])
def test_a_gpu_peer_never_falls_back(peer):
    with pytest.raises(Skip, match="does not take these tensors"):
        kernels.peer_function(peer, is_cached=True)(make_inputs(DECODE, "cpu"))


@pytest.mark.parametrize(("error", "outcome"), [(AssertionError, Skip), (torch.OutOfMemoryError,) * 2])
def test_a_peer_that_refuses_is_a_skip_and_a_full_card_is_not(monkeypatch, error, outcome):
    def refuse(*_, **__):
        raise error("not supported on SM90")

    monkeypatch.setitem(sys.modules, "flash_attn.cute", types.SimpleNamespace(flash_attn_varlen_func=refuse))
    with pytest.raises(outcome, match="not supported on SM90"):
        cache_peers.fa4(make_inputs(UNEVEN, "cpu"))


def test_the_gpu_reference_is_cudnn_where_it_needs_no_mask_tensor():
    chosen = {name: cache_peers.gpu_reference(make_inputs(case, "cpu")) for name, case in CONTIGUOUS.items()}
    assert [name for name, peer in chosen.items() if peer == "cudnn"] == ["decode", "unmasked", "prefill"]


def test_a_commit_from_before_serving_skips(monkeypatch):
    def attention(q, k, v, *, causal=False, variant=None):
        pytest.fail("it was called")

    package = types.SimpleNamespace(attention=attention, variants=lambda: ("torch",), Unsupported=Exception)
    monkeypatch.setitem(sys.modules, "attnkern", package)
    for case, variant, reason in [
        (DECODE, "default", r"no attnkern\.kvcache_attention"),
        (DECODE, "split_kv", "no variant 'split_kv'"),
        (CASES["small-fp8-256"], "torch", "no option 'q_descale'"),
        (CASES["small-bf16-to-fp32-256"], "torch", "no option 'out_dtype'"),
    ]:
        with pytest.raises(Skip, match=reason):
            measure.prepare(case, variant, "cpu", Pass.FORWARD)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CONTIGUOUS)
def test_the_gpu_reference_computes_the_same_function(name):
    case = replace(CONTIGUOUS[name], dim=128, dim_v=128)
    inputs = make_inputs(case, "cuda")
    assert checks.cached_error(case, cache_peers.gpu_reference(inputs), inputs) < 0.01
