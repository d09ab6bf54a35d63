"""What a person sees in a browser."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 390, "height": 844}

SMALLEST_TEXT = """() => Math.min(...[...document.querySelectorAll("body *")]
    .filter((x) => x.checkVisibility() && [...x.childNodes].some((y) => y.nodeType === 3 && y.data.trim()))
    .map((x) => parseFloat(getComputedStyle(x).fontSize) * (x.getScreenCTM ? x.getScreenCTM().a : 1)))"""
BROKEN_SETTINGS = r"""() => {
    const broken = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
        const node = walker.currentNode;
        if (!node.parentElement.checkVisibility() || node.parentElement.closest("pre, code, svg")) continue;
        for (const found of node.data.matchAll(/\w+=\d[\d.e-]*\d/g)) {
            const range = new Range();
            range.setStart(node, found.index);
            range.setEnd(node, found.index + found[0].length);
            if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(found[0]);
        }
    }
    return broken;
}"""
OUTSIDE = """() => [...document.querySelectorAll("body *")]
    .filter((x) => x.getBoundingClientRect().right > innerWidth).slice(-3).map((x) => x.outerHTML.slice(0, 200))"""
CLIPPED = """() => [...document.querySelectorAll(".scroll, .export code")]
    .filter((x) => x.checkVisibility() && x.scrollWidth > x.clientWidth + 1).map((x) => x.innerText.slice(0, 60))"""


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@contextmanager
def opened(browser, path, viewport=LAPTOP):
    """A report, which must raise nothing and fetch nothing."""
    page, troubles = browser.new_page(viewport=viewport, permissions=["clipboard-read", "clipboard-write"]), []
    page.set_default_timeout(60_000)
    for event in ("pageerror", "console", "requestfailed"):
        page.on(event, lambda trouble: troubles.append(trouble))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or troubles.append(request.url))
    page.goto(path.as_uri())
    yield page
    page.close()
    assert not troubles


def unfold(page):
    page.evaluate("document.querySelectorAll('details').forEach((x) => { x.open = true; })")


def is_on_screen(page, locator):
    """To within a pixel, since a page scrolls by whole ones."""
    box, size = locator.bounding_box(), page.viewport_size
    fits_across = box["x"] > -1 and box["x"] + box["width"] < size["width"] + 1
    return fits_across and box["y"] > -1 and box["y"] + box["height"] < size["height"] + 1


def assert_readable(page, name):
    """Unfolds all of it. With `ARENA_TEST_SCREENSHOTS` set, a picture of it is saved in that folder."""
    unfold(page)
    width = page.viewport_size["width"]
    if folder := os.environ.get("ARENA_TEST_SCREENSHOTS"):
        page.evaluate("document.querySelectorAll('.flips, body > .more').forEach((x) => { x.open = false; })")
        page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)
        unfold(page)
    assert page.evaluate(SMALLEST_TEXT) >= 11.99
    assert page.evaluate("document.documentElement.scrollWidth") <= width, page.evaluate(OUTSIDE)
    assert page.evaluate(BROKEN_SETTINGS) == [] and page.evaluate(CLIPPED) == []


def read_at_both_widths(path, name):
    """Returns all the text of a report, which must be readable on a laptop and on a phone."""
    with chromium() as browser:
        for viewport in (PHONE, LAPTOP):
            with opened(browser, Path(path).absolute(), viewport) as page:
                assert_readable(page, name)
                text = page.inner_text("body")
    return text
