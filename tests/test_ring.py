"""`ring_attention` on real processes: its results, the order of its work, and ranks that disagree."""

import contextlib
import math
import os
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import attnkern
from attnkern.distributed import agreement, block, ops, ring_attention, shard, unshard
from attnkern.distributed.ring import KEYS_TAG, Ring
from benchmarks.harness import oracle
from tests.support.cases import assert_identical
from tests.support.grading import check
from tests.support.machine import DEVICE
from tests.support.ranks import SECONDS, Ranks
from tests.support.training import Result, Step, backward, require_call

# Later than the ranks' own, which also ends their processes.
pytestmark = pytest.mark.timeout(SECONDS + 30)

# 48 tokens can be cut for 1, 2, 3 and 4 ranks.
PLAIN = Step(48, 48, batch=2, heads=4, kv_heads=2, dim=16, dim_v=8, dtype=torch.float32)
CAUSAL = replace(PLAIN, causal=True)
TERMS = {"scale": 0.3, "softcap": 4.0, "sinks": True, "d_lse": True}
EVERY_TERM = replace(CAUSAL, **TERMS)


@pytest.fixture(scope="session")
def ranks():
    with Ranks() as ranks:
        yield ranks


def _own(call, group, layout="zigzag"):
    """This rank's shard of a call, as leaves."""
    place = (dist.get_rank(group), dist.get_world_size(group))
    d_lse = None if call.d_lse is None else shard(call.d_lse, *place, dim=2, layout=layout)
    return call.with_each(lambda tensor: shard(tensor, *place, layout=layout))._replace(d_lse=d_lse).with_leaves()


def _attend(group, call, **options):
    return ring_attention(call.q, call.k, call.v, group=group, return_lse=True, **call.options, **options)


def _train(group, case, layout="zigzag", variant=None):
    call = _own(case.call(), group, layout)
    return backward(Result(*_attend(group, call, layout=layout, variant=variant)), call)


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
    check(_joined(ranks.call(size, _train, case, layout, variant), layout), case.call())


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


KERNEL = Step(48, 48, heads=2, kv_heads=1, causal=True)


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
    first, second = (_joined(ranks.call(2, _train, case)) for _ in range(2))
    check(first, case.call())
    assert_identical(first, second)


def _infer(group, case):
    with torch.inference_mode():
        call = _own(case.call(), group)
        out = ring_attention(call.q, call.k, call.v, group=group, **call.options)
        return out.clone()


def test_inference_on_the_default_variant(ranks):
    case = replace(KERNEL, sinks=True)
    q, k, v, options = case.inputs()
    oracle.check(unshard(ranks.call(2, _infer, case)), None, q, k, v, **options)


def _train_strided(group, case):
    call = _own(case.call(), group).with_each(lambda x: x.transpose(1, 2).contiguous().transpose(1, 2))
    with torch.autocast(DEVICE, torch.bfloat16):
        return backward(Result(*_attend(group, call, variant="torch")), call)


def test_heads_first_tensors_under_autocast(ranks):
    check(_joined(ranks.call(2, _train_strided, EVERY_TERM)), EVERY_TERM.call())


def _train_on_the_lse(group, case):
    call = _own(case.call(), group)
    out, lse = _attend(group, call, variant="torch")
    return Result(out.detach(), lse.detach(), *torch.autograd.grad(lse, call.inputs, call.d_lse))


def test_a_loss_of_the_lse_alone(ranks):
    call = EVERY_TERM.call()
    check(_joined(ranks.call(2, _train_on_the_lse, EVERY_TERM)), call._replace(d_out=torch.zeros_like(call.d_out)))


def _with_infinite_sinks(case):
    return case.call().with_options(sinks=torch.tensor([math.inf, -math.inf], device=DEVICE))


def _train_with_infinite_sinks(group, case, variant):
    call = _own(_with_infinite_sinks(case), group)
    return backward(Result(*_attend(group, call, variant=variant)), call)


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


class _Log:
    """What a rank does, in order."""

    def __init__(self):
        self.events, self.pairs, self.sent_dtypes, self.most_buffers = [], 0, set(), 0
        self._buffers, self._start = [], dist.batch_isend_irecv

    @contextlib.contextmanager
    def watching(self):
        work = {name: self._logged(name, getattr(block, name)) for name in ("attend", "differentiate")}
        with mock.patch.multiple(block, **work), mock.patch.object(dist, "batch_isend_irecv", self._transfer):
            yield

    def _logged(self, name, function):
        def logged(variant, problem, *rest):
            self.events.append(name)
            ahead = torch.arange(problem.seq_k) - torch.arange(problem.seq_k - problem.seq_q, problem.seq_k)[:, None]
            self.pairs += int((~oracle.hidden_keys(ahead, False, (problem.left, problem.right))).sum())
            return function(variant, problem, *rest)

        return logged

    def _transfer(self, operations):
        cargo = "keys" if operations[0].tag == KEYS_TAG else "sums"
        self.events.append(f"send {cargo}")
        self.sent_dtypes |= {(cargo, operation.tensor.dtype) for operation in operations}
        self._buffers += [weakref.ref(each.tensor.untyped_storage()) for each in operations if each.op is dist.irecv]
        self.most_buffers = max(self.most_buffers, sum(buffer() is not None for buffer in self._buffers))
        return [_Transfer(self._start(operations), lambda: self.events.append(f"await {cargo}"))]


class _Transfer:
    def __init__(self, requests, on_wait):
        self._requests, self._on_wait = requests, on_wait

    def wait(self):
        self._on_wait()
        for request in self._requests:
            request.wait()


def _observe(group, case, layout, variant, attribute):
    """That attribute of the log of each pass."""
    call, logs = _own(case.call(), group, layout), (_Log(), _Log())
    with logs[0].watching():
        result = Result(*_attend(group, call, layout=layout, variant=variant))
    with logs[1].watching():
        backward(result, call)
    return [getattr(log, attribute) for log in logs]


def test_transfers_start_before_the_work_and_are_awaited_after_it(ranks):
    case = replace(KERNEL, seq_q=12, seq_k=12, heads=1)
    require_call("triton", case.call())
    for forward_events, backward_events in ranks.call(3, _observe, case, "zigzag", "triton", "events"):
        assert forward_events == ["send keys", "attend", "await keys"] * 2 + ["attend"]
        # A kernel does not attend again.
        assert backward_events == [
            *("send keys", "differentiate", "send sums", "await keys"),
            *("send keys", "differentiate", "await sums", "send sums", "await keys"),
            *("differentiate", "await sums", "send sums", "await sums"),
        ]


def test_zigzag_gives_every_rank_the_same_causal_work(ranks):
    zigzag, contiguous = (
        [pairs for pairs, _ in ranks.call(4, _observe, CAUSAL, layout, "torch", "pairs")]
        for layout in ("zigzag", "contiguous")
    )
    assert zigzag == [48 * 49 // 2 // 4] * 4
    assert contiguous == [78, 222, 366, 510]


def test_keys_travel_no_further_than_the_window_reaches(ranks):
    case = replace(CAUSAL, window=(12, None))
    for forward_events, backward_events in ranks.call(4, _observe, case, "contiguous", "torch", "events"):
        assert forward_events.count("send keys") == backward_events.count("send keys") == 1


def test_keys_travel_in_their_dtype_and_their_gradients_in_float32(ranks):
    case = replace(CAUSAL, dtype=torch.bfloat16)
    for forward_dtypes, backward_dtypes in ranks.call(2, _observe, case, "zigzag", "torch", "sent_dtypes"):
        assert forward_dtypes == {("keys", torch.bfloat16)}
        assert backward_dtypes == {("keys", torch.bfloat16), ("sums", torch.float32)}


def test_what_arrives_is_let_go(ranks):
    # Those in use and those on their way, for k and v, and then for their gradients too. 4 ranks receive 6 and 14.
    for in_forward, in_backward in ranks.call(4, _observe, CAUSAL, "zigzag", "torch", "most_buffers"):
        assert in_forward <= 4 and in_backward <= 8


def _saved_and_own_bytes(group, case):
    call, saved = _own(case.call(), group), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.untyped_storage().nbytes()), lambda _: None):
        results = _attend(group, call, variant="torch")
    return sum(saved), sum(tensor.nbytes for tensor in (*call.inputs, *results))


def test_only_the_own_shards_are_saved_for_the_backward_pass(ranks):
    for saved, own in ranks.call(4, _saved_and_own_bytes, EVERY_TERM):
        assert saved == own


def _train_compiled(group, cases):
    torch._dynamo.reset()
    # Tracing takes seconds, and the graph is the same on every rank. So one of them traces.
    is_traced, results = dist.get_rank(group) == 1, []
    compiled = torch.compile(_attend, fullgraph=True, dynamic=True, backend="aot_eager") if is_traced else _attend
    for case, stance in zip(cases, ("default", "fail_on_recompile"), strict=True):
        call = _own(case.call(), group)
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
        out, lse = _attend(group, call._replace(v=-call.v))
        return -out, lse

    torch._dynamo.reset()
    compiled, results = torch.compile(layer, fullgraph=True, dynamic=True, mode="reduce-overhead"), []
    for case in cases:
        torch.compiler.cudagraph_mark_step_begin()
        call = _own(case.call(), group)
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


def _error_when_the_last_rank_differs(group, change, options):
    is_last = dist.get_rank(group) == dist.get_world_size(group) - 1
    q, k, v, own_options = (replace(CAUSAL, **change) if is_last else CAUSAL).inputs()
    with mock.patch.object(dist, "batch_isend_irecv") as transfer, pytest.raises(ValueError) as error:
        ring_attention(q, k, v, group=group, variant="torch", **own_options, **options if is_last else {})
    assert not transfer.called
    return str(error.value)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"seq_q": 50, "seq_k": 50}, {}, "shape of q is [2, 50, 4, 16] on rank 2; expected [2, 48, 4, 16]"),
        ({"kv_heads": 1}, {}, "shape of k is [2, 48, 1, 16] on rank 2"),
        ({"dim_v": 4}, {}, "shape of v is [2, 48, 2, 4] on rank 2"),
        ({"dtype": torch.float16}, {}, "dtype of q is torch.float16 on rank 2; expected torch.float32"),
        ({"causal": False}, {}, "if causal, is [None, None] on rank 2; expected [None, 0]"),
        ({"scale": 2.0}, {}, "scale is 2.0 on rank 2; expected 0.25"),
        ({}, {"layout": "contiguous"}, "layout is contiguous on rank 2; expected zigzag, as on rank 0"),
    ],
)
def test_every_rank_hears_of_a_disagreement_and_can_go_on(ranks, change, options, message):
    assert all(message in error for error in ranks.call(3, _error_when_the_last_rank_differs, change, options))
    assert [result.out.shape[1] for result in ranks.call(3, _train, PLAIN, "zigzag", "torch")] == [16] * 3


class _RingWithoutCpuBackend(Ring):
    def __init__(self, group, device):
        super().__init__(group, device)
        self.has_cpu_backend = False


def _comparisons_without_a_cpu_backend(group):
    call, counts = _own(CAUSAL.call(), group), []
    agreement._checked_groups.clear()
    for switch in ("0", "0", "1"):
        with (
            mock.patch.object(ops, "Ring", _RingWithoutCpuBackend),
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
            mock.patch.dict(os.environ, ATTNKERN_CHECK=switch),
        ):
            _attend(group, call, variant="torch")
        counts.append(gather.call_count)
    return counts


def test_through_a_gpu_ranks_compare_only_their_first_call_unless_asked(ranks):
    assert ranks.call(2, _comparisons_without_a_cpu_backend) == [[1, 0, 1]] * 2


def _refusals(group):
    call = _own(CAUSAL.call(), group)
    with mock.patch.object(dist, "all_gather") as gather:
        with pytest.raises(attnkern.Unsupported, match=r"'split_kv' cannot run .* no backward pass"):
            _attend(group, call, variant="split_kv")
        with pytest.raises(ValueError, match="variant is 'fast'"):
            _attend(group, call, variant="fast")
    out, _ = _attend(group, call, variant="torch")
    (d_q,) = torch.autograd.grad(out.square().sum(), call.q, create_graph=True)
    with pytest.raises(attnkern.Unsupported, match="no second derivative"):
        d_q.sum().backward()
    return gather.call_count


def test_refuses_a_variant_before_any_transfer_and_a_second_derivative(ranks):
    assert ranks.call(2, _refusals) == [0, 0]
