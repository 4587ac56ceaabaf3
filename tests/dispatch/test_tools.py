"""PyTorch's tools around a call: the FLOP counter, selective checkpointing and the ONNX exporter."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import attnkern
from attnkern.compat.sdpa import scaled_dot_product_attention
from attnkern.triton.backend import TritonBackend
from tests.support import plain
from tests.support.machine import DEVICE
from tests.support.plain import assert_as_float64, both_passes, draw


def _flops(function, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **options)
    return counter.get_total_flops()


@pytest.mark.parametrize("variant", ["triton", "torch"])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "bias": torch.zeros(9, device=DEVICE)}], ids=["plain", "mods"]
)
def test_flops_are_those_of_sdpa(variant, options):
    tensors = draw((2, 6, 4, 16), (2, 9, 2, 16), (2, 9, 2, 32))
    attend = partial(attnkern.attention, variant=variant, **options)
    with sdpa_kernel(SDPBackend.MATH):
        by_head = (x.transpose(1, 2) for x in tensors)
        forward = _flops(torch.nn.functional.scaled_dot_product_attention, *by_head, enable_gqa=True)
    assert _flops(attend, *tensors) == _flops(attend, *tensors, out=draw((2, 6, 4, 32))[0]) == forward
    # A fused backward pass computes the scores again.
    assert _flops(both_passes, attend, *tensors) == 3 * forward + 2 * (2 * 4 * 6 * 9) * 16


def test_flops_of_the_adapter_are_those_of_sdpa():
    tensors = draw((2, 4, 6, 16), (2, 4, 9, 16), (2, 4, 9, 32))
    with sdpa_kernel(SDPBackend.MATH):
        expected = _flops(torch.nn.functional.scaled_dot_product_attention, *tensors)
    assert _flops(scaled_dot_product_attention, *tensors) == expected > 0


def test_flops_follow_the_lengths():
    (q, cache), per_pair = draw((9, 2, 16), (2, 20, 2, 16)), 2 * 2 * (16 + 16)
    offsets = torch.tensor([0, 2, 9], device=DEVICE)
    assert _flops(attnkern.varlen_attention, q, q, q, offsets, offsets, 7, 7) == (2 * 2 + 7 * 7) * per_pair
    assert _flops(attnkern.kvcache_attention, q[:2, None], cache, cache, offsets[1:]) == (2 + 9) * per_pair
    q, offsets = q.to("meta"), offsets.to("meta")
    assert _flops(attnkern.varlen_attention, q, q, q, offsets, offsets, 7, 7) == 9 * 7 * per_pair


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("has_bias", [False, True], ids=["plain", "mods"])
def test_selective_checkpointing_saves_the_listed_ops(monkeypatch, has_bias, is_compiled):
    passes, forward = [], TritonBackend.forward
    monkeypatch.setattr(TritonBackend, "forward", lambda self, problem: passes.append(1) or forward(self, problem))
    x, bias = draw((1, 9, 2, 16), (9, 9))
    options = {"bias": bias} if has_bias else {}

    def layer(attend, x):
        return attend(x.sin(), x.cos(), x, **options).tanh()

    exact = both_passes(partial(layer, plain.attention), x, dtype=torch.float64)
    for saved, expected in ((list(attnkern.forward_ops()), 1), ([], 2)):
        passes.clear()
        torch.compiler.reset()
        contexts = partial(create_selective_checkpoint_contexts, saved)

        def step(x, contexts=contexts):
            attend = partial(attnkern.attention, variant="triton")
            return checkpoint(lambda x: layer(attend, x), x, use_reentrant=False, context_fn=contexts)

        step = torch.compile(step, backend="aot_eager", fullgraph=True) if is_compiled else step
        assert_as_float64(both_passes(step, x), exact)
        assert len(passes) == expected


def test_selective_checkpointing_saves_the_adapters_op():
    (x,), contexts = draw((1, 2, 9, 16)), partial(create_selective_checkpoint_contexts, list(attnkern.forward_ops()))

    def layer(x, attend=scaled_dot_product_attention):
        return attend(x.sin(), x.cos(), x, is_causal=True).tanh()

    saving, recomputing = (partial(checkpoint, layer, use_reentrant=False, **k) for k in ({"context_fn": contexts}, {}))
    exact = partial(layer, attend=torch.nn.functional.scaled_dot_product_attention)
    assert_as_float64(both_passes(saving, x), both_passes(exact, x, dtype=torch.float64))
    assert _flops(both_passes, saving, x) == _flops(both_passes, layer, x) < _flops(both_passes, recomputing, x)


class _Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, extra):
        return self.function(q, k, extra)


def _inputs(name, length):
    q, k, sinks = (x.cpu() for x in draw((2, length, 4, 16), (2, length + 3, 2, 16), (4,)))
    keep = torch.arange(length + 3) < torch.tensor([0, 5])[:, None, None, None]
    return q, k, {"dense": sinks, "packed": torch.tensor([0, 2, length]), "sdpa": keep}[name]


EXPORTED = {
    "dense": lambda q, k, sinks: attnkern.attention(q, k, k, causal=True, softcap=5.0, sinks=sinks),
    "packed": lambda q, k, cu: attnkern.varlen_attention(q[0], k[0], k[0], cu, cu, 64, 64, causal=True),
    "sdpa": lambda q, k, keep: scaled_dot_product_attention(
        q.transpose(1, 2), k.transpose(1, 2), k.transpose(1, 2), keep, enable_gqa=True
    ),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", EXPORTED)
def test_an_onnx_export_runs_at_other_lengths(name):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    any_size = torch.export.Dim.DYNAMIC
    shapes = {1: any_size}, {1: any_size}, {3: any_size} if name == "sdpa" else None
    program = torch.onnx.export(_Calls(EXPORTED[name]).eval(), _inputs(name, 6), dynamic_shapes=shapes, verbose=False)
    q, k, extra = _inputs(name, 11)
    feeds = {"q": q.numpy(), "k": k.numpy(), "extra": extra.numpy()}
    (out,) = runtime.InferenceSession(program.model_proto.SerializeToString()).run(None, feeds)
    assert_as_float64(torch.from_numpy(out), EXPORTED[name](q.double(), k.double(), extra))
