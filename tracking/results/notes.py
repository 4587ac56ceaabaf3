"""What asv's result files have no place for: what a commit was measured on, and why a point is missing."""

import json
from pathlib import Path
from typing import Any, TypedDict

from tracking import SetupError
from tracking.files import ROOT, set_aside, to_json, write_atomically
from tracking.results.result_file import NOTES_FORMAT, Damaged, notes_path
from tracking.runner.points import Point, Readings, first_missing


class Contents(TypedDict):
    format: int
    setups: list[dict[str, Any]]
    missing: dict[str, dict[str, str]]  # the status and reason, by "forward.Gpu(headline-1024, fa4)"


def no_notes() -> Contents:
    return {"format": NOTES_FORMAT, "setups": [], "missing": {}}


def read_notes(result_file: Path) -> Contents:
    """Raises Damaged, or SetupError for a file that may be whole but cannot be used."""
    path = notes_path(result_file)
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != NOTES_FORMAT:
            raise SetupError(
                f"{path} has format {data['format']!r}; this version of tracking/ writes format {NOTES_FORMAT}"
            )
        texts = (note[key] for note in data["missing"].values() for key in ("status", "reason"))
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("a status and a reason are text")
        if not isinstance(data["setups"], list) or not all(isinstance(setup, dict) for setup in data["setups"]):
            raise TypeError("its setups are not a list of objects")
    except FileNotFoundError:
        return no_notes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(path, f"{type(error).__name__}: {error}") from None
    return data


class Notes:
    """The notes of a result file that is being added to."""

    def __init__(self, result_file: Path) -> None:
        self._path = notes_path(result_file)
        self.set_aside_as: Path | None = None
        try:
            self._data = read_notes(result_file)
        except Damaged:
            self._data, self.set_aside_as = no_notes(), set_aside(self._path)

    def record(self, point: Point, readings: Readings, setup: dict[str, Any]) -> None:
        # Results are committed, and which card this is or where this clone lies is nobody's business.
        setup = {key: value for key, value in setup.items() if key != "gpu_uuid"}
        note = None
        if missing := first_missing(readings):
            note = {"status": missing.status, "reason": missing.reason.replace(f"{ROOT}/", "")}
        if setup in self._data["setups"] and self._data["missing"].get(str(point)) == note:
            return
        if setup not in self._data["setups"]:
            self._data["setups"].append(setup)
        if note:
            self._data["missing"][str(point)] = note
        else:
            self._data["missing"].pop(str(point), None)
        write_atomically(self._path, to_json(self._data))
