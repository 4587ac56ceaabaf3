"""Measuring a learned bias, dense masks and dropout's forward pass, on cases small enough for a CPU."""

import pytest
import torch

from benchmarks.harness import checks, measure, peers, subject
from benchmarks.harness.cases import Pass, case_named
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.oracles import oracle
from benchmarks.harness.passes import make_call
from benchmarks.harness.suite import Skip
from tests.support.planted import plant_peer

MASKS = ["bias", "pad=float", "pad=bool"]

pytestmark = pytest.mark.usefixtures("afresh")


def small(words):
    return case_named(f"b3-h4-kv2-s24-d16-{words}")


@pytest.mark.parametrize("pass_", [Pass.FORWARD, Pass.BOTH])
@pytest.mark.parametrize(
    "words", [*MASKS, "bias-k40-fp32", "pad=float-fp32", "bias-dropout0.25", "pad=float-fp16-dropout0.25"]
)
def test_the_default_variant_passes_the_check(words, pass_):
    assert 0 < measure.checked(small(words), "default", "cpu", pass_).error < 0.01


@pytest.mark.parametrize("words", MASKS)
def test_sdpa_gets_the_mask_as_a_peer_and_as_the_reference(words):
    case = small(words)
    inputs = make_inputs(case, "cpu")
    assert checks.output_error(case, "sdpa", inputs) < 0.01
    assert oracle.check(measure._reference(case, inputs, Pass.FORWARD)(), None, *inputs[:3], **inputs.options) < 0.01


@pytest.mark.parametrize("words", ["pad=float", "pad=bool"])
def test_padding_is_a_whole_mask_and_counts_no_flops(words):
    case = small(words)
    q, k, _, options = make_inputs(case, "cpu")
    weights, _ = oracle.attention(q, k, torch.eye(24)[None, :, None].expand(3, 24, 2, 24), **options)
    assert weights[:, 0, 0].count_nonzero(1).tolist() == [20, 16, 12]
    assert case.flops == 2 * int(weights.count_nonzero()) * 32
    assert options["bias"].untyped_storage().nbytes() == case.bias_bytes


def test_only_a_learned_bias_gets_a_gradient_and_only_in_training():
    learned, padded = (make_inputs(small(words), "cpu") for words in ("bias", "pad=float"))
    assert [len(make_call("default", inputs, Pass.BOTH)()) for inputs in (learned, padded)] == [4, 3]
    assert not make_call("default", learned, Pass.FORWARD)().requires_grad
    with pytest.raises(Skip, match="does not take these tensors"):
        make_call("sdpa", learned, Pass.BOTH)


@pytest.mark.parametrize("head", [0, 3])
def test_a_wrong_gradient_of_the_bias_is_found(monkeypatch, head):
    def faulty(inputs):
        bias = inputs.options["bias"].clone()
        bias.register_hook(lambda gradient: gradient * (1 + 0.25 * (torch.arange(4) == head)).to(bias)[:, None, None])
        return subject.attention("torch", inputs._replace(options={"bias": bias}))

    plant_peer(monkeypatch, "faulty", faulty)
    with pytest.raises(AssertionError, match=f"d_bias of head {head}"):
        measure.checked(small("bias"), "faulty", "cpu", Pass.BOTH)


@pytest.mark.parametrize("words", [*MASKS, "dropout0.25"])
def test_a_forward_pass_that_ignores_the_option_is_found(monkeypatch, words):
    plant_peer(monkeypatch, "faulty", lambda inputs: subject.attention("torch", inputs._replace(options={})))
    with pytest.raises(AssertionError, match=r"out\[batch|weights are dropped"):
        measure.checked(small(words), "faulty", "cpu", Pass.FORWARD)


def test_the_gpu_reference_is_memory_efficient_sdpa_where_cudnn_lacks_the_call():
    chosen = [peers.gpu_reference(make_inputs(small(words), "cpu")) for words in ("fp32", *MASKS)]
    assert chosen == ["efficient", "efficient", "cudnn", "cudnn"]
