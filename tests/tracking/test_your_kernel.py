"""Outside kernels and ordinary benchmarks, from the command line to the page."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import torch

pytest.importorskip("asv")
pytest.importorskip("rich")

from benchmarks.harness import kernels, measure
from benchmarks.harness.cases import Pass, case_named
from benchmarks.harness.suite import Skip
from tests.tracking.publish import browser
from tests.tracking.synthetic import HOPPER, Project
from tracking import SetupError, choice
from tracking.files import ROOT
from tracking.gate.__main__ import gated_points
from tracking.publish import dashboard
from tracking.results import result_file
from tracking.runner import tracing
from tracking.runner.interpreter import interpreter

GUIDE = (ROOT / "docs/your-kernel.md").read_text(encoding="utf-8")
MINE = ("--kernel", "mine=my_kernel:attention")
PREFILL = "b1-h8-kv2-d64-s256-bf16-causal"
TRITON_KERNEL = """
import torch
import triton
import triton.language as tl


@triton.jit
def forward(q, out):
    offsets = tl.arange(0, 1024)
    tl.store(out + offsets, tl.load(q + offsets))


def attention(q, k, v):
    out = torch.empty_like(q)
    forward[1,](q, out, num_warps=4)
    return out
"""
ORDINARY = """
def time_plain():
    sum(range(100))


class Sums:
    params = [10, 1000, -1], [int, "<b>"]
    param_names = "count", "kind"

    def setup(self, count, kind):
        if count < 0 and kind is int:
            raise NotImplementedError

    def time_sum(self, count, kind):
        assert count > 0
        sum(range(count))


def track_variants():
    import attnkern

    return len(attnkern.variants())
"""


def block(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


exec(block("python")[0], guide := {})
plain = guide["attention"]


def hands_on(q, k, v, **options):
    return plain(q, k, v, **options)


def without_gradients(q, k, v):
    return plain(q, k, v).detach()


def ignores_its_options(q, k, v, **options):
    return plain(q, k, v)


def with_lse(q, k, v):
    return plain(q, k, v), None


@pytest.fixture
def named(monkeypatch):
    def name(entries):
        monkeypatch.setenv(kernels.KERNELS_VARIABLE, entries)

    threads = torch.get_num_threads()  # A check on the CPU sets one.
    yield name
    torch.set_num_threads(threads)


@pytest.mark.slow
def test_the_guide_leads_to_a_curve(scratch):
    scratch.commit_real()
    (scratch.path / "my_kernel.py").write_text(block("python")[0])
    (scratch.path / "config.json").write_text(block("json")[0])
    printed = {}
    for line in "".join(block("sh")).splitlines():
        program, *arguments = shlex.split(line)
        if program == "nox":
            done = scratch.nox(arguments[1], *arguments[3:], status=int(arguments[1] == "gate"))
            printed[arguments[1]] = done.stdout
        elif program == "sed":
            subprocess.run([program, *arguments], cwd=scratch.path, check=True)
        else:
            getattr(scratch, program)(*arguments)
    assert "decode, mine: skipped: mine does not take this call" in printed["bench"]
    assert "mine against the best peer (sdpa), training" in printed["bench"]
    assert f"forward.Cpu({PREFILL}, mine) takes" in printed["gate"]
    assert not scratch.git("status", "--short", "--untracked-files=no")

    # The package is the same in both commits, which must neither carry a time over nor make the step noise.
    head, page = scratch.git("rev-parse", "HEAD"), scratch.path / "html/dashboard.html"
    blamed = {(row["commit"], row["suite"], row["variant"]) for row in browser.regressions_on_page(page)}
    assert blamed >= {(head, "forward.Cpu", "mine")} and {variant for *_, variant in blamed} == {"mine"}
    assert "for _ in range(4)" in (scratch.path / f"html/diffs/{head}.html").read_text()
    assert re.search(rf"{PREFILL} +mine +\d", scratch.asv("show", "HEAD", "--bench", "seconds.*mine"))

    # Nor may the amended commit's times go to another commit with that package.
    scratch.git("commit", "--amend", "--message=Another")
    scratch.asv("publish")
    data = json.loads(re.search(r'type="application/json"[^>]*>(.*?)</script>', page.read_text(), re.DOTALL)[1])
    runs = {tuple(point["key"]): point["runs"] for point in data["machines"][0]["points"]}
    assert len(runs["forward.Cpu", PREFILL, "mine"]) == 1 and len(runs["forward.Cpu", PREFILL, "sdpa"]) == 2


@pytest.mark.slow
def test_why_compiles_each_commits_triton_kernel_without_a_gpu(scratch):
    (path := scratch.path / "my_kernel.py").write_text(TRITON_KERNEL)
    scratch.commit()
    path.write_text(TRITON_KERNEL.replace("num_warps=4", "num_warps=2"))
    assert re.search(r"num_warps.*4 -> 2", scratch.nox("why", "HEAD", ".", "h1-s8", *MINE).stdout)
    refused = scratch.nox("why", "HEAD~", ".", "h1-s8", *MINE, status=1)
    assert "base skipped: this commit has no module my_kernel" in refused.stderr


@pytest.mark.parametrize(
    ("function", "shape", "pass_", "error", "message"),
    [
        ("plain", "h2-s16-window4", Pass.FORWARD, Skip, "unexpected keyword argument 'window'"),
        ("hands_on", "h2-s16-window4", Pass.FORWARD, Skip, "unexpected keyword argument 'window'"),
        ("plain", "h2-s16-k32-causal", Pass.FORWARD, Skip, "at the top left"),
        ("without_gradients", "h2-s16", Pass.BOTH, Skip, "has no backward pass"),
        ("ignores_its_options", "h2-s16-causal", Pass.FORWARD, AssertionError, r"out\["),
        ("with_lse", "h2-s16", Pass.FORWARD, TypeError, "returned a tuple"),
    ],
)
def test_what_a_kernel_lacks_is_a_skip_and_what_it_gets_wrong_a_failure(named, function, shape, pass_, error, message):
    named(f"{function}={__name__}:{function}")
    with pytest.raises(error, match=message):
        measure.checked(case_named(shape), function, "cpu", pass_)


def test_a_fingerprint_follows_the_files_of_an_outside_kernel(named, tmp_path, monkeypatch):
    named("mine=traced_kernel:attention")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(tracing.capture, "launches", lambda call: call() or [])
    found = []
    for comment in ("", "", "# As if the source of a CUDA extension had changed."):
        (tmp_path / "traced_kernel.py").write_text(block("python")[0] + comment)
        tracing._source.cache_clear()
        found.append(tracing._run(case_named("h2-s16"), "mine", "cpu", Pass.FORWARD).trace.fingerprint)
    del sys.modules["traced_kernel"]
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("my_kernel:attention", "expected NAME=module:function"),
        ("mine=my_kernel.py:attention", "expected NAME=module:function"),
        ("<b>=my_kernel:attention", "expected NAME=module:function"),
        ("hopper=my_kernel:attention", "is a variant or peer already"),
        ("mine=json:dumps,mine=json:loads", "two kernels are named 'mine'"),
        ("mine=my_kernel:attention", "No module named 'my_kernel'. Put it"),
        ("mine=json:attention", "has no attribute 'attention'"),
        ("mine=json:__doc__", "it is not a function"),
    ],
)
def test_a_bad_kernel_is_named_before_anything_is_measured(named, entries, message):
    named(entries)
    with pytest.raises(SetupError, match=message):
        choice.outside_kernels()
        choice.check_kernels(interpreter(), at_commits=False)


def test_a_kernel_joins_the_set_on_each_case_on_which_ours_are_timed():
    ours = gated_points("default", "cuda", ())
    both = gated_points("default", "cuda", (), choice.Own(kernels=("mine",)))
    added = {(point.suite, point.case) for point in both if point.variant == "mine"}
    assert added == {(point.suite, point.case) for point in ours}
    assert [str(point) for point in both if point.variant != "mine"] == list(map(str, ours))


def test_the_standing_keeps_the_sets_cases_beside_a_users_own(tmp_path):
    project = Project(tmp_path, "a")
    (result,) = project.store()
    for row in result.rows.values():
        row.widen([PREFILL], ["default"], (row.cases, row.variants))
        row.put((PREFILL, "default"), row.readings[HOPPER[1:]])
    result.write(result.path)
    dashboard.write(project.load(), tmp_path)
    with browser.chromium() as chromium, browser.opened(chromium, tmp_path / "dashboard.html") as page:
        assert all(case in page.show(view="standing").text() for case in (PREFILL, HOPPER.case))


@pytest.mark.slow
def test_ordinary_benchmarks_run_and_are_drawn(scratch):
    (scratch.path / "benchmarks/plain.py").write_text(ORDINARY)
    commit = scratch.commit_fake()
    output = scratch.asv("run", "--quick", "--bench", "^plain", status=2)
    assert "plain.Sums.time_sum(-1, '<b>') failed" in output
    readings = result_file.read(scratch.result_file(commit)).readings
    assert readings["plain.time_plain"]["no parameters", "default"].value > 0
    assert readings["plain.track_variants"]["no parameters", "default"].value == 1
    values = {case: reading.value for (case, _), reading in readings["plain.Sums.time_sum"].items()}
    assert values.pop("-1, '<b>'") is None and len(values) == 4 and all(values.values())

    scratch.commit()
    scratch.asv("run", "--quick", "--bench", r"time_plain$", "--bench", r"time_sum\(10, '")
    assert "plain.Sums.time_sum(10, '<b>')" in scratch.asv("compare", "HEAD~", "HEAD")
    scratch.asv("publish")
    (graph,) = scratch.path.glob("html/graphs/branch*/**/plain.time_plain.json")
    assert [type(value) for _, value in json.loads(graph.read_text())] == [float, float]
    with browser.chromium() as chromium, browser.opened(chromium, scratch.path / "html/dashboard.html") as page:
        for suite, case in (("plain.time_plain", "no parameters"), ("plain.Sums.time_sum", "10, '<b>'")):
            drawn = page.show(view="curves", suite=suite, case=case).traces()["default"]["y"]
            assert len(drawn) == 2 and all(drawn) and case in page.text()
        for view in ("overview", "changes", "compare", "standing", "missing"):
            assert page.show(view=view).text()
