"""The Compare view, on two commits, two environments and two machines."""

import pytest

from tests.tracking.publish import browser as browsing
from tests.tracking.publish.browser import first_line, number
from tests.tracking.synthetic import GPU, HOPPER, Step, Synthetic
from tracking.publish import dashboard as publishing

OTHER = "Other-GPU"
OLD, NEW = (f"checkout-py3.12-torch{version}-triton3.6.0" for version in ("2.11.0", "2.12.0"))
HERE = {"view": "compare", "machine": GPU, "environment": OLD}


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """The second commit, the newer torch and the other card each move one point."""
    story = Synthetic(tmp_path_factory.mktemp("sides"), 2)
    slower = Step(1, *HOPPER, 1.25)
    common = {"suites": [HOPPER.suite], "noise": 0.0001}
    story.measure(steps=[slower], **common)
    story.measure([1], steps=[slower, Step(0, HOPPER.suite, "gqa-4096", "hopper", 1.5)], torch="2.12.0", **common)
    failure = {(HOPPER.suite, "gqa-4096", "hopper"): ("failed", "a crash")}
    story.measure([1], steps=[slower._replace(factor=1)], machine=OTHER, missing=failure, **common)
    publishing.write(story.load(), story.path)
    return story


def moved(dashboard):
    rows = dashboard.settled().rows("compared")
    return {first_line(row["Case"]): row["Change"] for row in rows if "Within it" not in row["Noise"]}


def test_it_opens_on_the_last_two_commits_with_each_change_and_its_noise(dashboard, story):
    worst, *others = dashboard.show(**HERE).rows("compared")
    assert moved(dashboard) == {"headline-4096": "+25.0%"} and others
    assert [worst[side].split("\n")[1] for side in ("Before", "After")] == [each[:8] for each in story.hashes]
    assert number(worst["Noise"]) == 2.5


def test_two_environments(dashboard):
    page = dashboard.show(**HERE | {"environment": NEW}).page
    page.locator("#side-Before").get_by_label("Environment").select_option(OLD)
    assert moved(dashboard) == {"gqa-4096": "+50.0%"}
    # Another torch brings another reference.
    assert page.get_by_label("Figure").input_value() == "time"


def test_two_machines_and_the_same_swapped(dashboard):
    page = dashboard.show(**HERE).page
    page.locator("#side-After").get_by_label("Machine").select_option(OTHER)
    assert moved(dashboard) == {"gqa-4096": "now fails", "headline-4096": "\N{MINUS SIGN}20.0%"}
    page.get_by_role("link", name="Swap the sides").click()
    assert moved(dashboard) == {"gqa-4096": "works again", "headline-4096": "+25.0%"}


def test_the_link_names_both_sides_and_shows_someone_else_the_same(dashboard, browser, story):
    page = dashboard.show(**HERE | {"machine": OTHER, "base-machine": GPU}).page
    page.locator(".tile", has_text="Better").click()
    rows, link = dashboard.settled().rows("compared"), page.locator("#share").evaluate("(link) => link.href")
    assert len(rows) == 1
    with browsing.opened(browser, story.path / "dashboard.html") as other:
        other.page.goto(link)
        assert other.settled().rows("compared") == rows and not other.text("#notices")
        assert browsing.filters(other).keys() >= {"commit", "base-commit", "base-environment", "by"}
