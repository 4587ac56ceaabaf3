"""Each way in which the kernel for wide heads loads its keys and shares them out. `tests/api` has its options."""

import re

import pytest
import torch

from attnkern.offline import compile_attention
from benchmarks.harness.resources import most_usage
from tests.support.cases import EVERY_OPTION, Case, attend_and_check
from tests.support.formats import E4M3, E5M2
from tests.support.machine import OTHER_HALF
from tests.support.mods import Modded, check_modded, checkers, curved
from tests.support.serving import Cached, check_cached
from tests.support.settings import SHARED_MEMORY, SM90

MLA = {"kv_heads": 1, "dim": 576, "dim_v": 512, "pool": "latent"}
# Whole pages of 64 go by TMA. A last block, or one that a window has shifted, is gathered beside them.
BY_TMA = MLA | {"heads": 128, "page_size": 64, "causal": True}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Cached(1, (500, 1, 3000, 64, 65), **BY_TMA),
        Cached(3, (200, 9000, 3), **BY_TMA),
        Cached(1, (700,) * 128, **BY_TMA),  # shares of whole tiles
        Cached((1, 70, 2, 0), (300, 500, 2, 7), heads=20, outside=(1, 2), page_size=128, **EVERY_OPTION, **MLA),
        Cached((1, 130), (300, 500), heads=4, page_size=None, deterministic=True, causal=True, **MLA),
        Cached(2, (300, 1500, 2), heads=16, kv_dtype=E4M3, append=True, **MLA),
        Cached(2, (300, 70), heads=8, kv_dtype=E5M2, dtype=OTHER_HALF, **MLA | {"dim": 288, "dim_v": 256}),
        Cached(5, (300, 1500, 7), heads=8, kv_heads=2, dim=512, page_size=64),
        Cached(1, (300, 900), heads=64, page_size=1, **MLA | {"dim": 512}),
    ],
    ids=str,
)
def test_a_cache_matches_float64(case):
    check_cached("hopper", case)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [Case(200, 333, heads=4, dim=576), Case(1100, 1100, heads=32, dim=512)], ids=str)
def test_values_that_are_a_part_of_dense_keys(case):
    q, k, _, _ = case.inputs()
    attend_and_check("hopper", q, k, k[..., :512], causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("mod", [checkers, curved])
def test_mods_on_a_cache(mod):
    check_modded("hopper", Modded(Cached((1, 70), (300, 500), heads=4, **MLA), mod))


def _compiled(dim, is_latent):
    q, k, v, _ = Case(1100, 1100, heads=32, kv_heads=1, dim=dim, dim_v=512, dtype=torch.bfloat16).inputs("cpu")
    (kernel,) = compile_attention(q, k, k[..., :512] if is_latent else v, variant="hopper")
    mmas, waits = (len(re.findall(name, kernel.asm["sass"])) for name in ("HGMMA", "WARPGROUP.DEPBAR"))
    return most_usage([kernel]), mmas, waits


@pytest.mark.parametrize(("dim", "is_latent"), [(576, True), pytest.param(576, False, marks=pytest.mark.slow)])
def test_it_fits_and_its_mmas_are_not_serialised(without_interpreter, dim, is_latent):
    resources, mmas, waits = without_interpreter(_compiled, dim, is_latent)
    assert 0 < resources.shared_bytes <= SHARED_MEMORY[SM90]
    assert resources.spill_bytes == 0
    assert 0 < waits < mmas / 4
