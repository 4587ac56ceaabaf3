"""The manual: its generated tables are current, its guide runs, and what it points to exists."""

import dataclasses
import re
from pathlib import Path

import pytest

from benchmarks.harness.sets import GRIDS
from docs.tables import figures, stored
from tracking import git
from tracking.results import history
from tracking.results.result_file import Reading, Row

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def _need_the_history():
    if not (ROOT / ".git").exists() or git.is_shallow():
        pytest.skip("results are put in order by the commits, which this copy lacks")


@every_page
def test_the_tables_are_current(page):
    cog = pytest.importorskip("cogapp").Cog()
    cog.options.print_output = True
    text = page.read_text(encoding="utf-8")
    if "print(figures." in text:
        _need_the_history()
    assert text == cog.process_string(text, page.name), "run `nox -s tables`"


@pytest.fixture
def with_a_newer_run(monkeypatch):
    """Adds a run of the default set, in which every ratio to the reference is the given one."""
    _need_the_history()
    found = history.load()

    def add(ratio):
        newer = dataclasses.replace(stored.card("flex_best").runs[-1], rows={}, missing={})
        for suite, grid in GRIDS.items():
            if grid.device == "cuda" and (name := f"{suite}.track_ratio") in found.benchmarks:
                newer.rows[name] = Row("1", readings=dict.fromkeys(grid.default, Reading(ratio)))
        monkeypatch.setattr(history, "load", lambda: dataclasses.replace(found, results=[*found.results, newer]))
        stored.card.cache_clear()

    yield add
    stored.card.cache_clear()


def _forward_from_1024():
    row = next(line for line in figures.headline().splitlines() if "Forward, 1024" in line)
    cases, mean, worst, _ = map(str.strip, row.split("|")[3:-1])
    return cases, mean, worst


def test_a_newer_run_of_the_default_set_replaces_only_its_own_points(with_a_newer_run):
    cases, before = _forward_from_1024()[0], stored.speeds(r"forward\.Gpu", on=stored.card("flex_best"))
    with_a_newer_run(4.0)
    renewed = {key: 0.25 for key in before if (key.case, key.variant) in GRIDS[key.suite].default}
    assert renewed and stored.speeds(r"forward\.Gpu", on=stored.card("flex_best")) == before | renewed
    assert _forward_from_1024()[0] == cases


def test_a_summary_does_not_leave_out_a_failed_point(with_a_newer_run):
    with_a_newer_run(None)
    assert _forward_from_1024()[1:] == ("failed", "failed")


def test_the_examples_of_the_guide_run():
    names = {}
    guide = (ROOT / "docs" / "using.md").read_text(encoding="utf-8")
    for example in re.findall(r"```python\n(.*?)```", guide, re.DOTALL):
        exec(example, names)
        assert names["out"].isfinite().all(), example


def _anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_somewhere(page):
    broken = []
    for target, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        if not path.exists() or (anchor and anchor not in _anchors(path)):
            broken.append(f"{target}#{anchor}")
    assert not broken


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "architecture.md"], ids=lambda page: page.name)
def test_the_source_paths_exist(page):
    pattern = r"[` ]((?:attnkern|benchmarks|examples|tests|tracking)/[\w./]*)`"
    paths = re.findall(pattern, page.read_text(encoding="utf-8"))
    assert not [path for path in paths if "sm_NN" not in path and not (ROOT / path).exists()]
