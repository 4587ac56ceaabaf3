"""Saving and merging, without running asv."""

import itertools
import json
import math
import random
import shutil

import pytest

pytest.importorskip("asv")

from asv.results import Results

from benchmarks.harness.sets import GRIDS
from tracking import SetupError, files, merge
from tracking.files import ROOT, to_json
from tracking.plugin.results import StoredResults, get_result_value
from tracking.plugin.run import _checked, unmeasured
from tracking.results import result_file
from tracking.results.result_file import Reading
from tracking.runner import shards
from tracking.runner.points import Missing, Point, all_missing, benchmarks_of, select

COMMIT, SUITE = "ab" * 20, "forward.Gpu"
SECONDS, RATIO, ERROR = (f"{SUITE}.track_{name}" for name in ("seconds", "ratio", "error"))
BENCHMARKS = {name: entry for suite in GRIDS for name, entry in benchmarks_of(suite).items()}


@pytest.fixture(autouse=True)
def _own_state(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "STATE", tmp_path / "state")
    monkeypatch.delenv(shards.SHARD_VARIABLE, raising=False)


def point(case="headline-1024", variant="hopper"):
    return Point(SUITE, 0, case, variant, (SECONDS, RATIO, ERROR), 1.0)


def readings(point, draw):
    def reading(name):
        if not (name.endswith("seconds") or ".track_ratio" in name):
            return draw.random()
        return {"samples": [float(f"{draw.uniform(1e-4, 2e-4):.5g}") for _ in range(10)], "number": 1}

    return {name: reading(name) for name in point.benchmarks}


def store(directory, measurements, *, setup=None, version=None, machine="Card", at_once=False):
    """Records (point, readings) as a run does, and returns the file's path."""
    results = StoredResults({"machine": machine}, {}, COMMIT, 1, "3.12", "checkout-py3.12", {})
    results.load_data(str(directory))
    path, wanted = results.path, {}
    for measured, _ in measurements:
        for name in measured.benchmarks:
            wanted.setdefault(name, set()).add((measured.case, measured.variant))
    for name, points in wanted.items():
        results.add_points(BENCHMARKS[name] | ({"version": version} if version else {}), points)
    results.path = None if at_once else path
    for measured, found in measurements:
        results.record(measured, found, setup or {"gpu": "Card"})
    results.file.write(path)
    results.save(str(directory))
    return path


def contents(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def merged(results, *directories):
    assert merge.merge(directories, results) == []
    (path,) = results.glob("*/*-*.json")
    return path


def test_the_default_set_of_a_gpu_takes_little_room_and_asv_reads_it(tmp_path):
    draw = random.Random(0)
    measurements = [(chosen, readings(chosen, draw)) for chosen in select("default", "cuda")]
    path = store(tmp_path, measurements, at_once=True)
    assert path.stat().st_size < 100_000

    theirs = Results.load(str(path))
    assert set(theirs.get_all_result_keys()) == {name for chosen, _ in measurements for name in chosen.benchmarks}
    params = BENCHMARKS[SECONDS]["params"]
    values, samples = get_result_value(theirs, SECONDS, params), theirs.get_result_samples(SECONDS, params)
    expected = {chosen.index: found[SECONDS]["samples"] for chosen, found in measurements if chosen.suite == SUITE}
    assert {index: samples[index] for index, value in enumerate(values) if not math.isnan(value)} == expected


def test_saving_a_point_turns_no_other_case_into_text(tmp_path, monkeypatch):
    draw = random.Random(0)
    path = store(tmp_path, [(chosen, readings(chosen, draw)) for chosen in (point(), point("gqa-4096"))])
    result = result_file.read(path)
    result.write(path)
    converted = []
    monkeypatch.setattr(
        "tracking.results.result_file.to_json", lambda data, **how: converted.append(data) or to_json(data, **how)
    )
    result.rows[SECONDS].put(("headline-1024", "fa2"), Reading.of_samples([1.0, 2.0, 3.0]))
    result.write(path)
    assert [Reading(*data).repeat for data in converted if isinstance(data, tuple)] == [10, 3]
    assert len(result_file.read(path).readings[SECONDS]) == 3


def test_an_impossible_figure_fails_its_point_and_spares_the_file(tmp_path):
    found = {SECONDS: {"samples": [-1.0, -2.0, 1.0], "number": 1}, RATIO: {"samples": [0.0], "number": 1}, ERROR: 0.0}
    path = store(tmp_path, [(point(), {name: _checked(name, reading) for name, reading in found.items()})])
    result = result_file.read(path)
    assert [result.readings[name]["headline-1024", "hopper"].value for name in found] == [None, None, 0.0]
    assert "impossible value" in result.missing[str(point())]["reason"]


def test_committed_results_are_written_back_whole(tmp_path):
    path = max((ROOT / "results").glob("NVIDIA*/*-*.json"), key=lambda path: path.stat().st_size)
    result_file.read(path).write(copy := tmp_path / path.name)
    assert json.dumps(json.loads(copy.read_text()), sort_keys=True) == (
        json.dumps(json.loads(path.read_text()), sort_keys=True)
    )


def random_clone(directory, draw):
    """Measures some of a few points, so that clones overlap. Returns what it stored."""
    points = itertools.product(("headline-1024", "headline-128", "gqa-4096"), ("hopper", "cudnn"))
    measurements = []
    for chosen in itertools.starmap(point, draw.sample(list(points), draw.randint(1, 5))):
        found = readings(chosen, draw)
        outcomes = [all_missing(chosen, Missing(status, f"{draw.random()}")) for status in ("skipped", "failed")]
        measurements.append((chosen, draw.choice([found, found | {RATIO: Missing("skipped", "alone")}, *outcomes])))
    store(directory, measurements, setup={"driver": draw.choice("abc"), "gpu_uuid": "private"})
    return measurements


@pytest.mark.parametrize("seed", range(12))
def test_merging_loses_nothing_whatever_the_order_and_however_often(tmp_path, seed):
    draw = random.Random(seed)
    clones = [tmp_path / f"clone-{number}" for number in range(3)]
    measurements = [entry for clone in clones for entry in random_clone(clone, draw)]
    inputs = list(map(contents, clones))

    path = merged(tmp_path / "at-once", *clones)
    for clone in draw.choices(clones, k=2) + draw.sample(clones, 3):
        merged(tmp_path / "in-turn", clone)
    expected = contents(tmp_path / "at-once")
    merged(tmp_path / "at-once", tmp_path / "in-turn", *clones)
    assert contents(tmp_path / "in-turn") == contents(tmp_path / "at-once") == expected
    assert list(map(contents, clones)) == inputs

    rows, result = result_file.read(path).rows, result_file.read(path)
    for chosen in {chosen for chosen, _ in measurements}:
        key, found = (chosen.case, chosen.variant), [found for other, found in measurements if other == chosen]
        for name in (SECONDS, RATIO):
            samples = [sample for each in found if isinstance(each[name], dict) for sample in each[name]["samples"]]
            has_failed = any(getattr(each[name], "status", None) == "failed" for each in found)
            if samples:
                assert sorted(rows[name].readings[key].samples) == sorted(samples)
                assert rows[name].readings[key].value == pytest.approx(Reading.of_samples(samples).value)
            else:
                assert rows[name].readings.get(key) == (Reading(None) if has_failed else None)
        assert (str(chosen) in result.missing) == (key not in rows[RATIO].measured)
    setups = [setup for clone in clones for file in result_file.read_all(clone)[0] for setup in file.setups]
    assert result.setups == [{"driver": name} for name in sorted({setup["driver"] for setup in setups})]
    assert json.loads(path.with_name("machine.json").read_text()) == {"machine": "Card", "version": 1}


def test_samples_that_two_clones_inherited_count_once(tmp_path):
    draw, (ours, theirs) = random.Random(0), (tmp_path / "ours", tmp_path / "theirs")
    store(ours, [(point(), readings(point(), draw))])
    shutil.copytree(ours, theirs)
    for clone in (ours, theirs):
        store(clone, [(point(), readings(point(), draw))])
    assert result_file.read(merged(ours, theirs)).rows[SECONDS].readings["headline-1024", "hopper"].repeat == 30


def test_a_case_from_newer_suites_is_kept(tmp_path):
    draw = random.Random(0)
    for directory, case in (("results", "headline-1024"), ("other", "a-later-case")):
        store(tmp_path / directory, [(point(case), readings(point(), draw))])
    path = merged(tmp_path / "results", tmp_path / "other")
    assert list(result_file.read(path).readings[SECONDS]) == [("headline-1024", "hopper"), ("a-later-case", "hopper")]


def test_other_versions_and_damaged_inputs_are_named_and_the_rest_is_merged(tmp_path):
    def measured(directory, case, **options):
        return store(tmp_path / directory, [(point(case), readings(point(), random.Random(case)))], **options)

    target = measured("results", "headline-128")
    newer = measured("in/newer", "headline-256", version="99")
    (cut := measured("in/cut", "headline-512")).write_text(cut.read_text()[:200])
    (notes := measured("in/notes", "headline-1024").with_suffix(".notes")).write_text("[]")
    (astray := measured("in/astray", "headline-2048")).write_text(astray.read_text().replace('"Card"', '"../Card"'))
    inputs = contents(tmp_path / "in")

    problems = "\n".join(merge.merge([tmp_path / "in"], tmp_path / "results"))
    assert f"{newer} has version 99 of {SECONDS}" in problems
    assert all(f"{path} is damaged" in problems for path in (cut, notes, astray))
    assert [case for case, _ in result_file.read(target).readings[SECONDS]] == ["headline-128", "headline-1024"]
    assert contents(tmp_path / "in") == inputs
    assert not (tmp_path / "Card").exists()


def test_a_target_that_is_damaged_is_set_aside_and_one_in_use_is_left_alone(tmp_path):
    measurements = [(point(), readings(point(), random.Random(0)))]
    target = store(tmp_path / "results", measurements)
    store(tmp_path / "shard", measurements)
    for text, name in (("{", "damaged"), ("[]", "damaged-2")):
        target.write_text(text)
        with files.lock_result_file(target):
            assert "Another command is writing" in merge.merge([tmp_path / "shard"], tmp_path / "results")[0]
        assert f"is now {target.name}.{name}" in merge.merge([tmp_path / "shard"], tmp_path / "results")[0]
        assert target.with_name(f"{target.name}.{name}").read_text() == text
        assert result_file.read(target).readings[SECONDS]


def test_a_shard_behind_a_link_is_merged(tmp_path):
    store(tmp_path / "scratch", [(point(), readings(point(), random.Random(0)))])
    store(tmp_path / "shards/1-of-2", [(point("gqa-4096"), readings(point(), random.Random(0)))])
    (tmp_path / "shards/2-of-2").symlink_to(tmp_path / "scratch")
    assert len(result_file.read(merged(tmp_path / "results", tmp_path / "shards")).readings[SECONDS]) == 2


def test_a_directory_without_results_is_refused(tmp_path, capsys):
    for directory, message in ((tmp_path, "holds no result files"), (tmp_path / "absent", "is not a directory")):
        with pytest.raises(SystemExit, match="2"):
            merge.main([str(directory)])
        assert message in capsys.readouterr().err


def test_a_shard_goes_on_from_its_own_file_and_from_what_is_merged(tmp_path, monkeypatch):
    draw, (held, done, failed, new) = random.Random(0), (point(variant=name) for name in GRIDS[SUITE].variants[:4])
    target = store(tmp_path / "results", [(held, readings(held, draw))])
    before = target.read_bytes()
    monkeypatch.setattr(shards, "SHARDS", tmp_path / "shards")
    monkeypatch.setenv(shards.SHARD_VARIABLE, "2/3")
    measurements = [(done, readings(done, draw)), (failed, all_missing(failed, Missing("failed", "wrong")))]
    assert store(tmp_path / "results", measurements) == tmp_path / "shards/2-of-3/Card" / target.name
    assert target.read_bytes() == before

    results = StoredResults({"machine": "Card"}, {}, COMMIT, 1, "3.12", "checkout-py3.12", {})
    results.load_data(str(tmp_path / "results"))
    results.save(str(tmp_path / "results"))

    def left(**options):
        wanted = {SECONDS: {(each.case, each.variant) for each in (held, done, failed, new)}}
        return {variant for _, variant in unmeasured(BENCHMARKS, results, wanted, **options)[SECONDS]}

    assert left() == {failed.variant, new.variant}
    assert left(skip_failed=True) == {new.variant}
    assert len(left(again=True)) == 4


@pytest.mark.parametrize(("suffix", "text"), [(".notes", '{"format": 3}'), (".json", '{"version": 3}')])
def test_a_file_of_a_later_format_is_not_overwritten(tmp_path, suffix, text):
    measurements = [(point(), readings(point(), random.Random(0)))]
    (path := store(tmp_path, measurements).with_suffix(suffix)).write_text(text)
    with pytest.raises(SetupError, match="has format 3"):
        store(tmp_path, measurements)
    assert path.read_text() == text
