"""Which run speaks for a point."""

import sys

import pytest

from benchmarks.harness import peers
from benchmarks.harness.suite import Skip
from tests.tracking.synthetic import Synthetic
from tracking.analysis import series

REFUSED = ("skipped", "the time would be the host's")
# As released results word it.
ABSENT = ("skipped", "FlashAttention-4 is not installed: No module named 'flash_attn'")
FAILED = ("failed", "no answer")


def latest_run(path, variant, outcomes):
    key = series.Key("forward.Gpu", "headline-4096", variant)
    synthetic = Synthetic(path, len(outcomes))
    for index, outcome in enumerate(outcomes):
        synthetic.measure([index], suites=[key.suite], set_name="large", missing=outcome and {key: outcome})
    found = synthetic.load()
    (runs,) = found.series.values()
    return series.latest_run(key, series.gather(runs, series.read_suites(found.benchmarks))[key])


@pytest.mark.parametrize(
    ("variant", "outcomes", "expected"),
    [
        ("fa4", [None, ABSENT], 0),
        ("fa4", [None, FAILED], 0),
        ("fa4", [None, REFUSED], None),
        ("fa4", [None, REFUSED, ABSENT], None),
        ("fa4", [None, REFUSED, None, ABSENT], 2),
        ("fa4", [FAILED], 0),
        ("hopper", [None, FAILED], 1),
        ("hopper", [None, REFUSED], None),
    ],
)
def test_a_value_stands_until_a_later_run_disowns_it(tmp_path, variant, outcomes, expected):
    assert latest_run(tmp_path, variant, outcomes) == expected


def test_a_peer_that_does_not_import_keeps_its_value(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    with pytest.raises(Skip) as skip:
        peers.fa4_module()
    assert latest_run(tmp_path, "fa4", [None, ("skipped", str(skip.value))]) == 0
