import json
import os
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from tests.tracking.synthetic import ROOT, Step, Synthetic
from tracking.publish import dashboard

pytest.importorskip("plotly")

SUBJECT = "</script><script>alert(1)</script><!-- <script> $data ${plotly} \u2028"
PUBLISH = """
import sys; from pathlib import Path; from tracking.publish import dashboard
from tracking.results import history
dashboard.write(history.load(Path(sys.argv[1])), Path(sys.argv[1]))
"""


class Elements(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.found = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.found.append({"tag": tag, "text": "", **dict(attributes)})

    def handle_data(self, data):
        if self.found:
            self.found[-1]["text"] += data


@pytest.fixture(scope="module")
def synthetic(tmp_path_factory):
    made = Synthetic(tmp_path_factory.mktemp("file"), 4, subjects={2: SUBJECT})
    made.measure(suites=["forward.Gpu", "limits.Gpu"], steps=[Step(2, "forward.Gpu", "gqa-4096", "hopper", 2)])
    made.measure(device="cpu", missing={("forward.Cpu", "small-full-512", "torch"): ("failed", "why")})
    (made.path / "results/Synthetic-GPU/empty.json").touch()
    dashboard.write(made.load(), made.path)
    return made


def test_the_same_results_give_the_same_bytes_anywhere(synthetic, tmp_path):
    copy = shutil.copytree(synthetic.path, tmp_path / "elsewhere", ignore=shutil.ignore_patterns("*.html"))
    variables = os.environ | {"PYTHONHASHSEED": "1", "TZ": "Asia/Tokyo", "LC_ALL": "C"}
    subprocess.run([sys.executable, "-c", PUBLISH, copy], cwd=ROOT, env=variables, check=True)
    assert (copy / "dashboard.html").read_bytes() == (synthetic.path / "dashboard.html").read_bytes()


def test_the_file_holds_everything_and_a_subject_cannot_leave_its_string(synthetic):
    elements = Elements((synthetic.path / "dashboard.html").read_text(encoding="utf-8")).found
    data, plotly, _ = (element for element in elements if element["tag"] == "script")
    assert json.loads(data["text"])["commits"][2][1] == SUBJECT
    assert "plotly.js v" in plotly["text"]
    assert {element.get("src") or element.get("href") for element in elements} == {None, "data:,", "index.html"}
    (policy,) = (element["content"] for element in elements if element.get("http-equiv") == "Content-Security-Policy")
    assert policy.startswith("default-src 'none'; script-src 'sha256-")
