"""Caches in fp8, and the rounding of what is written to them."""

import math
from dataclasses import replace

import pytest
import torch

from benchmarks.harness.oracles import cache_oracle
from tests.support.cases import EVERY_OPTION, each_variant
from tests.support.formats import (
    E4M3,
    E5M2,
    FP32,
    SERVING,
    SPLITTING,
    TUNED,
    TWO_GROUPS,
    assert_same_bits,
)
from tests.support.machine import HALF, ON_GPU
from tests.support.serving import Cached, only_appending, serve, serve_and_check
from tests.support.training import each_of

WIDER_Q = Cached(1, (300, 1, 17) if ON_GPU else (1, 17), **TWO_GROUPS, kv_dtype=E4M3, append=True, new_dtype=HALF)
ALL_FP8 = Cached(5, (300, 5) if ON_GPU else (20, 5), **TWO_GROUPS, dtype=E4M3, causal=True, append=True)
MIXED = replace(ALL_FP8, seq_q=(1, 0, 36), seq_k=(33, 9, 50), outside=(1, 1), new_dtype=HALF, interpreter=False)
RARE = [
    replace(WIDER_Q, kv_dtype=E5M2, new_dtype=FP32, page_size=None, out_dtype=FP32),
    replace(WIDER_Q, **EVERY_OPTION, seq_q=3, seq_k=(100, 3), interpreter=False, pool="stacked", new_dtype=None),
    replace(ALL_FP8, page_size=3, out_dtype=E4M3),
]
LATENT = Cached(1, (70,), heads=16, kv_heads=1, dim=576, dim_v=512, kv_dtype=E4M3, pool="latent", append=True)
_MANY = {"seq_q": 600, "seq_k": (600, 1301, 777), "heads": 32, "dim": 128, "causal": True}


def _check(variant, case):
    call = case.call()
    with only_appending(call):
        result = serve(variant, call)
    # Weights in e4m3 cost about 0.027, and so does an output.
    assert cache_oracle.check(*result, **call) < (0.05 if case.out_dtype == E4M3 else 0.04)


@each_of(([WIDER_Q, ALL_FP8], SERVING), ([MIXED, *RARE], TUNED), ([LATENT], SPLITTING))
def test_each_request_matches_float64(variant, case):
    _check(variant, case)


@pytest.mark.gpu
@each_of(
    ([replace(ALL_FP8, **_MANY), replace(WIDER_Q, **_MANY)], ["hopper"]),
    ([replace(WIDER_Q, seq_k=(4100, 530, 9000), heads=16, dim=128)], ["split_kv"]),
)
def test_large_batches_match_float64(variant, case):
    _check(variant, case)


@each_variant([replace(case, seq_k=(5, 13, 17), interpreter=False) for case in (WIDER_Q, ALL_FP8)], SERVING)
def test_garbage_in_unused_slots_changes_no_bit(variant, case):
    expected = serve(variant, case.call(filler=0))
    for garbage in (math.nan, math.inf):
        assert_same_bits(serve(variant, case.call(filler=garbage)), expected)


# What is written with a descale of 2, and what the cache then holds: ties go to even, also among the subnormals.
ROUNDED = {
    E4M3: {34: 16, 38: 20, 63: 32, -3: -1.5, 2**-9: 0, 3 * 2**-9: 2**-8, 2**-8: 2**-9, 940: 448, -6e4: -448},
    E5M2: {18: 8, 22: 12, 31: 16, -3: -1.5, 2**-16: 0, 3 * 2**-16: 2**-15, 2**-15: 2**-16, 1.3e5: 57344, -1e9: -57344},
}
ONE_TOKEN = replace(WIDER_Q, seq_k=(1, 1))


def _stored(call, name):
    """`[requests, kv_heads, dim]`: each request's first token."""
    cache = call[name].float()
    return cache[call["page_table"][:, 0], 0] if "page_table" in call else cache[:, 0]


@each_variant([ONE_TOKEN, replace(RARE[0], seq_k=(1, 1))], SPLITTING)
def test_new_tokens_are_rounded_to_nearest_even_and_saturate(variant, case):
    call = case.call()
    largest = torch.finfo(case.kv_dtype).max
    pairs = ROUNDED[case.kv_dtype] | {math.inf: largest, -math.inf: -largest, math.nan: math.nan}
    given, expected = torch.tensor(list(pairs.items()), device=call["q"].device).T
    for side in "kv":
        call[f"{side}_descale"].fill_(2)
        call[f"{side}_new"][..., : len(given)] = given
    serve(variant, call)
    for name in ("k_cache", "v_cache"):
        found = _stored(call, name)[..., : len(given)]
        torch.testing.assert_close(found, expected.expand_as(found), rtol=0, atol=0, equal_nan=True)


@each_variant([ONE_TOKEN], SPLITTING)
def test_descale_of_zero_writes_zero(variant, case):
    call = case.call()
    for side in "kv":
        call[f"{side}_descale"][1, 0] = 0
        call[f"{side}_new"][..., 0] = 0
    serve_and_check(variant, call)
    assert (_stored(call, "k_cache")[1, 0] == 0).all()
    assert (_stored(call, "v_cache")[1, 0] == 0).all()


@each_variant([replace(ONE_TOKEN, descales=False)], SPLITTING)
def test_without_descales_new_tokens_are_only_rounded(variant, case):
    call = case.call()
    serve_and_check(variant, call)
    assert torch.equal(_stored(call, "k_cache"), call["k_new"][:, 0].to(E4M3).float())
