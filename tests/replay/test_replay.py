"""A repeated call is replayed: it must give what the first call would, and keep out of every tracer's way."""

import gc
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from attnkern import replay
from attnkern.replay import signature
from benchmarks.harness.oracles import oracle
from tests.support import serving
from tests.support.cases import FORWARD_KERNELS, KERNELS, Case, assert_identical, attend, attend_and_check
from tests.support.formats import E4M3, TWO_GROUPS, Mixed
from tests.support.grading import train_and_check
from tests.support.layouts import surrounded
from tests.support.machine import DEVICE, HALF, ON_GPU, OTHER_HALF
from tests.support.replays import TUNED, only_replays, unreplayed, until_recorded
from tests.support.serving import Cached
from tests.support.training import EVERY_SWITCH, Packed, Step, each_of, train

pytestmark = pytest.mark.usefixtures("replays_on_this_device")
SMALL = Case(causal=True) if ON_GPU else Case(5, 7, heads=1, dim=16, causal=True)
STEP = Step(causal=True, deterministic=True) if ON_GPU else Step(5, 7, heads=1, dim=16)
DECODE = Cached(1, (20, 3), append=True, **({} if ON_GPU else {"heads": 1, "dim": 16}))
ON_A_GPU = (TUNED,) if ON_GPU else ()


@each_of(
    ([SMALL], FORWARD_KERNELS if ON_GPU else (TUNED, "split_kv")),
    ([replace(SMALL, dim=59), replace(SMALL, dim=96), Mixed(dtype=E4M3, **TWO_GROUPS)], ON_A_GPU),
)
def test_a_replay_attends_to_its_own_tensors(variant, case):
    q, k, v, options = case.inputs()
    until_recorded(lambda: attend(variant, q, k, v, **options))
    q, k, v, options = replace(case, seed=1).inputs()
    with only_replays():
        result = attend_and_check(variant, q, k, v, **options)
    with unreplayed():
        assert_identical(result, attend(variant, q, k, v, **options))


@each_of(
    ([STEP], KERNELS if ON_GPU else (TUNED,)),
    ([Step(300, 200, **TWO_GROUPS, **EVERY_SWITCH), Packed((70, 0, 300), **TWO_GROUPS, **EVERY_SWITCH)], ON_A_GPU),
)
def test_a_training_step_is_replayed(variant, case):
    first, call = case.call(), replace(case, seed=1).call()
    until_recorded(lambda: train(variant, first))
    with only_replays():
        result = train(variant, call)
    with unreplayed():
        assert_identical(result, train_and_check(variant, call))


@each_of(
    ([DECODE], ["split_kv", *ON_A_GPU]),
    (
        [replace(DECODE, **TWO_GROUPS, kv_dtype=E4M3, new_dtype=HALF), replace(DECODE, seq_q=(1, 90), seq_k=(20, 93))],
        [None] * ON_GPU,
    ),
)
def test_a_replay_follows_the_lengths_and_writes_the_cache(variant, case):
    first, call = case.call(), replace(case, seed=1).call()
    until_recorded(lambda: serving.serve(variant, first))
    call["cache_seqlens"][0] -= 2
    version = call["k_cache"]._version
    with only_replays():
        serving.serve_and_check(variant, call)
    assert call["k_cache"]._version > version


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_variant_without_kernels_is_unharmed_by_the_recorder(needs_gradient):
    for seed in range(replay.CALLS_BEFORE_RECORDING + 2):
        if needs_gradient:
            train_and_check("torch", replace(STEP, seed=seed).call())
        else:
            serving.check_cached("torch", replace(DECODE, seed=seed))


def test_tensors_that_were_one_may_be_several():
    q, k, v, options = replace(SMALL, seq_k=SMALL.seq_q).inputs()
    until_recorded(lambda: attend(TUNED, q, q, q, **options))
    attend_and_check(TUNED, q, k, v, **options)


def _signature(q, k, v, **options):
    return signature.signature_of((q, k, v), options)


def test_whatever_a_plan_or_a_check_reads_is_in_the_signature():
    q, k, v, _ = Case(4, 4, heads=4, dim=16).inputs()
    unaligned = q.new_empty(q.numel() + 1)[1:].view_as(q)
    others = [q[:, :3], q.transpose(1, 2), q.float(), q.detach().requires_grad_(), unaligned, surrounded(q, 0), k, k[:]]
    options = [{"causal": True}, {"causal": 1}, {"scale": 1}, {"scale": 1.0}, {"window": (1, 0)}, {"window": (True, 0)}]
    options += [{"window": window} for window in ([1, 0], ((1,), 0), (1, (0,)), ((1, 0),))]
    found = [_signature(other, k, v) for other in (q, *others)] + [_signature(q, k, v, **each) for each in options]
    for state in (torch.no_grad, *(lambda dtype=dtype: torch.autocast(DEVICE, dtype) for dtype in (HALF, OTHER_HALF))):
        with state():
            found.append(_signature(q, k, v))
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
        found.append(_signature(q, k, v))
    assert None not in found and len(set(found)) == len(found)
    assert _signature(q.clone(), v, k) == found[0]


def test_lazy_sparse_and_empty_tensors_and_functions_have_no_signature():
    q, k, v, _ = SMALL.inputs()
    lazy_zeros = torch._efficientzerotensor(q.shape, dtype=q.dtype, device=DEVICE)
    for other in (q._neg_view(), lazy_zeros, q.to_sparse(), q.new_empty(0), q.to("meta")):
        assert _signature(other, k, v) is None
    endless = []
    endless.append(endless)
    assert _signature(q, k, v, mask_mod=lambda *indices: True) is None and _signature(q, k, v, window=endless) is None


def test_tracers_and_the_profiler_still_see_the_op():
    q, k, v, options = SMALL.inputs()
    name, seen = f"attnkern::{TUNED}_forward", []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            seen.append(op.name())
            return op(*arguments, **keywords or {})

    until_recorded(lambda: attend(TUNED, q, k, v, **options))
    with Watching():
        attend(TUNED, q, k, v, **options)
    with torch.autograd.profiler.profile() as profile:
        attend(TUNED, q, k, v, **options)
    assert name in seen and name in [event.name for event in profile.function_events]


def test_nothing_is_replayed_below_a_frame_that_dynamo_gave_up_on():
    q, k, v, _ = SMALL.inputs()
    hook = torch._C._dynamo.eval_frame.set_eval_frame(lambda *frame: torch._dynamo.types.ConvertFrameReturn())
    try:
        found = _signature(q, k, v)
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(hook)
    assert found is None


@pytest.mark.gpu
def test_checks_can_be_switched_on_after_a_recording(monkeypatch):
    monkeypatch.undo()
    call = DECODE.call()
    until_recorded(lambda: serving.serve(None, call))
    monkeypatch.setenv("ATTNKERN_CHECK", "1")
    call["cache_seqlens"] -= 100
    with pytest.raises(ValueError, match="cache_seqlens has"):
        serving.attend(None, call)


@pytest.mark.gpu
def test_a_replay_follows_the_stream_into_a_cuda_graph():
    q, k, v, options = SMALL.inputs()
    until_recorded(lambda: attend(TUNED, q, k, v, **options))
    graph = torch.cuda.CUDAGraph()
    with only_replays(), torch.cuda.graph(graph):
        result = attend(TUNED, q, k, v, **options)
    v.neg_()
    graph.replay()
    oracle.check(*result, q, k, v, **options)


@pytest.mark.gpu
def test_a_replay_calls_tritons_launch_hooks(monkeypatch):
    q, k, v, options = SMALL.inputs()
    until_recorded(lambda: attend(TUNED, q, k, v, **options))
    names = []
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", lambda launch: names.append(launch.get()["name"]))
    with only_replays():
        attend_and_check(TUNED, q, k, v, **options)
    assert names == ["hopper_forward"]


def _doubled(tensor):
    """Stands for a kernel."""
    out = tensor.new_empty(tensor.shape)
    replay.as_one_step(lambda source, target: torch.mul(source, 2, out=target), tensor, out)
    return out


HIDDEN = torch.ones(2, device=DEVICE)


@pytest.mark.parametrize(
    ("function", "is_replayed"),
    [
        (_doubled, True),
        (lambda tensor: _doubled(tensor[: int(tensor[0])]), False),
        (lambda tensor: _doubled(HIDDEN), False),
        (lambda tensor: tensor.sum(), False),
    ],
    ids=["plain", "reads a value", "reads another tensor", "launches nothing"],
)
def test_only_what_the_signature_settles_is_recorded(function, is_replayed):
    calls = []
    fast = replay.replayed(lambda tensor: calls.append(None) or function(tensor))
    for first in range(1, 7):
        tensor = torch.arange(first, first + 8.0, device=DEVICE)
        assert_identical(fast(tensor), function(tensor))
    assert len(calls) == (replay.CALLS_BEFORE_RECORDING + 1 if is_replayed else 6)


def test_a_replay_allocates_inference_tensors_only_in_that_mode():
    fast, tensor = replay.replayed(_doubled), torch.ones(3, device=DEVICE)
    with torch.no_grad():
        until_recorded(lambda: fast(tensor))
        with torch.inference_mode():
            assert fast(tensor).is_inference()
        assert not fast(tensor).is_inference()


def test_an_invalid_recording_keeps_no_tile_alive():
    def tile_by_tile(tensor):
        tiles = [weakref.ref(tensor.new_zeros(3)), *(weakref.ref(tensor.exp().mul_(2)) for _ in range(3))]
        assert not any(tile() is not None for tile in tiles)
        return tensor

    fast, tensor = replay.replayed(tile_by_tile), torch.ones(3, device=DEVICE)
    until_recorded(lambda: fast(tensor))


def test_recordings_hold_no_tensor_and_are_bounded(monkeypatch):
    monkeypatch.setattr(replay, "MOST_SIGNATURES", 3)
    fast, alive = replay.replayed(_doubled), weakref.WeakValueDictionary()
    gc.disable()
    try:
        for size in range(1, 9):
            for turn in range(4):
                alive[size, turn] = fast(alive.setdefault((size, ~turn), torch.ones(size, device=DEVICE)))
    finally:
        gc.enable()
    assert not alive and 0 < len(replay._replays) <= 3
