"""The report in a real browser, on a laptop's screen and on a phone's."""

import json
import re
import shlex

import pytest
from matplotlib.colors import rgb_to_hsv, to_rgb
from mlflow import MlflowClient

import pages
import tiny
from arena_ray import compare, export, load_results
from arena_ray.commands import sweep
from arena_ray.commands.report import run
from arena_ray.config.loading import load_config
from arena_ray.report.chart import Axis, Scale, pens
from arena_ray.report.naming import full_name, point_name
from arena_ray.report.standing import against
from arena_ray.store.files import Store

ESCAPE = "red\x1b[31m"


@pytest.fixture(params=[pages.LAPTOP, pages.PHONE], ids=["1366", "390"])
def viewport(request):
    return request.param


@pytest.fixture
def page(viewport, browser, moved):
    with pages.opened(browser, moved[0] / "sweeps/tiny/report.html", viewport) as opened:
        yield opened


def shown(page, part=""):
    return page.locator(f".point:visible {part}")


def choose(page, row):
    page.locator("[data-name=points]").get_by_role("link", name=full_name(row), exact=True).click()


def test_the_first_screen_has_before_and_after_and_one_reply_and_intervals_are_a_click_away(page, moved):
    base, best = moved[1].rows[0], next(row for row in moved[1].pooled if row.recommended)
    for part in (".headline", ".outcomes", ".answer .flip", ".answer .export", ".sure summary"):
        assert pages.is_on_screen(page, page.locator(part)), part
    assert f"Recommended: {full_name(best)}. Alpha {best.alpha:g} " in page.inner_text(".headline")
    assert page.locator(".outcomes tr").all_inner_texts()[:2] == [
        "\tbefore\tafter\t",
        f"sevens\t{base.target.value:.0f}%\t{best.target.value:.0f}%\tclearly better",
    ]
    is_worse = page.locator(".outcomes .clearly-worse").count() == 1
    assert is_worse == (best.general.delta.hi < 0)
    assert re.search(r"(?s)Before: wrong.*After: right", page.inner_text(".answer .flip"))
    assert (
        "95% interval" not in page.inner_text(".answer") and not page.locator("[data-name=spectra]").first.is_visible()
    )
    page.get_by_text("How sure is this?").click()
    assert f"the true change is between {best.target.rest_delta.lo:+.1f} and" in page.inner_text(".sure")
    assert (moved[0] / "sweeps/tiny/report.html").stat().st_size < 1.5e6
    pages.assert_readable(page, "grid")


def test_each_point_has_its_link_its_reason_and_all_that_it_lost(page, moved):
    store, results = moved
    best, row = next(x for x in results.pooled if x.recommended), min(results.pooled, key=lambda x: x.general.value)
    other = next(x for x in results.pooled[1:] if x not in (best, row))
    assert shown(page, "h3").inner_text() == full_name(best)
    choose(page, row)
    choose(page, other)
    assert shown(page, ".standing").inner_text().startswith("Against the recommended point it is ")
    for move in (page.go_back, page.reload):
        move()
        assert shown(page, "h3").all_inner_texts() == [full_name(row)]
    replies = load_results("tiny", storage=store, table="replies").to_pylist()
    before, after = (
        [x for x in replies if (x["point"], x["benchmark"]) == (y.point, "letters")] for y in (results.rows[0], row)
    )
    lost = [(a, b) for a, b in zip(before, after, strict=False) if a["correct"] and not b["correct"]]
    (flips := shown(page, ".flips.lost")).locator("summary").click()
    assert flips.locator("summary").inner_text() == f"letters: {len(lost)} of {len(after)} questions lost"
    assert flips.locator(".flip:visible").count() == len(lost) > 3
    assert flips.locator(".gold").first.inner_text() == "Right answer: not seven"
    assert flips.locator("pre").all_text_contents()[::3] == [was["question"] for was, _ in lost]


def test_a_mark_in_the_figure_lies_at_its_scores_and_opens_its_point(page, moved):
    places = {}
    for place, row in enumerate(moved[1].pooled):
        box = page.locator(f".lead a[data-place='{place}'] .mark").first.bounding_box()
        places[row.general.value, row.target.value] = box["x"] + box["width"] / 2, -box["y"] - box["height"] / 2
    for axis in (0, 1):
        drawn = [spot[axis] for _, spot in sorted(places.items(), key=lambda item: item[0][axis])]
        assert drawn == pytest.approx(sorted(drawn), abs=3) and drawn[-1] - drawn[0] > 150
    page.locator(".lead a .mark").nth(-3).dispatch_event("click")
    assert pages.is_on_screen(page, shown(page, "h3")) and "#point-" in page.url


@pytest.mark.parametrize(
    ("words", "count"),
    [("LoRA alpha 1", 1), ("recommended", 1), ("sft", 8), ("grpo", 0), ("alpha = 0.20", 2), ("0.35", 2), ("x", 0)],
)
def test_a_filter_narrows_the_figure_and_the_table(browser, moved, words, count):
    with pages.opened(browser, moved[0] / "sweeps/tiny/report.html") as page:
        page.get_by_role("searchbox").fill(words)
        marks = {x.get_attribute("data-place") for x in page.locator(".lead a:visible").all()}
        assert page.locator("tr[data-place]:visible").count() == len(marks) == 1 + count
        assert page.inner_text("output") == f"{count} of 8"


def test_the_ring_opens_the_recommended_point_whatever_lies_under_it(page, moved):
    best = next(row for row in moved[1].pooled if row.recommended)
    choose(page, next(row for row in moved[1].pooled[1:] if row is not best))
    page.locator(".lead a .mark.none").click()  # at its centre, and only if nothing else would take the click
    assert shown(page, "h3").inner_text() == full_name(best)


def test_a_points_copied_command_exports_that_point_from_where_the_store_is_now(browser, moved, cli):
    store, results = moved
    row = next(x for x in results.pooled[1:] if not x.recommended and x.alpha < 1)
    with pages.opened(browser, store / "sweeps/tiny/report.html") as page:
        page.locator(".answer button").click()
        page.get_by_text("Copied").wait_for()
        choose(page, row)
        shown(page, "button").click()
        shown(page).get_by_text("Copied").wait_for()
        assert page.inner_text(".answer button") == "Copy"
        command = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert command[4] == str(store) and cli(*command[1:])[0] == 0
    expected = export(Store(str(store)).rehomed(row.checkpoint), "expected", alpha=row.alpha)
    assert tiny.logits(tiny.stock(command[-1])).equal(tiny.logits(tiny.stock(expected)))


def test_a_point_has_the_same_values_in_the_terminal_the_page_parquet_and_mlflow(browser, moved, cli):
    store, results = moved
    said = cli("report", "tiny", "--storage", store)[1]
    client = MlflowClient(f"sqlite:///{store}/mlflow.db")
    runs = {run.info.run_name: run for run in client.search_runs([client.get_experiment_by_name("tiny").experiment_id])}
    front = json.loads(next(store.glob("mlflow/**/front.json")).read_text())
    front = {(x[3], x[4]): x[5:7] for x in front["data"]}
    base, *stored = load_results("tiny", storage=store).to_pylist()
    assert any(x["partial"] for x in stored) and set(front) == {
        (x["trial_label"], x["point_label"]) for x in stored if x["pareto"]
    }
    with pages.opened(browser, store / "sweeps/tiny/report.html") as page:
        for place, (row, x) in enumerate(zip(results.rows[1:], stored, strict=True), 1):
            values = [x["target"], x["general"]]
            assert [base[role] + x[f"{role}_delta"] for role in ("target", "general")] == pytest.approx(values)
            target, general = (f"{'~' * x['partial']}{value:.1f}" for value in values)
            cells = [target, f"{x['target_delta']:+z.1f}", general, f"{x['general_delta']:+z.1f}"]
            assert [*row.trial_label.split(), *point_name(row).split(), *cells] in [
                line.split()[: len(row.trial_label.split()) + 5] for line in said.splitlines()
            ]
            assert page.inner_text(f"tr[data-place='{place}']").split()[-4:] == cells
            tooltip = page.locator(f".lead a[data-place='{place}'] title").first.text_content()
            assert tooltip.endswith(f"target {target}, general {general}")
            metrics = runs[f"{point_name(row)} {row.method}"].data.metrics
            assert [metrics["target"], metrics["general"]] == pytest.approx(values, abs=0.005)
            assert front.get((row.trial_label, row.point_label), values) == values
            curve = client.get_metric_history(runs[row.method].info.run_id, "by_alpha_percent/general")
            assert {y.step: y.value for y in curve}[round(100 * row.alpha)] == metrics["general"]


def test_a_tie_is_what_compare_cannot_tell_apart(moved):
    store, results = moved
    best = next(row for row in results.pooled if row.recommended)
    for row in (row for row in results.pooled[1:] if row is not best):
        found = compare(f"tiny:{row.point}", f"tiny:{best.point}", storage=store).differences.to_pylist()
        ties = [x["lo"] <= 0 <= x["hi"] for x in found if x["benchmark"] is None and x["measure"] == "score"]
        assert [words.startswith("ties") for words in against(results, row, best).split(", and ")] == ties


def test_the_hue_follows_the_method_and_the_line_follows_the_algorithm():
    trials = [
        (method, algorithm, n) for method in ("lora", "oft", "mine") for algorithm in ("sft", "grpo") for n in "ab"
    ]
    found = pens((trial, *trial[:2], "") for trial in trials)
    hues = {(trial[0], round(rgb_to_hsv(to_rgb(pen.colour))[0] * 10)) for trial, pen in found.items()}
    assert len(hues) == 3 and len({pen.colour for pen in found.values()}) == len(trials)
    assert {(trial[1], pen.line) for trial, pen in found.items()} == {("sft", "solid"), ("grpo", "dash")}


def test_a_log_axis_has_ticks():
    for low in (1.1e-6, 3.2e-3, 4):
        assert all(len(Scale.of(Axis("", log=True), [low, low * span]).ticks) >= 2 for span in (21, 900, 1e9))


@pytest.fixture(scope="module")
def awkward(base, tmp_path_factory):
    """Two models and two seeds, with a trial that diverges and a winner that is task-only; and a sweep in mid-run."""
    folder = tmp_path_factory.mktemp("awkward")
    tiny.stock_checkpoint(base, folder / "outside", "lora", size=1e-4)
    described = tiny.sweep(base, folder, variants="interpolate")
    tiny.write_rows(folder / "sevens.jsonl", [{"prompt": f"say {n}", "answer": 7} for n in range(40)])
    names = tiny.write_rows(folder / "names.jsonl", [{"prompt": f"name {n}"} for n in range(40)])
    described["general"] = [{"path": names, "grader": "own_graders:rambles"}]
    described["checkpoints"] = [{"path": str(folder / "outside"), "name": ESCAPE}]
    store, plan = tiny.prepared(described | {"name": "running"}, folder / "store")
    tiny.run(store, [*plan.arenas[0].work, *plan.trials[-1].work])
    plan.save(store)
    run("running", store)
    described["methods"] += [{"name": "oft", "block_size": 8, "train": {"lr": 1e12}}]
    described |= {"model": [str(base), str(tiny.save_model(folder / "other", seed=1))], "seed": [0, 1]}
    (folder / "tiny.yaml").write_text(json.dumps(described))
    assert not sweep.run(load_config(str(folder / "tiny.yaml")), store, "local")
    return folder / "store/sweeps"


def test_several_models_and_seeds_a_failed_trial_and_a_task_only_winner(browser, awkward, viewport):
    with pages.opened(browser, awkward / "tiny/report.html", viewport) as page:
        assert all(x.endswith("Keep the base.") for x in page.locator(".arenas").all_inner_texts())
        assert page.locator(".arena").count() == page.locator(".lead").count() == shown(page).count() == 2
        assert (
            not page.locator(".answer .export").count() and "diverged" in page.locator(".failures").first.inner_text()
        )
        assert "gains most, but is task-only: names falls" in page.locator(".task-only").first.inner_text()
        page.locator("tr[data-words*=task-only] a").first.click()
        assert re.search(
            "It is task-only.* Against the base it is .* mean of 2 seeds", shown(page, ".standing").first.inner_text()
        )
        pages.assert_readable(page, "keep-the-base")
    files = [path for path in (awkward / "tiny").rglob("*") if path.suffix in (".html", ".csv", ".md", ".tex")]
    assert not any("\x1b" in x.read_text() for x in files) and any(r"red\x1b[31m" in x.read_text() for x in files)


def test_a_sweep_that_is_still_running_says_so(browser, awkward, viewport):
    with pages.opened(browser, awkward / "running/report.html", viewport) as page:
        assert "1 point still to score" in page.inner_text(".answer") and "not trained yet" in page.inner_text(
            ".failures"
        )
        pages.assert_readable(page, "running")
