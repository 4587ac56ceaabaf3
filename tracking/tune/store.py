"""Puts a winner in its card's file."""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from attnkern.triton import overrides
from tracking.files import to_json, write_atomically
from tracking.tune.candidates import as_objects
from tracking.tune.rows import Row


def store(row: Row, settings: Any, notes: Mapping[str, str]) -> Path:
    """Keeps every other row. Raises ValueError rather than replace a file that it cannot read."""
    path = overrides.path_for(row.capability)
    with _alone_in(path.parent):
        # Read now: a sweep on another card may have added rows since this one began.
        entries = {name: entry for name, (_, entry) in overrides.read(path).items()}
        entries.pop(row.name, None)
        # An entry that repeated the table would hide later changes to it.
        if settings != row.untuned:
            entries[row.name] = {"settings": as_objects(settings), **notes}
        write_atomically(path, to_json(entries))
    return path


@contextlib.contextmanager
def _alone_in(directory: Path) -> Iterator[None]:
    """The file itself is replaced by each write, and its lock would go with it."""
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        # Some network file systems cannot lock a directory.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
