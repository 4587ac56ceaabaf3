"""How a call with mods behaves towards its process: what it remembers, compiles, allocates and waits for."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import triton

import attnkern
from benchmarks.harness.oracles import oracle
from benchmarks.harness.oracles.mod_oracle import Origin
from tests.support.cases import Case, assert_identical, attend, attend_and_check, each_variant, require
from tests.support.grading import check, cut
from tests.support.machine import ON_GPU, with_peak_bytes
from tests.support.mods import (
    EVERY_MOD,
    MAIN_AND_EAGER,
    ONE_KERNEL,
    Modded,
    Mods,
    check_modded,
    check_with,
    checkers,
    curved,
    differentiate,
    documents,
    learned,
    train_with,
)
from tests.support.training import EVERY_TERM, GROUPED, MAIN, MAIN_KERNELS, Packed, Result, Step, each_of, forward
from tests.support.training import attend as attend_call

IN_DOCUMENTS = Modded(Step(600, 600, **GROUPED, inductor=True) if ON_GPU else Step(9, 300, heads=1), documents)
WITH_EVERY_TERM = Modded(Step(40, 70, batch=2, **GROUPED, **EVERY_TERM), *EVERY_MOD)
PACKED = Modded(Packed((40, 0, 70), (33, 5, 90), **GROUPED), documents, curved)
AND_INDUCTOR = ["flex_inductor"] * ON_GPU


def _one_document(ids):
    return torch.zeros_like(ids)


def _many_documents(ids):
    """Blocks that are full in one document are empty here, or partial."""
    return torch.arange(ids.shape[1], dtype=ids.dtype, device=ids.device).expand_as(ids) // 50


WRITES = {
    "in_place": lambda ids, values: ids.copy_(values),
    "through_data": lambda ids, values: ids.data.copy_(values),
    "new_storage": lambda ids, values: setattr(ids, "data", values.contiguous()),
}


@pytest.mark.parametrize("write", WRITES)
@each_of(([IN_DOCUMENTS], (*MAIN_AND_EAGER, *AND_INDUCTOR)))
def test_new_captured_values_are_never_missed(variant, case, write):
    call, mods = case.call_and_mods()
    ids = mods.tensors["ids"]
    for values in (_many_documents, _one_document, _many_documents):
        WRITES[write](ids, values(ids))
        check(train_with(variant, call, mods)[0] if ON_GPU else forward(variant, call), call)


@each_of(([IN_DOCUMENTS], (*MAIN, *AND_INDUCTOR)))
def test_new_values_in_an_inference_tensor_are_never_missed(variant, case):
    with torch.inference_mode():
        call, mods = case.call_and_mods()
        for values in (_many_documents, _one_document):
            mods.tensors["ids"].copy_(values(mods.tensors["ids"]))
            check(forward(variant, call), call)


@each_variant([Case(9, 150, heads=1)], (*ONE_KERNEL, "flex_eager"))
def test_a_number_that_changes_in_a_closure_is_never_missed(variant, case):
    q, k, v, _ = case.inputs()

    def mask_mod(b, h, q_idx, kv_idx):
        return kv_idx < end

    for end in (5, 140):  # noqa: B007
        attend_and_check(variant, q, k, v, mask_mod=mask_mod)


@each_variant([Modded(Step(9, 140, heads=1), checkers)], MAIN_AND_EAGER)
def test_one_mask_serves_other_shapes_and_bands(variant, case):
    mods = case.mods()
    for change in ({}, {"seq_k": 290}, {"seq_q": 150}, {"heads": 2}, {"batch": 2}, {"seq_q": 150, "causal": True}):
        call = replace(case.case, **change).call().with_options(**mods.options)
        check(train_with(variant, call, mods)[0] if ON_GPU else forward(variant, call), call)


@each_of(([IN_DOCUMENTS], (*MAIN_AND_EAGER, *AND_INDUCTOR)))
def test_backward_uses_the_mask_of_its_own_forward_pass(variant, case):
    (call, mods), (other, other_mods) = case.call_and_mods(), case.call_and_mods()
    mods.tensors["ids"].copy_(_one_document(mods.tensors["ids"]))
    other_mods.tensors["ids"].copy_(_many_documents(mods.tensors["ids"]))
    call = call.with_leaves()
    result = forward(variant, call)
    forward(variant, other.with_leaves())
    check_with(differentiate(result, call, mods), call, mods)


@each_variant([IN_DOCUMENTS], ONE_KERNEL)
def test_a_change_between_the_passes_is_an_error(variant, case):
    call, mods = case.call_and_mods()
    call = call.with_leaves()
    result = forward(variant, call)
    mods.tensors["ids"].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        differentiate(result, call, mods)


@each_of(([WITH_EVERY_TERM], ONE_KERNEL), ([PACKED], ONE_KERNEL if ON_GPU else ["torch"]))
def test_traces_as_one_graph_and_follows_captured_values(variant, case):
    call, mods = case.call_and_mods()
    call = call.with_leaves()
    require(variant, *call[:3], **call.options)
    torch._dynamo.reset()
    model = torch.compile(lambda call: attend_call(variant, call), fullgraph=True, backend="aot_eager")
    model(call)
    for tensor in mods.tensors.values():
        tensor.data.copy_(tensor.detach().flip(-1))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_with(differentiate(Result(*model(call)), call, mods), call, mods)


@pytest.mark.gpu
@pytest.mark.timeout(240, method="thread")
def test_inductors_own_cuda_graphs_follow_captured_values():
    call, mods = IN_DOCUMENTS.call_and_mods()
    model = torch.compile(lambda call: attend_call(None, call), fullgraph=True, mode="reduce-overhead")
    # A warm-up, the capture, and two replays.
    for values in (_many_documents, _one_document) * 2:
        mods.tensors["ids"].copy_(values(mods.tensors["ids"]))
        check(Result(*model(call)), call)


_MANY_HEADS = {"heads": 32, "kv_heads": 16}
MORE_TILES_THAN_PROGRAMS = [
    Modded(Step(1100, 1100, batch=2, **_MANY_HEADS), checkers),
    Modded(Step(1100, 1100, batch=2, **_MANY_HEADS), documents),
    Modded(Packed((900, 0, 70, 1300), **_MANY_HEADS), documents, curved),
]


@pytest.mark.gpu
@each_variant(MORE_TILES_THAN_PROGRAMS, ["hopper"])
def test_every_call_on_kept_lists_computes_every_tile(variant, case):
    call, _ = case.call_and_mods()
    # All are alive at once, so none inherits the memory of a right result.
    results = [forward(variant, call) for _ in range(3)]
    check(results[0], call)
    assert_identical(results, results[:1] * 3)


@pytest.mark.gpu
@each_of(([IN_DOCUMENTS, Modded(Step(**GROUPED), learned), PACKED], MAIN_KERNELS))
def test_new_values_and_sizes_compile_nothing(variant, case, monkeypatch):
    train_with(variant, *case.call_and_mods())
    # The listener also hears of kernels that are read from the cache on disk.
    compiled = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **event: compiled.append(event["src"].name))
    for seed, length in enumerate((2, 16, 17, 64, 127, 128, 129, 256, 300, 512, 1000, 1024)):
        lengths = (length + 3, length)
        sizes = {"seq_q": lengths, "seq_k": lengths} if case is PACKED else {"seq_q": length, "seq_k": length + seed}
        train_with(variant, *Modded(replace(case.case, **sizes, seed=seed), *case.recipes).call_and_mods())
    # Up to 64 dense keys have a kernel of their own, and without a mask `hopper` may finish dQ in its main one.
    by_length = [] if case is PACKED else ["short_backward"]
    if case not in (IN_DOCUMENTS, PACKED):
        by_length += ["prepare_workspace", "hopper_backward", "finish_query_gradient"]
    assert Counter(compiled) <= Counter(by_length)


@pytest.mark.gpu
@each_of(([IN_DOCUMENTS, WITH_EVERY_TERM, PACKED], MAIN), ([IN_DOCUMENTS], AND_INDUCTOR))
def test_never_waits_for_the_gpu(variant, case):
    train_with(variant, *case.call_and_mods())
    # Other values, so that whatever is kept has to be made again.
    call, mods = Modded(replace(case.case, seed=1), *case.recipes).call_and_mods()
    torch.cuda.set_sync_debug_mode("error")
    try:
        outcome = train_with(variant, call, mods)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check_with(outcome, call, mods)


def _side_stream():
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


@pytest.mark.gpu
@each_of(([IN_DOCUMENTS, WITH_EVERY_TERM, PACKED], MAIN_KERNELS), ([IN_DOCUMENTS], AND_INDUCTOR))
def test_cuda_graph_replays_both_passes_on_new_captured_values(variant, case):
    (call, mods), side = case.call_and_mods(), _side_stream()
    with torch.cuda.stream(side):
        train_with(variant, call, mods)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        outcome = train_with(variant, call, mods)
    for values in (_many_documents, _one_document):
        for name, tensor in mods.tensors.items():
            tensor.data.copy_(values(tensor) if name == "ids" else -0.75 * tensor.detach())
        graph.replay()
        check_with(outcome, call, mods)
        # Nor may the graph's work corrupt a plain call.
        check(forward(variant, call), call)


@pytest.mark.gpu
@each_variant([Modded(Step(333, 555, **GROUPED), checkers)], MAIN_KERNELS)
def test_lists_first_built_during_a_capture_are_not_used_outside_it(variant, case):
    (call, _), side = case.call_and_mods(), _side_stream()
    # Compiles the kernels, on other lengths.
    forward(variant, Modded(replace(case.case, seq_k=554), checkers).call_and_mods()[0])
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        result = forward(variant, call)
    check(forward(variant, call), call)
    graph.replay()
    check(result, call)


@pytest.mark.gpu
@each_of(([IN_DOCUMENTS, Modded(Step(444, 666, **GROUPED), checkers)], MAIN_KERNELS))
def test_a_stream_never_reads_lists_that_another_has_yet_to_build(variant, case):
    forward(variant, Modded(replace(case.case, seq_q=200), *case.recipes).call_and_mods()[0])
    call, _ = Modded(replace(case.case, seq_q=case.seq_q + 1), *case.recipes).call_and_mods()
    slow, fast = _side_stream(), _side_stream()
    with torch.cuda.stream(slow):
        torch.cuda._sleep(200_000_000)
        late = forward(variant, call)
    with torch.cuda.stream(fast):
        early = forward(variant, call)
    torch.cuda.synchronize()
    check(early, call)
    assert_identical(late, early)


# The interpreter is not thread-safe.
@pytest.mark.gpu
@each_variant([IN_DOCUMENTS], MAIN_KERNELS)
def test_two_threads_with_other_values_for_one_mask(variant, case):
    calls = [Modded(replace(case.case, seed=seed), documents).call_and_mods()[0] for seed in (1, 2)]
    require(variant, *calls[0][:3], **calls[0].options)
    start = threading.Barrier(2)

    def work(call):
        start.wait()
        return [forward(variant, call) for _ in range(50)]

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, calls))
    for call, repeats in zip(calls, results, strict=True):
        check(repeats[0], call)
        assert_identical(repeats, repeats[:1] * 50)


@pytest.mark.gpu
@each_variant([IN_DOCUMENTS], MAIN_KERNELS)
def test_many_masks_leave_a_bounded_amount_behind(variant, case):
    def held_after(lengths):
        for length in lengths:
            call, _ = Modded(Step(16, length, heads=1), documents).call_and_mods()
            forward(variant, call)
        return torch.cuda.memory_allocated()

    filled = held_after(range(1500, 1000, -1))
    assert held_after(range(1000, 500, -1)) <= filled


@pytest.mark.gpu
@pytest.mark.timeout(240, method="thread")
@each_variant([Case(8192, 8192, inductor=True)], ["flex_inductor"])
def test_scores_are_never_held_whole_even_after_many_masks_and_lengths(variant, case):
    q, k, v, _ = case.inputs()

    def within(reach):
        return lambda b, h, q_idx, kv_idx: (q_idx - kv_idx).abs() < reach

    # Past this limit torch.compile goes on unfused, without an error. At its default, this would take minutes.
    with torch._dynamo.config.patch(recompile_limit=2):
        for length in range(130, 142):
            attend(variant, q[:, :length], k[:, :length], v[:, :length], mask_mod=within(10 + length % 2))
        (out, lse), peak = with_peak_bytes(lambda: attend(variant, q, k, v, mask_mod=within(900)))
    assert peak < case.heads * case.seq_q * case.seq_k
    oracle.check(out, lse, q, k, v, rows=torch.arange(8191, 0, -61), mask_mod=within(900))


@pytest.mark.gpu
@pytest.mark.timeout(240, method="thread")
@each_variant([Case(93600, 93600, heads=1, inductor=True)], (*MAIN_KERNELS, "flex_inductor"))
def test_listing_blocks_never_holds_length_by_length(variant, case):
    q, k, v, _ = case.inputs()
    (out, lse), peak = with_peak_bytes(lambda: attend(variant, q, k, v, mask_mod=lambda b, h, q, kv: kv <= q))
    # Less than a bit for each pair.
    assert peak < case.seq_q * case.seq_k // 8
    oracle.check(out, lse, q, k, v, rows=torch.arange(93599, 0, -997), causal=True)


@pytest.mark.gpu
@each_variant([Modded(Step(131072, 131072, **GROUPED, causal=True), documents)], MAIN_KERNELS)
def test_documents_over_131072_tokens_need_under_a_gigabyte(variant, case):
    call, mods = case.call_and_mods()
    mods.tensors["ids"].copy_(torch.arange(131072) // 3000)
    (result, _), peak = with_peak_bytes(lambda: train_with(variant, call, mods))
    assert peak - sum(tensor.nbytes for tensor in result[:5]) < 10**9
    for first in (0, 66000, 129000):
        own = slice(first, first + 3000)
        part = cut(Result(*(tensor[0] for tensor in result[:5])), own, own)
        check(part, call.with_each(lambda t, own=own: t[:, own]).with_options(origin=Origin(query=first, key=first)))


def _with_erfinv(extent):
    return Mods({"score_mod": lambda score, b, h, q_idx, kv_idx: 3 * torch.erfinv(0.9 * torch.tanh(score))}, {})


@pytest.mark.timeout(240)
def test_a_mod_that_cannot_be_lowered_is_named_and_still_runs_by_default():
    case = Modded(Step(40, 70, **GROUPED, causal=True), _with_erfinv)
    call, _ = case.call_and_mods()
    assert any("erfinv" in reason for reason in attnkern.explain(*call[:3], **call.options)["triton"])
    check_modded(None, case)
