from dataclasses import replace
from xml.etree import ElementTree

import pytest

from tests.tracking.synthetic import ROOT, Synthetic
from tracking.analysis import rates
from tracking.publish import charts, svg
from tracking.results import history

SUITES = ["forward.Gpu", "backward.Gpu", "mods.ForwardGpu", "mods.BackwardGpu", "limits.Gpu"]
SVG = "{http://www.w3.org/2000/svg}"


def texts(chart):
    return [text for element in ElementTree.fromstring(chart).iter(f"{SVG}text") for text in element.itertext()]


@pytest.fixture
def repository(tmp_path):
    repository = Synthetic(tmp_path, 8)
    repository.measure([1, 2, 5], suites=SUITES)
    repository.measure([3], set_name="large", suites=SUITES[:2])
    return repository


def test_the_committed_charts_are_those_of_the_committed_results():
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a clone")
    found = history.load()
    if not found.results or (found.is_shallow and found.off_branch):
        pytest.skip("this clone lacks measured commits")
    committed = {path.name: path.read_text(encoding="utf-8") for path in ROOT.glob("html/charts/*.svg")}
    assert charts.draw(found) == committed, "run `asv publish` and commit html/charts"


def test_the_newest_whole_grid_is_drawn_and_names_its_card_and_commit(repository):
    found = repository.load()
    drawn = {name: texts(chart) for name, chart in charts.draw(found).items()}
    seconds = found.results[2].readings["backward.Gpu.track_seconds"]["headline-16384", "hopper"].value
    assert f"{rates.work('backward.Gpu', 'headline-16384').amount / seconds:.0f}" in drawn["backward.svg"]
    assert {"128", "16384", "cuDNN", "FlashAttention-4"} <= set(drawn["forward.svg"])
    assert f"Synthetic GPU, at commit {repository.hashes[3][:8]}" in drawn["forward.svg"]
    assert f"Synthetic GPU, up to commit {repository.hashes[5][:8]}" in drawn["history.svg"]
    ratio = found.results[-1].readings["mods.ForwardGpu.track_ratio"]["mod-document-4096", "default"].value
    assert {"document", f"{1 / ratio:.2f}\N{MULTIPLICATION SIGN}"} <= set(drawn["mods.svg"])

    repository.measure([6], set_name="large", suites=SUITES[:1])
    assert repository.hashes[6][:8] in charts.draw(repository.load())["forward.svg"]


def test_a_rival_is_placed_by_its_ratio_and_not_by_its_own_time(repository):
    found = repository.load()
    readings = found.results[2].readings
    ours, theirs = (readings["forward.Gpu.track_ratio"]["headline-16384", name].value for name in ("hopper", "fa4"))
    seconds = readings["forward.Gpu.track_seconds"]
    rate = rates.work("forward.Gpu", "headline-16384").amount / seconds["headline-16384", "hopper"].value
    del seconds["headline-16384", "fa4"]
    assert f"{rate * ours / theirs:.0f}" in texts(charts.draw(found)["forward.svg"])


def test_a_cpu_or_a_less_measured_card_changes_no_chart(repository):
    before = charts.draw(repository.load())
    repository.measure(device="cpu")
    repository.measure([7], suites=SUITES, machine="Another-Card")
    assert len(before) == 4 and charts.draw(repository.load()) == before


def test_nothing_is_drawn_without_a_card_or_from_part_of_the_commits(tmp_path, repository):
    partial = replace(repository.load(), is_shallow=True, off_branch=[history.LeftOut("a file", "too old")])
    assert charts.draw(partial) == {}
    other = Synthetic(tmp_path / "other", 1)
    assert charts.draw(other.load()) == {}
    other.measure(device="cpu")
    assert charts.draw(other.load()) == {}


@pytest.mark.parametrize("values", [[1.0], [2.0, 2.0], [None, 1e-9, None], [1e12, 3.0], [0.9 + i for i in range(999)]])
@pytest.mark.parametrize("from_zero", [False, True])
def test_any_line_stays_in_the_frame_and_any_label_stays_text(values, from_zero):
    label = '</text><script>&"\x00\uffff'
    names, series = [str(index) for index in range(len(values))], [svg.Series(label, "#000", values)]
    heading = svg.Heading(label, label, label)
    chart = svg.line_chart(heading, names, series, axis=label, style="{:.2g}".format, from_zero=from_zero)
    assert texts(chart).count('</text><script>&"  ') == 5
    (line,) = ElementTree.fromstring(chart).iter(f"{SVG}polyline")
    points = [tuple(map(float, point.split(","))) for point in line.get("points").split()]
    assert len(points) == sum(value is not None for value in values)
    assert all(0 < x < 600 and 0 < y < 400 for x, y in points)
