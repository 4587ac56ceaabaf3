"""The backward pass of the Flex variants: its values, what it compiles, and how it sits in autograd."""

from itertools import chain

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import attnkern
from attnkern.api.attention import problem_of
from attnkern.flex.backend import inductor, passes, support
from benchmarks.harness.oracles import gradient_oracle
from tests.flex.test_backend import DEVICE, compilations, inputs, unallocated

EAGER = "flex_eager"
BOTH = [EAGER, pytest.param("flex_inductor", marks=pytest.mark.gpu)]


def leaves(*arguments, **keywords):
    return [tensor.requires_grad_() for tensor in inputs(*arguments, **keywords)]


def every_option(batch):
    sinks = torch.tensor([0.5, -1, 200, -torch.inf, 0, 3], device=DEVICE, requires_grad=True)
    return {"scale": -0.3, "softcap": 4.0, "alibi_slopes": torch.rand(batch, 6, device=DEVICE), "sinks": sinks}


def check(variant, q, k, v, return_lse=False, deterministic=False, **options):
    result = attnkern.attention(q, k, v, variant=variant, return_lse=return_lse, deterministic=deterministic, **options)
    results = result if return_lse else (result,)
    d_results = [torch.randn_like(tensor) for tensor in results]
    wanted = [q, k, v, options["sinks"]] if "sinks" in options else [q, k, v]
    gradients = torch.autograd.grad(results, wanted, d_results)
    gradient_oracle.check(gradients, q, k, v, *d_results, **options)
    return gradients


@pytest.fixture
def unfused(monkeypatch):
    """Lets flex_inductor train on any device: everything before Inductor runs, and then the graph runs as it stands."""
    compile_ = torch.compile
    monkeypatch.setattr(inductor, "_COMPILED", {})
    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: compile_(f, backend="aot_eager", **rest))
    monkeypatch.setattr(support, "inductor_objections", support.eager_objections)


@pytest.fixture
def forward_passes(monkeypatch):
    calls, forward = [], passes.forward
    monkeypatch.setattr(passes, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    return calls


def check_lengths_and_windows_share_one_compilation():
    check("flex_inductor", *leaves(), causal=True)
    before = compilations()
    for batch, seq_q, seq_k in [(2, 130, 130), (3, 129, 2), (2, 400, 257)]:
        for window in [None, (None, 0), (seq_q // 3, 5)]:
            check("flex_inductor", *leaves(batch, seq_q, seq_k), window=window)
    assert compilations() == before


def check_values_share_one_compilation():
    def run(batch, seq_q, seq_k, **changed):
        tensors = leaves(batch, seq_q, seq_k, dim=5, dim_v=31, dtype=torch.float32)
        check("flex_inductor", *tensors, return_lse=True, deterministic=True, **every_option(batch) | changed)

    run(2, 200, 33, window=(9, 0))
    before = compilations()
    run(3, 130, 150, scale=0.0, softcap=1.0)
    run(2, 257, 140, scale=1.0, softcap=30.0, causal=True)
    assert compilations() == before


SHARING = [check_lengths_and_windows_share_one_compilation, check_values_share_one_compilation]


@pytest.mark.parametrize("check_sharing", SHARING)
def test_traced(unfused, check_sharing):
    check_sharing()
    assert len(inductor._COMPILED) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("check_sharing", SHARING)
def test_fused(check_sharing):
    check_sharing()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "dim_v", "dtype", "seq_q"),
    [(128, 128, torch.bfloat16, 256), (64, 256, torch.float16, 1), (256, 256, torch.float32, 129)],
)
def test_tiles_fit_in_shared_memory(dim, dim_v, dtype, seq_q):
    check("flex_inductor", *leaves(1, seq_q, 384, dim=dim, dim_v=dim_v, dtype=dtype), causal=True, return_lse=True)


@pytest.mark.gpu
def test_a_long_backward_pass_is_small_repeatable_and_never_waits():
    q, k, v = leaves(seq_q=8200, seq_k=8200)
    out = attnkern.attention(q, k, v, causal=True, variant="flex_inductor")
    d_out = torch.randn_like(out)
    expected = torch.autograd.grad(out, (q, k, v), d_out, retain_graph=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = torch.autograd.grad(out, (q, k, v), d_out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 2 * (q.nbytes + k.nbytes + v.nbytes)
    assert all(map(torch.equal, again, expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_eager_with_every_option_and_empty_rows(dtype):
    tensors = leaves(seq_q=140, seq_k=33, dim=5, dim_v=31, dtype=dtype)
    check(EAGER, *tensors, window=(9, 0), return_lse=True, **every_option(2))


@pytest.mark.parametrize("variant", BOTH)
def test_any_output_gradient_and_a_retained_graph(variant, forward_passes):
    q, k, v = leaves()
    out = attnkern.attention(q, k, v, causal=True, variant=variant)
    dense = torch.randn_like(out)
    for d_out in (dense, torch.cat([dense, dense])[::2], out.new_ones(()).expand_as(out), dense):
        gradients = torch.autograd.grad(out, (q, k, v), d_out, retain_graph=True)
        gradient_oracle.check(gradients, q, k, v, d_out, causal=True)
    assert len(forward_passes) == 1


def test_head_major_tensors(unfused):
    q, k, v = (tensor.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for tensor in inputs())
    d_out = torch.randn_like(q)
    gradients = torch.autograd.grad(attnkern.attention(q, k, v, variant="flex_inductor"), (q, k, v), d_out)
    gradient_oracle.check(gradients, q, k, v, d_out)


def _checkpointed(attend):
    return lambda *tensors: checkpoint(attend, *tensors, use_reentrant=False)


def _compiled(attend):
    return torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.mark.parametrize("wrap", [_checkpointed, _compiled])
@pytest.mark.parametrize("variant", BOTH)
def test_wrapped_and_under_autocast(variant, wrap):
    q, k, v = leaves()
    d_out = torch.randn_like(q)
    with torch.autocast(DEVICE, torch.float16):
        out = wrap(lambda *tensors: attnkern.attention(*tensors, causal=True, variant=variant))(q, k, v)
        gradients = torch.autograd.grad(out, (q, k, v), d_out)
    gradient_oracle.check(gradients, q, k, v, d_out, causal=True)


def test_a_call_exported_without_gradients_can_be_trained_through():
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return attnkern.attention(q, k, v, variant=EAGER)

    q, k, v = leaves()
    out = torch.export.export(Model(), tuple(inputs())).module()(q, k, v)
    d_out = torch.randn_like(out)
    gradient_oracle.check(torch.autograd.grad(out, (q, k, v), d_out), q, k, v, d_out)


@pytest.mark.parametrize("variant", BOTH)
def test_opcheck(variant):
    op = getattr(torch.ops.attnkern, f"{variant}_forward")
    options = every_option(2) if variant == EAGER else {}
    results = torch.library.opcheck(op, tuple(problem_of(*leaves(), causal=True, return_lse=True, **options))[:-2])
    assert set(results.values()) == {"SUCCESS"}


def test_the_cpu_kernel_refuses_gradients():
    q = unallocated(1, 8, 2, 64, device="cpu").requires_grad_()
    with pytest.raises(attnkern.Unsupported, match="no backward pass on a CPU"):
        attnkern.attention(q, q, q, variant="flex_inductor")


def test_eager_counts_the_memory_of_its_backward_pass():
    q, k, v = inputs()
    assert support.eager_bytes(problem_of(*leaves())) > 1.5 * support.eager_bytes(problem_of(q, k, v))


@pytest.mark.parametrize("variant", [EAGER, "flex_inductor"])
def test_dropout_is_refused(variant):
    with pytest.raises(attnkern.Unsupported, match="has no dropout"):
        attnkern.attention(*inputs(), dropout_p=0.1, variant=variant)


def test_eager_results_may_be_changed_in_place():
    out, lse = attnkern.attention(*leaves(), return_lse=True, variant=EAGER)
    expected = [2 * out, 2 * lse]
    assert all(map(torch.equal, (out.mul_(2), lse.mul_(2)), expected))


def test_an_infinite_sink_takes_the_gradient_of_the_lse():
    q, k, v = leaves()
    sinks = torch.full((6,), torch.inf, device=DEVICE, requires_grad=True)
    out, lse = attnkern.attention(q, k, v, sinks=sinks, return_lse=True, variant=EAGER)
    d_lse = torch.randn_like(lse)
    *d_qkv, d_sinks = torch.autograd.grad((out, lse), (q, k, v, sinks), (torch.randn_like(out), d_lse))
    assert not any(gradient.any() for gradient in d_qkv)
    torch.testing.assert_close(d_sinks, d_lse.sum((0, 2)))


def test_the_kernels_get_block_lists_and_captured_tensors_as_inputs_of_the_graph(monkeypatch):
    """Inductor gives a computed list strides that its kernel misreads, and cannot capture a computed tensor."""
    handed, compile_ = [], torch.compile

    def collect(graph, _):
        for node in graph.graph.nodes:
            if "flex_attention" in str(node.target):
                tuples = [argument for argument in node.args if isinstance(argument, tuple)]
                handed.append([x for x in chain(*tuples) if isinstance(x, torch.fx.Node) and x.op != "get_attr"])
        return graph

    backend = aot_autograd(fw_compiler=collect)
    monkeypatch.setattr(inductor, "_COMPILED", {})
    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: compile_(f, backend=backend, **rest))
    monkeypatch.setattr(support, "inductor_objections", support.eager_objections)
    ids = torch.arange(70, device=DEVICE) // torch.tensor([[9], [31]], device=DEVICE)
    check("flex_inductor", *leaves(2, 70, 70), mask_mod=lambda b, h, i, j: ids[b, i] == ids[b, j])
    assert len(handed) == 2
    assert [node for node in chain(*handed) if node.op != "placeholder"] == []
