"""Shards, `asv compare`, `asv continuous` and `asv find`: one story for real, and their rules in process."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("asv")

from asv.util import UserError

from tests.tracking.synthetic import Step, Synthetic
from tracking.files import ROOT
from tracking.plugin.compare import Rule, changes
from tracking.plugin.environment import load_machine
from tracking.plugin.find import search
from tracking.results import result_file
from tracking.results.result_file import Reading, ResultFile, Row
from tracking.runner import shards

SECONDS, RATIO = (f"forward.Cpu.track_{name}" for name in ("seconds", "ratio"))
POINT = ("small-causal-256", "torch")


def marked(output, mark):
    return {line.split("|")[-2].strip() for line in output.splitlines() if line.startswith(f"| {mark} ")}


def test_shards_merge_and_a_planted_slowdown_is_shown_and_found(scratch):
    base, slow, head = scratch.commit_fake(), scratch.commit_fake({256: "double"}), scratch.commit()
    # With this many shards no two cases share one. The other commits will have only the first case.
    other, every = "small-full-512", [shards.Shard(number, 99) for number in range(1, 100)]
    ours = [str(shard) for shard in every if shard.cases("default", "cpu") & {POINT[0], other}]

    def measure(shard):
        return scratch.nox("measure", "--shard", shard, "-b", f"forward.Cpu.*'({POINT[0]}|{other})', 'torch'").stdout

    assert "is not a shard" in scratch.nox("measure", "--shard", "3/2", status=2).stderr
    with ThreadPoolExecutor() as tasks:
        assert all("[1/1] forward.Cpu(" in output for output in tasks.map(measure, ours))
    assert not list(scratch.path.glob("results/*/*-*"))
    scratch.nox("merge")
    assert set(result_file.read(scratch.result_file(head)).readings[RATIO]) == {POINT, (other, "torch")}
    merged = scratch.result_file(head).read_bytes()

    planted = {f"{name}{POINT!r}" for name in (SECONDS, RATIO)}
    output = scratch.asv("continuous", "HEAD~2", "HEAD", "-b", "forward.Cpu.*256', 'torch'", status=1)
    assert f"{RATIO}{POINT!r}" in marked(output, "+") <= planted and "PERFORMANCE DECREASED" in output

    output = scratch.asv("compare", base, "HEAD")
    assert f"{RATIO}{POINT!r}" in marked(output, "+") <= planted and "n/a" not in output
    assert "3 reading(s) that only the second commit has" in output

    damaged = scratch.result_file(head).with_name(scratch.result_file(head).name.replace(head[:8], slow[:8]))
    damaged.write_bytes(merged[:100])
    assert f"{damaged.name} is damaged" in scratch.asv("compare", slow, "HEAD", status=1)
    # The slow commit is the first of the range, and the name is as compare prints it.
    output = scratch.asv("find", f"{base}..HEAD", f"{RATIO}{POINT!r}")
    assert f"Greatest regression found: {slow[:8]}" in output and f"{damaged.name} is damaged" in output
    assert scratch.result_file(head).read_bytes() == merged


def test_a_commit_that_makes_the_result_wrong_is_found_and_one_that_skips_it_does_not_pass(scratch):
    base, _, wrong, _ = scratch.commit_fake(), scratch.commit(), scratch.commit_fake({256: "wrong"}), scratch.commit()
    output = scratch.asv("find", f"{base}..HEAD", f"{RATIO}{POINT!r}")
    assert f"Greatest regression found: {wrong[:8]}" in output and "to no value" in output

    refusing, bench = scratch.commit_fake({256: "refuse"}), ("-b", f"{RATIO}{POINT!r}")
    assert "Now skipped" in scratch.asv("continuous", base, refusing, *bench, status=1)
    assert "NOTHING COULD BE COMPARED" in scratch.asv("continuous", refusing, base, *bench, status=2)
    assert "Nothing could be compared" in scratch.asv("compare", refusing, base, status=1)


def test_compare_takes_the_machines_that_have_both_commits_and_names_what_was_lost(scratch, tmp_path):
    made_up = Synthetic(tmp_path / "made-up", commits=2)
    broken, refused = (("forward.Gpu", "gqa-4096", "hopper"), ("forward.Gpu", "headline-1024", "triton"))
    made_up.measure([0])
    made_up.measure([0], device="cpu")
    step = Step(1, "backward.Gpu", "headline-4096", "hopper", 1.5)
    (path,) = made_up.measure(
        [1], steps=[step], missing={broken: ("failed", "wrong"), refused: ("skipped", "too\nbig")}
    )
    path.with_name(f"{path.name[:8]}-other.json").write_text("[]")
    (scratch.path / "results").rename(tmp_path / "unused")
    (made_up.path / "results").rename(scratch.path / "results")

    # The scratch repository lacks these commits, which does not keep it from comparing them.
    hashes = (name[:7] for name in made_up.hashes)
    output = scratch.asv("compare", "--only-changed", "--split", "--sort=ratio", *hashes, status=1)
    assert marked(output, "+") == {f"backward.Gpu.track_{name}{step[2:4]!r}" for name in ("seconds", "ratio")}
    assert len(marked(output, "!")) == 4 and not marked(output, " ")
    assert "Now skipped: forward.Gpu(headline-1024, triton): too big" in output
    assert "-other.json is damaged" in output and "Synthetic-CPU" not in output


def timed(median, spread=0.01):
    return Reading.of_samples([median * (1 + spread * (step - 4.5)) for step in range(10)])


def result(variant="torch", version="1", **cells):
    rows = {f"forward.Cpu.track_{name}": Row(version, ["case"], [variant]) for name in cells}
    for row, cell in zip(rows.values(), cells.values(), strict=True):
        row.put(("case", variant), cell)
    return ResultFile(ROOT, {}, rows)


def host(ours, sdpa):
    return result(host_seconds=timed(ours), ratio_to_sdpa=timed(ours / sdpa))


def test_a_change_of_host_in_the_stored_results_is_no_change_and_a_real_gain_is():
    def marks(*commits):
        files = (next(ROOT.glob(f"results/NVIDIA-H100*/{commit}-*triton3.6.0.json")) for commit in commits)
        found, _ = changes(*map(result_file.read, files), Rule(1.1))
        return {change.mark for change in found if change.benchmark.startswith("host.")}

    # A training step took the host 268, 580 and 926 µs here, and SDPA's took 122, 200 and 302.
    assert marks("e29c8c51", "a1175bd0") == marks("a1175bd0", "4bfea0ca") == {" "}
    assert marks("2554ed1e", "99b0847d") == {"-"}


@pytest.mark.parametrize(
    ("before", "after", "marks"),
    [
        # The machine was slower, and the reference with it.
        (result(ratio=timed(1), seconds=timed(1)), result(ratio=timed(1), seconds=timed(2)), "  "),
        # The machine was faster, which hides a slowdown from the time.
        (result(ratio=timed(1), seconds=timed(1)), result(ratio=timed(2), seconds=timed(1)), "+ "),
        (result(ratio=timed(2), seconds=timed(2)), result(ratio=timed(1), seconds=timed(1)), "--"),
        (result(ratio=None, seconds=timed(1)), result(ratio=None, seconds=timed(2)), "+"),
        (result(ratio=timed(1, 0.2)), result(ratio=timed(1.2, 0.2)), " "),
        (result("sdpa", ratio=timed(1)), result("sdpa", ratio=timed(2)), " "),
        (result(ratio=timed(1), ratio_to_dense=timed(1)), result(ratio=timed(1), ratio_to_dense=timed(2)), "  "),
        (result(build_seconds=timed(1), ratio=timed(1)), result(build_seconds=timed(2), ratio=timed(1)), "  "),
        (host(ours=1, sdpa=1), host(ours=1.85, sdpa=1.85), "  "),
        (host(ours=1, sdpa=1), host(ours=1.3, sdpa=1), "++"),
        (host(ours=1, sdpa=1), host(ours=3, sdpa=1.5), "++"),
        (result(spills=Reading(0)), result(spills=Reading(8)), "+"),
        (result(ratio=timed(1)), result(ratio=Reading(None)), "!"),
        (result(ratio=Reading(None)), result(ratio=timed(1)), "*"),
        (result(ratio=Reading(None)), result(ratio=None), ""),
        (result(ratio=timed(1)), result(version="2", ratio=timed(2)), ""),
    ],
)
def test_a_change_is_judged_by_the_ratio(before, after, marks):
    assert "".join(change.mark for change in changes(before, after, Rule(1.1))[0]) == marks


@pytest.mark.parametrize("seed", range(30))
def test_the_search_brackets_a_step_among_commits_without_values(seed):
    draw = random.Random(seed)
    commits, invert = list(range(draw.randint(2, 60))), draw.random() < 0.5
    step, gaps, visited = draw.choice(commits[1:]), set(draw.sample(commits[1:-1], (len(commits) - 2) // 4)), set()

    def read(commit, keys):
        visited.add(commit)
        sizes = {"planted": 1.3, "smaller": 1.1, "flat": 1}
        starts = {"planted": step, "smaller": 1, "flat": 0}
        power = -1 if invert else 1
        values = {key: sizes[key] ** (power * (commit >= starts[key])) * draw.uniform(1, 1.01) for key in keys}
        return {} if commit in gaps else {key: timed(value) for key, value in values.items()}

    key, (first, _), (last, _) = search(commits, ["flat", "smaller", "planted"], read, invert=invert)
    assert key == "planted" and first < step <= last and set(range(first + 1, last)) <= gaps
    assert len(visited - gaps) <= 2 + len(commits).bit_length()
    assert search(commits, ["flat"], read, invert=invert) is None


@pytest.mark.parametrize("broken", range(1, 9))
def test_the_search_puts_a_lost_value_before_any_rise(broken):
    def read(commit, keys):
        return {key: timed(1 + commit) for key in keys if key == "rising" or commit < broken}

    key, (first, _), (last, after) = search(range(9), ["rising", "lost"], read)
    assert (key, first, last, after) == ("lost", broken - 1, broken, None)


@pytest.mark.parametrize("name", ["lab/h100", "..", ".box"])
def test_a_machine_name_that_would_hide_its_results_is_refused(name):
    with pytest.raises(UserError, match="names a directory"):
        load_machine(name)
    assert load_machine("my box.2").machine == "my box.2"
