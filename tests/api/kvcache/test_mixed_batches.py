"""Batches as an engine makes them, drawn from seeds, with keys enough to be split among many programs."""

import dataclasses
import math
import random

import pytest

from attnkern.api.validation import values
from attnkern.triton import backend
from attnkern.triton.runtime.launch import Card
from tests.support.cases import EVERY_OPTION, assert_identical
from tests.support.formats import E4M3
from tests.support.machine import ON_GPU
from tests.support.serving import Cached, check_cached, serve, serve_and_check

SEEDS = range(12 if ON_GPU else 3)
_MODEL = {"heads": 12, "kv_heads": 4} if ON_GPU else {"heads": 4, "kv_heads": 2}


@pytest.fixture(autouse=True)
def _many_sms(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(backend, "card_of", lambda device: Card((9, 0), 6))


def _batch(seed, chunks, **options):
    draw = random.Random(seed)
    requests = round(math.exp(draw.uniform(0, math.log(300 if ON_GPU else 4))))
    queries = [draw.choice([0, 1, 1, 1, 1, 2, 5]) for _ in range(requests)]
    queries += [draw.randint(33, 700 if ON_GPU else 40) for _ in range(chunks)]
    draw.shuffle(queries)
    longest = max(900, 60000 // requests) if ON_GPU else 600
    keys = [count + int(longest * draw.random() ** 3) for count in queries]
    outside = (0, draw.choice([0, 0, 3]))
    return Cached(tuple(queries), tuple(keys), **_MODEL | {"causal": True} | options, outside=outside, seed=seed)


@pytest.mark.parametrize("chunks", [0, 1])
@pytest.mark.parametrize("variant", ["hopper", "split_kv"])
def test_random_batches_match_float64(variant, chunks):
    for seed in SEEDS:
        call = _batch(seed, chunks, append=True).call()
        first = serve_and_check(variant, call)
        if ON_GPU:
            assert_identical(serve(variant, call), first)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({**EVERY_OPTION, "window": (300, 0)}, id="every option"),
        pytest.param({"deterministic": True, "num_splits": 5}, id="deterministic"),
        pytest.param({"dtype": E4M3}, id="fp8", marks=pytest.mark.gpu),
        pytest.param({"kv_dtype": E4M3, "dim": 128}, id="fp8 cache", marks=pytest.mark.gpu),
        pytest.param({"dim": 256, "page_size": None}, id="dim 256", marks=pytest.mark.gpu),
        pytest.param({"dim": 96, "page_size": 1}, id="dim 96", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("variant", ["hopper", "split_kv"])
def test_options_hold_across_splits(variant, options):
    for seed in SEEDS[: 4 if ON_GPU else 1]:
        check_cached(variant, _batch(100 + seed, 1, **options))


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("variant", ["hopper", "split_kv"])
def test_uneven_requests_with_equal_queries(variant, page_size):
    case = Cached(2, (2100, 0, 3, 130), **_MODEL, causal=True, page_size=page_size)
    check_cached(variant, case)
    if ON_GPU:
        check_cached(variant, dataclasses.replace(case, seq_q=100, seq_k=(30000, 100, 1200)))


@pytest.mark.parametrize("variant", ["hopper", "split_kv"])
def test_a_missing_page_gives_nan_in_its_own_request_whichever_split_finds_it(monkeypatch, variant):
    monkeypatch.setattr(values, "may_read", lambda tensor: False)
    call = Cached((1, 2, 1), (90, 700, 300), **_MODEL, causal=True).call()
    for entry in (0, 20, 43):
        broken = call | {"page_table": call["page_table"].clone()}
        broken["page_table"][1, entry] = -1
        out, _ = serve(variant, broken)
        assert out.isnan().all(-1).all(-1).tolist() == [False, True, True, False]
        assert out[[0, 3]].isfinite().all()


@pytest.mark.gpu
def test_a_missing_page_gives_nan_in_every_tile_of_a_prefill(monkeypatch):
    """Programs take several of its tiles in a row, and some come from a request whose pages all exist."""
    monkeypatch.setattr(values, "may_read", lambda tensor: False)
    call = Cached((3000, 3000, 1), (3000, 3000, 300), **_MODEL, causal=True).call()
    call["page_table"][1, 100] = -1
    out, _ = serve("hopper", call)
    assert out[3000:6000].isnan().all()
    assert out[:3000].isfinite().all()
    assert out[6000].isfinite().all()
