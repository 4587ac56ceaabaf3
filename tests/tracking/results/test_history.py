"""Whatever is wrong with a file, reading names it and goes on."""

import json
import math
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tracking.synthetic import Synthetic, read_column
from tracking import SetupError
from tracking.results import history, result_file

SECONDS, ERROR = "forward.Cpu.track_seconds", "forward.Cpu.track_error"
POINT = ("small-causal-256", "torch")
SKIPPED = {("forward.Cpu", "small-full-512", "torch"): ("skipped", "no room")}


def measured(path, indices=None, commits=3, **options):
    repository = Synthetic(path, commits, **options)
    return repository, repository.measure(indices, device="cpu", suites=["forward.Cpu"], missing=SKIPPED)


def edited(*keys, to):
    def edit(text):
        inner = data = json.loads(text)
        for key in keys[:-1]:
            inner = inner[key]
        inner[keys[-1]] = to
        return json.dumps(data).encode()

    return edit


DAMAGE = {
    "truncated": (lambda text: text[: len(text) // 2], "not whole JSON"),
    "empty": (lambda text: b"", "empty"),
    "not UTF-8": (lambda text: b"\xff\xfe" + text, "not UTF-8"),
    "a list": (lambda text: b"[]", "wrong shape"),
    "no keys": (lambda text: b"{}", "lacks 'version'"),
    "too deep": (lambda text: b"[" * 100_000, "wrong shape"),
    "newer": (edited("version", to=3), "format 3"),
    "no hash": (edited("commit_hash", to="--all"), "not a hash"),
    "no machine": (edited("params", "machine", to=None), "wrong shape"),
    "half a character": (edited("params", "machine", to="\ud800"), "not UTF-8"),
    "a path for a library": (edited("params", "..", to=""), "no directory"),
    "a string for a row": (edited("results", SECONDS, to="abc"), "wrong shape"),
    "too few values": (edited("results", SECONDS, 0, to=[1.0]), "one value for each point"),
    "code for a case": (edited("results", SECONDS, 1, 0, 0, to="exit()"), "malformed"),
    "a string for a value": (edited("results", SECONDS, 0, 0, to="1"), "wrong shape"),
    "true for a value": (edited("results", SECONDS, 0, 0, to=True), "wrong shape"),
    "infinite": (edited("results", SECONDS, 0, 0, to=math.inf), "impossible value inf"),
    "beyond a float": (edited("results", SECONDS, 0, 0, to=10**400), "wrong shape"),
    "negative": (edited("results", ERROR, 0, 0, to=-1), "impossible value -1"),
    "no time at all": (edited("results", SECONDS, 0, 0, to=0), "impossible value 0"),
    "a far date": (edited("results", SECONDS, 3, to=1e30), "impossible date"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_result_file_is_named_and_costs_only_itself(tmp_path, kind):
    damage, reason = DAMAGE[kind]
    repository, (_, path, _) = measured(tmp_path)
    path.write_bytes(damage(path.read_bytes()))

    found = repository.load()
    assert [result.commit for result in found.results] == repository.hashes[::2]
    ((named, why),) = found.damaged
    assert named == str(path.relative_to(tmp_path))
    assert reason in why and str(tmp_path) not in why and "0x" not in why


@pytest.mark.parametrize("text", [b"", b"{", b"\xff", b"[]", b'{"format": 2}', b'{"format": 1, "setups": [1]}'])
def test_damaged_notes_or_a_damaged_machine_cost_no_reading(tmp_path, text):
    repository, (path,) = measured(tmp_path, [0])
    (before,) = repository.load().results
    assert before.setups and before.missing
    others = [path.with_suffix(".notes"), path.with_name("machine.json")]
    for other in others:
        other.write_bytes(text)

    found = repository.load()
    assert [left_out.path for left_out in found.damaged] == [str(other.relative_to(tmp_path)) for other in others]
    assert (found.results[0].readings, found.results[0].missing) == (before.readings, {})


def test_files_saved_with_a_byte_order_mark_and_crlf_are_whole(tmp_path):
    repository, (path,) = measured(tmp_path, [0])
    before, value = repository.load(), read_column(path, SECONDS)[POINT]
    for file in (path, path.with_suffix(".notes"), path.with_name("machine.json"), path.parents[1] / "benchmarks.json"):
        file.write_text(file.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert repository.load() == before and not before.damaged
    assert read_column(path, SECONDS)[POINT] == value


def test_the_interval_of_too_few_samples_is_dropped_and_the_value_kept(tmp_path):
    _, (path,) = measured(tmp_path, [0])
    before = result_file.read(path).readings[SECONDS][POINT]
    assert before.interval[0] < before.value < before.interval[1]
    path.write_bytes(edited("results", SECONDS, 5, 0, to=-math.inf)(path.read_bytes()))
    after = result_file.read(path).readings[SECONDS][POINT]
    assert (after.value, after.interval) == (before.value, None)


def test_any_value_anywhere_gives_sound_readings_or_is_named(tmp_path):
    _, (path,) = measured(tmp_path, [0])
    originals = {file: file.read_bytes() for file in (path, path.with_suffix(".notes"))}
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
    values = leaves | st.lists(leaves, max_size=3) | st.dictionaries(st.text(max_size=3), leaves, max_size=2)

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(st.data())
    def check(data):
        for file, text in originals.items():
            keys, inner = [], json.loads(text)
            while inner and isinstance(inner, dict | list) and (not keys or data.draw(st.integers(0, 5))):
                among = list(inner) if isinstance(inner, dict) else range(len(inner))
                keys.append(data.draw(st.sampled_from(among + ["results"] * 20 if "results" in among else among)))
                inner = inner[keys[-1]]
            file.write_bytes(edited(*keys, to=data.draw(values))(text))
        try:
            result = result_file.read(path)
        except result_file.Damaged as error:
            assert error.path == path
            return
        for reading in result.readings.get(SECONDS, {}).values():
            assert reading.value is None or 0 < reading.value < math.inf
            assert reading.interval is None or 0 < reading.interval[0] <= reading.interval[1] < math.inf
        assert all(isinstance(text, str) for why in result.missing.values() for text in why.values())

    check()


def test_the_commits_span_those_measured_and_keep_their_subjects(tmp_path):
    subjects = {1: "<b> %s\n\nA body", 2: "", 3: "commit \udcff"}
    repository, _ = measured(tmp_path, [3, 1], commits=5, subjects=subjects)
    found = repository.load()
    assert found.commits == [
        (repository.hashes[index], subject, repository.date(index))
        for index, subject in ((1, "<b> %s"), (2, ""), (3, "commit \N{REPLACEMENT CHARACTER}"))
    ]
    assert [found.positions[result.commit] for result in found.results] == [0, 2]


def test_results_off_the_line_or_beyond_a_shallow_clone_are_named(tmp_path):
    repository, paths = measured(tmp_path / "whole")
    repository.git("add", "--all")
    repository.git("commit", "--message=Store")
    subprocess.run(["git", "clone", "--quiet", "--depth=2", repository.path.as_uri(), tmp_path / "shallow"], check=True)
    shallow = history.load(tmp_path / "shallow")
    assert [result.commit for result in shallow.results] == repository.hashes[2:]
    assert ["shallow clone" in stray.reason for stray in shallow.off_branch] == [True, True]

    tip = repository.git("rev-parse", "HEAD")
    repository.git("checkout", "--quiet", "-b", "other", repository.hashes[1])
    repository.git("merge", "--no-ff", "--message=Merge", tip)
    ((named, why),) = repository.load().off_branch
    assert named.endswith(paths[2].name) and "first-parent" in why


def test_a_copy_is_named_and_another_version_of_a_method_is_hidden(tmp_path):
    repository, (path,) = measured(tmp_path, [0])
    path.write_bytes(edited("results", SECONDS, 2, to="older")(path.read_bytes()))
    shutil.copy(path, path.with_name("0 copy.json"))
    found = repository.load()
    (result,) = found.results
    assert result.path == path and result.outdated == {SECONDS} and POINT in result.readings[ERROR]
    assert [left_out.path.rpartition("/")[2] for left_out in found.damaged] == ["0 copy.json"]


def test_without_benchmarks_or_commits_the_error_says_so(tmp_path):
    repository, _ = measured(tmp_path)
    (tmp_path / "results/benchmarks.json").write_text("{")
    with pytest.raises(SetupError, match="just-discover"):
        repository.load()
    repository.git("checkout", "--quiet", "--orphan", "empty")
    with pytest.raises(SetupError, match="Cannot read the commits"):
        repository.load()


def test_no_committed_file_is_damaged():
    whole, damaged = result_file.read_all(history.ROOT / "results")
    assert whole and not damaged
