"""The scripts of the GitHub workflow, each job in a fresh clone of a local remote."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytest.importorskip("asv")
pytest.importorskip("plotly")

import yaml

from tests.tracking.synthetic import ROOT
from tracking.results import result_file

WORKFLOW = yaml.safe_load((ROOT / ".github/workflows/performance.yml").read_text())
# One point stands for the default set.
NARROWED = (
    """asv() { if [ "$1" = run ]; then set -- "$@" -b "forward.Cpu.*256', 'torch'"; fi; python -m asv "$@"; }\n"""
)


def run_job(name, scratch, before=""):
    """Returns the clone and the exit status of each script. The artifact is a folder beside the remote."""
    temporary = Path(tempfile.mkdtemp(dir=scratch.path.parent))
    clone, artifact = temporary / "clone", scratch.path.parent / "artifact"
    scratch.git("clone", "--quiet", ".", clone)
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = scratch.variables(PATH=search_path, RUNNER_TEMP=str(temporary), BEFORE=before, **WORKFLOW["env"])
    variables |= {"GITHUB_SHA": scratch.git("rev-parse", "HEAD"), "ATTNKERN_BENCH_WORKERS": "1"}
    statuses = []
    for step in WORKFLOW["jobs"][name]["steps"]:
        if step.get("uses", "").startswith("actions/upload-artifact"):
            (temporary / "new").rename(artifact)
        elif step.get("uses", "").startswith("actions/download-artifact"):
            artifact.rename(temporary / "new")
        elif "run" in step and "pip install" not in step["run"]:
            command = ["bash", "-eo", "pipefail", "-c", NARROWED + step["run"]]
            statuses.append(subprocess.run(command, cwd=clone, env=variables).returncode)
    return clone, statuses


@pytest.mark.slow
def test_each_push_is_measured_kept_and_published(scratch):
    before = scratch.commit_fake()
    first = [scratch.commit(), scratch.commit()]
    assert run_job("measure", scratch, before)[1] == [0, 0, 0]
    assert run_job("keep", scratch)[1] == [0]

    # The run of one push is dropped, and the next push fails its point.
    dropped, wrong = scratch.commit(), scratch.commit_fake({256: "wrong"})
    assert run_job("measure", scratch, dropped)[1] == [0, 2, 0]
    assert run_job("keep", scratch)[1] == [0]

    clone, statuses = run_job("publish", scratch)
    assert statuses == [0, 0] and scratch.git("rev-parse", "main") == wrong
    whole, damaged = result_file.read_all(clone / "results")
    readings = {each.commit: each.readings["forward.Cpu.track_ratio"]["small-causal-256", "torch"] for each in whole}
    assert not damaged and readings.keys() == {*first, dropped, wrong}
    assert readings[dropped].carried_from == first[1] and readings[wrong].value is None
    assert wrong in (clone / "html/dashboard.html").read_text()
