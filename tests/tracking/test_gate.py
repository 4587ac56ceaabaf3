"""The regression gate."""

import random
import re
import subprocess
import sys

import pytest

from tracking.runner.points import Missing, Point

pytest.importorskip("rich")

from benchmarks.harness.suite import median_interval
from tracking import SetupError
from tracking.gate import table, trial
from tracking.gate.__main__ import gated_points, main
from tracking.gate.trial import Outcome
from tracking.gate.verdicts import TRIALS, Verdict, judge, needs_repeat
from tracking.runner.points import regex

TIMED = Point("forward.Gpu", 0, "headline-4096", "hopper", ("forward.Gpu.track_seconds",), 1.0)
FIGURE = (TIMED, TIMED.benchmarks[0])
FAILED, SKIPPED = Missing("failed", "wrong"), Missing("skipped", "no such variant")


def gate(scratch, *arguments, status):
    command = [sys.executable, "-m", "tracking.gate", *arguments, "-b", "^forward.*causal-(256|1024).*'torch'"]
    done = subprocess.run(command, cwd=scratch.path, env=scratch.variables(), capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines() if line[:1] == "|"]
    return {row[2]: row[0] for row in rows[2:]}, done.stdout


def test_a_commit_that_changes_nothing_passes_and_a_working_tree_that_doubles_the_work_fails(scratch):
    scratch.commit_fake()
    scratch.commit()
    verdicts, _ = gate(scratch, "HEAD~", "HEAD", status=0)
    assert verdicts == {"small-causal-256": "same", "small-causal-1024": "same"}

    scratch.commit_fake({1024: "double"})
    scratch.git("reset", "HEAD~")
    verdicts, text = gate(scratch, status=1)
    assert verdicts == {"small-causal-256": "same", "small-causal-1024": "slower"}
    assert re.findall(r"^- (\S+\(.*\)) takes", text, re.MULTILINE) == ["forward.Cpu(small-causal-1024, torch)"]
    assert scratch.git("status", "--short") == "M attnkern/__init__.py"

    (scratch.path / "accepted.toml").write_text('[[regression]]\ncase = "*-1024"\nreason = "Twice as sure"')
    verdicts, text = gate(scratch, status=0)
    assert verdicts["small-causal-1024"] == "accepted" and "Twice as sure" in text


def test_a_gate_that_compares_nothing_does_not_pass(scratch):
    scratch.commit_fake()
    verdicts, text = gate(scratch, "HEAD~", "HEAD", status=2)
    assert set(verdicts.values()) == {"new"} and "Gate could not judge" in text


def test_a_pattern_that_selects_nothing_to_gate_is_named():
    with pytest.raises(SetupError, match="-b 'cudnn' selects nothing"):
        gated_points("default", "cuda", [re.compile("hopper"), re.compile("cudnn")])


def settle(draw, slowdown, *, bias, noise):
    """Repeats as the gate does. Each pair of processes has a bias of its own, and each sample some noise."""
    trials = []
    while not trials or needs_repeat(judge(FIGURE, trials, 0.015)):
        sides = (1.0, slowdown * (1 + draw.gauss(0, bias)))
        trials.append(Outcome(*([side * (1 + draw.gauss(0, noise)) for _ in range(16)] for side in sides)))
    return judge(FIGURE, trials, 0.015)


@pytest.mark.parametrize(("slowdown", "verdict"), [(1, Verdict.SAME), (1.03, Verdict.WORSE), (0.97, Verdict.BETTER)])
def test_three_per_cent_stands_out_of_noise(slowdown, verdict):
    draw = random.Random(0)
    findings = [settle(draw, slowdown, bias=0.003, noise=0.005) for _ in range(300)]
    assert {finding.verdict for finding in findings} == {verdict}
    assert verdict is Verdict.SAME or {finding.trials for finding in findings} == {TRIALS}


def test_one_unlucky_trial_convicts_nobody():
    slow, level = Outcome([1.0] * 16, [1.5] * 16), Outcome([1.0] * 16, [1.0] * 16)
    assert needs_repeat(judge(FIGURE, [slow], 0.015))
    assert needs_repeat(judge(FIGURE, [slow, slow], 0.015))
    assert judge(FIGURE, [slow, slow, level], 0.015).verdict is Verdict.SAME


def test_medians_that_noise_could_give_convict_nobody():
    scattered = Outcome([1.0] * 16, [0.7] * 7 + [1.1] * 9)
    assert judge(FIGURE, [scattered] * TRIALS, 0.015).verdict is Verdict.SAME


@pytest.mark.parametrize(("size", "first"), [(1, 0), (8, 0), (16, 2), (20, 3), (100, 36)])
def test_the_interval_is_that_of_the_sign_test(size, first):
    assert median_interval(range(size)) == (first, size - 1 - first)


@pytest.mark.parametrize(
    ("trials", "verdict", "is_regression"),
    [
        ([([], FAILED)], Verdict.FAILS, True),
        ([(FAILED, FAILED)], Verdict.FAILS, True),
        ([([], SKIPPED)], Verdict.LOST, True),
        ([([1.0], [2.0]), (FAILED, [])], Verdict.UNSETTLED, True),
        ([(FAILED, [])], Verdict.NEW, False),
        ([(SKIPPED, [])], Verdict.NEW, False),
        ([(SKIPPED, SKIPPED)], Verdict.SKIPPED, False),
    ],
)
def test_a_side_without_a_time(trials, verdict, is_regression):
    finding = judge(FIGURE, [Outcome(*sides) for sides in trials], 0.015)
    assert (finding.verdict, verdict.is_regression, needs_repeat(finding)) == (verdict, is_regression, False)


@pytest.mark.parametrize(
    ("method", "base", "head", "verdict"),
    [
        ("track_spills", 0, 8, Verdict.WORSE),
        ("track_spills", 0, 0, Verdict.SAME),
        ("track_spills", 8, 0, Verdict.BETTER),
        ("track_instructions", 1000, 1200, Verdict.SAME),
        ("track_instructions", 1000, 2000, Verdict.WORSE),
    ],
)
def test_what_the_compiler_reports_is_judged_at_once(method, base, head, verdict):
    point = Point("compiled.Sm90", 0, "bf16-dim128", "hopper", (f"compiled.Sm90.{method}",), 1.0)
    finding = judge((point, point.benchmarks[0]), [Outcome([base], [head])], 0.2)
    assert (finding.verdict, needs_repeat(finding)) == (verdict, False)
    text = table.report([finding], base="a", head="b", machine="c", threshold=0.2)
    assert (f"hopper) went from {base} to {head}" in text) == (verdict is Verdict.WORSE)


class Side:
    def __init__(self, name, log, fails_at=None):
        self.name, self.log, self.fails_at = name, log, fails_at

    def call(self, step, point, *arguments):
        self.log.append((self.name, step, *arguments))
        if step == self.fails_at:
            return dict.fromkeys(point.benchmarks, FAILED)
        return {} if step == "release" else {point.benchmarks[0]: {"hold": len(self.name), "burst": 1.0}[step]}


def test_the_sides_take_turns_to_go_first_with_bursts_of_one_length():
    log = []
    assert trial._alternate(TIMED, [Side("base", log), Side("new", log)], 2) == ([1.0] * 2, [1.0] * 2)
    assert log[2:6] == [("base", "burst", 3), ("new", "burst", 3), ("new", "burst", 3), ("base", "burst", 3)]


@pytest.mark.parametrize("step", ["hold", "burst"])
def test_a_side_that_fails_is_asked_no_more_and_the_other_lets_go(step):
    log = []
    assert trial._alternate(TIMED, [Side("base", log), Side("new", log, fails_at=step)], 4) == ([], FAILED)
    assert [row[:2] for row in log[-2:]] == [("new", step), ("base", "release")]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_only_our_own_variants_are_gated(device):
    points = gated_points("default", device, ())
    assert not {point.variant for point in points} & {"cudnn", "fa2", "fa4", "sdpa", "flex"}
    assert {point.suite.partition(".")[0] for point in points} >= {"forward", "backward", "paged"}
    assert not any(point.suite.startswith("limits") for point in points)


def test_a_name_as_asv_prints_it_selects_that_point():
    name = regex("forward.Gpu.track_ratio('headline-4096', 'hopper')")
    assert list(map(str, gated_points("default", "cuda", [name]))) == [str(TIMED)]


def test_subjects_and_reasons_stay_text():
    markdown = pytest.importorskip("markdown_it").MarkdownIt("gfm-like", {"linkify": False})
    hostile = "a | b <img src=x> [c](d) *e* _f_ `g` ~~h~~ &amp; \\| \x1b[2J\n# i"
    finding = judge(FIGURE, [Outcome([], Missing("failed", hostile))], 0.015)
    text = table.report([finding], base=hostile, head=hostile, machine=hostile, threshold=0.015)
    html = markdown.render(text)
    assert set(re.findall(r"<(\w+)", html)) == {"h2", "ul", "li", "table", "thead", "tbody", "tr", "th", "td", "p"}
    assert html.count("a | b &lt;img src=x&gt; [c](d) *e* _f_ `g` ~~h~~ &amp;amp; \\|  [2J # i") == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such-commit"], "'no-such-commit' is not a commit"),
        (["--", "HEAD", "--output=x"], "'--output=x' is not a commit"),
        (["^HEAD"], "'^HEAD' is not a commit"),
        (["HEAD~1..HEAD"], "is not a commit"),
        (["-b", "("], "is not a regular expression"),
        (["--threshold", "nan"], "is not a positive number"),
    ],
)
def test_bad_arguments_are_named_before_torch_loads(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr("tracking.gate.__main__.interpreter", None)
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 2
    assert message in capsys.readouterr().err
