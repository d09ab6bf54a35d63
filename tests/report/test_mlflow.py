"""MLflow's own pages and servers, as a user meets them."""

import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

import nodes
import pages
from arena_ray.events import Stepped
from arena_ray.planning.plan import Plan
from arena_ray.report.tracking import View
from arena_ray.store.files import Store


@contextmanager
def serving(*command):
    """Yields what it printed until it was up."""
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen([sys.executable, *map(str, command)], env=environment, **pipes) as server:
        try:
            said = ""
            while "Uvicorn running" not in said:
                line = server.stdout.readline()
                assert line, said
                said += line
            threading.Thread(target=server.stdout.read, daemon=True).start()
            yield said
        finally:
            nodes.kill([*server.children(recursive=True), server])


@pytest.fixture(scope="module")
def ui(moved):
    with serving("-c", "from arena_ray.cli import main; main()", "ui", "--storage", moved[0]) as said:
        yield said


def visit(browser, link, viewport=pages.LAPTOP):
    page = browser.new_page(viewport=viewport)
    page.set_default_timeout(60_000)
    page.goto(link)
    return page


def test_the_printed_link_lists_scores_and_its_steps_lead_to_named_tooltips(browser, moved, ui):
    _, results = moved
    page = visit(browser, re.search(r"compare the points of tiny: (\S+)", ui)[1])
    top = page.locator(".ag-row[row-index='0']")
    scores = [top.locator(f"[col-id*={role}]:not([col-id*=delta])").first for role in ("target", "general")]
    name = top.locator("a").first
    row = next(x for x in results.pooled if f"{x.point_label} {x.trial_label}" == name.inner_text())
    assert [float(x.inner_text()) for x in scores] == [round(x.value, 2) for x in (row.target, row.general)]
    assert row.target.value == max(x.target.value for x in results.pooled)
    assert all(pages.is_on_screen(page, x) for x in (name, *scores))

    assert "select all, Compare, Scatter Plot, with general as X and target as Y" in ui
    page.locator(".ag-header-select-all input:visible").click()
    page.get_by_role("button", name="Compare", exact=True).click()
    page.get_by_role("tab", name="Scatter Plot").click()
    for axis, metric in (("x", "general"), ("y", "target")):
        page.locator(f"#{axis}-axis-selector").click()
        page.get_by_role("option", name=metric, exact=True).click()
    page.wait_for_function("document.querySelector('.ytitle')?.textContent === 'target'")
    names = ("base", *(f"{x.point_label} {x.trial_label}" for x in results.pooled[1:]))
    tooltips = [pages.tooltip_at(page, mark) for mark in pages.marks_on_a_canvas(page)]
    assert len(tooltips) > 2 and all(text.startswith(names) for text in tooltips), tooltips


def test_on_a_phone_the_list_shows_each_points_alpha_once_mlflows_side_panels_are_closed(browser, ui):
    page = visit(browser, re.search(r"compare the points of tiny: (\S+)", ui)[1])
    page.locator(".ag-row a").first.wait_for()
    page.locator("[data-component-id$='chat_panel.close']").click()
    page.get_by_label("Toggle sidebar").click()
    page.set_viewport_size(pages.PHONE)
    (name := page.locator(".ag-row[row-index='0'] a").first).scroll_into_view_if_needed()
    assert name.inner_text().startswith("alpha=") and 0 < name.bounding_box()["x"] < pages.PHONE["width"] - 100


def test_a_moved_store_has_its_artifacts_and_checkpoints(browser, moved, ui):
    address = re.search(r"http://127.0.0.1:\d+", ui)[0]
    experiment = (client := MlflowClient(address)).get_experiment_by_name("tiny").experiment_id
    (parent,) = client.search_runs([experiment], "tags.`arena.kind` = 'sweep'")
    page = visit(browser, f"{address}/#/experiments/{experiment}/runs/{parent.info.run_id}/artifacts")
    page.get_by_text("tradeoff.png").click()
    page.wait_for_function("[...document.images].some((image) => image.naturalWidth > 1000)")
    points = client.search_runs([experiment], "tags.`arena.kind` = 'point' and params.method = 'lora'")
    assert len(points) == 4 and all(Path(run.data.tags["checkpoint"]).parents[1] == moved[0] for run in points)
    assert all(len(run.data.metrics) > 40 for run in points)


def test_a_remote_server_gets_live_curves_artifacts_and_the_saved_view(moved, tmp_path, cli, monkeypatch):
    """It keeps its own database and files, and the store gets none."""
    store = Store(str(shutil.copytree(moved[0], tmp_path / "store", ignore=shutil.ignore_patterns("mlflow*"))))
    plan, port = Plan.load(store, "tiny"), nodes.free_port()
    options = "--backend-store-uri", f"sqlite:///{tmp_path}/far.db", "--artifacts-destination", tmp_path / "far"
    with serving("-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1, *options):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address := f"http://127.0.0.1:{port}")
        with View(store, plan, pytest.fail) as view:
            view.show(
                Stepped(plan.trials[0].key, 1, 12, moved[1].histories[plan.trials[0].key][0]),
                plan.arenas[0],
                plan.trials[0],
            )
        experiment = (client := MlflowClient(address)).get_experiment_by_name("tiny").experiment_id
        (live,) = client.search_runs([experiment], "tags.`arena.kind` = 'trial'")
        assert live.info.status == "RUNNING" and "train/loss" in live.data.metrics
        status, said = cli("report", "tiny", "--storage", store.uri)
        slim = client.get_experiment_by_name("tiny (compare)")
        assert status == 0 and f"{address}/#/experiments/{slim.experiment_id}/runs?viewStateShareKey=scores" in said
        assert "mlflow.sharedViewState.scores" in slim.tags
        assert [x.step for x in client.get_metric_history(live.info.run_id, "train/loss")] == list(range(1, 13))
        front = client.search_runs([slim.experiment_id], "tags.pareto = 'true'")
        assert len(front) == sum(row.pareto for row in moved[1].pooled)
        (parent,) = client.search_runs([experiment], "tags.`arena.kind` = 'sweep'")
        (tmp_path / "fetched").mkdir()
        fetched = client.download_artifacts(parent.info.run_id, "report.html", str(tmp_path / "fetched"))
        assert Path(fetched).read_bytes() == store.read("sweeps/tiny/report.html")
    assert not (tmp_path / "store/mlflow.db").exists() and list((tmp_path / "far").rglob("tradeoff.png"))
