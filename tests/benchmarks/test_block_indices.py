"""Measuring chosen blocks, on a case small enough for a CPU."""

from dataclasses import replace

import pytest
import torch

from benchmarks.harness import checks, measure, timer
from benchmarks.harness.cases import Pass, shape
from benchmarks.harness.cases.dense import Blocks
from benchmarks.harness.inputs import make_inputs
from benchmarks.harness.peers import compiled_flex
from benchmarks.harness.sets import DEFAULT
from tests.support.machine import ON_GPU

CASE = replace(shape(2, 4, 256, 16, causal=False), kv_heads=2, blocks=Blocks(128, 128, 1))

pytestmark = pytest.mark.usefixtures("afresh")


def test_every_timed_call_has_other_blocks_and_is_set_beside_all_of_them(monkeypatch):
    seen = []

    def watched(variant, inputs, pass_):
        return lambda: seen.append(inputs.options["block_indices"].clone()) if inputs.has_mods else None

    def twice(calls, **options):
        return {name: [call() or call() or 1.0] for name, call in calls.items()}

    assert 0 < measure.checked(CASE, DEFAULT, "cpu", Pass.BOTH).error < 0.02
    monkeypatch.setattr(measure, "make_call", watched)
    monkeypatch.setattr(timer, "side_by_side", twice)
    # As much time for half the blocks is half the rate.
    assert measure.timing(CASE, DEFAULT, "cpu", Pass.BOTH).baseline_ratios() == [2.0]
    assert len(seen) == 2 and (seen[0] != seen[1]).all()


def test_flex_gets_the_chosen_blocks_both_ways():
    indices = make_inputs(CASE, "cpu").options["block_indices"]
    blocks = compiled_flex._of_chosen_blocks(indices, (128, 128), CASE.heads, CASE.seq, True)
    expected = (indices == torch.arange(2)).transpose(1, 2).repeat_interleave(2, 1)
    assert torch.equal(blocks.to_dense().bool(), expected)
    assert torch.equal(blocks.full_q_num_blocks, expected.sum(2, dtype=torch.int32))


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_flex_is_right_in_both_passes():
    case = replace(CASE, dim=64, dim_v=64)
    assert checks.gradient_error(case, "flex", make_inputs(case, "cuda")) < 0.02
