"""Keeps two commands off one card, and off one result file. A lock goes with its process, however that ends."""

import contextlib
import errno
import fcntl
import hashlib
import sys
import tempfile
from pathlib import Path
from typing import IO

from tracking.files import STATE, shown
from tracking.interpreter import SetupError

_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def digest(text: str) -> str:
    """Short, and safe in a file's name."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]


def hold(name: str, refusal: str) -> IO[str]:
    """Within this clone. Held until it is closed."""
    (STATE / "locks").mkdir(parents=True, exist_ok=True)
    return _locked((STATE / "locks" / digest(name)).open("w"), refusal)


def hold_card(name: str) -> IO[str]:
    """Against every clone and user of this host, since any work on a card disturbs its times."""
    path = Path(tempfile.gettempdir(), f"attnkern-{digest(name)}.lock")
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o666)
    return _locked(path.open("r+"), "Another asv command, gate, bench or sweep is measuring on this card.")


def _locked(lock: IO[str], refusal: str) -> IO[str]:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise SetupError(refusal) from None
    except OSError as error:
        # Some clusters mount their shared file systems without locks.
        if error.errno not in _UNSUPPORTED:
            raise
        print(f"{lock.name} cannot be locked, so a second run on this card or file goes unnoticed.", file=sys.stderr)
    return lock


def hold_result_file(path: Path) -> IO[str]:
    """Each writer saves all that it has read, and would undo what the other added."""
    # By the path within the clone, which hosts may mount in different places.
    name = shown(path.resolve())
    return hold(f"file {name}", f"Another command is writing {name}. To measure it on several cards, use shards.")
