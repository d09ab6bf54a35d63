import json
import subprocess
import sys
import time

import pytest

import nodes
import tiny
from arena_ray import load_results, run_sweep

pytestmark = pytest.mark.cluster

COMMANDS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")


def test_a_search_gives_work_to_a_node_that_joins_and_goes_on_locally_as_a_local_one_would(base, tmp_path):
    methods = [{"name": "nodes:Tripwire", "rank": {"low": 1, "high": 8}}]
    sweep = tiny.sweep(base, tmp_path, methods=methods, search="optuna", trials=2, resources={"cpus": 1, "engines": 1})
    sweep["train"] |= {"lr": {"low": 1e-3, "high": 5e-2, "log": True}}
    with nodes.cluster(tmp_path) as (cluster, wires):
        first = cluster.add()
        wires.set("hold-3")
        driver = nodes.Driver(sweep, tmp_path)
        assert wires.reached(3, driver)["node"] == first
        joined = cluster.add()
        nodes.wait_for(lambda: any(entry["node"] == joined for entry in wires.log()), driver=driver)
        wires.release(3)
        driver.finish()
        before = load_results("tiny", storage=tmp_path / "store").to_pylist()
        assert len(wires.log()) == 2 * 12
    for storage in ("store", "local"):
        run_sweep(sweep | {"trials": 3}, storage=tmp_path / storage, runner="local")
    tiny.assert_same_tables(tmp_path / "store", tmp_path / "local")
    after = load_results("tiny", storage=tmp_path / "store").to_pylist()
    assert [(x["params"], x["target"]) for x in after[:5]] == [(x["params"], x["target"]) for x in before]
    rates = {json.loads(row["params"])["lr"] for row in after[1:]}
    assert len(after) == 7 and len(rates) == 3 and all(1e-3 <= rate <= 5e-2 for rate in rates)


def test_an_elastic_job_grows_beside_a_busy_engine_and_keeps_its_batches(base, tmp_path):
    method = {"name": "nodes:Tripwire", "rank": 4, "dropout": 0}
    sweep = tiny.sweep(base, tmp_path, methods=[method], resources={"cpus": 1, "engines": 1, "workers": [1, 2]})
    sweep["train"] |= {"lr": 5e-3, "checkpoint_every": 2}
    (other,), (job,) = tiny.runs(sweep, tmp_path / "other", "seed=1"), tiny.runs(sweep, tmp_path / "unbroken")
    for one in (other, job):
        one.train()
    with nodes.cluster(tmp_path) as (cluster, wires):
        cluster.add()
        wires.set("hold-5", "hold-engine")
        driver = nodes.Driver(sweep | {"checkpoints": [other.checkpoint().source.location]}, tmp_path)
        wires.reached("engine", driver)
        cluster.add()
        assert wires.reached(5, driver)["workers"] == 1
        cluster.add()
        nodes.wait_for(lambda: wires.log()[-1]["update"] == 12, driver=driver)
        wires.release("engine")
        driver.finish()
    steps = [(entry["update"], entry["workers"]) for entry in wires.log() if entry["rank"] == 0]
    assert steps == [(update, 1) for update in range(1, 6)] + [(update, 2) for update in range(5, 13)]
    (grown,) = tiny.runs(sweep, tmp_path / "store")
    assert tiny.distance(tiny.weights(job.checkpoint()), tiny.weights(grown.checkpoint())) < 1e-5


@pytest.mark.xdist_group("ray start")
def test_rays_autoscaler_adds_a_node_for_a_submitted_job_and_removes_it(base, tmp_path):
    provider = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    head_type = "ray.head.default"  # the provider's name for it; under another, the autoscaler adds a second head
    config = {
        "cluster_name": "local",
        "max_workers": 1,
        "idle_timeout_minutes": 0.1,
        "provider": {
            "type": "external",
            "module": provider,
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {
            head_type: {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {
                "resources": {"CPU": 1, "object_store_memory": 2**27},
                "node_config": {},
                "min_workers": 0,
                "max_workers": 1,
            },
        },
        "head_node_type": head_type,
        "auth": {},
        "upscaling_speed": 1.0,
        "file_mounts": {},
        "cluster_synced_files": [],
        "file_mounts_sync_continuously": False,
        **{f"{name}_commands": [] for name in COMMANDS},
    }
    (tmp_path / "beside.py").write_text("def grade(response, row):\n    return '7' in response\n")
    sweep = tiny.sweep(
        base, tmp_path, resources={"cpus": 1}, target=[{"path": "sevens.jsonl", "grader": "beside:grade"}]
    )
    (tmp_path / "cluster.yaml").write_text(json.dumps(config))
    (tmp_path / "tiny.yaml").write_text(json.dumps(sweep))
    with (
        nodes.private(tmp_path, RAY_FAKE_CLUSTER="1", AUTOSCALER_UPDATE_INTERVAL_S="1"),
        nodes.head(tmp_path, f"--autoscaling-config={tmp_path}/cluster.yaml", "--num-cpus=0", port=6379) as (
            head,
            address,
        ),
    ):

        def raylets():
            return nodes.running(head.children(recursive=True)).count("raylet")

        time.sleep(5)  # several rounds of the autoscaler, with no demand
        assert raylets() == 1
        submit = [
            nodes.RAY,
            "job",
            "submit",
            f"--address={address}",
            "--",
            sys.executable,
            "-m",
            "arena_ray.sweep",
        ]
        job = subprocess.Popen(
            [*submit, tmp_path / "tiny.yaml", "--storage", tmp_path / "store"], stdout=subprocess.PIPE, text=True
        )
        nodes.wait_for(lambda: raylets() == 2 or job.poll() is not None)
        said, _ = job.communicate(timeout=400)
        assert job.returncode == 0 and "waiting for the autoscaler" in said, said
        nodes.wait_for(lambda: raylets() == 1, 180)
    assert set(load_results("tiny", storage=tmp_path / "store")["status"].to_pylist()) == {"ok"}
