"""`hopper` sums the dQ of a large problem in rounds of heads, so that its workspace is bounded."""

from dataclasses import replace

import pytest

from tests.support.cases import assert_identical, each_variant
from tests.support.grading import train_and_check
from tests.support.machine import with_peak_bytes
from tests.support.training import EVERY_SWITCH, Packed, Step, backward, forward, train

MOST_BYTES = "attnkern.triton.hopper.backward.workspace.MOST_BYTES"
# A query head has 96 KiB of workspace. With so few tiles, each is a head of the main kernel.
FEW_TILES = Step(300, 200, batch=3, heads=6, kv_heads=2, **EVERY_SWITCH)


@pytest.mark.gpu
@each_variant(
    [FEW_TILES, replace(FEW_TILES, batch=70), Packed((70, 0, 300), heads=6, kv_heads=2, **EVERY_SWITCH)], ["hopper"]
)
def test_rounds_change_no_bit(monkeypatch, variant, case):
    call = case.call()
    whole = train_and_check(variant, call)
    # Less than one head, rounds that end inside a sequence or a group, and a short last round.
    for kibibytes in (1, 400, 900):
        monkeypatch.setattr(MOST_BYTES, kibibytes << 10)
        assert_identical(train(variant, call), whole)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_gpu_memory")
@each_variant([Step(1024, 3, batch=100, heads=16, dim=128)], ["hopper"])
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
