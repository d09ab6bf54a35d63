"""The two runners, against each other. `tests/cluster/test_on_ray.py` has the slower comparisons."""

import errno
import json
import os
import re
import signal
from pathlib import Path

import pytest
import ray
from mlflow import MlflowClient
from ray.tune import ExperimentAnalysis

import nodes
import tiny
from arena_ray import load_results, run_sweep
from arena_ray.cluster.connection import connect
from arena_ray.config.schema import Resources
from arena_ray.events import Failed
from arena_ray.hardware import Hardware
from arena_ray.runners import choose_runner
from arena_ray.runners.local import LocalRunner
from arena_ray.work.engines import EngineSpec
from arena_ray.work.graph import Graph
from arena_ray.work.train import Training


def test_both_give_the_same_tables_for_sft_a_repair_and_a_race_and_tune_has_the_trials(base, tmp_path, capfd):
    described = tiny.sweep(
        base,
        tmp_path,
        variants=[{"name": "interpolate", "alpha": [0.01, 0.5, 1.0]}],
        repair={"steps": 2, "batch_size": 4},
        lessons={"count": 4, "prompt_tokens": 3, "reply_tokens": 3},
        eval={"max_tokens": 6, "probe_prompts": 2, "probe_tokens": 3, "shard_size": 16, "race": True},
        analysis={"layers": [0], "modules": ["down_proj"]},
        resources={"cpus": 1, "engines": 1, "gpu": tiny.GPU},
    )
    tiny.write_rows(described["target"][0]["path"], [{"prompt": f"say {n}", "answer": 7} for n in range(96)])
    local = run_sweep(described, storage=tmp_path / "local", runner="local").to_pylist()
    with connect():
        run_sweep(described, storage=tmp_path / "ray")
        assert not [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
    tiny.assert_same_tables(tmp_path / "local", tmp_path / "ray")
    assert [row["partial"] for row in local].count(True) and local[-1]["anchor"] == "repair"
    assert re.search(r"Trial name +status.*\n.*\n +lora rank=4 +TERMINATED .* 0.02 .* 12 ", capfd.readouterr().out)
    (experiment,) = (tmp_path / "ray/sweeps/tiny/tune").iterdir()
    trials = {trial.config["name"]: trial for trial in ExperimentAnalysis(experiment).trials}
    assert [trials["lora rank=4"].config[name] for name in ("method", "rank", "lr", "steps")] == ["lora", 4, 0.02, 12]
    assert trials["lora rank=4 repaired"].last_result["step"] == 2
    history = load_results("tiny", storage=tmp_path / "ray", table="history")["loss"].to_pylist()
    reported = ExperimentAnalysis(experiment).trial_dataframes[trials["lora rank=4"].trial_id]
    assert list(reported["loss"]) == pytest.approx(history[:12])


@pytest.mark.parametrize(
    ("resources", "gpus", "address", "expected"),
    [
        ({}, 0, "", "local"),
        ({}, 8, "", "local"),
        ({"gpu": True}, 1, "", "local"),
        ({"gpu": True}, 2, "", "ray"),
        ({"workers": 2}, 0, "", "ray"),
        ({}, 0, "127.0.0.1:6379", "ray"),
    ],
)
def test_ray_is_the_default_for_a_cluster_several_gpus_or_several_workers(
    resources, gpus, address, expected, monkeypatch
):
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert choose_runner(None, Resources(**resources), Hardware(gpus)) == expected
    assert choose_runner("local", Resources(**resources), Hardware(gpus)) == "local"


def test_a_local_sweep_needs_no_ray_stops_at_ctrl_c_and_resumes_as_if_unbroken(base, tmp_path):
    described = tiny.sweep(base, tmp_path, methods=[{"name": "nodes:Tripwire", "rank": 4}])
    described["train"] |= {"checkpoint_every": 4}
    (tmp_path / "ray.py").write_text("raise ImportError('a local sweep must not import Ray')")
    with nodes.private(tmp_path, RAY_JOB_ID="it arms the wires") as wires:
        wires.set("hold-6")
        driver = nodes.Driver(described, tmp_path)
        wires.reached(6, driver)
        driver.process.send_signal(signal.SIGINT)
        driver.finish(130)
        assert "in this process" in driver.said() and "the same command resumes" in driver.said()
        run_sweep(described, storage=tmp_path / "store")
        assert [entry["update"] for entry in wires.log()] == [*range(1, 7), *range(5, 13)]
    run_sweep(described, storage=tmp_path / "unbroken")
    tiny.assert_same_tables(tmp_path / "store", tmp_path / "unbroken")
    client = MlflowClient(f"sqlite:///{tmp_path}/store/mlflow.db")
    assert {run.info.status for run in client.search_runs(["1"])} == {"FINISHED"}


def test_a_local_sweep_starts_one_engine_and_trains_a_shared_start_once(base, tmp_path, monkeypatch):
    started, start = [], EngineSpec.start
    monkeypatch.setattr(EngineSpec, "start", lambda spec, *how: started.append(spec) or start(spec, *how))
    described = tiny.sweep(base, tmp_path, algorithm="grpo", sft={"steps": 2})
    _, done = tiny.swept(described, tmp_path / "store", "grpo.start=sft", "grpo.steps=1", "grpo.lr=[1e-3, 2e-3]")
    assert sorted(x.trained.algorithm for x in done if isinstance(x, Training)) == ["grpo", "grpo", "sft"]
    assert len(started) == 1


def test_a_search_over_both_algorithms_keeps_their_lists_apart(base, tmp_path):
    described = tiny.sweep(base, tmp_path, algorithm=["sft", "grpo"], search="optuna", trials=8, variants="interpolate")
    described |= {"train": {"steps": 1, "batch_size": 4}, "sft": {"lr": [1e-2, 2e-2, 3e-2]}}
    results, _ = tiny.swept(described, tmp_path / "store", "grpo.lr=[1e-3, 2e-3]")
    rates = {(trial.algorithm, trial.params["lr"] >= 1e-2) for trial in results.arena.trials}
    assert rates == {("sft", True), ("grpo", False)}


def test_a_fault_in_the_listener_hides_no_later_failure(base, tmp_path):
    described = tiny.sweep(base, tmp_path, methods=[{"name": "oft", "block_size": [8, 16]}])
    store, plan = tiny.prepared(described, tmp_path / "store", "train.lr=1e12")
    graph, heard = Graph(store, plan.work), []
    graph.listener = lambda event: heard.append(event) or 1 / 0
    with LocalRunner(store) as runner:
        runner.run(graph)
    assert set(plan.with_errors(graph.outcomes).errors) == {trial.key for trial in plan.trials}
    assert {x.work for x in heard if isinstance(x, Failed)} >= {x.name for y in plan.trials for x in y.work}


def test_one_bad_checkpoint_costs_only_its_own_spectra(base, tmp_path):
    store, good, bad = tiny.spectra_with_a_bad_checkpoint(base, tmp_path)
    with LocalRunner(store) as runner:
        runner.run(graph := Graph(store, [bad, good]))
    assert good.is_done(store) and graph.outcomes[bad.name]


def test_a_store_needs_no_hard_links(base, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    results, _ = tiny.swept(tiny.sweep(base, tmp_path), tmp_path / "store", "train.steps=1")
    assert {row.status for row in results.rows} == {"ok"}


def test_a_full_disk_is_named_with_its_path_and_a_rerun_resumes(base, tmp_path, cli, monkeypatch):
    Path("tiny.yaml").write_text(json.dumps(tiny.sweep(base, tmp_path)))
    write = Path.write_bytes

    def fill_up(path, content):
        return write(Path("/dev/full") if "verdicts" in path.parts else path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_up)
        status, said = cli("sweep", "tiny.yaml")
    assert status == 1 and f"the disk is full (cannot write {tmp_path}/arena-results/verdicts/" in said
    assert "the same command resumes" in said and "Traceback" not in said
    assert cli("sweep", "tiny.yaml")[0] == 0 and set(load_results("tiny")["status"].to_pylist()) == {"ok"}
