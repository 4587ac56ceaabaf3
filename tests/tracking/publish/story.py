"""A made-up history in which one of everything happens."""

import json

from tests.tracking.synthetic import GPU, Step, Synthetic
from tracking.publish import dashboard

SUITE = "forward.Gpu"
# Short enough for an axis label.
MARKUP = "<b>a</b> %{y} &amp; $x$ <br>"
HOSTILE = '</script><img src=x onerror=alert(1)><a href="x">#&='
ODD_MACHINE = "A <i>&#= %{x} machine"
DAMAGED = "<img src=x onerror=alert(1)>.json"
OUTDATED, SLOWER, WIDEST, UNMEASURED, FASTER, LAST = 0, 3, 4, 5, 6, 7


def tell(path):
    story = Synthetic(path, LAST + 1, subjects={SLOWER: MARKUP, FASTER: HOSTILE})
    planted = [
        Step(SLOWER, SUITE, "headline-4096", "hopper", 1.25),
        Step(SLOWER, SUITE, "gqa-4096", "hopper", 1.1),
        Step(FASTER, SUITE, "headline-1024", "triton", 0.8),
    ]
    common = {"steps": planted, "noise": 0.001}
    usual = {"suites": [SUITE, "decode.Gpu", "limits.Gpu"], **common}
    outdated, *_ = story.measure([OUTDATED, 1, 2, SLOWER, FASTER], **usual)
    too_large = {(SUITE, "headline-8192", "flex_eager"): ("skipped", "the scores would not fit")}
    (widest,) = story.measure([WIDEST], set_name="widest", suites=[SUITE], missing=too_large, **common)
    story.measure([LAST], missing={(SUITE, "headline-4096", "triton_tma"): ("failed", HOSTILE)}, **usual)
    story.measure([1, 2], device="cpu", suites=["forward.Cpu", "compiled.Sm90"])
    story.measure([1], suites=["decode.Gpu"], machine=ODD_MACHINE)
    story.measure([1], suites=[SUITE], torch="2.12.0")
    (path / "results" / GPU / DAMAGED).write_text("{")

    def age(results):
        for row in results.values():
            row[2] = "older"

    def slow_host(results):
        row = results[f"{SUITE}.track_seconds"]
        row[:] = [[seconds and 2 * seconds for seconds in row[0]], *row[1:4]]

    _edit(outdated, age)
    _edit(widest, slow_host)
    dashboard.write(story.load(), path)
    return story


def _edit(path, change):
    data = json.loads(path.read_text())
    change(data["results"])
    path.write_text(json.dumps(data))
