"""From a slow commit to its row on the dashboard, with real measurements and a real browser."""

import pytest

from tests.tracking.publish.browser import regressions_on_page

pytest.importorskip("asv")
pytest.importorskip("plotly")

SUBJECT = "Compute <b>everything</b> four times"


@pytest.mark.slow
def test_a_planted_slowdown_is_found_on_the_page(scratch):
    scratch.commit_fake()
    scratch.commit()
    # So large that the wide intervals of a loaded machine cannot hide it.
    scratch.commit_fake({1024: "quadruple"})
    scratch.git("commit", "--amend", f"--message={SUBJECT}")
    slow = scratch.git("rev-parse", "HEAD")
    scratch.commit()

    scratch.asv("run", "HEAD~4..HEAD", "--bench", "forward.Cpu.*(512|1024)', 'torch'", ATTNKERN_BENCH_WORKERS="1")
    scratch.asv("publish")

    # On a loaded machine a small change may be listed too, but below this one.
    worst = regressions_on_page(scratch.path / "html/dashboard.html")[0]
    assert (worst["commit"], worst["subject"]) == (slow, SUBJECT)
    assert (worst["suite"], worst["case"], worst["variant"]) == ("forward.Cpu", "small-causal-1024", "torch")
