"""Kills of every kind, against unbroken runs. An epoch has four steps and a state is saved every second step."""

import os
import signal
import time
from contextlib import suppress

import psutil
import pytest
from mlflow import MlflowClient

import nodes
import tiny
from arena_ray import load_results
from arena_ray.work.generate import Generation
from arena_ray.work.train import Training

pytestmark = pytest.mark.cluster

SECRET = "not-for-a-command-line"


def described(base, folder, **changes):
    methods = [{"name": "nodes:Tripwire", "rank": 4}]
    sweep = tiny.sweep(base, folder, methods=methods, resources={"cpus": 1, "engines": 1}, **changes)
    return sweep | {"train": sweep["train"] | {"lr": 5e-3, "steps": 16, "checkpoint_every": 2}}


def assert_as_unbroken(sweep, folder):
    """Weights, every stored reply, the points, and MLflow's runs."""
    (store, plan), (killed,) = tiny.prepared(sweep, folder / "unbroken"), tiny.runs(sweep, folder / "store")
    (job,) = [tiny.Ready(training.trained, store) for training in tiny.pieces(plan, Training)]
    generations = [piece.name for piece in tiny.run(store, plan.work) if isinstance(piece, Generation)]
    assert tiny.distance(tiny.weights(job.checkpoint()), tiny.weights(killed.checkpoint())) < 1e-5
    assert len(generations) == 3 * 2
    for name in generations:
        assert store.read_table(name)["response"] == killed.store.read_table(name)["response"]
    rows = load_results("tiny", storage=folder / "store").to_pylist()
    assert [(row["alpha"], row["status"]) for row in rows] == [(0, "ok"), (0.5, "ok"), (1, "ok")]
    client = MlflowClient(f"sqlite:///{folder}/store/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("tiny").experiment_id], run_view_type=3)
    assert sorted(run.data.tags["arena.kind"] for run in runs) == ["point"] * 3 + ["sweep", "trial"]
    (run,) = [run for run in runs if run.data.tags["arena.kind"] == "trial"]
    steps = sorted(x.step for x in client.get_metric_history(run.info.run_id, "train/loss"))
    assert steps == list(range(1, job.run.settings.steps + 1))


def test_a_trainer_a_node_a_trial_a_driver_and_an_engine_are_killed_within_an_epoch_and_at_its_end(base, tmp_path):
    sweep = described(base, tmp_path)
    with nodes.cluster(tmp_path) as (cluster, wires):
        cluster.add()
        kills = 3, 5, 7, 9
        wires.set(*(f"hold-{update}" for update in kills), "engine-16")
        driver = nodes.Driver(sweep, tmp_path)
        os.kill(wires.reached(3, driver)["pid"], signal.SIGKILL)
        cluster.remove(wires.reached(5, driver)["node"])
        cluster.add()
        wires.reached(7, driver)
        (trial,) = cluster.processes("ray::ImplicitFunc")
        trial.kill()
        worker = psutil.Process(wires.reached(9, driver)["pid"])
        driver.process.kill()
        worker.wait(60)
        nodes.Driver(sweep, tmp_path).finish()
    # Each kill costs only what came after the last state.
    assert [entry["update"] for entry in wires.log()] == sorted([*range(1, 17), *kills])
    assert len(list(wires.folder.glob("engine-died-*"))) == 1
    assert_as_unbroken(sweep, tmp_path)


def test_rollout_engines_are_replaced_no_key_shows_and_neither_sigterm_nor_sigkill_leaves_a_process(base, tmp_path):
    """On a Ray that the driver starts itself. Then two drivers at once finish the sweep."""
    grpo = {"reward": "own_graders:digits", "steps": 8, "group_size": 4, "max_response_tokens": 24}
    sweep = described(base, tmp_path, algorithm="grpo", grpo=grpo)
    with nodes.private(tmp_path, AWS_SECRET_ACCESS_KEY=SECRET) as wires:
        wires.set("engine-2", "engine-4", "hold-7", "hold-8")
        driver, seen = nodes.Driver(sweep, tmp_path, "--runner=ray"), set()
        nodes.wait_for(
            lambda: seen.update(nodes.command_lines(driver.process)) or wires.log(), driver=driver, every=0.02
        )
        assert any("--serialized-runtime-env" in line for line in seen) and SECRET not in str(seen)
        wires.reached(7, driver)
        family = psutil.Process(driver.process.pid).children(recursive=True)
        assert nodes.listening(psutil.Process(driver.process.pid)) <= {"127.0.0.1", "::ffff:127.0.0.1"}
        driver.process.terminate()
        driver.finish(130)
        assert "interrupted" in driver.said() and "Traceback" not in driver.said()
        nodes.wait_for(lambda: not nodes.running(family), 30)
        assert [entry["update"] for entry in wires.log()] == list(range(1, 8))
        assert len(list(wires.folder.glob("engine-died-*"))) == 2
        wires.reached(8, driver := nodes.Driver(sweep, tmp_path, "--runner=ray"))
        family = psutil.Process(driver.process.pid).children(recursive=True)
        driver.process.kill()
        nodes.wait_for(lambda: not nodes.running(family), 30)
        for driver in [nodes.Driver(sweep, tmp_path, "--runner=local") for _ in range(2)]:
            driver.finish()
    assert_as_unbroken(sweep, tmp_path)


def test_a_lagged_run_on_engines_of_its_own_outlives_a_late_node_an_engine_and_its_driver(base, tmp_path):
    """The unbroken run is the local runner's. The engine that scores is the one that has sampled."""
    grpo = {"reward": "own_graders:digits", "steps": 8, "group_size": 4, "max_response_tokens": 24, "lag": 1}
    sweep = described(base, tmp_path, algorithm="grpo", grpo=grpo)
    sweep["resources"] |= {"rollout_engines": 2}
    with nodes.cluster(tmp_path) as (cluster, wires):
        cluster.add(2)
        wires.set("engine-2", "hold-5", "hold-7")
        driver = nodes.Driver(sweep, tmp_path)
        worker = psutil.Process(wires.reached(5, driver)["pid"])
        assert len(list(wires.folder.glob("engine-died-*"))) == 1
        family = [worker, *cluster.processes("ray::EngineActor")]
        driver.process.kill()
        nodes.wait_for(lambda: not nodes.running(family), 60)
        wires.reached(7, driver := nodes.Driver(sweep, tmp_path))
        assert len(cluster.processes("ray::EngineActor")) == 1
        cluster.add(1)
        nodes.wait_for(lambda: len(cluster.processes("ray::EngineActor")) == 2, driver=driver)
        engines = set(cluster.processes("ray::EngineActor"))
        wires.release(7)
        while driver.process.poll() is None:
            with suppress(psutil.Error):
                assert set(cluster.processes("ray::EngineActor")) <= engines
            time.sleep(0.5)
        driver.finish()
    assert [entry["update"] for entry in wires.log()] == [1, 2, 3, 4, 5, 5, 6, 7, 8]
    assert_as_unbroken(sweep, tmp_path)
