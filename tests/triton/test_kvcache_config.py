"""Each row of the launch tables for caches and fp8 fits its card, and gives the right result over several blocks."""

import dataclasses
import itertools

import pytest
import torch

from attnkern.offline import compile_attention
from attnkern.triton.config import tables
from attnkern.triton.split_kv import config as split_tuning
from benchmarks.harness.resources import most_usage
from tests.support.cases import EVERY_OPTION
from tests.support.formats import BF16, E4M3, FP32
from tests.support.mods import Bias, Modded, documents, learned
from tests.support.serving import Cached, check_cached, for_explain
from tests.support.settings import SHARED_MEMORY, SM86, SM90, SM100

PREFILL = Cached(150, (150, 421), causal=True, dtype=BF16)
# The tallest tile of rows, in two parts.
SHORT = Cached(16, (16, 421), heads=4, kv_heads=1, causal=True, dtype=BF16, num_splits=2)
TABLES = [
    ("hopper", SM90, tables.HOPPER_CACHED, PREFILL, {}),
    ("hopper", SM90, tables.HOPPER_FEW_ROWS, SHORT, {}),
    ("hopper", SM90, tables.HOPPER_FP8, PREFILL, {"dtype": E4M3}),
    ("hopper", SM90, tables.HOPPER_WIDENING, PREFILL, {"kv_dtype": E4M3}),
    ("triton", SM90, tables.FP8_SM90, PREFILL, {"dtype": E4M3}),
    ("split_kv", SM90, split_tuning.LARGE, SHORT, {}),
    ("split_kv", SM90, split_tuning.LARGE_LATENT, SHORT, {"pool": "latent"}),
    ("split_kv", SM90, split_tuning.LARGE_FP8, SHORT, {"kv_dtype": E4M3}),
    ("split_kv", SM86, split_tuning.SMALL, SHORT, {}),
    ("split_kv", SM86, split_tuning.FLOAT32, SHORT, {"dtype": FP32}),
]
SM89 = (8, 9)
FORMATS = [{}, {"dtype": E4M3}, {"kv_dtype": E4M3}]
# Tables that are shared with other problems, and other cards.
FURTHER_TABLES = [
    (variant, capability, table, case, formats)
    for formats, (variant, capability, table, case) in itertools.product(
        FORMATS,
        [
            *((variant, SM90, tables.PORTABLE_SM90, PREFILL) for variant in ("triton", "triton_persistent_tma")),
            *(("triton", capability, tables.PORTABLE_OTHER, PREFILL) for capability in (SM89, SM100)),
            *(("split_kv", capability, split_tuning.SMALL, SHORT) for capability in (SM89, SM100)),
        ],
    )
]


def _builds(tables, **options):
    return [
        (variant, capability, dataclasses.replace(case, dim=dim, dim_v=dim_v, **formats, **options))
        for variant, capability, table, case, formats in tables
        for dim, dim_v in table
    ]


@torch.no_grad()
def _shared_bytes(variant, capability, case):
    q, k, v, options = for_explain(case.call_and_mods("cpu")[0] if isinstance(case, Modded) else case.call("cpu"))
    kernels = compile_attention(q, k, v, variant=variant, capability=capability, **options)
    return most_usage(kernels).shared_bytes


def _assert_fits(without_interpreter, variant, capability, case):
    limit = SHARED_MEMORY[SM86 if capability == SM89 else capability]
    assert 0 < without_interpreter(_shared_bytes, variant, capability, case) <= limit


BUILD = ("variant", "capability", "case")


WIDEST = [_builds([table])[-1] for table in TABLES]


@pytest.mark.parametrize(
    BUILD,
    [pytest.param(*build, marks=() if build in WIDEST else pytest.mark.slow) for build in _builds(TABLES)],
    ids=str,
)
def test_each_serving_row_fits_its_card(without_interpreter, variant, capability, case):
    _assert_fits(without_interpreter, variant, capability, case)


@pytest.mark.parametrize("formats", [{"dim": 64}, {"dim": 128, "kv_dtype": E4M3}], ids=str)
def test_the_longest_blocks_leave_room_for_what_mods_load(without_interpreter, formats):
    case = Modded(dataclasses.replace(SHORT, **formats), documents, learned, Bias("b1qk"))
    _assert_fits(without_interpreter, "split_kv", SM90, case)


def test_a_small_card_has_room_for_what_mods_load(without_interpreter):
    case = Modded(dataclasses.replace(SHORT, dim=128), documents, learned, Bias("b1qk"))
    _assert_fits(without_interpreter, "split_kv", SM89, case)


@pytest.mark.parametrize("dim_v", [128, 512])
def test_a_small_card_has_room_for_float32_values_wider_than_the_keys(without_interpreter, dim_v):
    _assert_fits(without_interpreter, "triton", SM89, dataclasses.replace(PREFILL, dim=64, dim_v=dim_v, dtype=FP32))


@pytest.mark.cross_product
@pytest.mark.parametrize(
    BUILD,
    [
        *_builds(TABLES + FURTHER_TABLES, out_dtype=FP32, **EVERY_OPTION),
        *_builds(TABLES + FURTHER_TABLES, page_size=None),
    ],
    ids=str,
)
def test_every_serving_combination_fits_its_card(without_interpreter, variant, capability, case):
    _assert_fits(without_interpreter, variant, capability, case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "case"), [(variant, case) for variant, card, case in _builds(TABLES) if card == SM90], ids=str
)
def test_each_serving_row_is_right(variant, case):
    check_cached(variant, case)
