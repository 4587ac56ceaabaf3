"""Mods on few queries: `split_kv` reads no block that a mask hides, and counts keys as the other variants do."""

import math

import pytest

from benchmarks.harness.oracles import cache_oracle
from tests.support.cases import Case, attend_and_check
from tests.support.mods import Bias, Modded, checkers, curved
from tests.support.serving import Cached, attend


def _start_middle_and_end(b, h, q_idx, kv_idx):
    return (kv_idx < 4) | (kv_idx // 128 == 15) | (q_idx - kv_idx < 50)


@pytest.mark.parametrize("splits", [1, 2])
def test_hidden_blocks_are_not_read(splits):
    """One part has more blocks than a run holds, and the last bit of a run is set."""
    call = Cached(1, (2300,), dim=128, page_size=None, num_splits=splits).call() | {"mask_mod": _start_middle_and_end}
    corrupted = call["v_cache"].clone()
    corrupted[:, 128:1920] = corrupted[:, 2048:2176] = math.nan
    cache_oracle.check(*attend("split_kv", call | {"v_cache": corrupted}), **call)


@pytest.mark.parametrize("recipe", [Bias(learns=False), checkers, curved], ids=lambda recipe: recipe.__name__)
def test_a_window_does_not_shift_kv_idx_outside_a_cache(recipe):
    case = Case(2, 300, window=(70, 0))
    q, k, v, options = case.inputs()
    attend_and_check("split_kv", q, k, v, **options, **Modded(case, recipe).mods().options)
