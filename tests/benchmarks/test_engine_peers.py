"""FlashAttention-3 and FlashMLA, as fakes that have their signatures and refuse what their kernels refuse."""

import statistics
import sys
import types

import pytest
import torch

import attnkern
from benchmarks import generate
from benchmarks.harness import checks, measure, peers, subject, timer
from benchmarks.harness.cases import CASES, Pass, case_named
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.passes import make_call
from benchmarks.harness.peers import fa3, flash_mla
from benchmarks.harness.suite import NOT_INSTALLED, Skip
from tests.support.planted import plant_peer

pytestmark = pytest.mark.usefixtures("afresh")
MLA = "h2-kv1-d576-v512-mla-causal"


def get_scheduler_metadata(
    batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, cache_seqlens, *,
    qkv_dtype, headdim_v, cu_seqlens_q, page_size, causal, window_size, has_softcap, num_splits,
):  # fmt: skip
    assert batch_size == len(cache_seqlens) == len(cu_seqlens_q) - 1 and max_seqlen_k >= cache_seqlens.max()
    sizes = max_seqlen_q, num_heads_q, num_heads_kv, headdim, headdim_v, qkv_dtype, page_size
    return *sizes, causal, window_size, has_softcap, num_splits


def _options(softmax_scale, causal, window_size, softcap, s_aux=None, **descales):
    assert s_aux is None or s_aux.dtype == torch.bfloat16
    assert all(descale.ndim == 2 for descale in descales.values())
    window = tuple(None if side < 0 else side for side in window_size)
    options = {"scale": softmax_scale, "causal": causal, "window": window, "softcap": softcap or None}
    return options | descales | {"sinks": s_aux, "variant": "torch"}


def with_kvcache(
    q, k, v, *, cache_seqlens, page_table, qv, cu_seqlens_q, max_seqlen_q, scheduler_metadata, num_splits, **options
):
    page_size = None if page_table is None else k.shape[1]
    sizes = max_seqlen_q, q.shape[1], k.shape[2], q.shape[2], v.shape[3], q.dtype, page_size
    masks = options["causal"], options["window_size"], options["softcap"] > 0
    assert scheduler_metadata in (None, (*sizes, *masks, num_splits))
    assert q.shape[2] <= 256
    if qv is not None:
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    packing = {"page_table": page_table, "cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q}
    return attnkern.kvcache_attention(q, k, v, cache_seqlens=cache_seqlens, **packing, **_options(**options))


def varlen(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, num_splits, **options):
    packing = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return attnkern.varlen_attention(q, k, v, **dict(zip(fa3.PACKING, packing, strict=True)), **_options(**options))


def vllm_varlen(q, k, v, *, fa_version, max_seqlen_k, seqused_k=None, block_table=None, q_v=None, **others):
    assert fa_version == 3
    if seqused_k is None:
        return varlen(q, k, v, max_seqlen_k=max_seqlen_k, **others)
    return with_kvcache(q, k, v, cache_seqlens=seqused_k, page_table=block_table, qv=q_v, **others)


def mla_with_kvcache(q, k, table, lengths, dim_v, schedule, splits=None, *, causal, use_legacy=False):
    assert use_legacy and schedule == "schedule" and k.shape[1] == 64 and q.ndim == 4
    options = {"cache_seqlens": lengths, "page_table": table, "causal": causal, "variant": "torch"}
    return attnkern.kvcache_attention(q, k, k[..., :dim_v], **options), None


def mla_sparse(q, kv, indices, scale, dim_v, attn_sink=None, use_legacy=False):
    assert use_legacy and indices.dtype == torch.int32
    options = {"key_indices": indices[None], "scale": scale, "sinks": attn_sink}
    return attnkern.attention(q[None], kv[None], kv[None, ..., :dim_v], **options)[0], None, None


BUILDS = {
    "vllm_fa3.flash_attn_interface": {"FA3_AVAILABLE": True, "flash_attn_varlen_func": vllm_varlen},
    "flash_attn_interface": {
        "flash_attn_with_kvcache": with_kvcache,
        "flash_attn_varlen_func": varlen,
        "flash_attn_func": lambda q, k, v, num_splits, **options: attnkern.attention(q, k, v, **_options(**options)),
    },
    "flash_mla": {
        "flash_mla_with_kvcache": mla_with_kvcache,
        "get_mla_metadata": lambda *_: ("schedule", None),
        "flash_mla_sparse_fwd": mla_sparse,
    },
}
VLLM, UPSTREAM, FLASH_MLA = BUILDS


@pytest.fixture
def install(monkeypatch):
    for name in (*fa3._MODULES, FLASH_MLA):
        monkeypatch.setitem(sys.modules, name, None)
    for module in (fa3, flash_mla):
        monkeypatch.setattr(module, "require_hopper", lambda _: None)
    return lambda name: monkeypatch.setitem(
        sys.modules, name, types.SimpleNamespace(get_scheduler_metadata=get_scheduler_metadata, **BUILDS[name])
    )


def error(name, peer, pass_=Pass.FORWARD):
    return measure.checked(case_named(name), peer, "cpu", pass_).error


@pytest.mark.parametrize("build", [VLLM, UPSTREAM])
@pytest.mark.parametrize(
    "name",
    [
        "b3-h4-kv2-d16-k40-decode",
        "b5-h4-kv2-d16-s1to3-k40-cv0.5-9on30-causal-window7-softcap2-page4",
        "b2-h4-kv2-d16-s2-k40-causal-e4m3-page4",
        "b2-h4-kv2-d16-s9-k20-window3",
        "h4-kv2-d16-5on9-2x3on3-causal",
        f"b2-s2-k20-{MLA}-page4",
        f"b2-s2-k20-{MLA}-qv-page4",
    ],
)
def test_fa3_computes_the_same_function(install, build, name):
    install(build)
    assert 0 < error(name, "fa3") < 0.05
    inputs = make_inputs(case_named(name), "cpu")
    assert not inputs.is_cached or len(fa3.cached(inputs).calls) == 4


def test_each_build_of_fa3_skips_what_only_the_other_has(install):
    sinks, dense = "b2-h2-d16-k9-decode-sinks", "h2-d16-s9"
    install(UPSTREAM)
    assert error(dense, "fa3", Pass.BACKWARD) < 0.02
    with pytest.raises(Skip, match="only vLLM's build"):
        error(sinks, "fa3")
    install(VLLM)
    assert error(sinks, "fa3") < 0.02
    sys.modules[UPSTREAM] = None
    with pytest.raises(Skip, match=f"with a backward pass {NOT_INSTALLED}"):
        error(f"b2-{dense}", "fa3", Pass.BACKWARD)


@pytest.mark.parametrize("peer", ["fa3", "flash_mla"])
def test_a_missing_library_is_blamed_on_the_host(install, peer):
    with pytest.raises(Skip, match=NOT_INSTALLED):
        error(f"k64-decode-{MLA}", peer)


def test_the_schedule_is_made_once_for_each_setting_and_outside_the_call(install):
    install(VLLM)
    made = []
    sys.modules[VLLM].get_scheduler_metadata = lambda *a, **k: made.append(k) or get_scheduler_metadata(*a, **k)
    call = fa3.cached(make_inputs(case_named("b3-h4-d16-k40-decode-page4"), "cpu"))
    assert [keywords["num_splits"] for keywords in made] == [0, 1, 32]
    assert len({each().shape for each in call.calls}) == 1 and (len(made), len(call.calls)) == (3, 4)


def test_a_refused_setting_leaves_the_others(install):
    install(VLLM)
    inputs = make_inputs(case_named("b3-h4-d16-k40-decode-page4"), "cpu")
    sys.modules[VLLM].get_scheduler_metadata = lambda *_, **__: "of another shape"
    assert len(fa3.cached(inputs).calls) == 1
    sys.modules[VLLM].flash_attn_varlen_func = None
    with pytest.raises(Skip, match="does not take these tensors"):
        fa3.cached(inputs)


@pytest.mark.parametrize("words", ["b2-s2-k70-packed-page64", "b2-k128-decode", "b3-k70-cv0.5-decode-page64"])
def test_flash_mla_computes_the_same_function(install, words):
    install(FLASH_MLA)
    assert 0 < error(f"{words}-{MLA}", "flash_mla") < 0.02


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        (f"k70-decode-page16-{MLA}", "pages of 64"),
        (f"b2-s1to2-k64-{MLA}", "the same number of queries"),
        ("h2-k64-decode", "one latent head"),
        ("h2-s64", "without a cache"),
    ],
)
def test_flash_mla_skips_what_it_lacks(name, reason):
    with pytest.raises(Skip, match=reason):
        error(name, "flash_mla")


def test_every_setting_is_checked_and_the_fastest_is_timed(monkeypatch):
    case, seconds = case_named("b2-h2-d16-k9-decode"), {}

    def with_settings(factors):
        def peer(inputs):
            right = make_call("torch", inputs, Pass.FORWARD)
            calls = [lambda factor=factor: factor * right() for factor in factors]
            seconds.update(zip(calls, (3.0, 1.0, 2.0), strict=True))
            return peers.Settings(calls)

        return peer

    plant_peer(monkeypatch, "right", with_settings([1, 1, 1]))
    plant_peer(monkeypatch, "wrong", with_settings([1, 1, 2]))
    monkeypatch.setattr(timer, "side_by_side", lambda calls, **_: {n: [seconds.get(c, 9.0)] for n, c in calls.items()})
    assert measure.timing(case, "right", "cpu", Pass.FORWARD).seconds == [1.0]
    with pytest.raises(AssertionError, match="request 0"):
        measure.timing(case, "wrong", "cpu", Pass.FORWARD)


def test_the_reference_of_an_uneven_batch_holds_no_padding():
    case = CASES["serve-one-long"]
    assert case.for_reference.flops == case.flops and case.for_reference.bytes_held <= case.bytes_held
    assert measure.timing(case_named("h2-d16-3x1on9-4on70-causal-page4"), "default", "cpu", Pass.FORWARD).ratios()


def test_the_uneven_batch_is_as_described():
    keys = CASES["serve-uneven"].keys
    assert (len(keys), min(keys), max(keys), round(statistics.mean(keys), -1)) == (96, 200, 9400, 3300)


def test_a_sampled_chunk_is_still_checked_at_its_ends(monkeypatch):
    def last_row_wrong(inputs):
        out = make_call("torch", inputs, Pass.FORWARD)()
        out[-1] *= 2
        return lambda: out

    monkeypatch.setattr(checks, "_SCORES_OF_A_SAMPLED_CHUNK", 1)
    plant_peer(monkeypatch, "faulty", last_row_wrong)
    name = "h2-d16-1on9-200on300-causal-page4"
    assert 0 < error(name, "default") < 0.02
    with pytest.raises(AssertionError, match="request 1"):
        error(name, "faulty")


def test_generate_is_checked_and_then_timed_beside_sdpa(monkeypatch):
    transformers = pytest.importorskip("transformers")
    name, run = "h4-kv2-d32-1on9-1on5-cache", generate.Run(layers=1, new_tokens=3, rounds=2, vocabulary=50)
    assert len(generate.timing(name, "cpu", run).ratios()) == 2

    def blind(module, q, *_, **__):
        return torch.zeros_like(q.transpose(1, 2)), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "blind", blind)
    monkeypatch.setattr(subject, "transformers_name", lambda: "blind")
    with pytest.raises(AssertionError, match="the logits have a relative error"):
        generate.timing(name, "cpu", run._replace(rounds=1))


@pytest.mark.parametrize(
    "words", ["b2-s3-k9-latent-sinks", "3on9-2on4-latent", "b2-s2-k9-mla", "1on9-3on20-mla-page4-window7"]
)
def test_flash_mla_gets_the_chosen_keys_as_rows_of_its_pool(install, words):
    install(FLASH_MLA)
    assert 0 < error(f"{words}-h2-kv1-d576-v512-causal-top5", "flash_mla") < 0.02


@pytest.mark.parametrize(("words", "variant"), [("b2-s6-k9", "sdpa"), ("3on9-6on6-window4", "torch")])
def test_chosen_keys_are_counted_and_graded_in_both_passes(words, variant):
    name = f"{words}-h4-kv2-d16-causal-top5-latent"
    chosen = make_inputs(case_named(name), "cpu").options["key_indices"] >= 0
    assert case_named(name).flops == 2 * 4 * 32 * chosen.sum()
    assert 0 < error(name, variant) < 0.02 and 0 < error(name, variant, Pass.BACKWARD) < 0.02
