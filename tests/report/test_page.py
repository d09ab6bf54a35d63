"""The report in a real browser, on a laptop's screen and on a phone's."""

import re
import shlex

import pytest

import pages
import tiny
from arena_ray import export, load_results
from arena_ray.report.naming import full_name

SMALLEST_TEXT = """() => Math.min(...[...document.querySelectorAll("body *")]
    .filter((x) => x.checkVisibility() && [...x.childNodes].some((y) => y.nodeType === 3 && y.data.trim()))
    .filter((x) => !x.closest("#js-plotly-tester"))
    .map((x) => parseFloat(getComputedStyle(x).fontSize) * (x.getScreenCTM ? Math.hypot(x.getScreenCTM().a, x.getScreenCTM().b) : 1)))"""


@pytest.fixture(params=[pages.LAPTOP, pages.PHONE], ids=["1366", "390"])
def page(request, browser, moved):
    with pages.opened(browser, moved[0] / "sweeps/tiny/report.html", request.param) as opened:
        yield opened


def test_the_first_screen_has_the_answer_and_the_figure_and_what_was_forgotten_is_next(page, moved):
    best = next(row for row in moved[1].pooled if row.recommended)
    for part in (".headline", ".estimate", ".ties", ".losses", ".export", ".lead .plot", "nav"):
        assert pages.is_on_screen(page, page.locator(part)), part
    assert f"Recommended: {full_name(best)}. Alpha {best.alpha:g} " in page.inner_text(".headline")
    assert f"target score by {best.target.rest_delta.value:+.1f}" in page.inner_text(".estimate")
    assert page.inner_text(".export").startswith("Export it:")
    assert page.locator("h2").first.inner_text() == "What was forgotten"
    page.get_by_role("link", name="What was forgotten").click()
    assert pages.is_on_screen(page, page.locator(".changes h3")) and page.inner_text(".changes h3") == full_name(best)


def test_all_text_can_be_read_and_every_table_shows_names_beside_scores(page):
    pages.draw_everything(page)
    assert page.evaluate(SMALLEST_TEXT) >= 11.99
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    for scroller in page.locator(".scroll").all():
        row = scroller.locator("tbody tr").last
        name, cells = row.locator("th"), row.locator("td")
        name.scroll_into_view_if_needed()
        assert pages.is_on_screen(page, name) and pages.is_on_screen(page, cells.first)
        scroller.evaluate("x => x.scrollTo(x.scrollWidth, x.scrollHeight)")
        assert pages.is_on_screen(page, name) and pages.is_on_screen(page, cells.last)
    captions = page.locator("figcaption")
    assert all(len(x.split()) > 5 for x in captions.locator("b").all_inner_texts()) and captions.count() == 10
    assert "iOFT" not in page.inner_text("body") and "custom general" not in page.inner_text("body")


def test_hover_names_a_point_and_a_click_shows_its_questions(page, moved):
    store, results = moved
    by_name = {full_name(row): row for row in results.pooled}
    named = {mark: pages.tooltip_at(page, mark) for mark in pages.marks(page, ".lead .plot")}
    rows = {mark: by_name[text.partition(" target ")[0]] for mark, text in named.items()}
    assert len(rows) > 2 and all(f"target {rows[x].target.value:.1f}" in text for x, text in named.items())
    mark, row = min(rows.items(), key=lambda item: item[1].general.value)
    pages.tooltip_at(page, mark)
    page.mouse.click(*mark)
    assert page.inner_text(".changes h3") == full_name(row) and pages.is_on_screen(page, page.locator(".changes h3"))
    replies = [
        x for x in load_results("tiny", storage=store, table="replies").to_pylist() if x["benchmark"] == "letters"
    ]
    before, after = ([x for x in replies if x["point"] == key] for key in (results.rows[0].point, row.point))
    lost = [(a, b) for a, b in zip(before, after, strict=True) if a["correct"] and not b["correct"]]
    flips = page.locator(".flips.lost").first
    assert f"letters: {len(lost)} of 40 questions lost" in flips.inner_text()
    assert flips.locator(".more").inner_text() == f"And {len(lost) - 3} more."
    (was, now), first = lost[0], flips.locator(".flip").first
    assert first.locator("pre").all_text_contents() == [was["question"], was["response"], now["response"]]
    assert (
        re.fullmatch(r"name \d+", was["question"]) and first.locator(".gold").inner_text() == "Right answer: not seven"
    )
    assert first.get_by_text("Cut off at the token limit").count() == was["truncated"] + now["truncated"] > 0


def test_a_filter_narrows_the_figure_and_the_table(page):
    def drawn():
        return set(page.evaluate("document.querySelector('.lead .plot').data.flatMap((x) => x.customdata ?? [])"))

    assert len(drawn()) == 9
    page.locator(".lead input").fill("oft alpha=1")
    shown = page.locator("[data-name=points] tbody tr:visible th").all_inner_texts()
    assert len(shown) == len(drawn()) == 2 and shown[0] == "base" and re.fullmatch("oft .* alpha=1", shown[1])
    assert page.inner_text(".lead output") == "1 of 8 points"


def test_the_commands_of_a_moved_store_work_where_it_is_now(browser, moved, cli):
    store, results = moved
    with pages.opened(browser, store / "sweeps/tiny/report.html") as page:
        exporting, listing = (shlex.split(page.inner_text(part)) for part in (".export code", ".changes code"))
    assert exporting[4] == str(store) and cli(*exporting[1:])[0] == cli(*listing[1:])[0] == 0
    (best,) = [row for row in load_results("tiny", storage=store).to_pylist() if row["recommended"]]
    assert best["checkpoint"] != results.rows[1].checkpoint
    expected = export(best["checkpoint"], "expected", alpha=best["alpha"])
    assert tiny.logits(tiny.stock("best-model")).equal(tiny.logits(tiny.stock(expected)))
