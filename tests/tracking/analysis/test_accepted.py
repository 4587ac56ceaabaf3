"""`accepted.toml`: how it is read, and which regressions it takes through the gate."""

import pytest

from tests.tracking.synthetic import HOPPER, Project
from tracking import SetupError
from tracking.analysis import accepted
from tracking.gate.verdicts import Finding, Verdict, unless_accepted
from tracking.runner.points import Point

ENTRY = '[[regression]]\nsuite = "forward.*"\nvariant = ["hopper", "triton"]\nat_most = "4%"\nreason = "Exact."\n'
FIGURE = (Point(HOPPER.suite, 0, *HOPPER[1:], ("forward.Gpu.track_seconds",), 1.0), "forward.Gpu.track_seconds")


def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing():
    assert accepted.parse(ENTRY.replace("\n", "\r\n\r\n").encode("utf-8-sig")) == accepted.parse(ENTRY.encode())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("suite", "suit", "entry 1: there is no key 'suit'; did you mean suite"),
        ('reason = "Exact."', "", "it needs a reason"),
        ('"4%"', "0.04", "expected a percentage"),
        ('["hopper", "triton"]', '"hopper,triton"', "write a list"),
        ('"Exact."', "\N{LEFT DOUBLE QUOTATION MARK}Exact.", "straight quotes"),
        ("[[regression]]", "[regression]", "is not in an entry"),
        ("at_most", 'commit = "HEAD~2"\nat_most', "digits of one commit's hash"),
        ("at_most", 'kind = "status"\nat_most', "there is no kind 'status'"),
    ],
)
def test_a_mistake_is_named(old, new, message):
    with pytest.raises(SetupError, match=message):
        accepted.parse(ENTRY.replace(old, new).encode())


@pytest.mark.parametrize(
    ("verdict", "change", "expected"),
    [
        (Verdict.WORSE, 0.03, Verdict.ACCEPTED),
        (Verdict.WORSE, 0.05, Verdict.WORSE),
        (Verdict.FAILS, None, Verdict.FAILS),
        (Verdict.LOST, None, Verdict.LOST),
    ],
)
def test_the_gate_passes_only_what_the_entry_covers(verdict, change, expected):
    finding = Finding(FIGURE, verdict, 3, change=change)
    assert unless_accepted(finding, accepted.parse(ENTRY.encode()), "Card").verdict is expected
    assert unless_accepted(finding, accepted.parse(f'{ENTRY}case = "gqa-*"'.encode()), "Card").verdict is verdict


def test_an_entry_counts_only_for_the_commit_that_added_it(tmp_path):
    project, path = Project(tmp_path, "a"), tmp_path / accepted.FILE
    path.write_text(ENTRY)
    assert len(accepted.between(project.hashes[0], None, tmp_path)) == 1

    project.git("add", path)
    project.commit("b")
    path.write_text(ENTRY.replace("Exact.", "Reworded."))
    project.git("add", path)
    project.commit("c")
    first, meant, last = project.hashes
    assert [entry.reason for entry in accepted.between(first, meant, tmp_path)] == ["Reworded."]
    assert accepted.between(meant, last, tmp_path) == accepted.between(meant, None, tmp_path) == []
