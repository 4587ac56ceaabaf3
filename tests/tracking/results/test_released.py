"""What the release stored opens whole, and stays whole when it is written in today's format."""

import io
import json
import math
import subprocess
import tarfile

import pytest

from tests.tracking.synthetic import ROOT
from tracking.results import result_file

RELEASE = "4997a47"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Its results/. A shallow clone lacks that commit, but has the same files among today's."""
    archive = subprocess.run(["git", "archive", RELEASE, "results"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        return ROOT / "results"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory := tmp_path_factory.mktemp("release"), filter="data")
    return directory / "results"


def test_every_file_of_the_release_opens_whole_and_survives_being_rewritten(released, tmp_path):
    whole, damaged = result_file.read_all(released)
    assert not damaged and len(whole) == len([*released.glob("*/*-*.json")]) >= 43

    for result in whole:
        stored, notes = (json.loads(path.read_bytes()) for path in (result.path, result_file.notes_path(result.path)))
        assert result.rows.keys() == stored["results"].keys()
        for name, row in stored["results"].items():
            columns = dict(zip(stored["result_columns"], row, strict=False))
            samples = columns.get("samples") or [None] * len(columns["result"])
            expected = {
                point: (value, each)
                for point, value, each in zip(result_file.points_of(columns), columns["result"], samples, strict=True)
                if value is None or not math.isnan(value)
            }
            assert {point: (at.value, at.samples) for point, at in result.rows[name].readings.items()} == expected
        assert (result.setups, result.missing) == (notes["setups"], notes["missing"])

        result.write(copy := tmp_path / "copy.json")
        result.write_notes(copy)
        again = result_file.read(copy)
        assert json.loads(result_file.notes_path(copy).read_bytes())["format"] == 2
        assert (again.header, again.rows) == (result.header, result.rows)
        assert (again.setups, again.missing, again.damaged_notes) == (result.setups, result.missing, None)
