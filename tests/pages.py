"""What a person sees in a browser."""

from contextlib import contextmanager

LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 390, "height": 844}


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
