"""How a call behaves towards its process: memory, streams, graphs, threads and compilations."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from triton.runtime import _allocation

import attnkern
from attnkern.api.attention import problem_of
from attnkern.dispatch.ops import arguments_of
from benchmarks.harness.oracles import oracle
from tests.support.cases import (
    EVERY_OPTION,
    FORWARD_KERNELS,
    KERNELS,
    VARIANTS,
    Case,
    assert_identical,
    attend,
    attend_and_check,
    check_case,
    each_variant,
)
from tests.support.machine import with_peak_bytes

PLAIN = Case(causal=True)
WITH_OPTIONS = Case(70, 150, batch=2, heads=4, kv_heads=2, **EVERY_OPTION, inductor=True)
MANY_TILES = Case(1024, 1024, batch=4, heads=32, kv_heads=8, dim=128, causal=True)
# Eager FlexAttention is a debugging aid of PyTorch's, which promises nothing about graphs or waiting.
ASYNCHRONOUS = [name for name in VARIANTS if name != "flex_eager"]


@pytest.mark.gpu
@each_variant([MANY_TILES, Case(1000, 3000, batch=2, heads=4, kv_heads=2, **EVERY_OPTION)], KERNELS)
def test_allocates_only_its_results(variant, case):
    q, k, v, options = case.inputs()
    # The layout that a model has after its projections, which must not be copied either.
    k = k.transpose(1, 2).contiguous().transpose(1, 2)
    attend(variant, q, k, v, **options)
    (out, lse), peak = with_peak_bytes(lambda: attend(variant, q, k, v, **options))
    assert out.nbytes + lse.nbytes <= peak <= out.nbytes + lse.nbytes + 4096


@pytest.mark.gpu
@each_variant([Case(8200, 8200, causal=True, inductor=True)], ["flex_inductor", "torch"])
def test_scores_are_never_held_whole_even_after_many_lengths(variant, case):
    # After eight recompilations torch.compile would go on unfused, without an error.
    q, k, v, options = case.inputs()
    for length in range(130, 142):
        attend(variant, q[:, :length], k[:, :length], v[:, :length], **options)
    (out, lse), peak = with_peak_bytes(lambda: attend(variant, q, k, v, **options))
    assert peak < case.seq_q * case.seq_k
    oracle.check(out, lse, q, k, v, rows=torch.arange(8199, 0, -61), **options)


@pytest.mark.gpu
@each_variant([PLAIN, WITH_OPTIONS, Case(dim=59), Case(5, 0, sinks=True)], ASYNCHRONOUS)
def test_never_waits_for_the_gpu(variant, case):
    q, k, v, options = case.inputs()
    expected = attend(variant, q, k, v, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = attend(variant, q, k, v, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(result, expected)


@pytest.mark.gpu
@each_variant([PLAIN, WITH_OPTIONS, Case(dim=59)], ASYNCHRONOUS)
def test_cuda_graph_replays_on_new_values(variant, case):
    q, k, v, options = case.inputs()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        attend(variant, q, k, v, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        out, lse = attend(variant, q, k, v, **options)
    for _ in range(2):
        for tensor in (q, k, v, *filter(torch.is_tensor, options.values())):
            tensor.mul_(0.75)
        graph.replay()
        oracle.check(out, lse, q, k, v, **options)


@pytest.mark.gpu
@each_variant([PLAIN, WITH_OPTIONS])
def test_runs_on_the_current_stream(variant, case):
    q, k, v, options = case.inputs()
    attend(variant, q, k, v, **options)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        # The first use of a kernel or a stream may wait for the device, and so hide the fault.
        attend(variant, q.neg_(), k, v, **options)
        # A kernel on any other stream would overtake this delay and read the old q.
        torch.cuda._sleep(100_000_000)
        out, lse = attend(variant, q.neg_(), k, v, **options)
    side.synchronize()
    oracle.check(out, lse, q, k, v, **options)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_variant([PLAIN])
def test_runs_on_the_device_of_its_inputs(variant, case):
    q, k, v, options = case.inputs("cuda:1")
    with torch.cuda.device(0):
        attend_and_check(variant, q, k, v, **options)
        assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@each_variant([MANY_TILES, Case(1000, 1100, batch=4, heads=32, window=(200, 0))], FORWARD_KERNELS)
def test_repeated_calls_are_bit_equal(variant, case):
    # A missing barrier shows as a rare difference.
    q, k, v, options = case.inputs()
    first_out, first_lse = attend_and_check(variant, q, k, v, **options)
    differences = 0
    for _ in range(50):
        out, lse = attend(variant, q, k, v, **options)
        differences += (out != first_out).sum() + (lse != first_lse).sum()
    assert differences == 0


@each_variant([Case(70, 70, causal=True)])
def test_a_call_keeps_nothing_of_the_last_one(variant, case):
    # Same shapes at other addresses, then the same addresses with other options: what a cache might confuse.
    q, k, v, options = case.inputs()
    out, lse = attend(variant, q, k, v, **options)
    attend_and_check(variant, k, v, q, **options)
    attend_and_check(variant, q, k, v, scale=0.3)
    attend_and_check(variant, q[:, :33], k[:, :50], v[:, :50], **options)
    oracle.check(out, lse, q, k, v, **options)


# The interpreter is not thread-safe.
@pytest.mark.gpu
@each_variant([Case(causal=True, sinks=True)], (*FORWARD_KERNELS, "torch"))
def test_two_threads_make_the_first_call_together(variant, case):
    q, k, v, options = case.inputs()
    # No other test has a kernel with float16 sinks alone, so both threads find the cache cold.
    options["sinks"] = options["sinks"].half()
    queries, start = (q, -q), threading.Barrier(2)

    def work(own):
        start.wait()
        return [attend(variant, own, k, v, **options) for _ in range(20)]

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, queries))
    for own, repeats in zip(queries, results, strict=True):
        oracle.check(*repeats[0], own, k, v, **options)
        assert_identical(repeats, repeats[:1] * 20)


@each_variant([Case(70, 70)])
def test_new_thread_needs_no_allocator_and_keeps_the_users(variant, case):
    def allocate(size, alignment, stream):
        return torch.empty(size, dtype=torch.int8, device="cuda")

    def work():
        # Triton's allocator is a context variable, which a new thread starts without.
        check_case(variant, case)
        triton.set_allocator(allocate)
        check_case(variant, case)
        return _allocation._allocator.get()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is allocate


@pytest.mark.gpu
@each_variant([Case(300, 400, batch=2, heads=16, sinks=True)], KERNELS)
def test_all_lengths_share_one_compilation(variant, case, monkeypatch):
    q, k, v, options = case.inputs()
    # No other test has a kernel with float64 sinks, so the first compilation is counted too.
    sinks, compiled = options["sinks"].double(), []
    # The listener also hears of kernels that are read from the cache on disk.
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **event: compiled.append(event["src"].name))
    for seq_k in range(1, 401):
        seq_q, heads, batch = 1 + seq_k * 7 % 300, (1, 3, 16)[seq_k % 3], 1 + seq_k // 150 % 2
        parts = (tensor[:batch, :seq, :heads].contiguous() for tensor, seq in ((q, seq_q), (k, seq_k), (v, seq_k)))
        attend(variant, *parts, causal=seq_k % 2 == 0, sinks=sinks[:heads])
    # Here `hopper` takes its kernel for few keys, but for the longest of the calls that are not causal.
    assert len(compiled) == (2 if variant == "hopper" else 1)


@each_variant([Case(40, 70, batch=2, heads=4, kv_heads=2, **EVERY_OPTION)], FORWARD_KERNELS)
def test_traces_as_one_graph(variant, case):
    q, k, v, options = case.inputs()
    expected = attend(variant, q, k, v, **options)

    def model(q, k, v):
        return attnkern.attention(q, k, v, variant=variant, return_lse=True, **options)

    assert_identical(torch.compile(model, fullgraph=True, backend="aot_eager")(q, k, v), expected)


@pytest.mark.parametrize("variant", FORWARD_KERNELS)
def test_registered_op_describes_its_results(variant):
    q, k, v, _ = Case(20, 30, dim_v=128).inputs()
    attend(variant, q, k, v)
    arguments = arguments_of(problem_of(q, k, v, causal=True, return_lse=True))
    op = getattr(torch.ops.attnkern, f"{variant}_forward")
    torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))
