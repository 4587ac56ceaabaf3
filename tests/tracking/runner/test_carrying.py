"""What is carried over from which commit, and what must be measured."""

from pathlib import Path

import pytest

from tracking.results import result_file
from tracking.results.combine import combine
from tracking.results.fingerprint import Checksum, Kernel, Launch, Trace
from tracking.results.result_file import Reading, ResultFile, Row
from tracking.runner import carrying
from tracking.runner.points import Missing, Point, Traced

OLD, NEW, SETUP = "a" * 40, "b" * 40, {"driver": "580", "cpu": "Xeon", "fa4": "4.0"}
LAUNCH = Launch(Kernel("forward", "code", {"BLOCK_N": 128}, 168, 0, 1024), (132, 1, 1), {"scale": 0.125})
EXACT, ATOMIC = Checksum(True, 100.0, (3.0, -7.0)), Checksum(False, 100.0, (3.0, -7.0))
TRACE = Trace("same", (LAUNCH.id,), (EXACT, ATOMIC), 1 << 30)


def point(suite, case, variant, figure="seconds"):
    return Point(suite, 0, case, variant, (f"{suite}.track_{figure}",), 1)


POINTS = {
    "hopper": point("forward.Gpu", "headline-4096", "hopper"),
    "refused": point("forward.Gpu", "headline-4096", "flex_eager"),
    "cudnn": point("forward.Gpu", "headline-4096", "cudnn"),
    "host": point("host.ForwardGpu", "small-causal-256", "default", "host_seconds"),
    "limit": point("limits.Gpu", "matmul", "torch"),
}
NAMES = {each: name for name, each in POINTS.items()}


def measured(commit=OLD):
    header = {"commit_hash": commit, "env_name": "env", "params": {"machine": "Card"}, "date": 0}
    file = ResultFile(Path(commit), header | {"python": "3.12", "requirements": {}}, setups=[SETUP], package="c" * 40)
    for name, each in POINTS.items():
        row = file.rows.setdefault(each.benchmarks[0], Row("1"))
        row.widen([each.case], [each.variant], ((), ()))
        row.put((each.case, each.variant), None if name == "refused" else Reading.of_samples([1.0, 2.0] * 5))
    file.missing[str(POINTS["refused"])] = {"status": "skipped", "reason": "too large"}
    file.traces, file.launches = {str(POINTS["hopper"]): TRACE}, {LAUNCH.id: LAUNCH}
    return file


def carry(source, package="other", trace=TRACE, setup=SETUP, version="1", commit=NEW):
    """What is carried, by name, and the names of the points that had to be fingerprinted."""
    asked = []

    def answer(points):
        asked.extend(map(NAMES.get, points))
        traced = Traced(trace, {LAUNCH.id: LAUNCH})
        return {each: Missing("skipped", "too large") if NAMES[each] == "refused" else traced for each in points}

    sources = carrying.Sources(commit, [source], dict.fromkeys(source.rows, version), setup)
    return {NAMES[each.point]: each for each in carrying.carry([*POINTS.values()], package, sources, answer)}, asked


def test_the_same_package_carries_everything_and_starts_no_worker():
    carried, asked = carry(source := measured(), source.package)
    assert (carried.keys(), asked) == (POINTS.keys(), [])
    assert [*carried["refused"].readings.values()] == [Missing("skipped", "too large")]
    (reading,) = carried["host"].readings.values()
    assert (reading.value, reading.interval is None, reading.samples, reading.carried_from) == (1.5, False, None, OLD)


@pytest.mark.parametrize("trace", [TRACE, TRACE._replace(results=(EXACT, ATOMIC._replace(sums=(3.05, -7.0))))])
def test_the_same_launches_carry_device_times_with_their_peers_and_no_host_time(trace):
    carried, asked = carry(measured(), trace=trace, setup=SETUP | {"cpu": "EPYC"})
    assert (carried.keys(), asked) == ({"hopper", "cudnn", "limit"}, ["hopper", "refused"])
    assert carried["hopper"].traced == (Trace("same", (LAUNCH.id,)), {})


@pytest.mark.parametrize(
    "change",
    [
        {"fingerprint": "other"},
        {"results": (EXACT._replace(sums=(3.0, -7.000001)), ATOMIC)},
        {"results": (EXACT, ATOMIC._replace(sums=(3.2, -7.0)))},
        {"results": (EXACT,)},
        {"peak_bytes": 9 << 27},
    ],
    ids=str,
)
def test_other_launches_results_or_memory_are_measured_and_so_are_the_peers(change):
    assert carry(measured(), trace=TRACE._replace(**change))[0] == {}


def test_another_driver_peer_or_method_is_measured():
    source = measured()
    assert carry(source, source.package, setup=SETUP | {"driver": "590"}) == ({}, [])
    assert carry(source, source.package, version="2") == ({}, [])
    assert carry(source, source.package, setup=SETUP | {"fa4": "4.1"})[0].keys() == {"hopper", "refused", "host"}


def test_a_failure_a_deleted_value_and_an_unchecked_trace_are_no_source():
    source, key = measured(), ("headline-4096", "hopper")
    source.traces[str(POINTS["hopper"])] = TRACE._replace(results=())
    assert carry(source) == ({}, [])
    row = source.rows["forward.Gpu.track_seconds"]
    for reading in (row.readings[key].carried(NEW), Reading(None)):
        row.put(key, reading)
        assert "hopper" not in carry(source, source.package)[0]


def test_marks_and_traces_are_stored_and_a_measured_value_beats_a_carried_one_in_a_merge(tmp_path):
    fresh, carried = measured(NEW), measured(NEW)
    carried.path, carried.traces = tmp_path / "carried.json", {str(POINTS["hopper"]): Trace("same", (LAUNCH.id,))}
    for row in carried.rows.values():
        for key, reading in [*row.readings.items()]:
            row.put(key, reading._replace(value=9.0).carried(OLD))
    del fresh.rows["limits.Gpu.track_seconds"]

    for held, other in ((fresh, carried), (carried, fresh)):
        merged, conflicts = combine(held, [other])
        merged.write(carried.path)
        merged.write_notes(carried.path)
        stored = result_file.read(carried.path)
        assert (conflicts, stored.readings) == ([], carried.readings | fresh.readings)
        assert (stored.traces, stored.launches, stored.package) == (fresh.traces, fresh.launches, fresh.package)
