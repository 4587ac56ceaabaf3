"""A replay of a call with mods follows their closures, their tensors, and the block lists that other calls left."""

import gc
import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import attnkern
from attnkern.flex import masks
from attnkern.triton.block_sparse import host, reuse
from tests.support.cases import Case, assert_identical, attend, attend_and_check
from tests.support.machine import DEVICE, ON_GPU
from tests.support.mods import EVERY_MOD, Bias, Modded, check_with, checkers, curved, documents, train_with
from tests.support.replays import TUNED, only_replays, unreplayed, until_recorded
from tests.support.serving import Cached, serve, serve_and_check
from tests.support.training import GROUPED, Packed, Step, each_of

pytestmark = pytest.mark.usefixtures("replays_on_this_device", "no_block_lists")
STEP = Step(300, 300, **GROUPED, deterministic=True) if ON_GPU else Step(5, 7, heads=1, dim=16, deterministic=True)
# Long enough that a mask hides whole blocks.
LONG = Step(600, 600, **GROUPED) if ON_GPU else Step(9, 300, heads=1)
DECODE = Cached(1, (20, 3), append=True, **({} if ON_GPU else {"heads": 1, "dim": 16}))


@each_of(
    ([Modded(STEP, *EVERY_MOD), Modded(STEP, checkers), Modded(STEP, Bias("1hqk", torch.bool))], (TUNED,)),
    ([Modded(replace(STEP, seq_k=301), Bias("qk", learns=False))], (TUNED,) * ON_GPU),
    ([Modded(Packed((40, 0, 70), (33, 5, 90), **GROUPED, deterministic=True), documents, curved)], (TUNED,) * ON_GPU),
)
def test_a_training_step_is_replayed_on_other_tensors(variant, case):
    first, other = case.call_and_mods(), Modded(replace(case.case, seed=1), *case.recipes).call_and_mods()
    until_recorded(lambda: train_with(variant, *first))
    with only_replays():
        result, gradients = train_with(variant, *other)
    with unreplayed():
        expected, expected_gradients = check_with(train_with(variant, *other), *other)
    assert_identical((*result, *gradients), (*expected, *expected_gradients))


@each_of(([Modded(DECODE, documents, curved)], ("split_kv", TUNED)))
def test_a_decode_is_replayed_on_other_lengths(variant, case):
    call, _ = case.call_and_mods()
    until_recorded(lambda: serve(variant, call))
    call["cache_seqlens"][0] -= 2
    with only_replays():
        serve_and_check(variant, call)


class InDocuments:
    """A recorded call whose mask reads `ids`, which begin as one document."""

    def __init__(self):
        *self.tensors, self.options = LONG.inputs()
        self.ids = torch.zeros(LONG.seq_k, dtype=torch.int32, device=DEVICE)
        self.options["mask_mod"] = lambda b, h, q_idx, kv_idx: self.ids[q_idx] == self.ids[kv_idx]
        until_recorded(self.attend)

    def cut_at(self, key):
        self.ids.data[:key], self.ids.data[key:] = 0, 1

    def attend(self):
        return attend(TUNED, *self.tensors, **self.options)

    def check(self):
        return attend_and_check(TUNED, *self.tensors, **self.options)


def test_replays_and_planned_calls_keep_the_same_lists_up_to_date():
    call = InDocuments()
    for key, how in ((5, only_replays), (290, unreplayed), (140, only_replays), (0, only_replays)):
        call.cut_at(key)
        with how():
            call.check()


def test_a_replay_builds_no_lists_that_are_up_to_date():
    call = InDocuments()
    (entry,) = reuse._entries.values()
    call.cut_at(5)
    with only_replays():
        for is_built in (True, False, False):
            call.attend()
            # The lists begin with the number of the last call that found a tensor changed.
            assert (int(entry.lists[0]) == entry.calls) == is_built


def test_a_replay_gives_way_while_its_lists_are_gone():
    call = InDocuments()
    reuse._entries.clear()
    call.cut_at(5)
    call.check()
    call.cut_at(290)
    with only_replays():
        call.check()


def test_a_replay_on_another_thread_has_its_own_lists():
    thread = threading.Thread(target=InDocuments().attend)
    thread.start()
    thread.join()
    assert len(reuse._entries) == 2


def test_lists_that_are_never_kept_are_built_by_each_replay(monkeypatch):
    monkeypatch.setattr(host, "MAX_WATCHED_BYTES", 0)
    call = InDocuments()
    call.cut_at(5)
    with only_replays():
        call.check()


def test_a_new_number_in_a_closure_is_not_replayed_as_the_old():
    q, k, v, options = STEP.inputs()
    options["score_mod"], factor = lambda score, b, h, q_idx, kv_idx: score * factor, 2.0
    until_recorded(lambda: attend(TUNED, q, k, v, **options))
    factor = 0.5
    attend_and_check(TUNED, q, k, v, **options)


def test_a_block_mask_is_read_again_by_each_replay():
    q, k, v, options = LONG.inputs()

    def keys_before(end):
        return create_block_mask(lambda b, h, q_idx, kv_idx: kv_idx < end, 1, 1, LONG.seq_q, LONG.seq_k, DEVICE)

    early, late = keys_before(128), keys_before(256)
    # The two then differ in their tensors alone.
    early.mask_mod = late.mask_mod
    until_recorded(lambda: attend(TUNED, q, k, v, block_mask=early, **options))
    with only_replays():
        attend_and_check(TUNED, q, k, v, block_mask=late, **options)


def test_a_call_with_only_a_bias_is_not_traced_again():
    first, other = (Modded(replace(STEP, seed=seed), Bias()).call_and_mods() for seed in (0, 1))
    until_recorded(lambda: train_with(TUNED, *first))
    with only_replays(), mock.patch("attnkern.api.attention.validate", side_effect=AssertionError):
        outcome = train_with(TUNED, *other)
    check_with(outcome, *other)


@pytest.mark.gpu
def test_a_graph_made_after_a_recording_builds_its_own_lists():
    call, graph = InDocuments(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call.attend()
    reuse._entries.clear()
    call.cut_at(140)
    graph.replay()
    assert_identical(result, call.check())


@pytest.mark.gpu
def test_no_call_keeps_its_tensors_until_a_garbage_collection():
    q, k, v, _ = Case(1024, 1024, dim=128).inputs()
    mask_mod = masks.document_mask(torch.arange(1024, device=q.device) // 300)

    def step():
        leaves = [tensor.clone().requires_grad_() for tensor in (q, k, v)]
        attnkern.attention(*leaves, mask_mod=mask_mod).sum().backward()
        return torch.cuda.memory_allocated()

    # The first call leaves the block lists. Autograd's own thread would free a step's gradients a moment late.
    with torch.autograd.set_multithreading_enabled(False):
        step()
        gc.collect()
        gc.disable()
        try:
            before = torch.cuda.memory_allocated()
            for _ in range(5):
                assert step() > before
                assert torch.cuda.memory_allocated() == before
        finally:
            gc.enable()
