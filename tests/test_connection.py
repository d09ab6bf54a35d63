import os
import subprocess
import sys

PROGRAM = """
import ray
from arena_ray.cluster.connection import connect

for _ in range(2):
    with connect():
        head = ray.get(ray.remote(lambda: ray.get_runtime_context().gcs_address).remote())
        print(*{node["NodeManagerAddress"] for node in ray.nodes()}, head.split(":")[0])
"""


def start(**settings):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    return subprocess.run([sys.executable, "-c", PROGRAM], env=clean | settings, capture_output=True, text=True)


def test_a_notebook_that_imported_ray_starts_one_private_ray_after_another_on_loopback():
    done = start()
    assert done.stdout.split() == ["127.0.0.1"] * 4, done.stderr


def test_a_node_whose_agent_is_too_slow_is_an_error_for_the_user(tmp_path):
    slow = "import os, sys, time\nif any('dashboard/agent.py' in x for x in sys.orig_argv): time.sleep(20); os._exit(1)"
    (tmp_path / "sitecustomize.py").write_text(slow)
    line = start(PYTHONPATH=str(tmp_path)).stderr.splitlines()[-1]
    assert line.startswith("arena_ray.errors.ArenaError: Ray did not start in time") and "bytecode" in line
