"""`hopper` sums the dQ of a large problem in rounds of heads, so that its workspace is bounded."""

from dataclasses import replace

import pytest
import torch

from attnkern import replay
from attnkern.api.attention import problem_of
from attnkern.triton.hopper.backward import launch, workspace
from attnkern.triton.scheduler.host import schedule_key_tiles
from tests.support.cases import assert_identical, each_variant
from tests.support.grading import train_and_check
from tests.support.machine import with_peak_bytes
from tests.support.training import EVERY_SWITCH, Packed, Step, backward, forward, train

# A query head has 96 KiB of workspace.
FEW_TILES = Step(300, 200, batch=3, heads=6, kv_heads=2, **EVERY_SWITCH)


@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "seq_q", "seq_k", "expected"),
    [
        (8, 16, 16, 8192, 8192, [128]),
        (1, 16, 16, 131072, 131072, [8, 8]),
        (1, 17, 17, 131072, 131072, [6, 6, 5]),
        (8, 32, 8, 16384, 16384, [16] * 4),
        # Rounds of 512 MiB would have fewer tiles than the card has SMs.
        (32, 16, 16, 32768, 128, [512]),
        (1, 40, 40, 75600, 512, [40]),
        (8, 64, 1, 8192, 8192, [8]),
    ],
)
def test_rounds_hold_each_head_once_and_fill_the_card(batch, heads, kv_heads, seq_q, seq_k, expected):
    q, k = (torch.empty(128).expand(batch, *shape, 128) for shape in ((seq_q, heads), (seq_k, kv_heads)))
    schedule = schedule_key_tiles(problem_of(q, k, k), 128, 1, 132, "sections")
    rounds = workspace.rounds(schedule, heads // kv_heads * seq_q * 128 * 4, 132)
    assert rounds == [(sum(expected[:index]), size) for index, size in enumerate(expected)]


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [1, 3])
@each_variant(
    [FEW_TILES, replace(FEW_TILES, batch=70), Packed((70, 0, 300), heads=6, kv_heads=2, **EVERY_SWITCH)], ["hopper"]
)
def test_rounds_change_no_bit(monkeypatch, variant, case, splits):
    monkeypatch.setattr(launch, "group_splits", lambda *arguments: splits)
    call = case.call()
    whole = train_and_check(variant, call)
    monkeypatch.setattr(workspace, "LEAST_WAVES", 1e-3)
    # Less than one head, rounds that end inside a sequence or a group, and a short last round.
    for kibibytes in (1, 400, 900):
        monkeypatch.setattr(workspace, "MOST_BYTES", kibibytes << 10)
        replay.forget()
        assert_identical(train(variant, call), whole)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_gpu_memory")
@each_variant([Step(512, 3, batch=200, heads=16, dim=128)], ["hopper"])
def test_the_workspace_is_bounded(variant, case):
    call = replace(case, batch=1).call()
    alone = train_and_check(variant, call)
    call = call.with_each(lambda tensor: tensor.repeat(case.batch, 1, 1, 1)).with_leaves()
    result = forward(variant, call)
    result, peak = with_peak_bytes(lambda: backward(result, call))
    # All of dQ would take 800 MiB. One tile of keys leaves its sum no choice of order.
    assert peak - sum(gradient.nbytes for gradient in result[2:5]) < 512 << 20
    for found, expected in zip(result[2:5], alone[2:5], strict=True):
        assert (found == expected).all()
