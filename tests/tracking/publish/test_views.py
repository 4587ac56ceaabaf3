"""What each view shows, and how a reader moves between them."""

import re

import pytest

from tests.tracking.publish import browser as browsing
from tests.tracking.publish.browser import filters, first_line, number
from tests.tracking.publish.story import (
    DAMAGED,
    FASTER,
    HOSTILE,
    LAST,
    MARKUP,
    ODD_MACHINE,
    OUTDATED,
    SLOWER,
    SUITE,
    UNMEASURED,
    WIDEST,
)
from tests.tracking.synthetic import CPU, GPU, Synthetic
from tracking.analysis import rates
from tracking.publish import dashboard as publishing

VIEWS = ("overview", "changes", "compare", "standing", "curves", "lengths", "flex", "missing")


def stored(story, commit, figure, case, variant, suite=SUITE):
    (result,) = (each for each in story.load().results if (each.commit, each.machine) == (story.hashes[commit], GPU))
    return result.readings[f"{suite}.track_{figure}"][case, variant].value


def test_the_first_view_names_the_commits_to_blame(dashboard, story):
    failure, slowdown = dashboard.show().rows("culprits")
    assert (failure["commit"], first_line(failure["Worst change"])) == (story.hashes[LAST], "now fails")
    assert first_line(slowdown["Commit"]) == f"{story.hashes[SLOWER][:8]} {MARKUP}"
    assert slowdown["Case"] == f"headline-4096\n{SUITE}, and 1 more"
    assert [row["Variant"] for row in dashboard.rows("summary")] == ["hopper", "default"]
    assert dashboard.page.get_by_role("link", name="asv's own site").get_attribute("href") == "index.html"


def test_changes_are_ranked_with_their_commit_or_range(dashboard, story):
    _, large, small = dashboard.show(view="changes").rows("regressions")
    assert [number(row["Change"]) for row in (large, small)] == pytest.approx([25, 10], abs=0.5)
    assert number(large["Against the noise"]) == pytest.approx(9, abs=0.2)
    (gain,) = dashboard.rows("gains")
    assert gain["Commit"] == f"{story.hashes[WIDEST][:8]}..{story.hashes[FASTER][:8]}\nOne of 2 commits"
    dashboard.page.locator("#gains summary").click()
    assert dashboard.page.locator("#gains li").nth(1).inner_text().endswith(f"Change {UNMEASURED} diff")


def test_standing_divides_ratios_though_the_peer_ran_on_a_slower_host(dashboard, story):
    (row,) = dashboard.show(view="standing", case="headline-4096").rows("standing")
    ratio, seconds, error = (
        stored(story, LAST, name, "headline-4096", "hopper") for name in ("ratio", "seconds", "error")
    )
    assert number(row["vs cuDNN"]) == pytest.approx(1 / ratio, abs=0.006)
    assert number(row["vs FA4"]) == pytest.approx(
        stored(story, WIDEST, "ratio", "headline-4096", "fa4") / ratio, abs=0.006
    )
    assert row["vs FA4"].endswith(story.hashes[WIDEST][:8])
    assert row["Commit"] == story.hashes[LAST][:8]
    rate = rates.work(SUITE, "headline-4096").amount / seconds
    limit = rates.work("limits.Gpu", "matmul-bf16").amount / stored(
        story, LAST, "seconds", "matmul-bf16", "torch", "limits.Gpu"
    )
    assert row["Throughput"] == f"{rate:.0f} TFLOP/s"
    assert number(row["Of the limit"]) == pytest.approx(100 * rate / limit, abs=0.06)
    assert number(row["Error"]) == pytest.approx(error, rel=0.03)


def test_standing_sums_up_and_flatters_nobody(dashboard):
    (summary,) = dashboard.show(view="standing", suite=SUITE, case="headline").rows("summary")
    mean, worst = map(number, summary["vs cuDNN"].split("\n"))
    assert (mean, worst) == pytest.approx((1.1 / 1.25 ** (1 / 8), 1.1 / 1.25), abs=0.008)
    (window,) = dashboard.show(view="standing", case="window-4096").rows("standing")
    assert window["vs cuDNN†"].endswith("cuDNN†")
    (failing,) = dashboard.show(view="standing", case="headline-4096", variant="triton_tma").rows("standing")
    assert failing["Time"] == "failed"
    assert dashboard.show(view="standing", suite="decode.Gpu").rows("standing")[0]["Throughput"].endswith(" GB/s")


def test_a_curve_has_bands_and_leaves_out_other_versions(dashboard, story):
    dashboard.show(view="curves", case="headline-4096", variant=["hopper", "triton_tma"])
    traces, commits = dashboard.traces(), [1, 2, SLOWER, WIDEST, FASTER, LAST]
    assert [place[:8] for place in traces["hopper"]["x"]] == [story.hashes[index][:8] for index in commits]
    assert traces["hopper"]["y"] == pytest.approx([1 / 1.1] * 2 + [1.25 / 1.1] * 4, rel=0.01)
    assert traces["triton_tma"]["y"][-1] is None
    band = traces[None]["y"]
    assert all(
        low < value < high for high, value, low in zip(band[:6], traces["hopper"]["y"], band[11:5:-1], strict=True)
    )
    assert dashboard.rows("values")[0]["triton_tma"] == "failed"


@pytest.mark.parametrize(("machine", "suite", "count"), [(GPU, SUITE, 5), (CPU, "compiled.Sm90", 4)])
def test_every_figure_has_a_curve(dashboard, machine, suite, count):
    dashboard.show(view="curves", machine=machine, suite=suite, variant="hopper")
    for index in range(count):
        dashboard.page.get_by_label("Figure").select_option(index=index)
        assert None not in dashboard.settled().traces()["hopper"]["y"]
    assert dashboard.page.locator("#filter-figure option").count() == count


def test_a_subject_stays_text_on_the_axis_and_in_the_hover(dashboard, story):
    page = dashboard.show(view="curves", case="headline-4096", variant="hopper", commit=story.hashes[SLOWER]).page
    assert page.locator(".annotation-text").text_content() == f"{story.hashes[SLOWER][:8]} {MARKUP}"
    assert f"{story.hashes[SLOWER][:8]} {MARKUP}" in page.locator(".xtick text").all_text_contents()
    for index, subject in ((2, MARKUP), (4, HOSTILE)):
        page.locator(".scatterlayer .trace").nth(1).locator(".point").nth(index).hover(force=True)
        line = page.locator(".hovertext tspan.line", has_text=subject)
        assert line.text_content() == subject
    assert not page.locator(".chart svg a, main img").count()


def test_throughput_against_length(dashboard, story):
    hopper = dashboard.show(view="lengths").traces()["hopper"]
    assert hopper["x"] == [128 << doubling for doubling in range(8)]
    seconds = stored(story, LAST, "seconds", "headline-16384", "hopper")
    assert hopper["y"][-1] == pytest.approx(rates.work(SUITE, "headline-16384").amount / seconds, rel=1e-3)
    assert "Measured limit" in dashboard.page.locator(".chart").text_content()


def test_flex_gives_the_speed_up_or_why_there_is_none(dashboard, story):
    rows = {first_line(row["Case"]): row for row in dashboard.show(view="flex").rows("flex")}
    eager, inductor = (stored(story, LAST, "ratio", "headline-4096", name) for name in ("flex_eager", "flex_inductor"))
    assert number(rows["headline-4096"]["Speed-up"]) == pytest.approx(eager / inductor, abs=0.06)
    assert (rows["headline-8192"]["Eager time"], rows["headline-8192"]["Speed-up"]) == ("skipped", "\N{EN DASH}")
    assert len(dashboard.traces(1)["flex_inductor"]["y"]) == 7


@pytest.mark.parametrize(
    ("commit", "point", "status", "why"),
    [
        (LAST, (SUITE, "headline-4096", "triton_tma"), "failed", HOSTILE),
        (WIDEST, (SUITE, "headline-8192", "flex_eager"), "skipped", "the scores would not fit"),
        (LAST, (SUITE, "headline-128", "hopper"), "not in the set", "ATTNKERN_BENCH_SET=large"),
        (LAST, ("backward.Gpu", "headline-4096", "hopper"), "not measured", "In the default set"),
        (OUTDATED, (SUITE, "headline-4096", "hopper"), "other version", "another version"),
    ],
)
def test_a_missing_point_says_why(dashboard, story, commit, point, status, why):
    names = dict(zip(("suite", "case", "variant"), point, strict=True))
    (row,) = dashboard.show(view="missing", commit=story.hashes[commit], **names).rows("missing")
    assert row["Status"] == status
    assert why in row["Why"]
    assert [row["File"] for row in dashboard.rows("damaged")] == [f"results/{GPU}/{DAMAGED}"]


def test_a_change_leads_to_its_curve_and_the_back_button_returns(dashboard, story):
    page = dashboard.show(view="changes", kind="time").page
    page.locator("#regressions a").first.click()
    assert filters(dashboard).items() >= {"view": ["curves"], "case": ["headline-4096"], "variant": ["hopper"]}.items()
    assert page.locator("#values .marked code").inner_text() == story.hashes[SLOWER][:8]
    page.go_back()
    assert len(dashboard.settled().rows("regressions")) == 2
    page.go_forward()
    assert "hopper" in dashboard.settled().traces()


def test_the_keyboard_sets_filters_and_keeps_its_place(dashboard):
    page = dashboard.show(view="standing").page
    page.get_by_label("Case").press_sequentially("gqa 40")
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    assert filters(dashboard) == {"view": ["standing"], "case": ["gqa 40"], "variant": ["all"]}
    assert page.evaluate("document.activeElement.id") == "filter-variant"
    assert {first_line(row["Case"]) for row in dashboard.rows("standing")} == {"gqa-4096"}
    # One step back for the menu, and one for all the typing.
    page.go_back()
    page.go_back()
    assert filters(dashboard) == {"view": ["standing"]}
    dashboard.show(view="curves", variant="hopper").page.locator("#variant-cudnn").press("Space")
    assert filters(dashboard)["variant"] == ["hopper", "cudnn"]


def test_a_long_table_sorts_and_turns_pages(dashboard):
    page = dashboard.show(view="standing", suite=SUITE, variant="all").page
    page.get_by_role("button", name="Throughput", exact=True).click()
    seen = dashboard.rows("standing")
    page.locator("#standing-next").click()
    seen += dashboard.rows("standing")
    throughputs = [number(row["Throughput"]) for row in seen]
    assert len({(row["Case"], row["Variant"]) for row in seen}) == 100
    assert throughputs == sorted(throughputs)
    page.get_by_label("Variant", exact=True).select_option("hopper")
    assert "standing-page" not in filters(dashboard)


def test_a_filter_that_no_longer_fits_is_dropped(dashboard):
    dashboard.show(view="curves", suite=SUITE, case="gqa-4096").page.get_by_label("Suite").select_option("decode.Gpu")
    assert filters(dashboard) == {"view": ["curves"], "suite": ["decode.Gpu"]}
    assert "have no" not in dashboard.text("#notices")


@pytest.mark.parametrize("view", [*VIEWS, "gone"])
def test_a_stale_link_falls_back_and_says_so(dashboard, view):
    names = ("machine", "environment", "suite", "variant", "figure", "family", "commit", "kind", "status", "scale")
    stale = dict.fromkeys(names, HOSTILE) | {"suite": "__proto__", "standing-page": "99", "missing-sort": "constructor"}
    assert HOSTILE in dashboard.show(view=view, **stale).text("#notices")
    assert dashboard.page.locator("#view tbody tr").count()


@pytest.mark.parametrize("machine", [GPU, CPU, ODD_MACHINE])
def test_every_view_of_every_machine_fits_a_narrow_window(dashboard, machine):
    page, size = dashboard.show(machine=machine).page, dashboard.page.viewport_size
    page.set_viewport_size({"width": 380, "height": 700})
    try:
        for view in VIEWS:
            page.locator(f"#tab-{view}").click()
            assert filters(dashboard)["machine"] == [machine]
            assert page.evaluate("document.documentElement.scrollWidth") <= 380
            assert not re.search(r"undefined|NaN|null|Infinity|\[object|false|true", dashboard.text("main"))
    finally:
        page.set_viewport_size(size)


def test_an_empty_view_says_why(dashboard):
    assert "needs two measured commits" in dashboard.show(view="changes", machine=ODD_MACHINE).text()
    assert "Neither flex_eager nor" in dashboard.show(view="flex", machine=ODD_MACHINE).text()
    assert "-b limits" in dashboard.show(view="standing", machine=CPU).text()
    assert "Nothing matches" in dashboard.show(view="standing", case="(").text()


def test_a_page_without_results_says_how_to_get_some(browser, tmp_path):
    publishing.write(Synthetic(tmp_path, 1).load(), tmp_path)
    with browsing.opened(browser, tmp_path / "dashboard.html") as dashboard:
        assert all("Nothing has been measured" in dashboard.show(view=view).text() for view in VIEWS)


def test_standing_opens_on_the_default_kernel_and_its_worst_case_leads_to_both_curves(dashboard):
    page = dashboard.show(view="standing", **{"standing-sort": "vs_cudnn"}).page
    rows = dashboard.rows("standing")
    assert {row["Variant"] for row in rows} <= {"hopper", "default"}
    assert (first_line(rows[0]["Case"]), number(rows[0]["vs cuDNN"])) == ("headline-4096", 0.88)
    assert "vs reference" not in rows[0]

    worst = page.locator("#summary tr", has_text=SUITE).locator("td[data-label='vs FA4'] a")
    speed = worst.inner_text().removeprefix("worst ")
    worst.click()
    assert dashboard.settled().traces().keys() >= {"hopper", "fa4"}
    assert f"{speed} against FlashAttention-4" in dashboard.text(".speeds")


def test_a_curve_that_stops_early_says_why(dashboard, story):
    (row,) = dashboard.show(view="missing", suite=SUITE, case="headline-128", variant="cudnn").rows("missing")
    assert (row["Status"], row["Commit"]) == ("stopped", story.hashes[WIDEST][:8])
    assert "no run of 2 later measured commits" in row["Why"] and "ATTNKERN_BENCH_SET=large" in row["Why"]


def test_typing_in_a_closed_menu_finds_the_whole_name(dashboard):
    menu = dashboard.show(view="missing").page.get_by_label("Suite")
    menu.press_sequentially("backward")
    assert filters(dashboard)["suite"] == ["backward.Gpu"] == [menu.input_value()]


@pytest.mark.parametrize("width", [768, 1024, 1280])
def test_no_column_is_cut_off(dashboard, width):
    page, size = dashboard.page, dashboard.page.viewport_size
    page.set_viewport_size({"width": width, "height": 900})
    try:
        for view in VIEWS:
            dashboard.show(view=view, variant="all" * (view == "standing"))
            cut = "(frames) => frames.filter((frame) => frame.scrollWidth > frame.clientWidth).length"
            assert page.locator(".scroll").count() and not page.locator(".scroll").evaluate_all(cut), view
            assert page.evaluate("document.documentElement.scrollWidth") <= width
    finally:
        page.set_viewport_size(size)


@pytest.mark.parametrize(
    ("tile", "table", "count"),
    [("Open slowdowns", "regressions", 2), ("Speed-ups that still hold", "gains", 1), ("Failing points", "missing", 1)],
)
def test_a_tile_leads_to_what_it_counts(dashboard, tile, table, count):
    link = dashboard.show().page.locator(".tile", has_text=tile)
    assert number(link.inner_text()) == count
    link.click()
    assert len(dashboard.settled().rows(table)) == count


def test_the_next_page_starts_at_its_top_and_the_next_view_keeps_the_case(dashboard):
    page = dashboard.show(view="standing", suite=SUITE, variant="all").page
    page.locator("#standing-next").click()
    assert 0 <= page.locator("#standing tbody tr").first.bounding_box()["y"] < 300

    dashboard.show(view="standing", suite=SUITE, case="gqa-4096")
    for view in ("overview", "curves"):
        page.locator(f"#tab-{view}").click()
    assert filters(dashboard).items() >= {"suite": [SUITE], "case": ["gqa-4096"]}.items()
    assert page.evaluate("scrollY") == 0 and dashboard.text("#view h3 >> nth=0").startswith("gqa-4096")


def test_a_key_opens_the_reason_for_a_skip(dashboard):
    skip = dashboard.show(view="flex").page.locator("#flex details").first
    assert "would not fit" not in skip.inner_text()
    skip.locator("summary").press("Enter")
    assert "the scores would not fit" in skip.inner_text()


def test_a_saved_picture_has_a_legend_and_names_its_case(dashboard):
    page = dashboard.show(view="curves", case="headline-4096", variant=["hopper", "cudnn"]).page
    # Text cannot be read from a PNG, so the same figure is drawn as SVG too.
    page.evaluate(
        """() => {
            const download = Plotly.downloadImage;
            Plotly.downloadImage = (figure, options) => {
                Plotly.downloadImage = download;
                window.saved = Plotly.toImage(figure, {...options, format: "svg", imageDataOnly: true});
                return download(figure, options);
            };
        }"""
    )
    with page.expect_download() as saving:
        page.locator("[data-title='Save as PNG']").click()
    assert saving.value.path().read_bytes().startswith(b"\x89PNG")
    picture = page.evaluate("window.saved")
    assert re.findall(r'class="legendtext"[^>]*>([^<]*)', picture) == ["hopper", "cudnn"]
    assert "headline-4096" in picture and GPU in picture
