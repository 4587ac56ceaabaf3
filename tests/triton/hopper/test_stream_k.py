"""`hopper` splits the keys of dense and packed calls with few queries. The backward pass follows as usual."""

from dataclasses import replace
from unittest import mock

import pytest

from attnkern.triton.hopper.forward import launch
from tests.support.cases import EVERY_OPTION, check_case
from tests.support.formats import E4M3, Mixed
from tests.support.grading import check_step
from tests.support.mods import Bias, Modded, check_modded, curved
from tests.support.training import Packed, Step

pytestmark = pytest.mark.gpu
DENSE = Step(70, 5000, batch=2, heads=6, kv_heads=2, causal=True)
PACKED = Packed((50, 3, 0, 120, 1), (4000, 3000, 9, 100, 0), heads=6, kv_heads=2, causal=True, outside=(1, 2))


@pytest.fixture(autouse=True)
def _must_use_stream_k():
    with mock.patch.object(launch, "_with_whole_tiles", side_effect=AssertionError("whole tiles")):
        yield


@pytest.mark.parametrize(
    "case",
    [
        DENSE,
        replace(DENSE, seq_q=1, causal=False, d_lse=True),
        replace(DENSE, **EVERY_OPTION | {"window": (3000, 20)}),
        replace(DENSE, dim=192, dim_v=128),
        PACKED,
        Packed((64, 64), (3000, 3000), heads=6, kv_heads=2),
        replace(PACKED, **EVERY_OPTION | {"window": (900, 20)}),
    ],
    ids=str,
)
def test_both_passes_match_float64(case):
    check_step("hopper", case)


@pytest.mark.parametrize("formats", [{"dtype": E4M3}, {"kv_dtype": E4M3}], ids=str)
def test_fp8(formats):
    check_case("hopper", Mixed(70, 5000, heads=6, kv_heads=2, dim=128, causal=True, **formats))


@pytest.mark.parametrize("case", [Modded(DENSE, curved), Modded(DENSE, Bias(learns=False))], ids=str)
def test_score_mods_see_each_rows_own_head_and_query(case):
    check_modded("hopper", case)
