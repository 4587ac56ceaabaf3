"""The suite of forward mode, and its oracle."""

from unittest import mock

import pytest
import torch

import attnkern
from benchmarks import jvp
from benchmarks.harness.oracles import tangent_oracle
from benchmarks.harness.suite import Skip
from tests.support import plain

CASE = "b1-h2-s70-d16-causal"


@pytest.fixture(autouse=True)
def _unchecked():
    jvp.error.cache_clear()


def test_a_point_is_checked_and_timed():
    assert 0 < jvp.error(CASE, "default", "cpu") < 0.01
    assert len(jvp.timing(CASE, "default", "cpu").ratios()) == 10


def test_a_commit_without_forward_mode_is_skipped():
    with mock.patch("attnkern.dispatch.run", side_effect=attnkern.Unsupported("a tangent")), pytest.raises(Skip):
        jvp.error(CASE, "default", "cpu")


@pytest.mark.parametrize("dropped", range(3), ids=list("qkv"))
def test_the_oracle_notices_a_dropped_tangent(dropped):
    tensors = plain.draw(*[(1, 70, 2, 16)] * 6, dtype=torch.bfloat16)
    inputs, tangents = tensors[:3], tensors[3:]

    def tangent_for(given):
        return torch.func.jvp(plain.attention, tuple(x.float() for x in inputs), tuple(given))[1].bfloat16()

    assert tangent_oracle.check(tangent_for(x.float() for x in tangents), None, inputs, tangents) < 0.01
    wrong = tangent_for(x.float() * (place != dropped) for place, x in enumerate(tangents))
    with pytest.raises(AssertionError, match="t_out"):
        tangent_oracle.check(wrong, None, inputs, tangents)
