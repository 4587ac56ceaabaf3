"""Runs a nox session in a scratch repository, as a user would."""

import shutil
import subprocess
import sys

import pytest

from tracking.files import ROOT


def nox(scratch, session, *arguments, status=0, **variables):
    pytest.importorskip("nox")
    if not (noxfile := scratch.path / "noxfile.py").exists():
        shutil.copy(ROOT / "noxfile.py", noxfile)
    command = [sys.executable, "-m", "nox", "-s", session, "--", *arguments]
    done = subprocess.run(command, cwd=scratch.path, env=scratch.variables(**variables), capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done
