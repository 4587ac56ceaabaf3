"""`nox -s report`, on made-up results."""

import csv
import errno
import io
import json
from datetime import datetime

import pytest

from benchmarks.harness.cases import CASES
from tests.tracking.synthetic import CPU, GPU, Synthetic
from tracking import report
from tracking.results import result_file

HEADER = (
    "params,tflops,hbm_gbs,run_uuid,datetime,benchmark,compiler,tag,gpu_device,torch_version,compiler_version,"
    "benchmarking_method"
)
SUITES = ["forward.Gpu", "backward.Gpu", "training.Gpu", "decode.Gpu", "limits.Gpu"]
MISSING = {
    ("forward.Gpu", "gqa-4096", "hopper"): ("failed", "wrong"),
    ("forward.Gpu", "gqa-4096", "cudnn"): ("skipped", "absent"),
}


@pytest.fixture
def project(tmp_path):
    project = Synthetic(tmp_path, commits=4)
    project.files = project.measure([0, 2], suites=SUITES, missing=MISSING)
    project.measure([1], device="cpu")
    return project


def parsed(text):
    assert text.partition("\n")[0] == HEADER
    return list(csv.DictReader(io.StringIO(text)))


def printed(project, capsys, *arguments, status=0):
    assert report.main([*arguments, "--output", "-"], project.path) == status
    output, errors = capsys.readouterr()
    return parsed(output), errors


def test_each_time_of_each_machines_latest_commit_is_a_row(project, capsys):
    rows, errors = printed(project, capsys)
    assert {(row["gpu_device"], row["tag"]) for row in rows} == {
        ("Synthetic GPU", project.hashes[2]),
        ("Synthetic CPU", project.hashes[1]),
    }
    found = {(row["benchmark"], json.loads(row["params"])["case"], row["compiler"]): row for row in rows}
    readings = result_file.read(project.files[1]).readings
    times = [reading for suite in SUITES for reading in readings[f"{suite}.track_seconds"].values() if reading.value]
    assert len(found) == len(rows) and sum(row["tag"] == project.hashes[2] for row in rows) == len(times)
    assert not any(case == "gqa-4096" for _, case, _ in found) and "1 failed point" in errors

    row, case = found["backward.Gpu-backward", "headline-4096", "hopper"], CASES["headline-4096"]
    seconds = readings["backward.Gpu.track_seconds"]["headline-4096", "hopper"].value
    assert float(row["tflops"]) == pytest.approx(2.5 * case.flops / seconds / 1e12, rel=1e-5)
    assert float(row["hbm_gbs"]) == pytest.approx(2 * 2 * case.elements / seconds / 1e9, rel=1e-5)
    assert json.loads(row["params"]).items() >= {"batch": 8, "heads": 16, "seq_q": 4096, "causal": True}.items()
    assert datetime.fromisoformat(row["datetime"]).timestamp() == project.date(2) + 60
    assert (row["torch_version"], row["compiler_version"]) == ("2.11.0", "3.6.0")
    assert found["forward.Gpu-forward", "headline-4096", "cudnn"]["compiler_version"] == "90000"


def test_commits_machines_and_passes_can_be_chosen(project, capsys):
    rows, _ = printed(project, capsys, "HEAD~3", "--pass", "training")
    assert [(row["benchmark"], row["tag"]) for row in rows] == [("training.Gpu-training", project.hashes[0])]
    rows, _ = printed(project, capsys, "--all", "--machine", GPU)
    assert {row["tag"] for row in rows} == {project.hashes[0], project.hashes[2]}
    assert len({row["run_uuid"] for row in rows}) == 2


@pytest.mark.parametrize(("output", "start"), [("reports", f"{GPU}-"), ("reports/mine.csv", "mine-")])
def test_no_pass_and_no_later_report_replaces_rows(project, output, start):
    def write(*arguments):
        assert report.main(["--machine", GPU, "-o", str(project.path / output), *arguments], project.path) == 0
        return {path.name: path.read_text() for path in (project.path / "reports").iterdir()}

    forward, every = write("--pass", "forward"), write()
    assert len(forward) == 1 and len(every) == 3 and every.items() > forward.items()
    for name, text in every.items():
        assert name.startswith(start)
        assert all(name.endswith(f"-{row['benchmark'].partition('-')[2]}.csv") for row in parsed(text))
    assert write() == every
    assert write("--tag", "later").items() > every.items()


def test_a_full_disk_is_named_and_leaves_no_half_of_a_report(project, capsys, monkeypatch):
    def write_bytes(path, data):
        path.write_text("params,tfl")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", write_bytes)
    with pytest.raises(SystemExit, match="2"):
        report.main([], project.path)
    assert "No space left on device" in capsys.readouterr().err and not list((project.path / "reports").iterdir())


def test_labels_stay_text(project, capsys):
    project.measure([3], suites=["training.Gpu"], machine="@card", torch="+2")
    rows, _ = printed(project, capsys, "HEAD", '--tag==1+1,"x"\nnext')
    assert [(row["tag"], row["gpu_device"], row["torch_version"]) for row in rows] == [
        ('\'=1+1,"x" next', "'@card", "'+2")
    ]


def test_a_damaged_file_is_named_and_skipped(project, capsys):
    project.files[1].write_text("{")
    rows, errors = printed(project, capsys, "--machine", GPU, status=1)
    assert {row["tag"] for row in rows} == {project.hashes[0]}
    assert f"{project.files[1].name} is damaged" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["HEAD"], "no stored times for the commit 'HEAD'"),
        (["HEAD~3..HEAD~1"], "'HEAD~3..HEAD~1' is a range"),
        (["nothing"], "'nothing' is not a commit"),
        (["HEAD~1", "--machine", GPU, "--machine", CPU], f"no stored times for '{CPU}'"),
        (["--machine", CPU.lower()[:-4]], "there is no measured machine"),
        (["--pass", "sideways"], "expected one of forward, backward, training"),
        (["-o", __file__], "cannot make the directory"),
    ],
)
def test_a_mistake_is_named(project, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        report.main(arguments, project.path)
    assert message in capsys.readouterr().err
    assert not (project.path / "reports").exists()
