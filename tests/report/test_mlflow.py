"""MLflow's own pages and servers, as a user meets them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

import nodes
import pages
from arena_ray.events import Stepped
from arena_ray.planning.plan import Plan
from arena_ray.report.mlflow_writer import rounded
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
    rows = {f"{x.point_label} {x.method}": x for x in moved[1].rows}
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
    page = visit(browser, re.search(r"its trade-off: (\S+)", ui)[1], {"width": 1280, "height": 720})
    plot = page.locator(".js-plotly-plot:has(.ytitle:text-is('target'))").first
    plot.wait_for()
    drawn = plot.evaluate("x => x.data.flatMap((one) => one.x.map((general, at) => [general, one.y[at]]))")
    assert sorted(drawn) == sorted([rounded(x.general.value), rounded(x.target.value)] for x in moved[1].rows)
    assert plot.bounding_box()["width"] > 300


def test_a_points_page_fits_the_screen_and_leads_to_its_curves_and_the_report(browser, ui):
    link = re.search(r"http://\S+", ui)[0]
    assert "viewStateShareKey" in link
    page = visit(browser, link, {"width": 1280, "height": 720})
    page.locator(".ag-row[row-index='0'] a").first.click()
    page.get_by_text("To export it").wait_for()
    assert page.get_by_text("Parent run", exact=True).bounding_box()["x"] < 1100
    for name, sign in (("Its training curves", "text=by_alpha_percent"), ("The report", "iframe")):
        with page.expect_popup() as opened:
            page.get_by_role("link", name=name).click()
        opened.value.locator(sign).first.wait_for(timeout=60_000)


def test_a_stopped_driver_leaves_no_run_running_and_a_sqlite_uri_gives_no_dead_link(moved, tmp_path, cli, monkeypatch):
    store = Store(str(shutil.copytree(moved[0], tmp_path / "store", ignore=shutil.ignore_patterns("mlflow*"))))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{shutil.copy(moved[0] / 'mlflow.db', tmp_path)}")
    client, plan = MlflowClient(uri), Plan.load(store, "tiny")
    with pytest.raises(KeyboardInterrupt), View(store, plan, pytest.fail).while_working() as view:
        view.show(Stepped(plan.trials[0].key, 1, 12, {"loss": 1.0}), plan.arenas[0], plan.trials[0])
        while len(client.search_runs(["1"], "attributes.status = 'RUNNING'")) < 2:
            time.sleep(0.1)
        raise KeyboardInterrupt
    assert Counter(run.info.status for run in client.search_runs(["1"])) == {"KILLED": 2, "FINISHED": 10}
    _, said = cli("report", "tiny", "--storage", store.uri)
    assert "sqlite:" not in said and "arena-ray ui --storage" in said
    (whole,) = client.search_runs(["1"], "tags.`arena.kind` = 'sweep'")
    assert whole.info.status == "FINISHED" and "\nRecommended: " in whole.data.tags["mlflow.note.content"]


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
        with View(store, plan, pytest.fail).while_working() as view:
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
