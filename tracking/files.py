"""Where things are kept, and how they are written and locked. A lock goes with its process, however that ends."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import sys
import tempfile
import uuid
from pathlib import Path
from typing import IO, Any

from tracking import SetupError

ROOT = Path(__file__).resolve().parent.parent
# Not tracked, and safe to delete: the exported commit, the compilers' caches and perhaps a virtualenv.
STATE = ROOT / ".asv"
_UNSUPPORTED = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def make_directory(directory: Path) -> None:
    """For output, before the work that would be lost without it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make the directory {directory}: {error.strerror}") from None
    if not os.access(directory, os.W_OK):
        raise SetupError(f"cannot write in {directory}")


def write_atomically(path: Path, *texts: str) -> None:
    """Whenever the process dies, the file holds either its old text or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The tasks of an array may write one file at once, from several hosts.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            file.writelines(texts)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        # A full disk's error names no file.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def shown(path: Path) -> Path:
    """For a message: from the repository's root, if it lies there."""
    return path.relative_to(ROOT) if path.is_relative_to(ROOT) else path


def to_json(data: Any, *, compact: bool = False) -> str:
    return json.dumps(data, separators=(",", ":")) if compact else json.dumps(data, indent=2, sort_keys=True) + "\n"


def digest(text: str) -> str:
    """Short, and safe in a file's name."""
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:12]


def lock(name: str, refusal: str) -> IO[str]:
    """Within this clone. Held until it is closed."""
    (STATE / "locks").mkdir(parents=True, exist_ok=True)
    return _locked((STATE / "locks" / digest(name)).open("w"), refusal)


def lock_card(name: str) -> IO[str]:
    """Against every clone and user of this host, since any work on a card disturbs its times."""
    path = Path(tempfile.gettempdir(), f"attnkern-{digest(name)}.lock")
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o666)
    return _locked(path.open("r+"), "Another asv command, gate, bench or sweep is measuring on this card.")


def _locked(file: IO[str], refusal: str) -> IO[str]:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise SetupError(refusal) from None
    except OSError as error:
        # Some clusters mount their shared file systems without locks.
        if error.errno not in _UNSUPPORTED:
            raise
        print(f"{file.name} cannot be locked, so a second run on this card or file goes unnoticed.", file=sys.stderr)
    return file


def lock_result_file(path: Path) -> IO[str]:
    """Each writer saves all that it has read, and would undo what the other added."""
    # By the path within the clone, which hosts may mount in different places.
    name = shown(path.resolve())
    return lock(f"file {name}", f"Another command is writing {name}. To measure it on several cards, use shards.")
