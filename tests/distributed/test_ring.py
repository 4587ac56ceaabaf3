"""`ring_attention` on real processes against the float64 oracle, eager and compiled."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton

from attnkern.dispatch import backends
from attnkern.dispatch.backends import BACKENDS
from attnkern.distributed import ring_attention, unshard
from benchmarks.harness.oracles import oracle
from tests.support.cases import assert_identical
from tests.support.grading import check
from tests.support.machine import DEVICE
from tests.support.plain import assert_as_float64
from tests.support.ranks import SECONDS, Ranks
from tests.support.ring import CAUSAL, EVERY_TERM, KERNEL, PLAIN, TERMS, attend, own_shard, train
from tests.support.training import Result, Step, backward, require_call

# Later than the ranks' own, which also ends their processes.
pytestmark = pytest.mark.timeout(SECONDS + 30)


def _joined(results, layout="zigzag"):
    out, lse, *gradients, d_sinks = zip(*results, strict=True)
    return Result(
        unshard(out, layout=layout),
        unshard(lse, dim=2, layout=layout),
        *(None if parts[0] is None else unshard(parts, layout=layout) for parts in gradients),
        None if d_sinks[0] is None else sum(d_sinks),
    )


def _train_and_check(ranks, size, case, layout="zigzag", variant=None):
    require_call(variant, case.call().with_leaves())
    check(_joined(ranks.call(size, train, case, layout, variant), layout), case.call())


@pytest.mark.parametrize(
    ("size", "layout"),
    [(1, "zigzag"), (2, "zigzag"), (3, "zigzag"), (4, "zigzag"), (2, "contiguous"), (4, "contiguous")],
)
@pytest.mark.parametrize(
    "case",
    [
        PLAIN,
        EVERY_TERM,
        replace(EVERY_TERM, window=(15, None)),
        replace(PLAIN, window=(3, 20)),
        replace(PLAIN, window=(0, 0), d_lse=True),
    ],
    ids=["plain", "causal", "sliding", "two_sided", "own_key"],
)
def test_both_passes_match_the_oracle(ranks, case, layout, size):
    _train_and_check(ranks, size, case, layout, "torch")


def _max_scores(group, case, variant):
    call = own_shard(case.call(), group)
    return ring_attention(*call[:3], group=group, return_max_scores=True, variant=variant, **call.options)[1]


@pytest.mark.parametrize("variant", ["torch", "triton"])
def test_max_scores_cover_every_shard_and_no_sink(ranks, variant):
    case = replace(PLAIN, sinks=True)
    q, k, *_ = case.call()
    logits = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double().repeat_interleave(2, 2)) * case.dim**-0.5
    assert_as_float64(unshard(ranks.call(2, _max_scores, case, variant), dim=2).to(DEVICE), logits.amax(3))


@pytest.mark.parametrize(
    "case",
    [
        replace(EVERY_TERM, dtype=torch.bfloat16),
        replace(EVERY_TERM, dtype=torch.float16, causal=False),
        replace(PLAIN, seq_q=15, seq_k=33),
        replace(PLAIN, window=(2**40, 30)),
        replace(CAUSAL, scale=8.0),
        replace(CAUSAL, seq_q=3, seq_k=3),
        replace(PLAIN, seq_k=0, sinks=True, d_lse=True),
        replace(CAUSAL, seq_q=0, seq_k=0),
        replace(CAUSAL, batch=0),
    ],
    ids=["bf16", "fp16", "other_keys", "wide_window", "sharp", "one_token", "no_keys", "no_tokens", "no_batch"],
)
def test_other_dtypes_and_sizes(ranks, case):
    _train_and_check(ranks, 3, case, "contiguous", "torch")


@pytest.mark.parametrize(
    ("variant", "size", "layout", "case"),
    [
        ("triton", 2, "zigzag", replace(KERNEL, batch=2, **TERMS)),
        ("triton", 3, "contiguous", replace(KERNEL, heads=1, window=(20, None), dim_v=32)),
        ("flex_eager", 2, "zigzag", EVERY_TERM),
    ],
    ids=str,
)
def test_variants_that_start_from_the_whole_lse(ranks, variant, size, layout, case):
    _train_and_check(ranks, size, case, layout, variant)


LONG = Step(1200, 1200, batch=2, heads=4, kv_heads=2, dtype=torch.bfloat16, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "layout", "case"),
    [
        (2, "zigzag", LONG),
        (4, "zigzag", LONG),
        (2, "contiguous", LONG),
        (2, "zigzag", replace(LONG, causal=False)),
        (2, "zigzag", replace(LONG, window=(400, None), **TERMS)),
    ],
    ids=str,
)
def test_hopper(ranks, size, layout, case):
    _train_and_check(ranks, size, case, layout, "hopper")


@pytest.mark.gpu
def test_deterministic_gradients_are_bit_equal(ranks):
    case = replace(LONG, deterministic=True)
    first, second = (_joined(ranks.call(2, train, case)) for _ in range(2))
    check(first, case.call())
    assert_identical(first, second)


def _infer(group, case):
    with torch.inference_mode():
        call = own_shard(case.call(), group)
        out = ring_attention(call.q, call.k, call.v, group=group, **call.options)
        return out.clone()


def test_inference_on_the_default_variant(ranks):
    case = replace(KERNEL, sinks=True)
    q, k, v, options = case.inputs()
    oracle.check(unshard(ranks.call(2, _infer, case)), None, q, k, v, **options)


def _train_strided(group, case):
    call = own_shard(case.call(), group).with_each(lambda x: x.transpose(1, 2).contiguous().transpose(1, 2))
    with torch.autocast(DEVICE, torch.bfloat16):
        return backward(Result(*attend(group, call, variant="torch")), call)


def test_heads_first_tensors_under_autocast(ranks):
    check(_joined(ranks.call(2, _train_strided, EVERY_TERM)), EVERY_TERM.call())


def _train_on_the_lse(group, case):
    call = own_shard(case.call(), group)
    out, lse = attend(group, call, variant="torch")
    return Result(out.detach(), lse.detach(), *torch.autograd.grad(lse, call.inputs, call.d_lse))


def test_a_loss_of_the_lse_alone(ranks):
    call = EVERY_TERM.call()
    check(_joined(ranks.call(2, _train_on_the_lse, EVERY_TERM)), call._replace(d_out=torch.zeros_like(call.d_out)))


def _with_infinite_sinks(case):
    return case.call().with_options(sinks=torch.tensor([math.inf, -math.inf], device=DEVICE))


def _train_with_infinite_sinks(group, case, variant):
    call = own_shard(_with_infinite_sinks(case), group)
    return backward(Result(*attend(group, call, variant=variant)), call)


@pytest.mark.parametrize("variant", ["torch", "triton"])
def test_an_infinite_sink_takes_all_the_weight_or_none(ranks, variant):
    case = replace(KERNEL, seq_q=8, seq_k=8, **TERMS)
    call = _with_infinite_sinks(case)
    require_call(variant, call)
    result = _joined(ranks.call(2, _train_with_infinite_sinks, case, variant))
    assert (result.lse[:, 0] == math.inf).all() and not result.out[:, :, 0].any() and not result.dq[:, :, 0].any()
    torch.testing.assert_close(result.d_sinks, torch.stack([call.d_lse[:, 0].sum(), call.d_lse.new_zeros(())]))
    second_head = Result(result.out[:, :, 1:], result.lse[:, 1:], result.dq[:, :, 1:], result.dk, result.dv)
    alone = call._replace(q=call.q[:, :, 1:], d_out=call.d_out[:, :, 1:], d_lse=call.d_lse[:, 1:])
    check(second_head, alone.with_options(sinks=None))


def _train_compiled(group, cases):
    torch._dynamo.reset()
    # Tracing takes seconds, and the graph is the same on every rank. So one of them traces.
    is_traced, results = dist.get_rank(group) == 1, []
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager") if is_traced else attend
    for case, stance in zip(cases, ("default", "fail_on_recompile"), strict=True):
        call = own_shard(case.call(), group)
        with torch.compiler.set_stance(stance):
            results.append(backward(Result(*compiled(group, call, variant="torch")), call))
    return results


def test_one_graph_trains_at_any_length(ranks):
    # No two sizes that change are equal, or Dynamo would take them for one.
    first = replace(EVERY_TERM, batch=3, window=(13, None))
    cases = (first, replace(first, seq_q=60, seq_k=60, batch=5))
    for case, results in zip(cases, zip(*ranks.call(2, _train_compiled, cases), strict=True), strict=True):
        check(_joined(results), case.call())


def _train_with_cuda_graphs(group, cases):
    def layer(call):
        # Work on both sides of the ring, for Inductor to capture. Negation is exact.
        out, lse = attend(group, call._replace(v=-call.v))
        return -out, lse

    torch._dynamo.reset()
    compiled, results = torch.compile(layer, fullgraph=True, dynamic=True, mode="reduce-overhead"), []
    for case in cases:
        torch.compiler.cudagraph_mark_step_begin()
        call = own_shard(case.call(), group)
        results.append(Result(*(x.clone() for x in backward(Result(*compiled(call)), call)[:5])))
    return results


@pytest.mark.gpu
def test_runs_between_the_cuda_graphs_of_inductor(ranks):
    # A warm-up, the capture and a replay, for each length.
    cases = [
        replace(LONG, seq_q=length, seq_k=length, batch=3, seed=seed) for length in (400, 600) for seed in range(3)
    ]
    for case, results in zip(cases, zip(*ranks.call(2, _train_with_cuda_graphs, cases), strict=True), strict=True):
        check(_joined(results), case.call())


def _train_on_equal_huge_logits(group, variant):
    call = replace(KERNEL, causal=False, heads=1, dtype=torch.bfloat16).call()
    call.q.fill_(4096), call.k.fill_(4096)
    own = own_shard(call, group)
    return call, backward(Result(*attend(group, own, variant=variant)), own)


@pytest.mark.parametrize("variant", [None, "triton", "flex_eager"])
def test_blocks_with_equal_huge_logits_weigh_the_same(ranks, variant):
    require_call(variant, KERNEL.call().with_leaves())
    calls, results = zip(*ranks.call(3, _train_on_equal_huge_logits, variant), strict=True)
    result = _joined(results)
    for found, averaged in ((result.out, calls[0].v), (result.dv, calls[0].d_out)):
        expected = averaged.double().mean(1, keepdim=True).expand_as(found)
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=4e-3)


def _train_on_nccl(group, case):
    assert dist.get_backend(group) == "nccl"
    call = own_shard(case.call(), group)
    results = [backward(Result(*attend(group, call)), call)]
    torch.cuda.set_sync_debug_mode("error")
    for own in (call, call.with_options(scale=0.3 + dist.get_rank(group))):
        results.append(backward(Result(*attend(group, own)), own))
    torch.cuda.set_sync_debug_mode("default")
    return results


@pytest.mark.gpu
def test_on_nccl_both_passes_match_the_oracle_and_ranks_that_disagree_get_nan():
    case = replace(KERNEL, seq_q=1024, seq_k=1024, dtype=torch.bfloat16, **TERMS)
    with Ranks("nccl") as on_nccl:
        first, without_waiting, disagreeing = zip(*on_nccl.call(2, _train_on_nccl, case), strict=True)
    check(_joined(first), case.call())
    check(_joined(without_waiting), case.call())
    assert all(tensor.isnan().all() for tensor in _joined(disagreeing)[:5])


def _train_where_gluon_does_not_compile(group):
    hopper, failure = BACKENDS["hopper"], triton.OutOfResources(300_000, 232_448, "shared memory")
    with (
        mock.patch.object(backends, "KERNEL_DEVICE", DEVICE),
        mock.patch.multiple(hopper, is_gluon=False, failure=None, _kernels=mock.Mock(), create=True),
        mock.patch.object(hopper._kernels, "plan_forward", side_effect=failure),
        pytest.warns(RuntimeWarning, match="cannot use variant 'hopper'"),
    ):
        return train(group, replace(KERNEL, seq_q=144, seq_k=144, heads=1))


def test_the_default_falls_back_where_gluon_does_not_compile(ranks):
    case = replace(KERNEL, seq_q=144, seq_k=144, heads=1)
    require_call("triton_tma", case.call().with_leaves())
    check(_joined(ranks.call(2, _train_where_gluon_does_not_compile)), case.call())
