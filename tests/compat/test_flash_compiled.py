"""The FlashAttention adapters under torch.compile and in CUDA graphs give what an eager call gives."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import attnkern
from attnkern.compat import flash_attn as fa2
from attnkern.compat import flash_attn_3 as fa3
from benchmarks.harness.oracles import oracle
from tests.compat.flash_calls import FlashCached, chunk_mask, keywords, train_and_check, with_negative_infinity
from tests.support.cases import Case, assert_identical
from tests.support.formats import E4M3, Mixed
from tests.support.machine import ON_GPU
from tests.support.training import Packed, Step

MODES = [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)]


def _compiled(function, mode):
    torch.compiler.reset()
    return torch.compile(
        function, fullgraph=True, dynamic=True, **{"mode": mode} if ON_GPU else {"backend": "aot_eager"}
    )


def _laps(mode, cases):
    """A CUDA graph is warmed up, recorded and then replayed."""
    for case in cases:
        for seed in range(3 if mode else 1):
            torch.compiler.cudagraph_mark_step_begin()
            yield replace(case, seed=seed)


@pytest.fixture(autouse=True)
def _no_graph_is_skipped():
    counters = torch._dynamo.utils.counters
    counters.clear()
    yield
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("mode", MODES)
def test_flash_attention_2_trains(mode):
    compiled = _compiled(
        lambda q, k, v, **given: fa2.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), **given), mode
    )

    def attend(*tensors, **given):
        out, lse, _ = compiled(*tensors, **given, return_attn_probs=True)
        return out, with_negative_infinity(lse)

    for case in _laps(mode, [Step(70, 50, batch=2, causal=True), Step(90, 40, batch=3, causal=True)]):
        train_and_check(attend, case.call())


@pytest.mark.parametrize("mode", MODES)
def test_flash_attention_3_trains_on_used_tokens_in_chunks(mode):
    def attend(q, k, v, **given):
        used = given["cu_seqlens_k"].diff()
        return fa3.flash_attn_varlen_func(q, k, v, **given, seqused_k=used, attention_chunk=17, return_attn_probs=True)

    compiled = _compiled(attend, mode)
    for case in _laps(mode, [Packed((30, 50), (70, 20)), Packed((9, 40, 3), (30, 45, 7))]):
        train_and_check(compiled, case.call(), {"bias": chunk_mask(17, case.seq_q, case.seq_k)})


def test_causal_may_depend_on_a_length():
    q, k, v, _ = Case(5, 9).inputs()
    compiled = _compiled(lambda q, k, v: fa2.flash_attn_func(q, k, v, causal=q.shape[1] > 1), None)
    oracle.check(compiled(q, k, v), None, q, k, v, causal=True)


def test_export_keeps_a_longest_length_symbolic():
    class Model(torch.nn.Module):
        def forward(self, q, offsets):
            return fa2.flash_attn_varlen_func(q, q, q, offsets, offsets, q.shape[0], q.shape[0])

    first, second = ((call.q, call.options["cu_seqlens_q"]) for call in (Packed((4, 5)).call(), Packed((9, 3)).call()))
    exported = torch.export.export(Model(), first, dynamic_shapes=({0: torch.export.Dim.DYNAMIC}, None))
    assert_identical(exported.module()(*second), Model()(*second))


def test_fp8_that_requires_grad_compiles_and_refuses_a_backward_pass():
    q, k, v, options = Mixed(70, 70, dtype=E4M3).inputs()
    attend = partial(fa3.flash_attn_func, q.requires_grad_(), k, v, **keywords(options))
    out = _compiled(attend, None)()
    assert_identical(out, attend())
    with pytest.raises(attnkern.Unsupported, match="fp8 has no backward"):
        out.sum().backward()


DECODE = FlashCached(1, (70, 2, 33), append=True, shuffled=True, leftpad=(37, 0, 5), pairs=16)
MIXED = FlashCached((1, 0, 40), (33, 20, 75), causal=True, new=(7, 0, 2), pairs=16, leftpad=(17, 3, 5), chunk=17)


def test_flash_attention_2_serves():
    compiled = _compiled(fa2.flash_attn_with_kvcache, None)
    for case in (DECODE, replace(DECODE, seq_k=(99, 20), leftpad=(0, 7))):
        case.serve_and_check(partial(compiled, return_softmax_lse=True), "block_table")


def test_flash_attention_3_serves():
    compiled = _compiled(fa3.flash_attn_with_kvcache, None)
    for case in (MIXED, replace(MIXED, seq_q=(5, 9, 50), seq_k=(99, 20, 60))):
        case.serve_and_check(partial(compiled, return_softmax_lse=True), "page_table")


@pytest.mark.gpu
@pytest.mark.parametrize("capture", ["torch.cuda.graph", "reduce-overhead"])
@pytest.mark.parametrize(("module", "case", "table_name"), [(fa2, DECODE, "block_table"), (fa3, MIXED, "page_table")])
def test_cuda_graph_follows_new_values_in_the_same_tensors(module, case, table_name, capture):
    function, held = partial(module.flash_attn_with_kvcache, return_softmax_lse=True), {}
    compiled, graph = _compiled(function, "reduce-overhead"), torch.cuda.CUDAGraph()
    results = []

    def replay():
        if capture == "reduce-overhead":
            return [result.clone() for result in compiled(**held)]
        if not results:
            function(**held)
            with torch.cuda.graph(graph):
                results.extend(function(**held))
        graph.replay()
        return results

    def attend(**given):
        for name, value in given.items():
            if name not in held:
                held[name] = value.clone() if torch.is_tensor(value) else value
                if name.endswith("_cache"):
                    torch._dynamo.mark_static_address(held[name])
            elif torch.is_tensor(value):
                held[name].copy_(value)
        out, lse = replay()
        for name in ("k_cache", "v_cache"):
            given[name].copy_(held[name])
        return out, lse

    for seed in range(4):
        lengths = tuple(length + 3 * seed for length in case.seq_k)
        replace(case, seq_k=lengths, capacity=112, seed=seed).serve_and_check(attend, table_name)
