"""What a person sees in a browser."""

from contextlib import contextmanager

LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 390, "height": 844}


@contextmanager
def opened(browser, path, viewport=LAPTOP):
    """A report, which must raise nothing and fetch nothing."""
    page, troubles = browser.new_page(viewport=viewport), []
    page.set_default_timeout(60_000)
    for event in ("pageerror", "console", "requestfailed"):
        page.on(event, lambda trouble: troubles.append(trouble))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or troubles.append(request.url))
    page.goto(path.as_uri())
    page.wait_for_selector(".lead .main-svg")
    yield page
    page.close()
    assert not troubles


def draw_everything(page):
    for plot in page.locator(".plot").all():
        plot.scroll_into_view_if_needed()
        plot.locator(".main-svg").first.wait_for()
    page.evaluate("scrollTo(0, 0)")


def marks(page, within):
    """The centre of each mark of a plotly scatter plot, once each."""
    page.locator(within).first.scroll_into_view_if_needed()
    boxes = [mark.bounding_box() for mark in page.locator(f"{within} .scatterlayer .point").all()]
    return sorted({(round(x["x"] + x["width"] / 2), round(x["y"] + x["height"] / 2)) for x in boxes})


def marks_on_a_canvas(page):
    """As `marks`, for the page's one plot if WebGL draws it. Then no mark is an element."""
    area = page.locator(".nsewdrag")
    area.scroll_into_view_if_needed()
    places = area.evaluate("""(area) => {
        const { data, _fullLayout: { xaxis, yaxis } } = area.closest(".plot-container").parentNode;
        const { left, top } = area.getBoundingClientRect();
        return data.flatMap(({ x, y }) => x.map((_, at) => [left + xaxis.d2p(x[at]), top + yaxis.d2p(y[at])]));
    }""")
    return sorted({(round(x), round(y)) for x, y in places})


def tooltip_at(page, mark):
    page.mouse.move(0, 0)
    page.wait_for_selector(".hoverlayer .hovertext", state="detached")
    page.wait_for_timeout(100)  # plotly ignores moves that come in quick succession
    page.mouse.move(*mark)
    page.wait_for_selector(".hoverlayer .hovertext")
    return " ".join(page.locator(".hoverlayer .hovertext .line").all_text_contents())


def tooltips(page, within):
    return [tooltip_at(page, mark) for mark in marks(page, within)]


def is_on_screen(page, locator):
    """To within a pixel, since a page scrolls by whole ones."""
    box, size = locator.bounding_box(), page.viewport_size
    fits_across = box["x"] > -1 and box["x"] + box["width"] < size["width"] + 1
    return fits_across and box["y"] > -1 and box["y"] + box["height"] < size["height"] + 1
