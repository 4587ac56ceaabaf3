"""`cache_leftpad` against the float64 oracle. The padding holds NaN, and its table entries -1."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from attnkern.api import validation
from benchmarks.harness.oracles import cache_oracle
from tests.support.cases import each_variant
from tests.support.formats import SERVING, SPLITTING, TUNED
from tests.support.layouts import every_second
from tests.support.mods import Modded, check_modded, documents
from tests.support.serving import Cached, check_cached, only_appending, serve, serve_and_check
from tests.support.training import each_of

# The last two requests have only their new key left, and none.
DECODE = Cached(1, (70, 33, 9, 5), append=True, leftpad=(37, 0, 8, 2**31 - 1))
PREFILL = Cached(40, (110, 45), causal=True, page_size=None, leftpad=(21, 30))
MIXED = Cached((1, 0, 40), (33, 20, 75), causal=True, window=(20, 0), append=True, leftpad=(17, 3, 5))


@each_of(([DECODE, PREFILL, MIXED], SERVING), ([replace(DECODE, num_splits=3)], SPLITTING))
def test_each_request_matches_float64(variant, case):
    check_cached(variant, case)


@each_variant([Modded(PREFILL, documents)], TUNED)
def test_mods_count_the_padding_and_follow_a_change_to_it(variant, case):
    check_modded(variant, case)
    call, _ = case.call_and_mods()
    serve(variant, call)
    call["cache_leftpad"].data.add_(70)
    cache_oracle.check(*serve(variant, call), **call)


@each_variant([DECODE], SPLITTING)
def test_padding_may_be_int64_and_strided(variant, case):
    call = case.call()
    pads = call["cache_leftpad"].long()
    pads[3] = 2**32
    serve_and_check(variant, call | {"cache_leftpad": every_second(0)(pads)})


@each_variant([replace(DECODE, leftpad=(37, -1, 8, 0))], SPLITTING)
def test_unchecked_negative_padding_gives_nan_in_its_request_only(variant, case):
    with mock.patch.object(validation, "check_values"):
        out, _ = serve_and_check(variant, case.call(filler=7.0))
    assert out.isnan().flatten(1).all(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("pads", "error"),
    [(torch.tensor([0, -1, 0, 0]), ValueError), (torch.zeros(3).int(), ValueError), (torch.zeros(4), TypeError)],
)
def test_bad_padding_is_named_and_nothing_is_written(pads, error):
    call = DECODE.call("cpu")
    with only_appending(call, writes=False), pytest.raises(error, match=r"^cache_leftpad .*; expected "):
        serve(None, call | {"cache_leftpad": pads})
