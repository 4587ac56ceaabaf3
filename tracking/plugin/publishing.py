"""`asv publish`."""

from pathlib import Path
from typing import Any

from asv.commands.publish import Publish

from tracking import files

_stock_publish = Publish.run


def publish(conf: Any, **options: Any) -> int | None:
    """Publishing deletes the directory first, and with it the tracked file that keeps it in a clone."""
    ignore_file = Path(conf.html_dir, ".gitignore")
    rules = ignore_file.read_text() if ignore_file.exists() else None
    try:
        return _stock_publish(conf, **options)
    finally:
        if rules is not None:
            files.write_atomically(ignore_file, rules)
