"""Who holds a cluster's slots: dead drivers, live jobs and bad nodes."""

import shutil
from pathlib import Path

import pytest

import nodes
import tiny
from arena_ray import load_results
from arena_ray.store.files import Store

pytestmark = pytest.mark.cluster

CONNECT = "from arena_ray.cluster.connection import connect; session = connect(); session.__enter__()"
RESERVE = "group = ray.util.placement_group([{'CPU': 1}], %s); assert group.wait(60); result = group.id.hex()"
RESERVE_TOO_LATE = """
@ray.remote(num_cpus=0, label_selector={'ray.io/node-id': %r})
def reserve_once_the_job_is_dead(folder):
    import pathlib, time
    job = ray.get_runtime_context().get_job_id()
    pathlib.Path(folder, 'watching').touch()
    while not any(x['IsDead'] for x in ray._private.state.jobs() if x['JobID'] == job):
        time.sleep(0.05)
    time.sleep(0.17)
    pathlib.Path(folder, 'late').write_text(ray.util.placement_group([{'CPU': 1}]).id.hex())

task = reserve_once_the_job_is_dead.remote(%r)
"""


@pytest.mark.parametrize("dashboard", [False, True])
def test_slots_reserved_after_a_drivers_death_come_free_and_no_others_do(tmp_path, dashboard):
    """A node's raylet is what ends a dead job's workers. While it is paused, one of them lives on and reserves."""
    with nodes.cluster(tmp_path, dashboard) as (cluster, _):
        cluster.add(3)
        slow = cluster.add(0)
        alive, doomed = nodes.Program(), nodes.Program()
        alive.run("ray.init()")
        doomed.run(CONNECT)
        kept = [alive.run(RESERVE % ""), doomed.run(RESERVE % "lifetime='detached'")]
        doomed.run(RESERVE_TOO_LATE % (slow, str(tmp_path)))
        nodes.wait_for((tmp_path / "watching").exists, 60)
        (raylet := cluster.raylet(slow)).suspend()
        doomed.process.kill()
        late = nodes.wait_for(lambda: (tmp_path / "late").exists() and (tmp_path / "late").read_text(), 30)
        raylet.resume()

        def state(group):
            return alive.run(f"result = ray.util.placement_group_table()['{group}']['state']")

        nodes.wait_for(lambda: state(late) == "REMOVED", 30)
        assert list(map(state, kept)) == ["CREATED", "CREATED"]
        alive.run(RESERVE % "")  # the third slot


def test_work_leaves_a_bad_node_and_says_who_holds_the_good_one(base, tmp_path, s3):
    """The bad node cannot write its cache, and so cannot fetch the model. At first it has the only free slots."""
    with Store(s3).new_folder("model") as folder:
        shutil.copytree(base, folder, dirs_exist_ok=True)
    model = Store(s3).address("model")
    sweep = tiny.sweep(
        model, tmp_path, resources={"cpus": 1, "engines": 2}, analysis={"layers": [0], "modules": ["up_proj"]}
    )
    (tmp_path / "file").touch()
    with nodes.cluster(tmp_path) as (cluster, _):
        cluster.add()
        (other := nodes.Program()).run("ray.init(); " + RESERVE % "")
        cluster.add(3, ARENA_CACHE=str(tmp_path / "file"))
        driver = nodes.Driver(sweep, tmp_path)
        for who in ("scoring", "lora rank=4"):
            assert "Not a directory" in driver.says(f"{who} moves to another node")
            assert f"(process {other.process.pid} on 127.0.0.1) holds 1 CPU" in driver.says(
                f"{who} waits for 1 x (1 CPU)"
            )
        other.process.kill()
        driver.finish()
    assert load_results("tiny", storage=tmp_path / "store")["status"].to_pylist() == ["ok"] * 3
    assert len(load_results("tiny", storage=tmp_path / "store", table="spectra")) == 1


def test_workers_wait_for_one_node_that_holds_them_all(base, tmp_path):
    sweep = tiny.sweep(base, tmp_path, methods=["nodes:Tripwire"], variants="interpolate")
    sweep["resources"] = {"cpus": 1, "engines": 1, "workers": 2}
    with nodes.cluster(tmp_path) as (cluster, wires):
        large = cluster.add(2)
        (other := nodes.Program()).run("ray.init(); " + RESERVE % "")
        cluster.add(1)
        driver = nodes.Driver(sweep, tmp_path)
        driver.says("scored base")  # now each node has a free slot
        driver.says("waits for 2 x (1 CPU)")
        other.process.kill()
        driver.finish()
    assert {entry["node"] for entry in wires.log()} == {large}


ENGINES = """
import time
from arena_ray.cluster import ray_internals
from arena_ray.runners.on_ray import RayRunner
from arena_ray.config.schema import Resources
from arena_ray.store.files import Store
from arena_ray.work.graph import Graph
from benchmarks.stand_ins import SPEED, Model, SleepingGeneration

(store := Store(%r)).create()
model = Model("slow to start", 3, 0, 0, 5 * SPEED)
with RayRunner(store, Resources(cpus=1, engines=3), "tune") as runner:
    for turn in range(2):
        runner.run(Graph(store, [SleepingGeneration(model, f"{turn}-{x}", "a", 24, 1, 100, ()) for x in range(3)]))
        time.sleep(3)
    free = sum(amounts.get("CPU", 0) for amounts in ray_internals.free_by_node().values())
    nodes = {x["Address"]["NodeID"] for x in ray._private.state.actors().values() if x["ActorClassName"] == "EngineActor"}
result = f"{free:g}/{len(nodes)}/{sum(b'starting' in store.read(name) for name in store.sizes('log'))}"
"""


def test_engines_share_one_node_and_outlast_a_pause_in_which_they_hold_no_slot(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")  # for the benchmarks' stand-ins
    with nodes.cluster(tmp_path) as (cluster, _):
        for _ in range(3):
            cluster.add(3)
        (program := nodes.Program()).run(CONNECT)
        assert program.run(ENGINES % str(tmp_path / "store")) == "9/1/3"  # free CPUs, nodes with engines, and starts
