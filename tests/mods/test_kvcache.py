"""Mods on a cache: `q_idx` is the query's position, `kv_idx` the logical one, and a bias has a row for each query."""

import pytest
import torch

from benchmarks.harness.oracles import cache_oracle
from tests.support.cases import EVERY_OPTION, assert_identical, each_variant
from tests.support.formats import E4M3, EVERY_SERVING, SERVING, SERVING_KERNELS, SPLITTING, TUNED, TWO_GROUPS
from tests.support.machine import ON_GPU
from tests.support.mods import EVERY_MOD, Bias, Modded, check_modded, checkers, curved, documents
from tests.support.serving import Cached, attend, overwrite, serve
from tests.support.training import each_of

DECODE = Modded(Cached(1, (1, 70, 150), append=True), documents, curved)


@each_of(
    ([DECODE], EVERY_SERVING if ON_GPU else SERVING),
    ([Modded(Cached(130, (130, 700), causal=True), documents, curved)] * ON_GPU, SERVING),
    ([Modded(Cached(4, (4, 290), page_size=None, causal=True), checkers, Bias("hqk"))], SERVING),
    ([Modded(Cached((1, 0, 20), (70, 5, 150), outside=(0, 3), append=True, **EVERY_OPTION), *EVERY_MOD)], SERVING),
    ([Modded(Cached(2, (40, 150), **TWO_GROUPS, kv_dtype=E4M3), documents, Bias("b11k", torch.bool))], TUNED),
    ([Modded(Cached(130, (130, 2700), causal=True, dim=128, dtype=E4M3), documents)] * ON_GPU, ["hopper"]),
    ([Modded(Cached(1, (8000,) * 8, heads=32, kv_heads=8), Bias("b11k", torch.bool))] * ON_GPU, SPLITTING),
    ([Modded(Cached(1, (9, 290), num_splits=splits), documents, curved) for splits in (1, 5)], SPLITTING),
    ([Modded(Cached(1, (4100, 0, 1513), heads=32, kv_heads=8), documents, curved)] * ON_GPU, SERVING),
)
def test_each_request_matches_float64(variant, case):
    check_modded(variant, case)


@each_variant([Cached(3, (3, 70), causal=True)], TUNED)
def test_causal_as_a_mask_mod_is_causal(variant, case):
    call = case.call()
    result = serve(variant, call | {"causal": False, "mask_mod": lambda b, h, q_idx, kv_idx: kv_idx <= q_idx})
    cache_oracle.check(*result, **call)


def _later(case):
    """Other lengths, pages and documents, in tensors of the same shapes."""
    return Modded(Cached(1, (150, 2, 99), append=True, capacity=case.slots, seed=1), *case.recipes)


@each_variant([DECODE], TUNED)
def test_new_lengths_in_the_same_tensors_are_followed(variant, case):
    (call, mods), (later, _) = case.call_and_mods(), _later(case).call_and_mods()
    serve(variant, call)
    overwrite(call, later)
    assert_identical(serve(variant, call), serve(variant, later | mods.options))
    cache_oracle.check(*serve(variant, call), **call)


@pytest.mark.gpu
@each_variant([DECODE], SERVING_KERNELS)
def test_cuda_graph_follows_lengths_and_captured_values(variant, case):
    (call, mods), (later, later_mods) = case.call_and_mods(), _later(case).call_and_mods()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        serve(variant, call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        result = attend(variant, call)
    overwrite(call, later)
    overwrite(mods.tensors, later_mods.tensors)
    graph.replay()
    cache_oracle.check(*result, **call)
