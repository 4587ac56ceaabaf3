"""What the page says of a step: its commit, its diff, its launches, and whether it was meant."""

import json

import pytest

from tests.tracking.plugin.test_publish import publish
from tests.tracking.publish import browser as browsing
from tests.tracking.publish.browser import first_line
from tests.tracking.synthetic import HOPPER, Project, Step
from tracking.publish import dashboard as publishing
from tracking.results import result_file

REASON = "<b>Exact</b> & slower"
KERNEL, DOCS, SUSPECT, LAST, FEATURE = 1, 2, 3, 5, 6
GQA, SHORT = (HOPPER._replace(case=case) for case in ("gqa-4096", "headline-1024"))


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """Two steps lie before a measured commit that changed only docs. A third lies among commits with no results."""
    story = Project(tmp_path_factory.mktemp("suspects"), ["a", "<i>b", "<i>b", "c", "d", "d"])
    steps = [Step(KERNEL, *SHORT, 1.1), Step(SUSPECT, *GQA, 1.15)]
    *_, before_last = story.store([0, DOCS, LAST - 1], KERNEL, blocks=[128, 64, 64], steps=steps)
    story.carry(before_last, [LAST])
    story.git("tag", "v<1>", story.hashes[DOCS])
    story.git("checkout", "--quiet", "-b", "feature")
    story.commit("e")
    story.store([FEATURE], KERNEL, steps=[*steps, Step(FEATURE, *HOPPER, 2)])
    story.git("checkout", "--quiet", "main")
    entry = f'[[regression]]\ncase = "{SHORT.case}"\ncommit = "{story.hashes[KERNEL]}"\nreason = "{REASON}"\n'
    (story.path / "accepted.toml").write_text(entry + entry.replace(SHORT.case, GQA.case))
    story.add_project()
    conf = story.path / "asv.conf.json"
    conf.write_text(json.dumps(json.loads(conf.read_text()) | {"branches": ["main", "feature"]}))
    output = publish(story.path, "--html-dir", "site")
    assert "entry 2, accepts nothing" in output and "entry 1" not in output
    (story.path / "dashboard.html").symlink_to("site/dashboard.html")
    return story


def test_the_commit_that_changed_the_kernel_is_named_with_its_setting_and_its_diff(dashboard, story, browser):
    alone, several = dashboard.show().rows("culprits")
    assert (alone["commit"], first_line(alone["What changed"])) == (story.hashes[KERNEL], "BLOCK_N 128 → 64")
    assert several["Commit"] == f"{story.hashes[DOCS][:8]}..{story.hashes[LAST - 1][:8]}\nOne of 2 commits"

    address = dashboard.page.get_by_role("link", name="diff").first.evaluate("(link) => link.href")
    with browser.new_page(offline=True) as page:
        page.goto(address)
        assert page.locator(".removed, .added").all_inner_texts() == ["-a", "+<i>b"]


def test_a_suspect_inside_a_range_has_its_regressions(dashboard, story):
    (row,) = dashboard.show(view="changes", commit=story.hashes[SUSPECT][:8]).rows("regressions")
    assert first_line(row["Case"]) == GQA.case


def test_an_accepted_regression_leaves_the_open_list(dashboard):
    rows = dashboard.show(view="changes").rows("regressions")
    assert [first_line(row["Case"]) for row in rows] == [HOPPER.case, GQA.case]
    assert [(first_line(row["Case"]), row["Reason"]) for row in dashboard.rows("accepted")] == [(SHORT.case, REASON)]


def test_a_curve_shows_tags_and_carried_points(dashboard, story):
    page = dashboard.show(view="curves", case=HOPPER.case, variant="hopper", commit="v<1>").page
    assert page.locator("#values .marked code").first.inner_text() == story.hashes[DOCS][:8]
    assert page.locator(".shape-label-text").all_text_contents() == ["v<1>"]
    assert page.locator("#values .carried").all_inner_texts() == [f"carried from {story.hashes[LAST - 1][:8]}"]


def test_each_branch_has_its_own_steps(dashboard, story):
    assert story.hashes[FEATURE] not in [row["commit"] for row in dashboard.show().rows("culprits")]
    dashboard.page.get_by_label("Branch").select_option("feature")
    assert dashboard.settled().rows("culprits")[0]["commit"] == story.hashes[FEATURE]


def test_a_host_time_that_moved_less_than_the_references_is_not_counted(browser, tmp_path):
    project, suite = Project(tmp_path, "ab"), "host.ForwardGpu"
    for path, (ours, sdpa) in zip(project.measure(suites=[suite]), [(40e-6, 122e-6), (88e-6, 200e-6)], strict=True):
        result = result_file.read(path)
        for figure, value in (("host_seconds", ours), ("ratio_to_sdpa", ours / sdpa)):
            row = result.rows[f"{suite}.track_{figure}"]
            row.put(next(iter(row.readings)), result_file.Reading.of_samples([value] * 10))
        result.write(path)
    publishing.write(project.load(), tmp_path)
    with browsing.opened(browser, tmp_path / "dashboard.html") as dashboard:
        assert not dashboard.show(view="changes").rows("regressions")
        assert [first_line(row["Against the noise"]) for row in dashboard.rows("dismissed")] == ["The host changed"]
