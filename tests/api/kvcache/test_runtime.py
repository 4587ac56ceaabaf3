"""How a call on a cache behaves towards its process: graphs, streams, batches, tracers and compilations."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness.oracles import cache_oracle
from tests.support.cases import assert_identical, each_variant
from tests.support.formats import E4M3, SERVING, SERVING_KERNELS, SPLITTING, TUNED, TWO_GROUPS
from tests.support.machine import HALF, ON_GPU, with_peak_bytes
from tests.support.serving import Cached, attend, only_appending, overwrite, require_call, serve, serve_and_check
from tests.support.training import each_of

DECODE = Cached(1, (16, 16, 16), append=True, capacity=4112 if ON_GPU else 80)
# A server pads its tokens to the size of a graph.
MIXED = replace(DECODE, seq_q=(1, 1, 1), causal=True, outside=(0, 297 if ON_GPU else 37))
FP8 = replace(DECODE, **TWO_GROUPS, kv_dtype=E4M3, new_dtype=HALF)
TUNED_KERNELS = ("hopper", "split_kv")


def _first_step(case):
    return case.call() | {"max_seqlen_q": None}


def _later_steps(case):
    """Calls of the same shapes with other lengths, offsets, pages and values."""
    longest = 4000 if ON_GPU else 70
    for seed, seq_k in enumerate([(longest, 1, 33), (2, longest // 2, longest)], 1):
        later = replace(case, seq_k=seq_k, seed=seed)
        if case.is_packed:
            tokens = sum(case.seq_q) + sum(case.outside)
            seq_q = (tokens - 2, 0, 2) if seed == 1 else (1, 3, tokens - 6)
            later = replace(later, seq_q=seq_q, outside=(0, tokens - sum(seq_q)))
        yield _first_step(later)


@pytest.mark.gpu
@each_of(
    ([DECODE, MIXED], [*SERVING, None]),
    ([replace(DECODE, page_size=None), replace(DECODE, window=(50, 0)), FP8], TUNED),
)
def test_cuda_graph_follows_lengths_and_pages_changed_in_place(variant, case):
    call = _first_step(case)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        serve(variant, call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        result = attend(variant, call)
    for later in _later_steps(case):
        overwrite(call, later)
        with only_appending(call):
            graph.replay()
        cache_oracle.check(*result, **call)
        assert_identical(result, serve(variant, later))


@each_variant([MIXED], SERVING)
def test_lengths_and_pages_are_read_anew_in_each_call(variant, case):
    call = _first_step(case)
    serve(variant, call)
    overwrite(call, next(_later_steps(case)))
    serve_and_check(variant, call)


@pytest.mark.gpu
@each_of(([DECODE, MIXED], SERVING), ([FP8], SPLITTING))
def test_never_waits_for_the_gpu(variant, case):
    call = case.call()
    if case.kv_dtype is not None:
        # A number must reach the GPU without a copy from the host.
        call["v_descale"] = 0.1
    expected = serve(variant, call)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = serve(variant, call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(result, expected)


@pytest.mark.gpu
@each_variant([DECODE, MIXED], SERVING)
def test_runs_on_the_current_stream(variant, case):
    call, later = _first_step(case), next(_later_steps(case))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        # The first use of a kernel or a stream may wait for the device, and so hide the fault.
        overwrite(call, _first_step(case))
        serve(variant, call)
        # A kernel on any other stream would overtake this delay and read the old values.
        torch.cuda._sleep(100_000_000)
        overwrite(call, later)
        result = attend(variant, call)
    side.synchronize()
    cache_oracle.check(*result, **call)


@pytest.mark.gpu
@each_variant([Cached(1, (8000,) * 8, append=True, pool="stacked"), replace(FP8, seq_k=(4000,) * 31)], TUNED_KERNELS)
def test_cache_is_neither_gathered_nor_widened(variant, case):
    call = case.call()
    serve(variant, call)
    _, peak = with_peak_bytes(lambda: attend(variant, call))
    assert peak < call["k_cache"].nbytes / 2


def _alone(call, index):
    """One request, with a table of another width, and the rows that it has in the whole batch."""
    table = call["page_table"][index : index + 1]
    own = {"page_table": torch.cat([table, *[torch.full_like(table, -1)] * 3], 1)}
    own["cache_seqlens"] = call["cache_seqlens"][index : index + 1].clone()
    rows = slice(index, index + 1)
    if "cu_seqlens_q" in call:
        offsets = call["cu_seqlens_q"][index : index + 2]
        rows = slice(*offsets.tolist())
        own |= {"cu_seqlens_q": offsets - offsets[0], "max_seqlen_q": rows.stop - rows.start}
    return call | own | {"q": call["q"][rows]}, rows


_CROWD = (8192, 700, *(1 + index * 397 % 3000 for index in range(61))) if ON_GPU else (600, 70)
_CROWDED = Cached(1, _CROWD, causal=True, deterministic=True)
_AMONG_PREFILLS = ((1, 40, *[130] * 61), _CROWD) if ON_GPU else ((1, 33), (70, 40))


@each_variant(
    [_CROWDED, Cached(*_AMONG_PREFILLS, causal=True, deterministic=True)],
    [*SERVING_KERNELS, *[None] * ON_GPU],
)
def test_deterministic_result_does_not_depend_on_the_batch(variant, case):
    call = case.call()
    out, lse = serve_and_check(variant, call, requests=[0, 1])
    for index in (0, 1):
        own, rows = _alone(call, index)
        assert_identical(serve(variant, own), (out[rows], lse[:, rows] if case.is_packed else lse[rows]))


@each_variant([Cached(2, (20, 33), append=True, sinks=True)], SPLITTING)
def test_first_call_on_a_cold_compiler_appends_once(variant, case):
    call = case.call()
    # No other test has a kernel for a cache with float16 sinks.
    call["sinks"] = call["sinks"].half()
    first = serve_and_check(variant, call)
    with only_appending(call, writes=False):
        assert_identical(serve(variant, call), first)


@pytest.mark.gpu
@each_variant([Cached(1, (300,) * 16, append=True, sinks=True)], TUNED_KERNELS)
def test_lengths_batches_and_tables_share_a_few_compilations(variant, case, monkeypatch):
    call, compiled = case.call(filler=0), Counter()
    # No other test has a kernel for a cache with float64 sinks, so the first compilation is counted too.
    call["sinks"] = call["sinks"].double()
    # The listener also hears of kernels that are read from the cache on disk.
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **event: compiled.update([event["src"].name]))
    for cached in range(300):
        batch = (1, 3, 16)[cached % 3]
        own = {name: call[name][:batch] for name in ("q", "k_new", "v_new")}
        own["cache_seqlens"] = call["cache_seqlens"].new_full((batch,), cached)
        serve(variant, call | own | {"page_table": call["page_table"][:batch, : cached // 16 + 1].contiguous()})
    # Triton tells a stride of 1, a multiple of 16 and any other apart.
    assert 1 <= max(compiled.values()) <= 3, compiled


@pytest.fixture
def _forget_compiled_functions():
    """Every test compiles the same function, and Dynamo allows it eight compilations."""
    yield
    torch._dynamo.reset_code(attend.__code__)


def _check_compiled(compiled, variant, call):
    require_call(variant, call)
    with only_appending(call):
        result = compiled(variant, call)
    cache_oracle.check(*result, **call)


# No two sizes that change are equal, or Dynamo would take them for one. The pool has 105 pages throughout.
@pytest.mark.usefixtures("_forget_compiled_functions")
@each_of(
    (
        [Cached((1, 7, 0, 2, 1), (20, 33, 5, 9, 3), causal=True, append=True, capacity=336)],
        TUNED if ON_GPU else SPLITTING,
    ),
    ([replace(FP8, seq_k=(20, 33, 5, 9, 3), capacity=336, interpreter=False)], SPLITTING),
)
def test_one_graph_serves_any_batch(variant, case):
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    seq_q = (2, 1, 8, 0, 1, 1, 0) if case.is_packed else case.seq_q
    longer = replace(case, seq_q=seq_q, seq_k=(130, 2, 9, 0 if case.is_packed else 1, 1, 4, 17), capacity=240)
    for call, stance in ((case.call(), "default"), (longer.call(), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            _check_compiled(compiled, variant, call)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", [Cached(1, (20, 33, 5), append=True)], ids=str)
def test_compiled_call_writes_through_views_of_one_pool(case, backend):
    call = case.call()
    pool = torch.stack([call["k_cache"], call["v_cache"]], 1)
    call["k_cache"], call["v_cache"] = pool.unbind(1)
    rest = {name: value for name, value in call.items() if not name.endswith("_cache")}

    @torch.compile(fullgraph=True, backend=backend)
    def step(pool, rest):
        return attend(None, rest | {"k_cache": pool[:, 0], "v_cache": pool[:, 1]})

    _check_compiled(lambda *_: step(pool, rest), None, call)


class _OpsOfThePackage(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "attnkern":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@each_variant([Cached((1, 3), (5, 9), append=True)], SERVING if ON_GPU else SPLITTING)
def test_append_and_forward_ops_pass_opcheck(variant, case):
    call = case.call(filler=0)
    require_call(variant, call)
    with _OpsOfThePackage() as ops:
        attend(variant, call)
    assert [op.name() for op, _ in ops.calls] == ["attnkern::append", f"attnkern::{variant}_forward"]
    for op, arguments in ops.calls:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("variant", ["split_kv", "torch"])
def test_autograd_notices_that_a_cache_it_saved_was_written(variant):
    call = Cached(1, (20,), append=True).call(filler=0.0)
    weight = torch.ones((), device=call["q"].device, requires_grad=True)
    loss = (weight * call["k_cache"]).sum()
    require_call(variant, call)
    attend(variant, call)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
