"""The package as it was at one commit. Nothing is built or installed."""

import fcntl
import functools
import shutil
import subprocess
from pathlib import Path
from typing import IO

from tracking.files import ROOT, STATE
from tracking.interpreter import SetupError

PACKAGE = "attnkern"
# One path for every commit, so that the compilers' caches see only changes of content.
CHECKOUT = STATE / "checkout"


def export(commit: str, into: Path = CHECKOUT) -> None:
    """Leaves that commit's package in `into`, and nothing else of it: today's harness does the grading."""
    claim()
    if into.exists():
        shutil.rmtree(into)
    into.mkdir(parents=True)
    if _git("ls-tree", commit, PACKAGE):
        subprocess.run(["tar", "-x", "-C", into], input=_git("archive", commit, PACKAGE), check=True)


def _git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


@functools.cache
def claim() -> IO[str]:
    """Held until the process ends. A second run would swap the package under the first, and disturb its times."""
    STATE.mkdir(exist_ok=True)
    lock = (STATE / "lock").open("w")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError(f"Another asv command is measuring in {ROOT}.") from None
    return lock
