"""Where things are kept, and how they are written."""

import json
import os
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# Not tracked, and safe to delete: the exported commit, the compilers' caches and perhaps a virtualenv.
STATE = ROOT / ".asv"


def write_atomically(path: Path, text: str) -> None:
    """Whenever the process dies, the file holds either its old text or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def set_aside_if_damaged(path: Path) -> Path | None:
    """Renames a file that is not JSON, so that it can be written anew. Returns its new name."""
    try:
        json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        return path.replace(path.with_name(f"{path.name}.damaged"))
    return None


def to_json(data: Any, *, compact: bool = False) -> str:
    return json.dumps(data, separators=(",", ":")) if compact else json.dumps(data, indent=2, sort_keys=True) + "\n"
