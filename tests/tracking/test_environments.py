"""Environments: the matrix, the sides of the gate and of `asv compare`, and the labels of source builds."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tracking import SetupError, files
from tracking.results import result_file
from tracking.runner import environments
from tracking.runner.environments import Recipe
from tracking.runner.interpreter import DoesNotLoad, Interpreter
from tracking.sides import Side, side_named

POINT = "forward.Cpu.track_error('small-causal-256', 'torch')"
_TORCH = "__version__ = '1.0'\nclass cuda:\n    is_available = staticmethod(bool)\n"


def package(name, version, *, built_as=None, source=None):
    """The files of a wheel."""
    info = f"{name}-{built_as or version}.dist-info"
    return {
        f"{name}/__init__.py": source or f"__version__ = {version!r}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {built_as or version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }


def folder(path, contents):
    for name, text in contents.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text)
    return str(path)


def wheel(path, name, version):
    with zipfile.ZipFile(path := path / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for member, text in package(name, version).items():
            archive.writestr(member, text)
    return str(path)


@pytest.fixture
def interpreter_for(tmp_path, monkeypatch):
    """On top of a torch that loads at once."""
    libraries = package("torch", "1.0", source=_TORCH) | package("triton", "1.0")
    usual = Interpreter(sys.executable, (folder(tmp_path / "usual", libraries),))
    monkeypatch.setattr(environments, "interpreter", lambda: usual)
    monkeypatch.setattr(files, "STATE", tmp_path / "state")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    return lambda text: environments.interpreter_for.__wrapped__(side_named(text).recipe)


def test_a_source_build_is_an_environment_of_its_own(interpreter_for, tmp_path):
    def label(name, contents):
        return interpreter_for(folder(tmp_path / name, contents)).versions["triton"]

    assert label("release", package("triton", "3.6.0")) == "3.6.0"
    assert label("main", package("triton", "3.6.0", built_as="3.6.0+gitabc1234")) == "3.6.0+gitabc1234"
    from_folder = {"triton-3.6.0.dist-info/direct_url.json": '{"dir_info": {}}'}
    assert label("release-branch", package("triton", "3.6.0") | from_folder).startswith("3.6.0+src")

    git = ["git", "-C", tmp_path / "release", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "--message=Build"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:8]
    assert label("release", {}) == f"3.6.0+git{commit}"
    assert label("release", {"triton/__init__.py": "__version__ = '3.6.0'  # edited"}).startswith(f"3.6.0+git{commit}.")
    with pytest.raises(DoesNotLoad, match="No module named"):
        label("unbuilt", {"triton/__init__.py": "import triton._C"})


def test_a_release_that_would_not_run_is_refused(interpreter_for, monkeypatch):
    # Whatever pip installs, the Triton on the path comes first.
    monkeypatch.setattr(environments, "ensure_virtualenv", lambda *_, **__: sys.executable)
    with pytest.raises(SetupError, match=r"triton 2\.0 was asked for, and 1\.0 would run"):
        interpreter_for("triton==2.0")


def test_a_variable_is_set_and_has_caches_of_its_own(interpreter_for):
    plain, knob = (interpreter_for(text).environment(files.ROOT) for text in (".", "KNOB=a=b"))
    assert knob["KNOB"] == "a=b" and "KNOB" not in plain
    assert knob["TRITON_CACHE_DIR"] != plain["TRITON_CACHE_DIR"]


def test_a_side_is_a_commit_an_environment_or_both(tmp_path):
    triton = folder(tmp_path / "my triton", package("triton", "9"))
    assert side_named(".") == Side()
    assert side_named(f"triton==3.6.0,KNOB=1,{triton},{sys.executable},PYTHONPATH={tmp_path}") == Side(
        None, Recipe((("triton", "3.6.0"),), (("KNOB", "1"), ("PYTHONPATH", str(tmp_path))), (triton,), sys.executable)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("KNOB=1,", "'' is not a commit"),
        ("/no/such/triton", "is neither a Python, nor a folder"),
        ("PYTHONPATH=/no/such/triton", "there is no folder /no/such/triton"),
        ("triton>=3.6", "'triton>' is not the name of a variable"),
        ("TRITON_INTERPRET=1", "is not speed"),
        ("triton==./none.whl", "there is no wheel"),
    ],
)
def test_a_mistaken_side_is_named(text, message, interpreter_for):
    with pytest.raises(SetupError, match=message):
        interpreter_for(text)


def commit_sensitive(scratch):
    """A package that refuses to run unless it gets Triton 9.1, and is wrong if KNOB is set."""
    scratch.commit_fake()
    with (scratch.path / "attnkern/__init__.py").open("a") as source:
        source.write("import triton\nFAULTS[256] = os.getenv('KNOB') if triton.__version__ == '9.1' else 'refuse'\n")
    return scratch.commit()


def test_the_matrix_is_what_runs(scratch, tmp_path):
    commit, conf = commit_sensitive(scratch), scratch.path / "asv.conf.json"
    matrix = {"req": {"triton": [wheel(tmp_path, "triton", "9.1")]}, "env": {"KNOB": [None, "wrong"]}}
    conf.write_text(json.dumps(json.loads(conf.read_text()) | {"matrix": matrix}))
    scratch.asv("run", "HEAD^!", "-b", POINT, status=2, PIP_NO_INDEX="1")
    plain, knob = sorted(map(result_file.read, scratch.path.glob("results/*/*-*.json")), key=lambda at: at.environment)
    assert plain.environment.endswith("-triton9.1") and knob.environment.endswith("-triton9.1-KNOBwrong")
    assert knob.params == plain.params | {"env-KNOB": "wrong"}

    output = scratch.asv("compare", "triton==9.1", "KNOB=wrong")
    assert f"{plain.environment} (before)" in output and "1 got worse" in output and commit[:8] in output
    shown = [line.split() for line in scratch.asv("show", "HEAD").splitlines() if "small-" in line or "n/a" in line]
    assert [line[:2] for line in shown] == [["small-causal-256", "torch"]] * 2
    assert sum(line[2] == "failed" for line in shown) == 1


def test_the_gate_tells_git_bisect_what_cannot_be_tested(scratch, tmp_path):
    def gate(*sides):
        command = [sys.executable, "-m", "tracking.gate", "--bisect", *sides, "-b", POINT]
        return subprocess.run(command, cwd=scratch.path, env=scratch.variables(), capture_output=True, text=True)

    commit_sensitive(scratch)
    good = folder(tmp_path / "good", package("triton", "9.1"))
    unbuilt = folder(tmp_path / "unbuilt", {"triton/__init__.py": "import triton._C"})
    done = gate(f"HEAD,{good}", f"{good},KNOB=wrong")
    assert done.returncode == 125 and "1 fails" in done.stdout and "triton 9.1, KNOB=wrong" in done.stdout
    assert gate(".", unbuilt).returncode == 125
    assert gate(".", os.path.join(unbuilt, "typo")).returncode == 128


def compared(first, second, *names):
    pairs = pytest.importorskip("tracking.plugin.pairs")
    stored = [pairs.Stored(*name.split(), Path(name)) for name in names]
    sides = (pairs.choose(text, stored) for text in (first, second))
    return [tuple(names.index(str(file.path)) for file in pair) for pair in pairs.paired(*sides)]


def test_compare_pairs_what_differs_only_as_asked():
    names = [
        "NVIDIA-H100 py3-triton3.6.0 aa",
        "NVIDIA-H100 py3-triton3.6.0-KNOB1 aa",
        "NVIDIA-H100 py3-triton3.6.0+gitabc aa",
        "NVIDIA-H100 py3-triton3.7.1-KNOB1 aa",
        "NVIDIA-H200 py3-triton3.6.0 aa",
        "NVIDIA-H200 py3-triton3.7.1 bb",
        "NVIDIA-H200 py3-triton3.9.0+cu13 aa",
    ]
    assert compared("triton==3.6.0", "triton==3.7.1", *names) == [(1, 3)]
    assert compared("triton==3.6.0", "triton==3.6.0+gitabc", *names) == [(0, 2)]
    assert compared("triton==3.6.0", "triton==3.9.0", *names) == [(4, 6)]
    assert compared("H100", "h200", *names) == [(0, 4)]
    with pytest.raises(SetupError, match="No commit has both sides"):
        compared("H100", "H200,triton==3.7.1", *names)
    with pytest.raises(SetupError, match="Nor is it a measured machine or environment: NVIDIA-H100, "):
        compared("H100", "H20", *names)
