"""The public functions under `torch.compile(fullgraph=True, dynamic=True)`, and in Inductor's own CUDA graphs.

The functions that compute are traced without CUDA graphs in the tests of their own topics.
"""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

import attnkern
from attnkern.triton.runtime.launch import Launch
from benchmarks.harness.oracles import cache_oracle
from tests.support import serving, training
from tests.support.cases import Case
from tests.support.grading import check
from tests.support.machine import DEVICE, HANG_SECONDS
from tests.support.serving import CACHES, Cached, only_appending
from tests.support.training import GROUPED, Packed, Result, Step, backward

pytestmark = pytest.mark.timeout(3 * HANG_SECONDS, method="thread")

TRACED, GRAPHED = {"backend": "aot_eager"}, {"mode": "reduce-overhead"}


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch._dynamo.reset()
    counters.clear()
    yield
    torch._dynamo.reset()


def _check_steps(function, cases, run_and_check, *, passes, settings=GRAPHED):
    """One compilation must serve every case, with new values at each step.

    Inductor warms up and captures again for each shape. After that a step must be replays and nothing else.
    """
    compiled, stance = torch.compile(function, fullgraph=True, dynamic=True, **settings), "default"
    for case in cases:
        for seed in range(4 if settings is GRAPHED else 1):
            torch.compiler.cudagraph_mark_step_begin()
            with (
                torch.compiler.set_stance(stance),
                _counting(torch.cuda.CUDAGraph, "replay") as replay,
                _counting(Launch, "run") as launch,
            ):
                run_and_check(compiled, replace(case, seed=seed))
            stance = "fail_on_recompile"
        if settings is GRAPHED:
            assert replay.call_count >= passes and launch.call_count == 0
    assert counters["inductor"]["cudagraph_skips"] == 0


@contextlib.contextmanager
def _counting(owner, method):
    """The counter never sees the arguments: Inductor refuses a tensor of its pool that outlives the call."""
    counter, original = mock.Mock(), getattr(owner, method)

    def counted(*arguments):
        counter()
        return original(*arguments)

    with mock.patch.object(owner, method, counted):
        yield counter


def _attend(call):
    return training.attend(None, call)


def _train(compiled, case):
    call = case.call().with_leaves()
    check(backward(Result(*compiled(call)), call), call)


def _infer(compiled, case):
    call = case.call()
    with torch.no_grad():
        result = Result(*compiled(call))
    check(result, call)


# No two sizes that change are equal, or Dynamo would take them for one.
_DENSE = Step(150, 200, batch=3, **GROUPED, causal=True, scale=0.2)
_PACKED = Packed((70, 0, 133, 9, 20), (90, 5, 140, 9, 31), **GROUPED, causal=True)
DENSE = [_DENSE, replace(_DENSE, seq_q=270, seq_k=333, batch=5)]
PACKED = [
    _PACKED,
    # The same shapes, so these offsets reach a graph that was captured with the first.
    replace(_PACKED, seq_q=(133, 20, 0, 9, 70), seq_k=(140, 31, 5, 9, 90)),
    replace(_PACKED, seq_q=(200, 7, 45, 1, 0, 66), seq_k=(210, 7, 99, 3, 0, 70)),
]


@pytest.mark.gpu
@pytest.mark.parametrize("cases", [DENSE, PACKED], ids=["attention", "varlen_attention"])
def test_training_replays(cases):
    _check_steps(_attend, cases, _train, passes=2)


@pytest.mark.gpu
@pytest.mark.parametrize("cases", [DENSE, PACKED], ids=["attention", "varlen_attention"])
def test_inference_replays(cases):
    _check_steps(_attend, cases, _infer, passes=1)


def test_one_graph_infers_at_every_length():
    _check_steps(_attend, DENSE, _infer, passes=1, settings=TRACED)


# The pool has 105 pages throughout.
_DECODE = Cached(1, (20, 33, 5, 9, 300), append=True, capacity=336)
_MIXED = replace(_DECODE, seq_q=(1, 7, 0, 2, 200), causal=True)
_MORE_REQUESTS = {"seq_k": (230, 2, 9, 1, 1, 4, 17), "capacity": 240}
DECODE = [_DECODE, replace(_DECODE, seq_k=(21, 336, 1, 77, 16)), replace(_DECODE, **_MORE_REQUESTS)]
MIXED = [_MIXED, replace(_MIXED, seq_q=(220, 1, 8, 0, 1, 1, 0), **_MORE_REQUESTS)]


@pytest.mark.gpu
@pytest.mark.parametrize("cases", [DECODE, MIXED], ids=["decode", "mixed"])
def test_serving_replays_and_appends_to_the_callers_cache(cases):
    pools = {name: tensor.clone() for name, tensor in cases[0].call().items() if name in CACHES}
    for pool in pools.values():
        # Inductor gives up its CUDA graph for an input that is written, unless that is promised to stay where it is.
        torch._dynamo.mark_static_address(pool)

    def serve(compiled, case):
        call = case.call()
        call |= {name: pool.copy_(call[name]) for name, pool in pools.items()}
        with only_appending(call):
            result = compiled(call)
        cache_oracle.check(*result, **call)

    _check_steps(lambda call: serving.attend(None, call), cases, serve, passes=1)


def _merged_with_gradients(merge, case):
    generator = torch.Generator().manual_seed(case.seed)
    outs = torch.randn(3, case.batch, case.seq_q, case.heads, case.dim, generator=generator).to(DEVICE)
    lses = torch.randn(3, case.batch, case.heads, case.seq_q, generator=generator).to(DEVICE)
    lses[1, 0] = -torch.inf
    leaves = [part.clone().requires_grad_() for part in (*outs[:2], *lses[:2])]
    results = merge(leaves[:2], leaves[2:])
    return *results, *torch.autograd.grad(results, leaves, (outs[2], lses[2]))


def test_one_graph_merges_any_number_of_stacked_parts():
    def merge(compiled, case):
        outs, lses = torch.randn(case.seq_k, 3, 19, 2, 8), torch.randn(case.seq_k, 3, 2, 19)
        torch.testing.assert_close(compiled(outs, lses), attnkern.merge_attention(list(outs), list(lses)))

    _check_steps(attnkern.merge_attention, [Case(seq_k=4), Case(seq_k=5)], merge, passes=1, settings=TRACED)


@pytest.mark.gpu
def test_merging_replays():
    def merge(compiled, case):
        expected = _merged_with_gradients(attnkern.merge_attention, case)
        torch.testing.assert_close(_merged_with_gradients(compiled, case), expected)

    cases = [Case(19, batch=3, dim=8), Case(33, batch=5, dim=8)]
    _check_steps(attnkern.merge_attention, cases, merge, passes=2)


@pytest.mark.parametrize(
    "settings", [pytest.param(TRACED, id="traced"), pytest.param(GRAPHED, id="graphed", marks=pytest.mark.gpu)]
)
def test_a_graph_can_ask_which_variants_run(settings):
    def ask(q, k, v):
        reasons = attnkern.explain(q, k, v, causal=True)
        return -q, [(name, reasons[name]) for name in attnkern.variants()]

    def compare(compiled, case):
        q, k, v, _ = case.inputs()
        (negated, answer), (_, expected) = compiled(q, k, v), ask(q, k, v)
        assert torch.equal(negated, -q) and answer == expected

    # Only some variants take this head dim.
    cases = [Case(19, 33, batch=3, dim=320), Case(23, 41, batch=5, dim=320)]
    _check_steps(ask, cases, compare, passes=1, settings=settings)


def test_a_graph_can_ask_about_scores_that_would_not_fit():
    def ask(q):
        return q[0, 0], attnkern.explain(q, q, q)["flex_eager"]

    q = Case(1).inputs()[0].expand(2, 2**20, -1, -1)
    assert "GiB of memory" in torch.compile(ask, fullgraph=True, dynamic=True, backend="eager")(q)[1][0]


def test_asking_about_a_mod_breaks_the_graph_and_says_so():
    def ask(q):
        return -q, attnkern.explain(q, q, q, mask_mod=lambda b, h, q_idx, kv_idx: q_idx >= kv_idx)

    q, *_ = Case(19).inputs()
    with pytest.raises(torch._dynamo.exc.Unsupported, match="ask before compiling"):
        torch.compile(ask, fullgraph=True, backend="eager")(q)
    assert torch.compile(ask, backend="eager")(q)[1] == ask(q)[1]
