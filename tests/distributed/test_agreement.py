"""Ranks that disagree, or ask for what cannot run, hear of it before any transfer."""

import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import attnkern
from attnkern.distributed import passes, ring_attention, transfers
from attnkern.distributed.transfers import Ring
from tests.support.ranks import SECONDS
from tests.support.ring import CAUSAL, PLAIN, attend, own_shard, train
from tests.support.training import Result, backward

# Later than the ranks' own, which also ends their processes.
pytestmark = pytest.mark.timeout(SECONDS + 30)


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
    assert [result.out.shape[1] for result in ranks.call(3, train, PLAIN, "zigzag", "torch")] == [16] * 3


class _RingWithoutCpuBackend(Ring):
    def __init__(self, group, device):
        super().__init__(group, device)
        self.has_cpu_backend = False


def _disagreeing_later_without_a_cpu_backend(group):
    call, scale = own_shard(CAUSAL.call(), group), 0.25 + dist.get_rank(group)
    transfers._checked_groups.clear()
    with mock.patch.object(passes, "Ring", _RingWithoutCpuBackend):
        with pytest.raises(ValueError, match=r"scale is 1\.25 on rank 1"):
            attend(group, call.with_options(scale=scale))
        results = [backward(Result(*attend(group, own)), own) for own in (call, call.with_options(scale=scale), call)]
        with mock.patch.dict(os.environ, ATTNKERN_CHECK="1"), pytest.raises(ValueError, match="scale is"):
            attend(group, call.with_options(scale=scale))
    return results


def test_through_a_gpu_a_later_disagreement_gives_nan_on_every_rank(ranks):
    for before, disagreeing, after in ranks.call(2, _disagreeing_later_without_a_cpu_backend):
        assert all(tensor.isnan().all() for tensor in disagreeing[:5])
        assert all(tensor.isfinite().all() for tensor in before[:5])
        torch.testing.assert_close(after, before)


def _refusals(group):
    call = own_shard(CAUSAL.call(), group)
    with mock.patch.object(dist, "all_gather") as gather:
        with pytest.raises(attnkern.Unsupported, match=r"'split_kv' cannot run .* no backward pass"):
            attend(group, call, variant="split_kv")
        with pytest.raises(ValueError, match="variant is 'fast'"):
            attend(group, call, variant="fast")
    out, _ = attend(group, call, variant="torch")
    (d_q,) = torch.autograd.grad(out.square().sum(), call.q, create_graph=True)
    with pytest.raises(attnkern.Unsupported, match="no second derivative"):
        d_q.sum().backward()
    return gather.call_count


def test_refuses_a_variant_before_any_transfer_and_a_second_derivative(ranks):
    assert ranks.call(2, _refusals) == [0, 0]
