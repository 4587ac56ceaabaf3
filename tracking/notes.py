"""What asv's result files have no place for: what a commit was measured on, and why a point is missing."""

import json
from pathlib import Path
from typing import Any

from tracking.files import ROOT, set_aside_if_damaged, to_json, write_atomically
from tracking.interpreter import SetupError
from tracking.messages import Missing, Point, Readings

FORMAT = 1


class Notes:
    """JSON beside a result file. Its name does not end in `.json`, or asv would read it as results."""

    def __init__(self, result_file: Path) -> None:
        self._path = result_file.with_suffix(".notes")
        self._data: dict[str, Any] = {"format": FORMAT, "setups": [], "missing": {}}
        set_aside_if_damaged(self._path)
        if self._path.exists():
            self._data = json.loads(self._path.read_text(encoding="utf-8"))
        if (found := self._data.get("format")) != FORMAT:
            raise SetupError(f"{self._path} has format {found!r}; this version of tracking/ writes format {FORMAT}")

    def record(self, point: Point, readings: Readings, setup: dict[str, Any]) -> None:
        if setup not in self._data["setups"]:
            self._data["setups"].append(setup)
        if missing := next((value for value in readings.values() if isinstance(value, Missing)), None):
            # Results are committed, and where this clone lies is nobody's business.
            reason = missing.reason.replace(f"{ROOT}/", "")
            self._data["missing"][str(point)] = {"status": missing.status, "reason": reason}
        else:
            self._data["missing"].pop(str(point), None)
        write_atomically(self._path, to_json(self._data))
