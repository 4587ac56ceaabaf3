"""The stand-in for vLLM's `flash_attn_varlen_func`: against float64, and on a Hopper GPU against the original."""

import importlib
import math
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnkern
from attnkern.compat.vllm_flash_attn import flash_attn_varlen_func
from benchmarks.harness.oracles import cache_oracle
from tests.compat.flash_calls import keywords, with_negative_infinity
from tests.support import grading
from tests.support.cases import assert_identical
from tests.support.formats import BF16, E4M3, TWO_GROUPS, bits
from tests.support.machine import DEVICE
from tests.support.replays import only_replays, until_recorded
from tests.support.serving import Cached, overwrite
from tests.support.training import Packed, Result

_NAMES = {"k_cache": "k", "v_cache": "v", "cache_seqlens": "seqused_k", "page_table": "block_table"}
_NAMES |= {"sinks": "s_aux", "qv": "q_v"}
# Decodes, a draft, a chunk of a prefill, a whole prefill, and what pads a batch for a CUDA graph.
MIXED = Cached((1, 1, 3, 70, 40, 0), (300, 17, 90, 200, 40, 0), outside=(0, 5), causal=True, **TWO_GROUPS)
DECODES = replace(MIXED, seq_q=(1, 1, 1, 0), seq_k=(700, 1, 33, 0), outside=(0, 1))


def for_vllm(call, heads_first=False):
    """vLLM's keywords for a call of `kvcache_attention`. As there, K and V are the two halves of a pool's rows."""
    given = keywords(call, **_NAMES)
    pool = torch.cat([bits(given["k"]), bits(given["v"])], 3)
    pool = pool.transpose(1, 2).contiguous().transpose(1, 2) if heads_first else pool
    given["k"], given["v"] = pool.view(given["k"].dtype).tensor_split([given["k"].shape[3]], 3)
    return given | {"max_seqlen_k": int(call["cache_seqlens"].max()), "fa_version": 3, "return_softmax_lse": True}


def for_vllm_packed(call):
    tensors = {"q": call.q, "k": call.k, "v": call.v}
    return tensors | keywords(call.options, **_NAMES) | {"fa_version": 3, "return_softmax_lse": True}


def with_qv(call):
    qv = torch.randn(*call["q"].shape[:2], call["v_cache"].shape[3], generator=torch.Generator().manual_seed(1))
    return call | {"qv": qv.to(call["q"])}


@pytest.mark.parametrize(
    ("case", "device"),
    [
        (MIXED, DEVICE),
        (replace(DECODES, num_splits=32), DEVICE),
        (replace(MIXED, kv_dtype=E4M3), DEVICE),
        # That these options arrive is not worth a compilation each.
        (replace(MIXED, window=(30, 0), softcap=4.0, scale=0.3, sinks=True, alibi="heads"), "cpu"),
        (replace(MIXED, causal=False, window=(30, 30), dim_v=32), "cpu"),
        (replace(DECODES, page_size=None), "cpu"),
        (replace(DECODES, dtype=E4M3), "cpu"),
    ],
    ids=str,
)
def test_a_cache_matches_float64(case, device):
    call = case.call(device)
    given = for_vllm(call, heads_first=case.causal)
    out, lse = flash_attn_varlen_func(**given)
    cache_oracle.check(out, lse, **call)

    into = torch.full_like(out, math.nan)
    assert flash_attn_varlen_func(**given | {"out": into, "return_softmax_lse": False}) is into
    cache_oracle.check(into, None, **call)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    requests=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 90)), min_size=1, max_size=4),
    window=st.none() | st.tuples(st.integers(0, 50), st.none() | st.integers(0, 9)),
    causal=st.booleans(),
    heads_first=st.booleans(),
)
def test_any_batch_matches_float64(requests, window, causal, heads_first):
    seq_q, seq_k = zip(*requests, strict=True)
    call = replace(MIXED, seq_q=seq_q, seq_k=seq_k, window=window, causal=causal).call("cpu")
    cache_oracle.check(*flash_attn_varlen_func(**for_vllm(call, heads_first)), **call)


@pytest.mark.parametrize("case", [Packed((30, 0, 50), window=(9, 9)), Packed((30, 50), (70, 20), causal=True)], ids=str)
def test_packed_keys_match_float64(case):
    call = case.call()
    into = torch.full_like(call.q, math.nan)
    out, lse = flash_attn_varlen_func(**for_vllm_packed(call), out=into)
    assert out is into
    grading.check(Result(out, lse), call)


def test_seqused_k_shortens_packed_keys():
    call = Packed((3, 5), (20, 30)).call()
    used = torch.tensor([20, 9], dtype=torch.int32, device=DEVICE)
    out, lse = flash_attn_varlen_func(**for_vllm_packed(call) | {"fa_version": 4}, seqused_k=used)
    grading.check(Result(out, lse), call.with_options(cu_seqlens_k=used.new_tensor([0, 20, 29])))


def test_q_v_leaves_the_default_scale_alone_and_version_4_turns_its_lse():
    call = with_qv(replace(DECODES, kv_heads=1, dim_v=128).call("cpu"))
    out, lse = flash_attn_varlen_func(**for_vllm(call))
    cache_oracle.check(out, lse, **call | {"scale": 64**-0.5})
    assert_identical(flash_attn_varlen_func(**for_vllm(call) | {"fa_version": 4})[1], lse.T)


def test_version_2_is_the_default_and_gives_a_row_without_keys_positive_infinity():
    call = replace(DECODES, seq_k=(40, 0, 33, 0)).call()
    given = for_vllm(call)
    del given["fa_version"]
    out, lse = flash_attn_varlen_func(**given)
    cache_oracle.check(out, with_negative_infinity(lse), **call)


def test_hints_and_the_descales_of_16_bit_tensors_change_nothing():
    given = for_vllm(DECODES.call())
    descales = dict.fromkeys(("q_descale", "k_descale", "v_descale"), torch.full((4, 2), 3.0, device=DEVICE))
    hinted = flash_attn_varlen_func(**given, **descales, scheduler_metadata=torch.ones(17, dtype=torch.int32))
    assert_identical(hinted, flash_attn_varlen_func(**given))


@pytest.mark.parametrize(
    "name",
    [
        *("return_attn_probs", "output_scale", "cp_world_size", "cp_rank", "cp_tot_seqused_k", "mask_mod"),
        *("block_sparse_tensors", "aux_tensors", "aux_tensor_leading_dims", "dynamic_causal"),
        *("gather_kv_indices", "gather_kv_valid_length"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name):
    value = {"return_attn_probs": True, "cp_world_size": 2, "cp_rank": 1}.get(name, torch.zeros(4))
    with pytest.raises(attnkern.Unsupported, match=f"^{name} is given"):
        flash_attn_varlen_func(**for_vllm(DECODES.call("cpu")), **{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("seqused_k", None), ("cu_seqlens_k", torch.arange(5)), ("fa_version", 5), ("dropout_p", 0.1), ("q", None)],
)
def test_a_malformed_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} is"):
        flash_attn_varlen_func(**for_vllm(DECODES.call("cpu")) | {name: value})


def test_only_the_backend_imports_vllm(tmp_path):
    (tmp_path / "vllm.py").write_text("raise SystemExit('vLLM was imported')")
    script = "import sys, attnkern.compat.vllm, attnkern.compat.vllm_flash_attn; print('vllm' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "False\n"


@pytest.fixture(scope="module")
def original():
    """From vLLM, or from the two files of its FlashAttention-3 as a package of their own."""
    packages = [name for name in ("vllm.vllm_flash_attn", "vllm_fa3") if find_spec(name.partition(".")[0])]
    if not packages or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs vLLM's FlashAttention-3, and a Hopper GPU")
    return importlib.import_module(f"{packages[0]}.flash_attn_interface").flash_attn_varlen_func


def as_an_engine_would(case):
    """The original reads slots that it then hides, and takes sinks only in the dtype of the model."""
    call = case.call(filler=0.0)
    call["page_table"].clamp_(min=0)
    return call | ({"sinks": call["sinks"].to(BF16)} if case.sinks else {})


def assert_agree(ours, theirs, given):
    """To a rounding of the inputs' dtype, which both apply to the weights. The original leaves padding unwritten."""
    tokens, step = int(given["cu_seqlens_q"][-1]), torch.finfo(given["q"].dtype).eps
    assert [(t.shape, t.dtype) for t in ours] == [(t.shape, t.dtype) for t in theirs]
    out, expected = ours[0][:tokens].float(), theirs[0][:tokens].float()
    assert ((out - expected).norm(dim=2) <= step * expected.norm(dim=2)).all()
    torch.testing.assert_close(ours[1][:, :tokens], theirs[1][:, :tokens], rtol=0, atol=step / 4)


LONG = replace(MIXED, seq_q=(1, 1, 4, 300, 200, 0), seq_k=(5000, 17, 900, 2000, 200, 0), heads=8, dim=128)
LONG_DECODES = replace(LONG, seq_q=(1, 1, 1, 1, 0), seq_k=(9000, 1, 333, 0, 0), num_splits=32)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        LONG,
        LONG_DECODES,
        replace(LONG, dtype=torch.float16, page_size=256, softcap=4.0),
        replace(LONG, dim=64, window=(127, 0), sinks=True),
        replace(LONG_DECODES, dim=64, window=(127, 0), sinks=True, seq_k=(9000, 1, 333, 40, 0)),
        replace(LONG, causal=False, window=(100, 100)),
        replace(LONG, dtype=E4M3),
        replace(LONG_DECODES, dtype=E4M3),
        replace(LONG_DECODES, heads=16, kv_heads=1, dim=64, dim_v=512),
    ],
    ids=str,
)
def test_a_cache_agrees_with_the_original(original, case):
    call = with_qv(as_an_engine_would(case)) if case.dim_v == 512 else as_an_engine_would(case)
    given = for_vllm(call, heads_first=case.causal)
    assert_agree(flash_attn_varlen_func(**given), original(**given), given)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [Packed((300, 0, 50), window=(99, 99)), Packed((30, 500), (700, 20), causal=True)], ids=str
)
def test_packed_keys_agree_with_the_original(original, case):
    # vLLM passes them whatever the dtype.
    descales = torch.full((len(case.seq_q), case.heads), 3.0, device=DEVICE)
    given = for_vllm_packed(case.call()) | dict.fromkeys(("q_descale", "k_descale", "v_descale"), descales)
    assert_agree(flash_attn_varlen_func(**given), original(**given), given)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "batches",
    [
        [((1, 1, 1, 1), (1, 1, 1, 1)), ((1, 1, 1, 1), (9000, 5, 300, 4000)), ((1, 1, 0, 0), (17, 8000, 0, 0))],
        [((64,) * 4, (64,) * 4), ((1, 1, 250, 0), (9000, 5, 3000, 0)), ((1, 1, 1, 1), (17, 8000, 40, 900))],
    ],
    ids=["decodes", "mixed"],
)
def test_a_graph_follows_new_lengths_as_the_original_does(original, batches):
    """As vLLM makes one: on a dummy batch, with bounds that hold for every later batch, which is padded to fit."""
    tokens = sum(batches[0][0])
    case = replace(LONG, capacity=16 * 571, num_splits=32)
    calls = [
        as_an_engine_would(replace(case, seq_q=seq_q, seq_k=seq_k, outside=(0, tokens - sum(seq_q)), seed=seed))
        for seed, (seq_q, seq_k) in enumerate(batches)
    ]
    bounds = {"max_seqlen_q": 1 if max(batches[0][0]) == 1 else tokens, "max_seqlen_k": case.capacity}
    static = for_vllm(calls[0]) | bounds | {"out": torch.empty_like(calls[0]["q"])}
    flash_attn_varlen_func(**static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours = flash_attn_varlen_func(**static)
    for call in calls[1:]:
        given = for_vllm(call)
        overwrite(static, given | {"out": torch.full_like(static["out"], math.nan)})
        graph.replay()
        cache_oracle.check(*ours, **call)
        assert_agree(ours, original(**given), given)


@pytest.mark.gpu
def test_an_engines_call_is_replayed():
    call = LONG_DECODES.call()
    given = for_vllm(call) | {"out": torch.empty_like(call["q"]), "return_softmax_lse": False}
    until_recorded(lambda: flash_attn_varlen_func(**given))
    given["out"].fill_(math.nan)
    with only_replays():
        cache_oracle.check(flash_attn_varlen_func(**given), None, **call)
