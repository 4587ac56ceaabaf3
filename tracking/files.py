"""Where things are kept, and how they are written."""

import itertools
import json
import os
import uuid
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# Not tracked, and safe to delete: the exported commit, the compilers' caches and perhaps a virtualenv.
STATE = ROOT / ".asv"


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


def set_aside(path: Path) -> Path:
    """Renames a damaged file, so that it can be written anew. Returns its new name."""
    names = (f"{path.name}.damaged{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    return path.replace(next(other for other in map(path.with_name, names) if not other.exists()))


def shown(path: Path) -> Path:
    """For a message: from the repository's root, if it lies there."""
    return path.relative_to(ROOT) if path.is_relative_to(ROOT) else path


def to_json(data: Any, *, compact: bool = False) -> str:
    return json.dumps(data, separators=(",", ":")) if compact else json.dumps(data, indent=2, sort_keys=True) + "\n"
