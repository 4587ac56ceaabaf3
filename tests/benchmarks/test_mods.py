"""Measuring masks and score functions, on cases small enough for a CPU."""

import sys
import types
from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask

from benchmarks import mods as mod_suites
from benchmarks.harness import checks, measure, subject, timer
from benchmarks.harness.cases import CASES, Pass, case_named, shape
from benchmarks.harness.cases.mods import CUSTOM_MASKS, FLEX_MODS, PAGES
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.peers import best_flex, compiled_flex
from benchmarks.harness.suite import Skip
from tests.support.machine import ON_GPU
from tests.support.planted import plant_peer

MODS = FLEX_MODS | {f"custom-{name}": mod for name, mod in CUSTOM_MASKS.items()}


def small(name, seq=24):
    return replace(shape(4, 4, seq, 16, causal=False), kv_heads=2, mod=MODS[name])


pytestmark = pytest.mark.usefixtures("afresh")


@pytest.mark.parametrize(
    ("name", "seq"), [(name, seq) for name in MODS for seq in (100, 300)] + [("custom-natten", 2000)]
)
def test_flops_count_the_pairs_that_the_mask_lets_through(name, seq):
    case = small(name, seq)
    q, _, _, options = make_inputs(case, "cpu")
    index = torch.arange(q.shape[1])
    pairs = int(options["mask_mod"](0, 0, index[:, None], index).sum()) if "mask_mod" in options else seq**2
    assert case.flops == 2 * len(q) * case.heads * pairs * (case.dim + case.dim_v)


def test_a_whole_canvas_gives_every_token_a_whole_neighbourhood():
    assert CUSTOM_MASKS["natten"].visible_pairs(128 * 128) == 128 * 128 * 13 * 13


def test_the_longest_document_mask_spans_131072_tokens():
    assert sum(CASES["mod-document-16384"].lengths) == 131072


@pytest.mark.parametrize("pass_", [Pass.FORWARD, Pass.BACKWARD])
@pytest.mark.parametrize("name", MODS)
def test_each_mod_is_checked(name, pass_):
    assert 0 < measure.checked(small(name), "torch", "cpu", pass_).error < 0.02


@pytest.mark.parametrize(("name", "dropped"), [("document", "mask_mod"), ("alibi", "score_mod")])
@pytest.mark.parametrize("pass_", [Pass.FORWARD, Pass.BACKWARD])
def test_a_call_that_drops_a_mod_is_never_timed(monkeypatch, name, dropped, pass_):
    def faulty(inputs):
        return subject.attention("torch", inputs._replace(options=inputs.options | {dropped: None, "causal": True}))

    plant_peer(monkeypatch, "faulty", faulty)
    monkeypatch.setattr(timer, "side_by_side", lambda *_, **__: pytest.fail("it was timed"))
    with pytest.raises(AssertionError, match=r"\[batch"):
        measure.timing(small(name), "faulty", "cpu", pass_)


def test_pages_behind_a_mask_are_shuffled_counted_and_checked(monkeypatch):
    case = replace(shape(3, 2, 128, 16, causal=False), mod=PAGES)
    index = torch.arange(3 * 128)
    seen = make_inputs(case, "cpu").options["mask_mod"](0, 0, index[:, None], index)
    assert case.flops == 2 * case.heads * int(seen.sum()) * 32
    owners = seen[::128, ::64].int().argmax(0).tolist()
    assert owners != sorted(owners) == [0, 0, 1, 1, 2, 2]
    assert 0 < measure.checked(case, "torch", "cpu", Pass.BACKWARD).error < 0.02

    in_order = {"mask_mod": lambda b, h, q_idx, kv_idx: q_idx // 128 == kv_idx // 128}
    plant_peer(monkeypatch, "faulty", lambda given: subject.attention("torch", given._replace(options=in_order)))
    with pytest.raises(AssertionError, match=r"\[batch"):
        measure.checked(case, "faulty", "cpu", Pass.BACKWARD)


def test_causal_as_a_mod_is_timed_beside_the_option_alone(monkeypatch):
    case, seconds = replace(small("causal"), beside_built_in=True), {"measured": [6.0], "baseline": [4.0]}
    monkeypatch.setattr(timer, "side_by_side", lambda calls, **_: {name: seconds[name] for name in calls})
    assert measure.timing(case, "torch", "cpu", Pass.FORWARD).baseline_ratios() == [1.5]
    assert CASES["causal-mod-4096"].baseline == CASES["headline-4096"]


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("name", ["document", "alibi", "rel"])
def test_flex_computes_the_same_function(monkeypatch, name):
    monkeypatch.setattr(compiled_flex, "compiled", lambda function: function)
    monkeypatch.setattr(compiled_flex, "allow_retained_graphs", lambda: None)
    assert checks.output_error(small(name), "flex", make_inputs(small(name), "cpu")) < 0.01


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("options", ["causal-window5-softcap2", "full-alibi", "causal-sinks", "causal-deterministic"])
def test_flex_takes_the_options_that_sdpa_lacks(monkeypatch, options):
    monkeypatch.setattr(compiled_flex, "compiled", lambda function: function)
    monkeypatch.setattr(compiled_flex, "allow_retained_graphs", lambda: None)
    case = case_named(f"b2-h4-kv2-s24-d16-{options}")
    assert checks.output_error(case, "flex", make_inputs(case, "cpu")) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["flex", "flex_inductor"])
@pytest.mark.parametrize("words", ["b34-h16-s107-d128-causal-softcap30", "b14-h16-s105-d192-causal-deterministic"])
def test_flex_has_the_right_gradients_under_128_queries(words, variant):
    assert 0 < measure.checked(case_named(words), variant, "cuda", Pass.BACKWARD).error < 0.01


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile", "ignore:There is a performance drop")
def test_flex_at_its_best_tries_each_backend_with_the_approximate_tanh(monkeypatch):
    tried = []

    def compiled(function, mode):
        def attend(*arguments, kernel_options, **keywords):
            tried.append((mode, kernel_options, str(make_fx(arguments[3])(*torch.ones(5)).graph)))
            return function(*arguments, **keywords)

        return attend

    monkeypatch.setattr(compiled_flex, "compiled", compiled)
    monkeypatch.setattr(compiled_flex, "allow_retained_graphs", lambda: None)
    monkeypatch.setattr(best_flex, "_DEVICE", "cpu")
    assert checks.output_error(small("softcap"), "flex_best", make_inputs(small("softcap"), "cpu")) < 0.01
    assert [each[:2] for each in tried[:3]] == [*best_flex.SETTINGS]
    assert all("benchmarks.tanh" in graph and "aten.tanh" not in graph for *_, graph in tried)


def test_flex_gets_the_lists_that_pytorch_would_build_at_once(monkeypatch):
    monkeypatch.setattr(compiled_flex, "_PAIRS_AT_ONCE", 256 * 900)
    mask_mod = make_inputs(small("document", 225), "cpu").options["mask_mod"]
    built, expected = compiled_flex.block_mask(mask_mod, 900, "cpu"), create_block_mask(mask_mod, 1, 1, 900, 900, "cpu")
    assert expected.full_kv_num_blocks.any()
    for ours, theirs in zip(built.as_tuple(), expected.as_tuple(), strict=True):
        assert torch.equal(ours, theirs) if torch.is_tensor(ours) else ours == theirs


def test_building_is_the_difference_that_a_changed_mask_makes(monkeypatch):
    monkeypatch.setattr(compiled_flex, "compiled", lambda function: function)
    seconds = {"changed": [7.0], "unchanged": [4.0], "reference": [6.0]}
    monkeypatch.setattr(timer, "side_by_side", lambda calls, **_: {name: seconds[name] for name in calls})
    timing = mod_suites.build_timing(small("document"), "torch", "cpu")
    assert (timing.seconds, timing.ratios()) == ([3.0], [0.5])


@pytest.mark.skipif(ON_GPU, reason="its tensors are on the CPU")
@pytest.mark.parametrize("name", ["causal", "document"])
def test_only_the_changed_step_lists_its_blocks_again(name, no_block_lists):
    from attnkern.triton.block_sparse import reuse

    calls = mod_suites._calls(small(name), "triton", "cpu")
    calls["unchanged"]()
    for step, expected in (("changed", True), ("unchanged", False), ("changed", True)):
        calls[step]()
        # The lists begin with the number of the last call that found a tensor changed. Each pass has its own.
        rebuilt = [int(entry.lists[0]) == entry.calls for entry in reuse._entries.values()]
        assert len(rebuilt) >= 2
        assert set(rebuilt) == {expected}


@pytest.mark.parametrize("case", [small("causal", 25), small("document", 23)], ids=["sequence", "row of documents"])
def test_a_long_mask_is_built_with_no_reference(monkeypatch, case):
    monkeypatch.setattr(compiled_flex, "compiled", lambda _: pytest.fail("it was compiled"))
    monkeypatch.setattr(mod_suites, "_LONGEST_WITH_REFERENCE", 24)
    seconds = {"changed": [7.0], "unchanged": [4.0]}
    monkeypatch.setattr(timer, "side_by_side", lambda calls, **_: {name: seconds[name] for name in calls})
    timing = mod_suites.build_timing(case, "torch", "cpu")
    assert timing.seconds == [3.0]
    with pytest.raises(Skip, match="reference"):
        timing.ratios()


def test_a_commit_from_before_mods_skips_and_compiles_nothing(monkeypatch):
    def attention(q, k, v, *, causal=False, variant=None):
        pytest.fail("it was called")

    package = types.SimpleNamespace(attention=attention, variants=lambda: ("torch",), Unsupported=Exception)
    monkeypatch.setitem(sys.modules, "attnkern", package)
    monkeypatch.setattr(compiled_flex, "compiled", lambda _: pytest.fail("it was compiled"))
    for name, option in (("causal", "mask_mod"), ("rel", "score_mod")):
        with pytest.raises(Skip, match=f"no option '{option}'"):
            measure.prepare(small(name), "default", "cpu", Pass.BACKWARD)
    with pytest.raises(Skip, match="no option 'mask_mod'"):
        mod_suites.prepare_build(small("causal"), "default", "cpu")
