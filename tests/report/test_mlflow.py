"""MLflow's own pages and servers, as a user meets them."""

import os
import re
import shlex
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


def test_the_first_link_lists_each_points_name_verdict_and_scores(browser, moved, ui):
    page = visit(browser, re.search(r"the points of tiny: (\S+)", ui)[1])
    page.get_by_text("recommended", exact=True).wait_for()
    rows = {f"{x.point_label} {x.trial_label}": x for x in moved[1].rows}
    for place in range(3):
        line = page.locator(f".ag-row[row-index='{place}']")
        name, *cells = (
            line.locator("a").first,
            *(line.locator(f"[col-id*={x}]").first for x in ("verdict", "target", "general")),
        )
        row = rows[name.inner_text()]
        assert [float(x.inner_text()) for x in cells[1:]] == pytest.approx(
            [row.target.value, row.general.value], abs=0.01
        )
        assert all(pages.is_on_screen(page, x) for x in (name, *cells))
        assert name.evaluate("x => x.scrollWidth <= x.closest('.ag-cell').clientWidth")


def test_the_second_link_draws_the_trade_off(browser, moved, ui):
    page = visit(browser, re.search(r"its trade-off: (\S+)", ui)[1])
    plot = page.locator(".js-plotly-plot:has(.ytitle:text-is('target'))").first
    plot.wait_for()
    drawn = plot.evaluate("x => x.data.flatMap((one) => one.x.map((general, at) => [general, one.y[at]]))")
    assert sorted(drawn) == sorted([row.general.value, row.target.value] for row in moved[1].rows)


def test_a_moved_store_has_its_artifacts_and_a_command_for_each_point(browser, moved, ui):
    address = re.search(r"http://127.0.0.1:\d+", ui)[0]
    experiment = (client := MlflowClient(address)).get_experiment_by_name("tiny").experiment_id
    (parent,) = client.search_runs([experiment], "tags.`arena.kind` = 'sweep'")
    page = visit(browser, f"{address}/#/experiments/{experiment}/runs/{parent.info.run_id}/artifacts")
    page.get_by_text("tradeoff.png").click()
    page.wait_for_function("[...document.images].some((image) => image.naturalWidth > 1000)")
    points = client.search_runs([experiment], "tags.`arena.kind` = 'point' and params.method = 'lora'")
    commands = [shlex.split(run.data.tags["export"]) for run in points]
    assert len({words[2] for words in commands}) == 4 and {words[4] for words in commands} == {str(moved[0])}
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
        assert status == 0 and f"{address}/#/experiments/{experiment}/runs?" in said
        assert "mlflow.sharedViewState.scores" in client.get_experiment(experiment).tags
        assert [x.step for x in client.get_metric_history(live.info.run_id, "train/loss")] == list(range(1, 13))
        front = client.search_runs([experiment], "tags.pareto = 'true'")
        assert len(front) == sum(row.pareto for row in moved[1].rows)
        (parent,) = client.search_runs([experiment], "tags.`arena.kind` = 'sweep'")
        (tmp_path / "fetched").mkdir()
        fetched = client.download_artifacts(parent.info.run_id, "report.html", str(tmp_path / "fetched"))
        assert Path(fetched).read_bytes() == store.read("sweeps/tiny/report.html")
    assert not (tmp_path / "store/mlflow.db").exists() and list((tmp_path / "far").rglob("tradeoff.png"))
