"""Opens a published dashboard from disk in headless Chromium, with the network off."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from urllib.parse import parse_qs, urlencode

import pytest

BROWSER_VARIABLE = "ATTNKERN_BROWSER"
REQUIRED_VARIABLE = "ATTNKERN_REQUIRE_BROWSER"
_PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
# In milliseconds. Only a test that is failing waits this long, or one on a very busy machine.
_PATIENCE = 120_000


def _go_without(what):
    if os.environ.get(REQUIRED_VARIABLE, "") not in ("", "0"):
        pytest.fail(f"{what}, and {REQUIRED_VARIABLE} is set", pytrace=False)
    pytest.skip(what)


def _find_browser(playwright):
    if named := os.environ.get(BROWSER_VARIABLE):
        return shutil.which(named) or pytest.fail(
            f"{BROWSER_VARIABLE} is {named!r}, which is no program", pytrace=False
        )
    found = next(filter(None, map(shutil.which, (*_PROGRAMS, playwright.chromium.executable_path))), None)
    return found or _go_without(f"no Chromium on PATH or in {BROWSER_VARIABLE}")


@contextlib.contextmanager
def chromium():
    """Skips the test where there is no browser, unless one is required."""
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        _go_without("playwright is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=_find_browser(playwright), timeout=_PATIENCE)
        with contextlib.closing(browser):
            yield browser


class Dashboard:
    """One open page. `faults` gathers every request but that for the file, console error and dialog."""

    def __init__(self, browser, html_file):
        self.url, self.faults = Path(html_file).resolve().as_uri(), []
        self.page = browser.new_page(offline=True, viewport={"width": 1280, "height": 900})
        self.page.set_default_timeout(_PATIENCE)
        # Plotly draws a picture by way of a blob.
        own = (self.url, "blob:")
        self.page.on("request", lambda request: request.url.startswith(own) or self.faults.append(request.url))
        self.page.on("console", lambda message: message.type == "error" and self.faults.append(message.text))
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("dialog", lambda dialog: (self.faults.append(dialog.message), dialog.dismiss()))

    def show(self, **filters):
        self.page.goto(f"{self.url}#{urlencode(filters, doseq=True)}")
        return self.settled()

    def settled(self):
        """Waits until the page has followed its address, and has drawn its charts."""
        self.page.evaluate("new Promise((resume) => requestAnimationFrame(() => setTimeout(resume)))")
        self.page.locator(".chart:empty").first.wait_for(state="detached")
        return self

    def text(self, selector="#view"):
        return self.page.locator(selector).inner_text()

    def rows(self, table):
        """The text of each row's cells by their headings, and under "commit" the hash that the row blames."""
        return self.page.locator(f"table#{table} tbody tr").evaluate_all(
            """(rows) => rows.map((row) => {
                const headings = row.closest("table").tHead.rows[0].cells;
                const cells = [...row.cells].map((cell, index) => [headings[index].innerText, cell.innerText.trim()]);
                return {...Object.fromEntries(cells), commit: row.dataset.commit};
            })"""
        )

    def traces(self, chart=0):
        """What Plotly was given, by the name of the trace. Of several with one name, the first."""
        traces = self.page.locator(".chart").nth(chart).evaluate("(chart) => chart.data")
        return {trace.get("name"): trace for trace in reversed(traces)}


@contextlib.contextmanager
def opened(browser, html_file):
    dashboard = Dashboard(browser, html_file)
    with contextlib.closing(dashboard.page):
        yield dashboard
    assert not dashboard.faults, dashboard.faults


def number(text):
    return float(re.search(r"\d[\d,]*\.?\d*(e-\d+)?", text)[0].replace(",", ""))


def first_line(text):
    return text.split("\n")[0]


def filters(dashboard):
    return parse_qs(dashboard.settled().page.evaluate("location.hash")[1:])


def regressions_on_page(html_file, **filters):
    """The first page of the ranked regressions, as a reader sees it."""
    with chromium() as browser, opened(browser, html_file) as dashboard:
        rows = dashboard.show(view="changes", **filters).rows("regressions")
    return [
        {
            "commit": row["commit"],
            "subject": row["Commit"].split("\n")[0].partition(" ")[2],
            "suite": row["Case"].split("\n")[1],
            "case": row["Case"].split("\n")[0],
            "variant": row["Variant"],
            "change": row["Change"].split("\n")[0],
        }
        for row in rows
    ]
