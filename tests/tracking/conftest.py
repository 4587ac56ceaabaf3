import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


class Scratch:
    """A git repository with this project's suites and plugin, in which asv runs as a user would run it."""

    def __init__(self, path):
        self.path = path
        for name in ("benchmarks", "tracking"):
            shutil.copytree(ROOT / name, path / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("asv.conf.json", ".gitignore", "results/benchmarks.json"):
            (path / name).parent.mkdir(exist_ok=True)
            shutil.copy(ROOT / name, path / name)
        self.git("init", "--initial-branch=main")
        self.commit()

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.path, text=True).strip()

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message=Change")
        return self.git("rev-parse", "HEAD")

    def commit_fake(self, faults=None):
        source = Path(__file__).with_name("fake_attnkern.py").read_text()
        (self.path / "attnkern").mkdir(exist_ok=True)
        (self.path / "attnkern/__init__.py").write_text(f"{source}\nFAULTS = {faults or {}}\n")
        return self.commit()

    def commit_real(self):
        shutil.copytree(ROOT / "attnkern", self.path / "attnkern", ignore=shutil.ignore_patterns("__pycache__"))
        return self.commit()

    def variables(self, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("ATTNKERN_BENCH")}
        search_path = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        fixed = {"CUDA_VISIBLE_DEVICES": "", "ATTNKERN_BENCH_WORKERS": "2", "PYTHONPATH": os.pathsep.join(search_path)}
        return inherited | fixed | variables

    def start(self, *arguments, **variables):
        return subprocess.Popen(
            [sys.executable, "-m", "asv", *arguments],
            cwd=self.path,
            env=self.variables(**variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def asv(self, *arguments, status=0, **variables):
        with self.start(*arguments, **variables) as process:
            try:
                output = process.communicate()[0]
            finally:
                process.kill()
        assert process.returncode == status, output
        return output

    def nox(self, session, *arguments, status=0, **variables):
        pytest.importorskip("nox")
        if not (noxfile := self.path / "noxfile.py").exists():
            shutil.copy(ROOT / "noxfile.py", noxfile)
        command = [sys.executable, "-m", "nox", "-s", session, "--", *arguments]
        done = subprocess.run(command, cwd=self.path, env=self.variables(**variables), capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def result_file(self, commit):
        (path,) = self.path.glob(f"results/*/{commit[:8]}-*.json")
        return path

    def notes(self, commit):
        return json.loads(self.result_file(commit).with_suffix(".notes").read_text())


@pytest.fixture
def scratch(tmp_path):
    # Without Triton, asv would set about installing it.
    pytest.importorskip("triton")
    path = tmp_path / "a repository"
    path.mkdir()
    return Scratch(path)
