"""Attention to a cache against the float64 oracle. In every case unused slots hold NaN, and unused table entries -1."""

import math
from dataclasses import replace

import pytest
import torch

import attnkern
from benchmarks.harness.oracles import cache_oracle, oracle
from tests.support.cases import EVERY_OPTION, assert_identical, each_variant
from tests.support.formats import EVERY_SERVING, FP32, SERVING, SERVING_KERNELS, SPLITTING, TUNED, TWO_GROUPS
from tests.support.layouts import LAYOUTS, every_second, guarded_results, stored_as
from tests.support.machine import ON_GPU, OTHER_HALF
from tests.support.serving import CACHES, Cached, check_cached, serve, serve_and_check
from tests.support.training import each_of

DECODE = Cached(1, (1, 70, 17), append=True)
PREFILL = Cached(70, (70, 150), causal=True, append=True)
# With two heads in a group, 32 queries are the most that count as a short request.
MIXED = Cached((1, 0, 40, 3, 0), (33, 20, 75, 3, 0), causal=True, append=True, outside=(2, 3))
WINDOWED = Cached(2, (150, 9), causal=True, window=(20, 0))
WITH_OPTIONS = Cached(3, (100, 5), **TWO_GROUPS, **EVERY_OPTION, append=True)

SHAPES = [
    DECODE,
    PREFILL,
    replace(DECODE, page_size=None),
    replace(PREFILL, page_size=None),
    # More queries than keys, and new keys that are not the queries' own.
    Cached(5, (2, 0, 40), causal=True),
    Cached(2, (5, 37), append=5),
    Cached(5, (2, 33), append=2, causal=True),
    Cached(1, (48, 16), capacity=48, append=True),
    Cached(3, (40,), heads=5, kv_heads=1, causal=True),
    replace(DECODE, pool="stacked"),
    replace(MIXED, pool="stacked", interpreter=False),
    Cached((3, 36), (2, 20), causal=True),
    Cached((0, 0), (5, 9), append=True, outside=(1, 2)),
]
OPTIONS = [
    WINDOWED,
    Cached(40, (150,), window=(0, 0), append=True),
    Cached(6, (90, 4), window=(5, 2), append=4),
    Cached(1, (90,), window=(3, 0), append=40),
    Cached(6, (70,), window=(None, 2), scale=0.5),
    WITH_OPTIONS,
    Cached((1, 35, 0, 2), (100, 120, 4, 0), kv_heads=1 + ON_GPU, **EVERY_OPTION, outside=(1, 1)),
]
PAGE_SIZES = [Cached(5, (5, 90), causal=True, append=True, page_size=size) for size in (1, 3, 64)]
PAGE_SIZES += [Cached(5, (258,), causal=True, append=True, page_size=256)]
DIMS_AND_DTYPES = [
    Cached(3, (40, 3), append=True, dim=31, dim_v=59),
    Cached(3, (40, 3), append=True, dtype=FP32),
]
RARE = [
    Cached(3, (40, 3), append=True, dim=256),
    Cached(3, (40,), append=True, dim=192, dim_v=128, dtype=OTHER_HALF, scale=-0.125, alibi="heads"),
    replace(MIXED, dim=80, page_size=None),
]
MLA = {"heads": 16, "kv_heads": 1, "dim": 576, "dim_v": 512, "pool": "latent", "append": True, "causal": True}
LATENT = [
    Cached(1, (70, 1), **MLA, page_size=64),
    Cached(1, (3000, 64, 1029), **MLA, page_size=64, interpreter=False),
    Cached(5, (300,), **MLA | {"heads": 128}, page_size=None, interpreter=False),
    # V is as wide as MLA's, and is not a part of K.
    Cached(1, (70,), **MLA | {"pool": None}, page_size=64, interpreter=False),
    Cached(2, (40,), dim=72, dim_v=64, pool="latent", append=True),
]

_SERVED = (1513, 4100, 530, 123, 4803, 434, 3015, 34)
_MODEL = {"heads": 28, "kv_heads": 4, "dim": 128, "causal": True, "append": True, "interpreter": False}
_PREFILLS = tuple(300 if index % 16 == 5 else 1 + index % 3 // 2 for index in range(64))
# More tiles than the GPU has programs, and more blocks in a tile than a pipeline has stages.
LARGE = [
    Cached(1, _SERVED, **_MODEL),
    Cached(700, (700, 1664, 911), **_MODEL),
    Cached(_PREFILLS, tuple(count + index * 37 % 400 for index, count in enumerate(_PREFILLS)), **_MODEL),
    *(replace(case, seq_q=600, seq_k=(600, 1301, 777), heads=32) for case in PAGE_SIZES),
    replace(PREFILL, seq_q=600, seq_k=(600, 1301, 777), heads=32, page_size=None),
    replace(WINDOWED, seq_q=600, seq_k=(600, 1301, 333), heads=32, window=(200, 0)),
]


@each_of(
    ([MIXED], EVERY_SERVING),
    (SHAPES + OPTIONS + PAGE_SIZES[:2] + DIMS_AND_DTYPES, SERVING),
    (PAGE_SIZES[2:] + RARE, TUNED),
    (LATENT, SPLITTING),
    ([Cached(3, (40,), append=True, dtype=torch.float64)], ["torch"]),
)
def test_each_request_matches_float64(variant, case):
    check_cached(variant, case)


@pytest.mark.gpu
@each_of((LARGE[:3], SERVING_KERNELS), (LARGE[3:], ["hopper"]))
def test_large_batches_match_float64_and_repeat_bit_for_bit(variant, case):
    call = case.call()
    first = serve_and_check(variant, call)
    # A missing barrier shows as a rare difference.
    for _ in range(10):
        assert_identical(serve(variant, call), first)


@pytest.mark.parametrize("case", [DECODE, PREFILL, MIXED], ids=str)
def test_default_variant_matches_float64_with_or_without_the_lse(case):
    call = case.call()
    out, _ = serve_and_check(None, call)
    assert_identical(attnkern.kvcache_attention(**call), out)


@each_variant([Cached(1, (0, 1, 4096 if ON_GPU else 600), num_splits=8)], SERVING)
def test_empty_splits_merge_to_nothing(variant, case):
    call = case.call()
    out, lse = serve_and_check(variant, call)
    assert (out[0] == 0).all()
    assert (lse[0] == -math.inf).all()
    first_row = call["v_cache"][call["page_table"][1, 0], 0]
    assert_identical(out[1, 0], first_row.repeat_interleave(case.heads // case.kv_heads, 0))


@pytest.mark.parametrize("num_splits", [1, 3, 2**40])
@each_variant([Cached(2, (300, 2), causal=True), replace(WITH_OPTIONS, seq_k=(100,))], SPLITTING)
def test_any_number_of_splits(variant, case, num_splits):
    # A sink must count once, however many parts there are.
    check_cached(variant, replace(case, num_splits=num_splits))


@pytest.mark.parametrize("key", [0, 299])
@each_variant([Cached(1, (300,), page_size=None, num_splits=4)], SPLITTING)
def test_one_split_far_above_the_rest_takes_all_the_weight(variant, case, key):
    call = case.call()
    call["q"].fill_(16)
    call["k_cache"][:, :300] = -16
    call["k_cache"][:, key] = 16
    serve_and_check(variant, call)


@each_variant(
    [Cached(1, (1, 13, 17)), Cached(1, (1, 13, 17), page_size=None), WINDOWED, replace(MIXED, interpreter=False)],
    SERVING,
)
def test_garbage_in_unused_slots_and_left_of_the_window_changes_no_bit(variant, case):
    expected = serve_and_check(variant, case.call(filler=0))
    for garbage in (math.nan, math.inf):
        assert_identical(serve(variant, case.call(filler=garbage)), expected)


@each_variant([WINDOWED], SERVING)
def test_unused_table_entries_may_hold_anything(in_child, variant, case):
    in_child(_check_with_wild_entries, variant, case)


def _check_with_wild_entries(variant, case):
    call = case.call()
    table = call["page_table"]
    table[0].masked_fill_(table[0] < 0, 2**31 - 1)
    table[1].masked_fill_(table[1] < 0, -(2**31))
    serve_and_check(variant, call)


@each_variant([Cached(2, (20, 33, 9), causal=True)], SERVING)
def test_garbage_in_one_request_stays_there(variant, case):
    call = case.call()
    clean_out, clean_lse = serve(variant, call)
    for name in CACHES:
        call[name][call["page_table"][1, 0]] = math.nan
    out, lse = serve(variant, call)
    assert out[1].isnan().all()
    assert_identical((out[::2], lse[::2]), (clean_out[::2], clean_lse[::2]))


@each_variant([Cached(1, (40, 35), append=True)], SERVING)
def test_requests_may_share_the_pages_of_a_prefix(variant, case):
    call = case.call()
    call["page_table"][1, :2] = call["page_table"][0, :2]
    serve_and_check(variant, call)


STRIDED = ("heads_before_rows", "every_second_batch_row_head", "offset_by_one_element", "strided_head_dim")


@pytest.mark.parametrize("layout", STRIDED)
@each_variant([Cached(2, (20, 35), **TWO_GROUPS, causal=True, append=True)], TUNED)
def test_any_layout_is_read_and_written_in_place(variant, case, layout):
    call = case.call()
    stores = LAYOUTS[layout]
    for names in (("q", *CACHES), ("q", "k_new", "v_new")):
        call |= {name: store(call[name]) for store, name in zip(stores, names, strict=True)}
    serve_and_check(variant, call)


INDEX_FORMS = {
    "int64": torch.Tensor.long,
    "strided": lambda tensor: every_second(0)(tensor) if tensor.ndim == 1 else stored_as(1, 0)(tensor),
}


@pytest.mark.parametrize("form", INDEX_FORMS)
@each_variant([MIXED], TUNED)
def test_other_forms_of_the_lengths_offsets_and_table(variant, case, form):
    call = case.call()
    call |= {name: INDEX_FORMS[form](call[name]) for name in ("cache_seqlens", "cu_seqlens_q", "page_table")}
    serve_and_check(variant, call | {"max_seqlen_q": None if form == "int64" else 2**40})


@each_variant([DECODE, MIXED, DIMS_AND_DTYPES[0]], SERVING_KERNELS)
def test_kernel_writes_all_of_its_results_and_nothing_around_them(variant, case):
    call = case.call()
    with guarded_results() as guarded:
        out, lse = serve(variant, call)
    cache_oracle.check(out, lse, **call)
    assert guarded
    assert out.is_contiguous()
    assert lse.is_contiguous()


EMPTY = [Cached(1, ()), Cached(0, (5, 20), append=3), Cached(3, (0, 0), **TWO_GROUPS, **EVERY_OPTION)]
EMPTY += [Cached(2, (0, 0), capacity=0, page_size=size) for size in (None, 16)]


@each_variant(EMPTY, TUNED)
def test_empty_calls(variant, case):
    out, _ = check_cached(variant, case)
    assert (out == 0).all()


@each_variant([Cached(24, (24, 24), causal=True, append=True)], SERVING)
def test_prefill_in_chunks_and_then_decoding_is_causal_attention(variant, case):
    call = case.call()
    q, k, v = (call[name] for name in ("q", "k_new", "v_new"))
    steps = []
    for rows in (slice(0, 15), slice(15, 23), slice(23, 24)):
        steps.append(serve(variant, call | {"q": q[:, rows], "k_new": k[:, rows], "v_new": v[:, rows]}))
        call["cache_seqlens"] += rows.stop - rows.start
    outs, lses = zip(*steps, strict=True)
    oracle.check(torch.cat(outs, 1), torch.cat(lses, 2), q, k, v, causal=True)


@each_variant([Cached(2, (20,), append=True)], SERVING)
def test_new_tokens_are_copied_bit_for_bit(variant, case):
    call = case.call()
    tiny = torch.finfo(case.dtype).tiny
    for name in ("k_new", "v_new"):
        call[name][..., :4] = torch.tensor([-0.0, tiny / 4, math.inf, math.nan])
    serve(variant, call)
    page = call["page_table"][0, 1]
    for cache, new in (("k_cache", "k_new"), ("v_cache", "v_new")):
        assert_identical(call[cache][page, 2:4].view(torch.int16), call[new][0].view(torch.int16))


@each_variant([Cached(1, (20,), append=True)], SERVING)
def test_autocast_casts_the_queries_and_new_tokens_and_never_the_cache(variant, case):
    call = case.call()
    wider = call | {name: call[name].float() for name in ("q", "k_new", "v_new")}
    with torch.autocast(call["q"].device.type, dtype=OTHER_HALF):
        result = serve(variant, wider)
    cache_oracle.check(*result, **call)
