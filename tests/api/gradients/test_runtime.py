"""How a training step behaves towards its process: memory, streams, graphs, threads and compilations."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import triton
from triton.runtime import _allocation

from tests.support.cases import KERNELS, each_variant
from tests.support.child import Child
from tests.support.grading import check, check_step, train_and_check
from tests.support.machine import with_peak_bytes
from tests.support.replays import until_recorded
from tests.support.training import (
    EVERY_SWITCH,
    EVERY_TERM,
    GROUPED,
    MAIN,
    MAIN_KERNELS,
    OWN,
    PACKING,
    Packed,
    Step,
    backward,
    each_of,
    forward,
    train,
)

PLAIN = Step(200, 300, **GROUPED, causal=True)
WITH_TERMS = Step(70, 150, batch=2, **GROUPED, **EVERY_TERM)
PACKED = Packed((70, 0, 130), (33, 5, 200), **GROUPED, causal=True, outside=(0, 9))
WITH_SWITCHES = Packed((70, 0, 130), (33, 5, 200), **GROUPED, **EVERY_SWITCH)


def _peaks(variant, case):
    """The bytes that the forward pass adds at its peak, and those of the backward pass."""
    call = case.call().with_leaves()
    result, forward_peak = with_peak_bytes(lambda: forward(variant, call))
    result, backward_peak = with_peak_bytes(lambda: backward(result, call))
    assert all(gradient.isfinite().all() for gradient in result[2:5])
    return forward_peak, backward_peak


def _tenth(case):
    if isinstance(case, Packed):
        return replace(case, seq_q=tuple(length // 10 for length in case.seq_q))
    return replace(case, seq_q=case.seq_q // 10, seq_k=case.seq_k // 10)


LONG = Step(131072, 131072, heads=2, kv_heads=1, causal=True)
LONG_PACKED = Packed((100000, 20, 31052), heads=2, kv_heads=1, causal=True)


@pytest.mark.gpu
@each_of(
    ([LONG], KERNELS),
    ([replace(LONG, deterministic=True), replace(LONG, dropout_p=0.1), LONG_PACKED], MAIN_KERNELS),
    # A launch for each operation on each tile is slow, so the longest rows get a window.
    (
        [
            replace(LONG, window=(1000, 0), dropout_p=0.1),
            replace(LONG, seq_q=20480, seq_k=20480),
            replace(LONG_PACKED, window=(700, 0)),
        ],
        ["torch"],
    ),
)
def test_memory_is_linear_in_the_length(variant, case):
    # The first call of a process also allocates what libraries keep.
    _peaks(variant, _tenth(case))
    for short, long in zip(_peaks(variant, _tenth(case)), _peaks(variant, case), strict=True):
        assert 0 < long <= 11 * short


@pytest.mark.gpu
@each_of(
    ([PLAIN, PACKED, WITH_SWITCHES], OWN),
    ([WITH_TERMS, replace(PLAIN, dim=31), Step(5, 0, sinks=True, d_lse=True)], MAIN),
)
def test_training_never_waits_for_the_gpu(variant, case):
    call = case.call()
    train(variant, call)
    torch.cuda.set_sync_debug_mode("error")
    try:
        until_recorded(lambda: train(variant, call))
        result = train(variant, call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check(result, call)


def _captured(variant, call):
    """A graph of both passes, and the result that it fills."""
    call = call._replace(seed=None)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        until_recorded(lambda: train(variant, call))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        result = train(variant, call)
    return graph, result


@pytest.mark.gpu
@each_of(([PLAIN, WITH_TERMS], OWN), ([replace(PLAIN, deterministic=True)], MAIN))
def test_cuda_graph_replays_both_passes_on_new_values(variant, case):
    call = case.call()
    graph, result = _captured(variant, call)
    for _ in range(2):
        for tensor in (*call.inputs, call.d_out):
            tensor.mul_(-0.75)
        graph.replay()
        check(result, call)


@pytest.mark.gpu
@each_variant([Packed((16, 16, 16), **GROUPED, causal=True, outside=(0, 952))], OWN)
def test_cuda_graph_reads_the_offsets_at_each_replay(variant, case):
    call = case.call().with_options(max_seqlen_q=1000, max_seqlen_k=1000)
    graph, result = _captured(variant, call)
    for offsets in ([[0, 900, 900, 1000], [0, 700, 750, 1000]], [[5, 6, 300, 400], [0, 500, 500, 999]]):
        for name, values in zip(PACKING, offsets, strict=False):
            call.options[name].copy_(torch.tensor(values))
        graph.replay()
        check(result, call)


@pytest.mark.gpu
@each_variant([Step(130, 64, dropout_p=0.5)], MAIN)
def test_cuda_graph_draws_a_new_mask_at_each_replay(variant, case):
    call, masks = case.call(), []
    call.v.copy_(torch.eye(64)[:, None])
    graph, result = _captured(variant, call)
    for _ in range(2):
        graph.replay()
        masks.append(result.out.transpose(1, 2) != 0)
        check(result, call, keep=masks[-1])
    assert (masks[0] != masks[1]).float().mean().item() == pytest.approx(0.5, abs=0.03)


@pytest.mark.gpu
@each_of(([PLAIN], OWN), ([WITH_SWITCHES], MAIN))
def test_backward_runs_on_the_stream_of_the_forward_pass(variant, case):
    call = case.call().with_leaves()
    train(variant, call)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        # The first use of a kernel or a stream may wait for the device, and so hide the fault.
        call.d_out.neg_()
        until_recorded(lambda: train(variant, call))
        result = forward(variant, call)
        # A kernel on any other stream would overtake this delay and read the old d_out.
        torch.cuda._sleep(100_000_000)
        call.d_out.neg_()
        result = backward(result, call)
    side.synchronize()
    check(result, call)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_variant([PLAIN, PACKED], MAIN)
def test_trains_on_the_device_of_its_inputs(variant, case):
    with torch.cuda.device(0):
        train_and_check(variant, case.call("cuda:1"))
        assert torch.cuda.current_device() == 0


@each_variant([Step(20, 70, causal=True)], OWN)
def test_backward_in_a_new_thread_needs_no_allocator_and_keeps_the_users(variant, case):
    def allocate(size, alignment, stream):
        return torch.empty(size, dtype=torch.int8, device="cuda")

    def work():
        # Otherwise a GPU's backward pass runs in a thread of autograd's own, as it does in every other test.
        with torch.autograd.set_multithreading_enabled(False):
            check_step(variant, case)
            triton.set_allocator(allocate)
            check_step(variant, case)
        return _allocation._allocator.get()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() is allocate


def _train_twice_in_two_threads(variant, case):
    calls, start = (case.call(), replace(case, seed=1).call()), threading.Barrier(2)

    def work(call):
        start.wait()
        with torch.autograd.set_multithreading_enabled(False):
            return [train(variant, call) for _ in range(2)]

    with ThreadPoolExecutor(2) as pool:
        for call, results in zip(calls, list(pool.map(work, calls)), strict=True):
            for result in results:
                check(result, call)


# The interpreter is not thread-safe. A new process has loaded no kernel, though it may find them on disk.
@pytest.mark.gpu
@each_variant([PLAIN], MAIN_KERNELS)
def test_first_backward_passes_of_a_process_are_right(variant, case):
    with Child() as child:
        child.call(_train_twice_in_two_threads, variant, case)


def _kernels_loaded_by_each_call(variant, cases):
    # The listener also hears of kernels that are read from the cache on disk.
    loaded = []
    triton.knobs.compilation.listener = lambda **event: loaded[-1].append(event["src"].name)
    for case in cases:
        loaded.append([])
        train(variant, case.call())
    return loaded


@pytest.mark.gpu
@each_variant([Step(), Packed((130,))], MAIN_KERNELS)
def test_all_lengths_share_a_few_compilations(variant, case):
    cases = []
    # At this head dim, all of them are few keys to `hopper`.
    for seq_k in range(1, 301):
        seq_q, heads, count = 1 + seq_k * 7 % 300, (1, 3, 16)[seq_k % 3], (1, 2, 3, 16)[seq_k // 80]
        if isinstance(case, Packed):
            sizes = {"seq_q": (seq_q,) + (3,) * (count - 1), "seq_k": (seq_k,) + (5,) * (count - 1)}
        else:
            sizes = {"seq_q": seq_q, "seq_k": seq_k, "batch": min(count, 2)}
        cases.append(replace(case, **sizes, heads=heads, causal=seq_k % 2 == 0))
    with Child() as child:
        first, *later = child.call(_kernels_loaded_by_each_call, variant, cases)
    assert first
    # A dense batch has two kernels for up to 64 keys, and `hopper` one that finishes dQ beside one that does not.
    twice = {"short_backward", "prepare_workspace", "hopper_backward"}
    # Packed tiles of queries and of keys are listed by kernels of one name.
    counts = Counter(itertools.chain(set(first), *later))
    assert {name: count for name, count in counts.items() if count > 1 + (name in twice)} == {}
    if isinstance(case, Packed):
        assert set(itertools.chain(*later)) <= ({*twice, "finish_query_gradient"} if variant == "hopper" else set())
