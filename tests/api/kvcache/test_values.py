"""A bad length, offset or page id raises where it can be read, and elsewhere invalidates only its own request."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import attnkern
from attnkern.api import validation
from benchmarks.harness.oracles import cache_oracle
from tests.support.cases import each_variant
from tests.support.formats import SERVING, SPLITTING, TUNED
from tests.support.layouts import guarded_results
from tests.support.serving import Cached, for_explain, only_appending, serve, serve_and_check
from tests.support.training import each_of

# Both have 9 pages, and room for 48 keys a request. The new tokens of request 1 lie in its pages 1 and 2.
DENSE = Cached(2, (20, 33, 7), causal=True, append=True, capacity=48)
PACKED = Cached((1, 36, 2), (20, 45, 7), causal=True, append=True, capacity=48)
# Neither the cache, nor a guard, nor a result that was never written may supply the NaN of an invalid request.
FILLER, UNWRITTEN = 7.0, 1234.0

# The argument, an index, what is put there, and the requests that it breaks.
LENGTHS_AND_PAGES = {
    "negative_length": ("cache_seqlens", 1, -1, [1]),
    "no_room_for_the_last_new_token": ("cache_seqlens", 2, 47, [2]),
    "length_overflows_with_the_new_tokens": ("cache_seqlens", 1, 2**31 - 1, [1]),
    "page_of_minus_one": ("page_table", (1, 0), -1, [1]),
    "page_just_past_the_pool": ("page_table", (0, 0), 9, [0]),
    "far_page_of_some_new_tokens": ("page_table", (1, 2), 2**31 - 1, [1]),
}
# Each is right in its low 32 bits.
WIDE = {
    "wide_length": ("cache_seqlens", 1, 2**32 + 31, [1]),
    "wide_page": ("page_table", (1, 1), 2**32 + 1, [1]),
}
OFFSETS = {
    "negative_offset": ("cu_seqlens_q", 0, -1, [0]),
    "falling_offset": ("cu_seqlens_q", 2, 0, [1, 2]),
    "offset_past_the_end": ("cu_seqlens_q", 3, 2**31 - 1, [2]),
}
FAULTS = LENGTHS_AND_PAGES | WIDE | OFFSETS


def _corrupted(call, fault):
    name, index, value, _ = FAULTS[fault]
    if fault in WIDE:
        call |= {name: call[name].long() for name in ("cache_seqlens", "page_table")}
    call[name][index] = value
    return call | {"max_seqlen_q": None}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("fault", [*FAULTS, "short_max_seqlen"])
def test_bad_value_raises_on_a_cpu_or_when_asked_and_nothing_is_written(device, fault, monkeypatch):
    monkeypatch.setenv("ATTNKERN_CHECK", "1" if device == "cuda" else "0")
    call = PACKED.call(device)
    call, name = (
        (_corrupted(call, fault), FAULTS[fault][0]) if fault in FAULTS else (call | {"max_seqlen_q": 35}, "max")
    )
    *tensors, options = for_explain(call)
    with only_appending(call, writes=False), pytest.raises(ValueError, match=rf"^{name}.*; expected "):
        attnkern.kvcache_attention(**call)
    with pytest.raises(ValueError, match=rf"^{name}.*; expected "):
        attnkern.explain(*tensors, **options)


def _invalid_requests(variant, call):
    """Serves as on a GPU, with guards around the results too. A request without queries has nothing to show."""
    with mock.patch.object(validation, "check_values"), guarded_results(UNWRITTEN):
        out, _ = serve_and_check(variant, call)
    requests = cache_oracle.locate(
        *map(call.get, ("q", "k_cache", "cache_seqlens")), None, None, call.get("cu_seqlens_q")
    )
    return [index for index, request in enumerate(requests) if out[request.rows].isnan().all()]


def _check_fault(variant, case, fault):
    assert _invalid_requests(variant, _corrupted(case.call(filler=FILLER), fault)) == FAULTS[fault][3]


@pytest.mark.parametrize("fault", LENGTHS_AND_PAGES)
@each_variant([DENSE], SERVING)
def test_unchecked_bad_length_or_page_gives_nan_in_its_request_only(in_child, variant, case, fault):
    in_child(_check_fault, variant, case, fault)


@pytest.mark.parametrize("fault", WIDE)
@each_variant([DENSE], TUNED)
def test_unchecked_int64_value_is_not_cut_to_32_bits(in_child, variant, case, fault):
    in_child(_check_fault, variant, case, fault)


@pytest.mark.parametrize("fault", [*OFFSETS, "negative_length", "page_just_past_the_pool", "page_of_minus_one"])
@each_variant([PACKED], SERVING)
def test_unchecked_bad_value_among_packed_requests(in_child, variant, case, fault):
    in_child(_check_fault, variant, case, fault)


def _check_bad_middle_page(variant, case):
    call = case.call(filler=FILLER)
    call["page_table"][0, 13] = -1
    assert _invalid_requests(variant, call) == [0]


# The page lies in one split of several, and after the keys that the first tiles of queries see.
@each_of(
    ([Cached(1, (300, 20), num_splits=4)], SERVING),
    ([Cached(300, (300, 300), causal=True, interpreter=False), Cached((130, 1), (230, 20), causal=True)], SERVING),
)
def test_unchecked_bad_page_invalidates_every_row_of_its_request(in_child, variant, case):
    in_child(_check_bad_middle_page, variant, case)


def _check_overrun(variant, case):
    call = case.call(filler=FILLER)
    # The first would run into the next request, and the last into the guard.
    call["cache_seqlens"][::2] = 256
    assert _invalid_requests(variant, call) == [0, 2]


FULL = Cached(1, (256, 9, 256), append=True, capacity=256, page_size=None)


@each_of(([FULL], SERVING), ([replace(FULL, page_size=16)], SPLITTING))
def test_unchecked_append_to_a_full_cache_writes_nothing(in_child, variant, case):
    in_child(_check_overrun, variant, case)


def _check_no_room(variant, case):
    call = case.call(filler=FILLER)
    call["cache_seqlens"][1] = 1
    assert _invalid_requests(variant, call) == [1]


@each_variant([Cached(1, (0, 0), capacity=0, page_size=None)], TUNED)
def test_unchecked_length_in_a_cache_without_room(in_child, variant, case):
    in_child(_check_no_room, variant, case)


def _check_short_limit(variant, case):
    call = case.call(filler=FILLER)
    with mock.patch.object(validation, "check_values"), guarded_results(UNWRITTEN), only_appending(call):
        out, lse = serve(variant, call | {"max_seqlen_q": 2})
    assert not out[[0, -2, -1]].isnan().any()
    right = serve("torch", call)
    cache_oracle.check(*(torch.where(x.isnan(), other, x) for x, other in zip((out, lse), right, strict=True)), **call)


@each_variant([Cached((1, 140, 2), (20, 150, 7), causal=True, append=True)], SERVING)
def test_unchecked_short_max_seqlen_gives_the_right_answer_or_nan(in_child, variant, case):
    in_child(_check_short_limit, variant, case)
