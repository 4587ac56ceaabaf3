"""The shapes that each row is tried on, and the check of a candidate."""

from collections.abc import Mapping

import pytest
import torch
import triton

from attnkern.triton.ampere import config as ampere_tuning
from attnkern.triton.config import overrides, tables
from attnkern.triton.runtime.launch import Card, Launch
from attnkern.triton.split_kv import config as split_tuning
from benchmarks.harness import inputs
from tests.support.machine import DEVICE, ON_GPU, THIS_CARD
from tests.support.settings import SM80, SM90
from tracking.tune import workload
from tracking.tune.rows import USES, Point, Row, rows_for

FORWARD, BACKWARD = Row("PORTABLE_FLOAT32", (64, 64), THIS_CARD), Row("BACKWARD_FLOAT32", (64, 64), THIS_CARD)
SPLIT = Row("split.FLOAT32", (256, 256), THIS_CARD)
CALLS = [
    (FORWARD, Point("b2-h1-s20-cv0.5-d16-causal-sinks-fp32", "triton")),
    (BACKWARD, Point("b2-h2-kv1-s9-k20-d16-alibi-fp32", "triton")),
    (SPLIT, Point("b2-h2-kv1-k20-d16-decode-page16-fp32", "split_kv")),
]


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    """A launch in a busy test run may be slow, and the limit would end this process."""
    monkeypatch.setattr(workload, "_HUNG_AFTER_SECONDS", 600)


def test_every_table_but_forward_modes_can_be_tuned():
    modules = {"": tables, "split.": split_tuning, "ampere.": ampere_tuning}
    names = {
        prefix + name
        for prefix, module in modules.items()
        for name, value in vars(module).items()
        if name.isupper() and isinstance(value, Mapping) and "JVP" not in name
    }
    assert names == overrides.TABLES.keys() == USES.keys()


@pytest.mark.parametrize("card", [Card(SM90, 132), Card(SM80, 108)], ids=["sm_90", "sm_80"])
def test_several_shapes_select_each_row(card, monkeypatch):
    def unfilled(size, dtype, generator):
        return torch.empty(size, dtype=getattr(torch, dtype))

    monkeypatch.setattr(inputs, "_normal", unfilled)
    monkeypatch.setattr(workload, "card_of", lambda device: card)
    for row in rows_for(card.capability):
        assert sum(workload.selects_row(row, point, "cpu") for point in row.timed_points()) >= 3, row.name
        assert any(workload.selects_row(row, point, "cpu") for point in row.checked_points()), row.name


def test_a_plan_has_its_candidate_and_the_table_does_not():
    row, point = CALLS[0]
    load = workload.Workload(row, point, DEVICE)
    plan = load.plan(row.current._replace(keys=256))
    assert plan.launches[-1].arguments["BLOCK_N"] == 256 != row.current.keys


@pytest.mark.parametrize(("row", "point"), CALLS, ids=["forward", "backward", "split"])
def test_right_results_pass_and_wrong_ones_do_not(row, point, monkeypatch):
    assert workload.fault_of(row, row.current, [point], DEVICE) is None

    def corrupted(plan, run_plan=workload.run_plan):
        results = run_plan(plan)
        results[0][-1, -1] *= 1.01
        return results

    monkeypatch.setattr(workload, "run_plan", corrupted)
    assert workload.fault_of(row, row.current, [point], DEVICE).startswith("wrong")


@pytest.mark.parametrize(("row", "word"), [(FORWARD, "pad=bool"), (BACKWARD, "bias")], ids=["padding", "bias"])
def test_each_sequence_and_head_is_checked_with_its_own_part_of_a_mask(row, word):
    assert workload.fault_of(row, row.current, [Point(f"b2-h2-s9-d16-fp32-{word}", "triton")], DEVICE) is None


def test_a_kernel_that_writes_nothing_is_wrong(monkeypatch):
    monkeypatch.setattr(Launch, "run", lambda launch: None)
    monkeypatch.setattr(Launch, "compile", lambda launch: None)
    assert "holds NaN" in workload.fault_of(FORWARD, FORWARD.current, [CALLS[0][1]], DEVICE)


def test_a_kernel_that_does_not_fit_says_by_how_much(monkeypatch):
    def refuse(launch):
        raise triton.OutOfResources(300000, 232448, "shared memory")

    if not ON_GPU:
        monkeypatch.setattr(Launch, "run", refuse)
    row = Row("PORTABLE_SM90" if THIS_CARD == SM90 else "PORTABLE_OTHER", (256, 256), THIS_CARD)
    settings = tables.PortableSettings(rows=64, keys=128, warps=8, stages=4, resident=1)
    fault = workload.fault_of(row, settings, [Point("h1-s64-d256-fp16", "triton")], DEVICE)
    assert fault.startswith("does not fit") and "shared memory" in fault
