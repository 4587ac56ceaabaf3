"""What the ranks of a ring compute, send and keep, and in which order."""

import contextlib
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from attnkern.distributed.passes import _Rank
from attnkern.distributed.transfers import KEYS_TAG
from benchmarks.harness.oracles import oracle
from tests.support.ranks import SECONDS
from tests.support.ring import CAUSAL, EVERY_TERM, KERNEL, attend, own_shard
from tests.support.training import Result, backward, require_call

# Later than the ranks' own, which also ends their processes.
pytestmark = pytest.mark.timeout(SECONDS + 30)


class _Log:
    """What a rank does, in order."""

    def __init__(self):
        self.events, self.pairs, self.sent_dtypes, self.most_buffers = [], 0, set(), 0
        self._buffers, self._start = [], dist.batch_isend_irecv

    @contextlib.contextmanager
    def watching(self):
        work = {name: self._logged(name, getattr(_Rank, name)) for name in ("attend", "differentiate")}
        with mock.patch.multiple(_Rank, **work), mock.patch.object(dist, "batch_isend_irecv", self._transfer):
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
    call, logs = own_shard(case.call(), group, layout), (_Log(), _Log())
    with logs[0].watching():
        result = Result(*attend(group, call, layout=layout, variant=variant))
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
    call, saved = own_shard(case.call(), group), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.untyped_storage().nbytes()), lambda _: None):
        out, lse = attend(group, call, variant="torch")
    # The statistics are two numbers for each of the lse.
    return sum(saved), sum(tensor.nbytes for tensor in (*call.inputs, out, lse, lse))


def test_only_the_own_shards_are_saved_for_the_backward_pass(ranks):
    for saved, own in ranks.call(4, _saved_and_own_bytes, EVERY_TERM):
        assert saved == own
