"""What is particular to the Flex variants: what they compile, that they stay fused, and what they refuse."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.flop_counter import FlopCounterMode

import attnkern
from attnkern.flex.backend import inductor
from benchmarks.harness.oracles import oracle

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def inputs(batch=2, seq_q=200, seq_k=300, heads=6, kv_heads=2, dim=64, dim_v=64, dtype=torch.bfloat16):
    torch.manual_seed(0)
    shapes = (batch, seq_q, heads, dim), (batch, seq_k, kv_heads, dim), (batch, seq_k, kv_heads, dim_v)
    return [torch.randn(shape, dtype=dtype, device=DEVICE) for shape in shapes]


def check(variant, q, k, v, return_lse=False, **options):
    if variant == "flex_inductor" and q.is_cpu and (reasons := attnkern.explain(*inputs())[variant]):
        pytest.skip(reasons[0])
    result = attnkern.attention(q, k, v, variant=variant, return_lse=return_lse, **options)
    out, lse = result if return_lse else (result, None)
    assert out.is_contiguous()
    oracle.check(out, lse, q, k, v, **options)


def compilations():
    return counters["stats"]["unique_graphs"]


def unallocated(*shape, dtype=torch.bfloat16, device=DEVICE):
    return torch.empty((), dtype=dtype, device=device).expand(shape)


@pytest.fixture
def traced_only(monkeypatch):
    """Stops after Dynamo, which is what counts recompilations, and records each graph that it hands over."""
    graphs, compile_ = [], torch.compile

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(inductor, "_COMPILED", {})
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=backend, **options))
    return graphs


def test_importing_and_explaining_load_no_compiler():
    script = (
        "import sys, torch, attnkern; q = torch.ones(1, 1, 1, 16); attnkern.explain(q, q, q);"
        "assert not {'torch._dynamo', 'torch._inductor'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.slow
def test_lengths_batches_and_windows_share_one_compilation():
    check("flex_inductor", *inputs(), causal=True)
    before = compilations()
    for batch, seq_q, seq_k in [(2, 130, 130), (3, 129, 2), (6, 257, 64), (2, 700, 515), (4, 256, 1000)]:
        for window in [None, (None, 0), (0, 0), (seq_q // 3, 5), (260, None)]:
            check("flex_inductor", *inputs(batch, seq_q, seq_k), window=window)
    assert compilations() == before


@pytest.mark.slow
def test_scales_caps_and_slopes_share_one_compilation():
    def run(batch, seq_q, scale, softcap):
        q, k, v = inputs(batch, seq_q, dim=5, dim_v=31, dtype=torch.float32)
        options = {"scale": scale, "softcap": softcap, "alibi_slopes": torch.rand(batch, 6, device=DEVICE)}
        if DEVICE == "cuda":
            options |= {"sinks": torch.randn(6, device=DEVICE), "return_lse": True}
        check("flex_inductor", q, k, v, causal=True, **options)

    run(2, 200, 0.3, 30.0)
    before = compilations()
    for arguments in [(3, 130, 0.0, 1.0), (6, 450, -0.125, 2.5), (2, 300, 1.0, 1.0)]:
        run(*arguments)
    assert compilations() == before


def test_views_share_the_compilation_of_dense_tensors():
    q, k, v = inputs()
    check("flex_inductor", q, k, v)
    before = compilations()
    check("flex_inductor", q[:, :150], k[:, ::2], v[:, 150:])
    check("flex_inductor", q.transpose(1, 2).contiguous().transpose(1, 2), k[:1].expand_as(k), torch.cat([v, v])[2:])
    check("flex_inductor", q, k, k)
    with torch.autocast(DEVICE, torch.float16):
        out = attnkern.attention(q, k, v, variant="flex_inductor")
    oracle.check(out, None, q, k, v)
    assert compilations() == before


def test_threads_agree_with_the_oracle():
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda seq: check("flex_inductor", *inputs(seq_q=seq), causal=True), range(130, 138)))


@pytest.mark.parametrize(("variant", "fullgraph"), [("flex_eager", False), ("flex_inductor", True)])
def test_runs_inside_the_callers_compile(variant, fullgraph):
    def attend(q, k, v):
        return attnkern.attention(q, k, v, causal=True, variant=variant)

    check(variant, *inputs(), causal=True)
    compiled = torch.compile(attend, fullgraph=fullgraph, dynamic=True, backend="aot_eager")
    for seq_q in (140, 200):
        q, k, v = inputs(seq_q=seq_q)
        oracle.check(compiled(q, k, v), None, q, k, v, causal=True)


@pytest.mark.slow
def test_more_kinds_than_the_recompile_limit_are_all_compiled_and_kept(traced_only):
    # The harness raises it for the whole process. `monkeypatch` would undo this by deleting the setting.
    limit = 8
    with torch._dynamo.config.patch(recompile_limit=limit):
        for _ in range(2):
            for heads in range(1, 14):
                check("flex_inductor", *inputs(2, 4, 4, heads, 1))
        assert len(traced_only) == 13 > limit
        assert torch._dynamo.config.recompile_limit == limit


def test_reaching_the_recompile_limit_compiles_again(traced_only):
    with torch._dynamo.config.patch(recompile_limit=1):
        check("flex_inductor", *inputs())
        with torch.inference_mode():
            check("flex_inductor", *inputs())
    assert len(traced_only) == 2


def test_a_disabled_compiler_is_an_error():
    with torch.compiler.set_stance("force_eager"), pytest.raises(attnkern.Unsupported, match="switched off"):
        check("flex_inductor", *inputs())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dim", "dim_v", "dtype", "seq_q"),
    [(128, 128, torch.bfloat16, 256), (64, 256, torch.float16, 1), (256, 256, torch.float32, 129)],
)
def test_tiles_fit_in_shared_memory(dim, dim_v, dtype, seq_q):
    check("flex_inductor", *inputs(1, seq_q, 384, dim=dim, dim_v=dim_v, dtype=dtype), causal=True, return_lse=True)


@pytest.mark.gpu
def test_a_captured_graph_replays_on_new_values():
    q, k, v = inputs()
    check("flex_inductor", q, k, v, causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attnkern.attention(q, k, v, window=(77, 0), variant="flex_inductor")
    q.normal_()
    graph.replay()
    oracle.check(out, None, q, k, v, window=(77, 0))


def test_eager_runs_every_option_without_a_warning(monkeypatch):
    monkeypatch.setattr("torch.nn.attention.flex_attention._WARNINGS_SHOWN", set())
    q, k, v = inputs(seq_q=140, seq_k=33, dim=5, dim_v=31)
    sinks = torch.tensor([0.5, -1, 200, -torch.inf, 0, 3], device=DEVICE)
    options = {"scale": -0.3, "softcap": 4.0, "alibi_slopes": torch.rand(6, device=DEVICE), "sinks": sinks}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check("flex_eager", q, k, v, window=(9, 0), return_lse=True, **options)
    assert not [warning for warning in caught if "flex_attention" in str(warning.message)]


def test_eager_refuses_scores_that_do_not_fit():
    q = unallocated(8, 93600, 16, 64)
    (reason,) = attnkern.explain(q, q, q)["flex_eager"]
    assert "8 x 16 x 93600 x 93600" in reason and "GiB" in reason


@pytest.mark.parametrize("variant", ["flex_eager", "flex_inductor"])
def test_float64_is_refused(variant):
    with pytest.raises(attnkern.Unsupported, match="float64"):
        attnkern.attention(*inputs(dtype=torch.float64), variant=variant)


@pytest.mark.parametrize("variant", ["flex_eager", "flex_inductor"])
def test_a_cache_is_refused_for_that_reason_alone(variant):
    q, cache = unallocated(2, 1, 16, 64), unallocated(2, 2**24, 16, 64)
    (reason,) = attnkern.explain(q, cache, cache, cache_seqlens=torch.tensor([3, 4], device=DEVICE))[variant]
    assert "no cache" in reason


@pytest.mark.parametrize("packed", [False, True])
def test_fp8_inputs_are_descaled_and_run_in_float32(packed):
    q, k, v = (x.to(torch.float8_e4m3fn) for x in inputs(seq_q=20, seq_k=30))
    descales = torch.rand(3, 2, 2, device=DEVICE)
    options = dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    options |= {"out_dtype": torch.float32, "variant": "flex_eager"}
    if packed:
        offsets = torch.arange(3, device=DEVICE)
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        out = attnkern.varlen_attention(*tokens, offsets * 20, offsets * 30, 20, 30, **options).view(q.shape)
    else:
        out = attnkern.attention(q, k, v, **options)
    by_head = (descales[0].repeat_interleave(3, 1), descales[1], descales[2])
    oracle.check(
        out, None, *(x.float() * descale[:, None, :, None] for x, descale in zip((q, k, v), by_head, strict=True))
    )


def test_float32_output_of_16_bit_inputs_was_never_rounded():
    q, k, v = inputs(seq_q=20, seq_k=30)
    out = attnkern.attention(q, k, v, out_dtype=torch.float32, variant="flex_eager")
    oracle.check(out, None, q.float(), k.float(), v.float())


@pytest.mark.parametrize("options", [{"return_lse": True}, {"sinks": torch.zeros(2)}])
def test_the_cpu_kernel_refuses_what_needs_an_lse(options):
    q = unallocated(1, 8, 2, 64, device="cpu")
    with pytest.raises(attnkern.Unsupported, match="no lse on a CPU"):
        attnkern.attention(q, q, q, variant="flex_inductor", **options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ((65536, 2, 1, 16), "grid"),
        ((1, 2, 65536, 16), "grid"),
        ((1, 2, 1, 512), "head dim"),
        ((1, 2**24, 1, 128), "32-bit"),
    ],
)
def test_the_gpu_kernel_refuses_what_it_cannot_launch(shape, reason):
    q = unallocated(*shape)
    assert reason in "; ".join(attnkern.explain(q, q, q)["flex_inductor"])


def test_block_lists_of_many_gigabytes_are_refused():
    q = unallocated(1, 2**22, 1, 16)
    assert "block lists" in "; ".join(attnkern.explain(q, q, q)["flex_inductor"])


def _export(attend, tensors):
    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return attend(*tensors)

    torch.export.export(Model(), tuple(tensors))


def _count_flops(attend, tensors):
    with FlopCounterMode(display=False):
        attend(*tensors)


@pytest.mark.parametrize(
    ("variant", "trace"), [("flex_eager", _export), ("flex_inductor", _export), ("flex_inductor", _count_flops)]
)
def test_a_traced_call_leaves_later_calls_alone(variant, trace):
    tensors = inputs(seq_q=211, seq_k=307)
    if reasons := attnkern.explain(*tensors)[variant]:
        pytest.skip(reasons[0])
    trace(lambda *tensors: attnkern.attention(*tensors, variant=variant), tensors)
    check(variant, *tensors)
