import pytest

from tests.tracking.publish import browser as browsing
from tests.tracking.publish.story import tell


# Playwright allows one session in a thread, so it must end before another module starts its own.
@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("plotly")
    with browsing.chromium() as running:
        yield running


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    pytest.importorskip("plotly")
    return tell(tmp_path_factory.mktemp("story"))


@pytest.fixture(scope="module")
def open_page(browser, story):
    """Tests share the page, since Plotly takes seconds to start."""
    with browsing.opened(browser, story.path / "dashboard.html") as opened:
        yield opened


@pytest.fixture
def dashboard(open_page):
    yield open_page
    faults, open_page.faults[:] = open_page.faults[:], []
    assert not faults
