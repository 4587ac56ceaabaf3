"""The parts of the harness that a run without a GPU does not reach, or does not prove."""

import dataclasses
import itertools
import types

import pytest
import torch

from benchmarks.harness import checks, kernels, measure, peers, sets, timer
from benchmarks.harness.cases import CASES, Pass, shape
from benchmarks.harness.cases.limits import LIMITS
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.oracles import oracle
from benchmarks.harness.suite import Skip


@pytest.mark.parametrize("seq", [1, 2, 9])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("left", [None, 0, 3, 8, 20])
def test_flops_count_the_pairs_that_the_oracle_lets_through(seq, causal, left):
    case = dataclasses.replace(shape(2, 4, seq, 16, causal=causal), kv_heads=2, dim_v=seq, left=left)
    q, k, _, options = make_inputs(case, "cpu")
    # With the identity for V, the output is the matrix of weights.
    weights, _ = oracle.attention(q, k, torch.eye(seq)[None, :, None].expand(2, seq, 2, seq), **options)
    assert case.flops == 2 * int(weights.count_nonzero()) * (16 + seq)


@pytest.mark.parametrize("grid", sets.GRIDS.values(), ids=sets.GRIDS)
def test_the_default_set_lies_inside_the_large_one(grid):
    assert grid.points("default", grid.device) <= grid.points("large", grid.device)
    assert set(grid.cases) <= CASES.keys() | LIMITS[grid.device].keys()


def test_the_default_gpu_set_holds_the_headline_grid():
    cases = [f"headline-{seq}" for seq in (1024, 4096, 16384)]
    variants = ["hopper", "triton", "triton_persistent_tma", "flex_inductor", "flex_eager", "cudnn", "fa2"]
    assert set(itertools.product(cases, variants)) <= sets.FORWARD_GPU.points("default", "cuda")


@pytest.mark.parametrize("seq", [1, 64, 16384])
def test_the_checked_rows_hold_both_ends(seq):
    rows = checks.checked_rows(seq)
    assert (rows[0], rows[-1]) == (0, seq - 1)
    assert min(seq, 62) <= len(rows) <= 64


def test_sdpa_computes_the_same_function_with_grouped_heads():
    inputs = make_inputs(CASES["small-gqa-512"], "cpu")
    assert oracle.check(peers.sdpa(inputs)(), None, inputs.q, inputs.k, inputs.v, **inputs.options) < 0.01


@pytest.mark.parametrize("peer", [name for name, peer in kernels.PEERS.items() if peer.uncached])
def test_a_peer_never_drops_an_option(peer):
    # Flex takes ALiBi, as a mod.
    name, option = ("dropout_p", {"dropout_p": 0.5}) if peer == "flex" else ("alibi_slopes", {"alibi": True})
    with pytest.raises(Skip, match=name):
        kernels.peer_function(peer, is_cached=False)(
            make_inputs(dataclasses.replace(shape(1, 2, 8, 16), **option), "cpu")
        )


@pytest.mark.parametrize("peer", ["cudnn", "fa2"])
def test_a_gpu_peer_never_falls_back(peer):
    with pytest.raises(Skip, match="does not take these tensors"):
        kernels.peer_function(peer, is_cached=False)(make_inputs(shape(1, 2, 8, 64), "cpu"))


@pytest.mark.parametrize(("clean_l2", "flush"), [(False, "write"), (True, "read")])
def test_the_gpu_timer_rotates_and_keeps_the_flush_and_the_wait_out_of_its_samples(monkeypatch, clean_l2, flush):
    stream = []  # what was queued, with its milliseconds on a make-believe device

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = sum(milliseconds for _, milliseconds in stream)

        def elapsed_time(self, end):
            return end.at - self.at

    def work(name, milliseconds):
        return lambda *_: stream.append((name, milliseconds))

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "_sleep", work("wait", 100))
    monkeypatch.setattr(torch.cuda, "synchronize", work("synchronize", 0))
    buffer = types.SimpleNamespace(zero_=work("write", 10), view=lambda _: types.SimpleNamespace(sum=work("read", 10)))
    monkeypatch.setattr(torch, "empty", lambda *_, **__: buffer)

    samples = timer.side_by_side({"slow": work("slow", 3), "fast": work("fast", 1)}, rounds=2, clean_l2=clean_l2)

    assert samples == {"slow": [0.003, 0.003], "fast": [0.001, 0.001]}
    slow, fast = ["wait", flush, "slow", "synchronize"], ["wait", flush, "fast", flush, "fast", "synchronize"]
    assert [name for name, _ in stream[-20:]] == slow + fast + fast + slow


@pytest.mark.gpu
@pytest.mark.parametrize("pass_", Pass)
def test_the_gpu_reference_is_checked_weighed_and_timed(pass_):
    case = CASES["gqa-1024"]
    error, peak_bytes = measure.checked(case, "cudnn", "cuda", pass_)
    assert 0 < error < 0.01
    assert peak_bytes >= 2 * case.batch * case.seq * case.heads * case.dim_v
    assert len(measure.timing(case, "cudnn", "cuda", pass_).ratios()) == 10


def test_what_autograd_frees_late_is_not_taken_off_a_peak(monkeypatch):
    held = {"late": 384, "own": 0}  # by a make-believe card, whose thread lets go only when it gets more work
    grad = torch.autograd.grad

    def next_pass(*arguments):
        held["late"] = 0
        return grad(*arguments)

    monkeypatch.setattr(torch, "empty", lambda size, device, **options: torch.zeros(size, **options))
    monkeypatch.setattr(torch.autograd, "grad", next_pass)
    for name in ("memory_allocated", "max_memory_allocated", "reset_peak_memory_stats", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, lambda: sum(held.values()))
    assert measure.peak_bytes(lambda: held.update(late=0, own=644)) == 644
