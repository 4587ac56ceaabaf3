"""Puts the files of `web/`, Plotly and the data together as one page."""

import base64
import hashlib
import json
import re
import string
from pathlib import Path
from typing import Any

from tracking import files
from tracking.dashboard import data
from tracking.history import History

_WEB = Path(__file__).with_name("web")
# They share one scope, in this order.
_SCRIPTS = (
    *("dom", "format", "model", "address", "controls", "table", "chart", "parts"),
    *("changes", "standing", "curves", "lengths", "flex", "missing", "overview", "main"),
)


def write(history: History, html_dir: Path) -> None:
    files.write_atomically(html_dir / "dashboard.html", render(history))


def render(history: History) -> str:
    # `asv run` imports this module too, and has no need of Plotly.
    from plotly.offline import get_plotlyjs

    plotly = _inside_script(get_plotlyjs())
    script = _inside_script('(() => {\n"use strict";\n' + "\n".join(_read(f"{name}.js") for name in _SCRIPTS) + "})();")
    return string.Template(_read("page.html")).substitute(
        script_hashes=" ".join(map(_hash, (plotly, script))),
        style=_read("page.css"),
        data=_json(data.shape(history)),
        plotly=plotly,
        script=script,
    )


def _read(name: str) -> str:
    return (_WEB / name).read_text(encoding="utf-8")


def _json(value: Any) -> str:
    """Without a `<`, no text can end the script element or open a comment in it."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")


def _inside_script(code: str) -> str:
    """In code, these can stand only in a string, a pattern or a comment, where the escape means the same."""
    return re.sub(r"<(?=/?script|!--)", r"\\x3c", code.replace("\r\n", "\n"), flags=re.IGNORECASE)


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
