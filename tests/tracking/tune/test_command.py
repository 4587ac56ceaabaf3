"""`nox -s tune`, with made-up verdicts and times in place of the workers'."""

import json
import pickle
from types import SimpleNamespace

import pytest

from benchmarks.harness import timer
from tests.support.machine import DEVICE, THIS_CARD
from tests.support.settings import SM90
from tracking.tune import __main__ as command
from tracking.tune import workers, workload
from tracking.tune.candidates import candidates, changes
from tracking.tune.rows import Point, Row, rows_for
from tracking.tune.workers import Failure, Workers

ROW = Row("PORTABLE_SM90", (128, 128), SM90)


class Card:
    """Knows a candidate by its `resident`, from 11 up."""

    def __init__(self):
        self.speeds, self.faults, self.faults_elsewhere, self.fails_when_timed = {}, {}, {}, set()
        self.own_speed = 1.0

    def run(self, jobs):
        return [getattr(self, job.func.__name__)(*job.args) for job in pickle.loads(pickle.dumps(jobs))]

    def selects_row(self, row, point, device):
        return "d128" in point.shape

    def fault_of(self, row, settings, points, device):
        return (self.faults if points[0] in row.timed_points() else self.faults_elsewhere).get(settings.resident)

    def speeds_on(self, row, point, settings, device):
        if any(each.resident in self.fails_when_timed for each in settings):
            return Failure("hung")
        return [self.own_speed, *(next(self.speeds[each.resident]) for each in settings[2:])]

    def tune(self, speeds, *arguments):
        """Each candidate has a speed for both shapes in the first timing, and then for both in the second."""
        self.speeds = {resident: iter(own) for resident, own in speeds.items()}
        values = ",".join(map(str, speeds))
        return command.main([ROW.name, "--max-shapes=2", f"--vary=resident={values}", *arguments])


@pytest.fixture
def card(tuned, monkeypatch):
    card = Card()
    monkeypatch.setattr(command, "this_machine", lambda: workers.Machine("cpu", "Made-up card", "0", SM90, 1))
    monkeypatch.setattr(Workers, "run", lambda workers, jobs: card.run(jobs))
    monkeypatch.setattr("tempfile.tempdir", str(tuned))
    return card


def _stored(tuned):
    path = tuned / "sm_90.json"
    return json.loads(path.read_text())[ROW.name]["settings"]["resident"] if path.exists() else None


def test_the_fastest_that_passes_every_check_wins(card, tuned, capsys):
    card.faults, card.faults_elsewhere = {11: "wrong: out", 12: Failure("hung")}, {13: "does not fit"}
    card.fails_when_timed = {14}
    speeds = {11: [], 12: [], 13: [2.0] * 4, 14: [], 15: [1.1] * 4, 16: [1.0, 1.44] * 2}
    assert card.tune(speeds, "--write") == 0
    assert _stored(tuned) == 16
    printed = capsys.readouterr().out
    for part in ("Made-up card", "resident=11: wrong", "resident=12: hung", "resident=13: does not fit", "14: hung"):
        assert part in printed
    assert "winner: resident=16, at 1.200 in the mean and 1.000 at worst" in printed


def test_nothing_is_stored_unasked(card, tuned, capsys):
    assert card.tune({11: [1.1] * 4}) == 0
    assert "winner: resident=11" in capsys.readouterr().out and _stored(tuned) is None


@pytest.mark.parametrize(
    ("speeds", "own_speed"),
    [([1.015] * 4, 1.0), ([2.0, 0.9] * 2, 1.0), ([1.1, 1.1, 1.0, 1.0], 1.0), ([1.05] * 4, 1.03)],
    ids=["within the margin", "slow on one shape", "lucky once", "within the noise"],
)
def test_what_does_not_win(card, tuned, capsys, speeds, own_speed):
    card.own_speed = own_speed
    assert card.tune({11: speeds}, "--write") == 0
    assert "the current settings stay" in capsys.readouterr().out and _stored(tuned) is None


def test_a_row_is_timed_on_those_calls_of_a_file_that_select_it(card, tmp_path, capsys):
    (path := tmp_path / "calls.txt").write_text("h1-s64-d32\n2 forward h1-s1-k64-d128-cache-write\n")
    assert card.tune({11: [1.1] * 2}, f"--shapes={path}") == 0
    assert "1 candidates on 1 shapes" in capsys.readouterr().err


def test_a_row_that_cannot_be_tuned_fails(card, capsys):
    assert card.tune({11: []}, "--shapes=h1-s64-d32") == 1
    assert "none of these shapes selects it" in capsys.readouterr().out
    assert card.tune({11: [1.0] * 2}, "--shapes=h1-s64,h1-s64-d32") == 1
    assert "No row was timed on h1-s64-d32" in capsys.readouterr().err
    card.faults = {11: Failure("hung")}
    assert card.tune({11: []}) == 1
    assert "every candidate was dropped" in capsys.readouterr().out
    card.faults = {ROW.current.resident: "wrong: out"}
    assert card.tune({11: []}) == 1
    assert "nothing to compare with: wrong: out" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["("], "not a regular expression"),
        (["PORTABLE_OTHER"], "no row for sm_90 matches"),
        (["--vary", "key"], "did you mean keys"),
        (["--vary", "keys=0"], "keys cannot be '0'"),
        (["--vary", "keys=100"], "keys is 100; expected one of"),
        (["--vary", "in_series=2"], "expected true or false"),
        ([ROW.name, "--vary", f"keys={ROW.untuned.keys}"], "nothing to try"),
        (["--shapes", "b2-s64"], "lacks the number of heads"),
        (["--shapes", "h2-s64-cache-write"], "cannot tune on"),
        (["--margin", "nan"], "not a number above 0"),
        (["--sm", "80"], "goes with --list"),
    ],
)
def test_mistakes(card, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert message in capsys.readouterr().err


def test_a_malformed_file_stops_it_at_once(card, tuned, capsys):
    (tuned / "sm_90.json").write_text("{")
    with pytest.raises(SystemExit, match="2"):
        command.main([])
    assert "sm_90.json" in capsys.readouterr().err


def test_without_a_gpu_it_only_lists(monkeypatch, capsys):
    monkeypatch.setattr(workers.torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        command.main([])
    assert "needs an NVIDIA GPU" in capsys.readouterr().err
    assert command.main(["--list", "--sm=86", "--max-candidates=5"]) == 0
    lines = capsys.readouterr().out.splitlines()[3:]
    assert [line.split()[:2] for line in lines] == [[row.name, "5"] for row in rows_for((8, 6))]


def test_candidates_change_one_kernel_and_the_nearest_come_first():
    row = Row("BACKWARD_OTHER", (128, 128), (8, 0))
    changed = [changes(each, row.current) for each in candidates(row, {})]
    assert list(map(len, changed)) == sorted(map(len, changed)) and len(changed[0]) == 1
    assert {len({name.partition(".")[0] for name in names}) for names in changed} == {1}


def test_speed_is_the_median_ratio_of_the_rounds(monkeypatch):
    def side_by_side(calls, **options):
        assert [call.args[0].launches[0].arguments["BLOCK_N"] for call in calls.values()] == [16, 64]
        return dict(zip(calls, ([2.0, 4.0, 9.0], [1.0, 2.0, 1.0]), strict=True))

    monkeypatch.setattr(timer, "side_by_side", side_by_side)
    row = Row("PORTABLE_FLOAT32", (64, 64), THIS_CARD)
    settings = [row.current._replace(keys=keys) for keys in (16, 64)]
    assert workload.speeds_on(row, Point("h1-s8-d16-fp32", "triton"), settings, DEVICE) == [2.0]


def test_a_small_card_gets_fewer_workers(monkeypatch):
    properties = SimpleNamespace(name="Small", uuid=7, major=8, minor=6, total_memory=12 << 30)
    monkeypatch.setattr(workers, "has_gpu", lambda: True)
    monkeypatch.setattr(workers, "INTERPRETED", False)
    monkeypatch.setattr(workers.torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(workers.os, "sched_getaffinity", lambda process: range(16))
    assert workers.this_machine() == workers.Machine("cuda", "Small", "7", (8, 6), workers=2)
