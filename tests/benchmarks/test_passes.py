"""Measuring gradients, packed documents, dropout and determinism, on cases small enough for a CPU."""

import dataclasses
import itertools
import statistics
import sys
import types
import zlib

import pytest
import torch

from benchmarks.harness import measure, peers, subject, timer
from benchmarks.harness.cases import PACKED, Pass, shape
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.oracles import oracle
from benchmarks.harness.passes import make_call
from benchmarks.harness.suite import Skip
from tests.support.planted import plant_peer

DENSE = dataclasses.replace(shape(3, 4, 40, 16), kv_heads=2)
DOCUMENTS = dataclasses.replace(DENSE, batch=6, variation=1.5)
MORE_KEYS = dataclasses.replace(DENSE, seq=19, seq_k=45)
MORE_KEYS_PACKED = dataclasses.replace(MORE_KEYS, variation=0.5, normal_lengths=True)
DROPOUT = dataclasses.replace(DENSE, dropout_p=0.25)
DETERMINISTIC = dataclasses.replace(DENSE, deterministic=True)

pytestmark = pytest.mark.usefixtures("afresh")


def plant(monkeypatch, change):
    """Adds the peer "faulty": the torch variant on changed inputs."""
    plant_peer(monkeypatch, "faulty", lambda inputs: subject.attention("torch", change(inputs)))
    monkeypatch.setattr(timer, "side_by_side", lambda *_, **__: pytest.fail("it was timed"))


def with_gradient_of_k(corrupt):
    def change(inputs):
        k = inputs.k.clone()
        k.register_hook(corrupt)
        return inputs._replace(k=k)

    return change


@pytest.mark.parametrize("case", PACKED.values(), ids=PACKED)
def test_documents_reach_their_variation_and_have_the_tokens_of_the_dense_batch(case):
    assert (len(case.lengths), sum(case.lengths)) == (256, 289_024)
    assert sum(case.baseline.lengths) == 289_024 and len(set(case.baseline.lengths)) == 1
    assert min(case.lengths) >= 1
    assert statistics.pstdev(case.lengths) / statistics.fmean(case.lengths) == pytest.approx(case.variation, rel=1e-3)


def test_documents_are_those_of_the_stored_results():
    assert zlib.crc32(repr([case.lengths for case in PACKED.values()]).encode()) == 2501879815


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("left", [None, 5])
def test_packed_flops_count_the_pairs_that_the_oracle_lets_through(causal, left):
    case = dataclasses.replace(DOCUMENTS, causal=causal, left=left)
    q, k, _, options = make_inputs(case, "cpu")
    pairs = 0
    for first, end in itertools.pairwise(options["cu_seqlens_q"].tolist()):
        identity = torch.eye(end - first)[None, :, None].expand(-1, -1, case.kv_heads, -1)
        weights, _ = oracle.attention(
            q[None, first:end], k[None, first:end], identity, causal=causal, window=(left, None)
        )
        pairs += int(weights.count_nonzero())
    assert case.flops == 2 * pairs * (case.dim + case.dim_v)


@pytest.mark.parametrize("pass_", Pass)
@pytest.mark.parametrize("variant", ["torch", "sdpa"])
@pytest.mark.parametrize("case", [DENSE, DOCUMENTS], ids=["dense", "packed"])
def test_each_pass_is_checked_and_timed(case, variant, pass_):
    assert 0 < measure.checked(case, variant, "cpu", pass_).error < 0.01
    assert len(measure.timing(case, variant, "cpu", pass_).ratios()) == 10


@pytest.mark.parametrize("pass_", [Pass.FORWARD, Pass.BACKWARD])
@pytest.mark.parametrize("variant", ["torch", "sdpa"])
@pytest.mark.parametrize(
    "case",
    [MORE_KEYS, MORE_KEYS_PACKED, shape(2, 2, 1, 40), shape(2, 2, 19, 160)],
    ids=["more keys", "more keys, packed", "one token", "odd"],
)
def test_variants_and_peers_agree_on_unusual_shapes(case, variant, pass_):
    # One key's weight has no gradient, so dq and dk are all rounding.
    assert measure.checked(case, variant, "cpu", pass_).error < (1 if case.seq == 1 else 0.01)


@pytest.mark.parametrize("case", [MORE_KEYS, MORE_KEYS_PACKED], ids=["dense", "packed"])
def test_a_mask_at_the_top_left_is_never_timed(monkeypatch, case):
    sdpa = torch.nn.functional.scaled_dot_product_attention
    plant(monkeypatch, None)
    plant_peer(monkeypatch, "faulty", peers.sdpa)
    monkeypatch.setattr(
        peers, "scaled_dot_product_attention", lambda *a, **_: sdpa(*a[:3], None, 0, True, enable_gqa=True)
    )
    with pytest.raises(AssertionError, match=r"out\[batch"):
        measure.timing(case, "faulty", "cpu", Pass.FORWARD)


def test_cudnn_is_the_reference_unless_it_would_read_a_mask_or_offsets():
    unmasked = dataclasses.replace(MORE_KEYS, causal=False)
    chosen = [peers.gpu_reference(make_inputs(case, "cpu")) for case in (DENSE, unmasked, MORE_KEYS, DOCUMENTS)]
    assert chosen == ["cudnn", "cudnn", "fa2", "fa2"]


@pytest.mark.parametrize(
    ("case", "peer", "pass_", "reason"),
    [
        (MORE_KEYS_PACKED, "cudnn", Pass.FORWARD, "top left"),
        (DOCUMENTS, "cudnn", Pass.BACKWARD, "fail the check"),
        (dataclasses.replace(DENSE, seq_k=9), "sdpa", Pass.FORWARD, "queries that see no key"),
        (dataclasses.replace(MORE_KEYS, causal=False), "flex", Pass.FORWARD, "as many keys as queries"),
    ],
)
def test_a_peer_that_would_compute_something_else_skips(case, peer, pass_, reason):
    with pytest.raises(Skip, match=reason):
        measure.prepare(case, peer, "cpu", pass_)


def test_cudnn_is_not_asked_again_for_a_plan_that_it_refused(monkeypatch):
    asked = []

    def refuse(*_, **__):
        asked.append(1)
        raise RuntimeError("cuDNN Frontend error: No valid execution plans built.")

    monkeypatch.setattr(peers, "_refusals", {})
    monkeypatch.setattr(peers, "scaled_dot_product_attention", refuse)
    for case in (DENSE, DENSE, MORE_KEYS):
        with pytest.raises(Skip, match="No valid execution plans"):
            peers.sdpa(make_inputs(case, "cpu"))()
    assert len(asked) == 2


@pytest.mark.parametrize(("seconds", "plans"), [([0.5, 0.04, 0.04], True), ([0.5, 0.04, 0.0002], False)])
def test_packed_cudnn_is_timed_only_if_it_keeps_its_plan(monkeypatch, seconds, plans):
    clock, durations = [0.0], iter(seconds)
    monkeypatch.setattr(peers, "make_inputs", lambda case, _: make_inputs(case, "cpu"))
    monkeypatch.setattr(peers, "_cudnn_op", lambda _: lambda: clock.append(next(durations)))
    monkeypatch.setattr(peers, "time", types.SimpleNamespace(perf_counter=lambda: sum(clock)))
    assert peers._plans_every_packed_call.__wrapped__() == plans


def test_a_backward_pass_that_flash_attention_4_refuses_is_a_skip(monkeypatch):
    def refuse(_):
        raise AssertionError("not supported on SM90")

    def attend(q, k, v, **_):
        out = q.clone()
        out.register_hook(refuse)
        return out, None

    monkeypatch.setitem(sys.modules, "flash_attn.cute", types.SimpleNamespace(flash_attn_func=attend))
    with pytest.raises(Skip, match=r"backward pass .* not supported on SM90"):
        measure.prepare(DENSE, "fa4", "cpu", Pass.BACKWARD)


@pytest.mark.parametrize(
    "options", [{"left": 7}, {"softcap": 2.0}, {"alibi": True}, {"dim_v": 24}, {"dropout_p": 0.25}], ids=str
)
def test_the_checked_pieces_keep_the_options(options):
    assert 0 < measure.checked(dataclasses.replace(DENSE, **options), "torch", "cpu", Pass.BACKWARD).error < 0.01


@pytest.mark.parametrize(("pass_", "forwards"), [(Pass.BACKWARD, 1), (Pass.BOTH, 3)])
def test_only_a_training_call_repeats_the_forward_pass(monkeypatch, pass_, forwards):
    calls = []
    plant_peer(monkeypatch, "counted", lambda inputs: lambda: calls.append(1) or peers.sdpa(inputs)())
    call = make_call("counted", make_inputs(DENSE, "cpu"), pass_)
    assert [len(call()) for _ in range(3)] == [3, 3, 3]
    assert len(calls) == forwards


@pytest.mark.parametrize("case", [DOCUMENTS, DETERMINISTIC], ids=["packed", "deterministic"])
def test_a_baseline_is_timed_in_the_same_rounds_and_compared_per_flop(monkeypatch, case):
    seconds = {"measured": [6.0], "reference": [3.0], "baseline": [4.0]}
    monkeypatch.setattr(timer, "side_by_side", lambda calls, **_: {name: seconds[name] for name in calls})
    timing = measure.timing(case, "torch", "cpu", Pass.BACKWARD)
    assert timing.ratios() == [2.0]
    assert timing.baseline_ratios() == pytest.approx([(6 / case.flops) / (4 / case.baseline.flops)])


@pytest.mark.parametrize("pass_", [Pass.BACKWARD, Pass.BOTH])
@pytest.mark.parametrize("case", [DENSE, DOCUMENTS, DROPOUT], ids=["dense", "packed", "dropout"])
def test_a_wrong_gradient_is_never_timed(monkeypatch, case, pass_):
    plant(monkeypatch, with_gradient_of_k(lambda dk: 1.25 * dk))
    with pytest.raises(AssertionError, match=r"dk\[batch"):
        measure.timing(case, "faulty", "cpu", pass_)


def test_a_nan_outside_the_checked_pieces_is_found(monkeypatch):
    plant(monkeypatch, with_gradient_of_k(lambda dk: dk.index_fill(0, torch.tensor([1]), torch.nan)))
    with pytest.raises(AssertionError, match="dk holds NaN"):
        measure.timing(DENSE, "faulty", "cpu", Pass.BACKWARD)


def test_deterministic_gradients_that_differ_are_never_timed(monkeypatch):
    plant(monkeypatch, with_gradient_of_k(lambda dk: dk + 1e-4 * torch.randn_like(dk)))
    with pytest.raises(AssertionError, match="two deterministic calls differ"):
        measure.timing(DETERMINISTIC, "faulty", "cpu", Pass.BACKWARD)


def test_dropout_that_drops_nothing_is_never_timed(monkeypatch):
    plant(monkeypatch, lambda inputs: inputs._replace(options={"causal": True}))
    with pytest.raises(AssertionError, match=r"0\.0000 of the weights are dropped"):
        measure.timing(DROPOUT, "faulty", "cpu", Pass.BACKWARD)


def test_documents_that_see_each_other_are_never_timed(monkeypatch):
    tokens = sum(DOCUMENTS.lengths)
    offsets = torch.tensor([0, tokens], dtype=torch.int32)
    as_one = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": tokens, "max_seqlen_k": tokens}
    plant(monkeypatch, lambda inputs: inputs._replace(options=inputs.options | as_one))
    with pytest.raises(AssertionError, match=r"out\[batch"):
        measure.timing(DOCUMENTS, "faulty", "cpu", Pass.FORWARD)


def test_a_commit_from_before_training_skips(monkeypatch):
    class Unsupported(Exception):
        pass

    def attention(q, k, v, *, causal=False, variant=None):
        raise Unsupported("it has no backward pass")

    package = types.SimpleNamespace(attention=attention, variants=lambda: ("torch",), Unsupported=Unsupported)
    monkeypatch.setitem(sys.modules, "attnkern", package)
    monkeypatch.setitem(sys.modules, "attnkern.offline", types.SimpleNamespace())
    for case, reason in [
        (DENSE, "no backward pass"),
        (DOCUMENTS, r"no attnkern\.varlen_attention"),
        (DROPOUT, "no option 'dropout_p'"),
        (DETERMINISTIC, "no option 'deterministic'"),
    ]:
        with pytest.raises(Skip, match=reason):
            measure.prepare(case, "torch", "cpu", Pass.BACKWARD)
    with pytest.raises(Skip, match=r"no attnkern\.offline\.compile_backward"):
        subject.compiled_kernels("torch", make_inputs(DENSE, "cpu"), Pass.BACKWARD)


@pytest.mark.gpu
@pytest.mark.parametrize("pass_", [Pass.FORWARD, Pass.BACKWARD])
@pytest.mark.parametrize("peer", ["cudnn", "fa2"])
def test_gpu_peers_align_a_mask_bottom_right(peer, pass_):
    case = dataclasses.replace(shape(2, 8, 256, 128), kv_heads=2, seq_k=512)
    assert 0 < measure.checked(case, peer, "cuda", pass_).error < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("pass_", [Pass.FORWARD, Pass.BACKWARD])
def test_the_packed_gpu_reference_is_checked_and_timed(pass_):
    case = dataclasses.replace(shape(16, 2, 256, 64), variation=2.0)
    assert 0 < measure.checked(case, "fa2", "cuda", pass_).error < 0.01
    assert len(measure.timing(case, "fa2", "cuda", pass_).baseline_ratios()) == 10
