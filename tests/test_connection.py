import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.cluster

PROGRAM = """
import os, pathlib, ray
from arena_ray.cluster.connection import connect, private_environment

for _ in range(2):
    with connect():
        head = ray.get(ray.remote(lambda: ray.get_runtime_context().gcs_address).remote())
        print(*{node["NodeManagerAddress"] for node in ray.nodes()}, head.split(":")[0])

os.environ.update(private_environment(pathlib.Path.home()))
ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
ray.init(address="local", include_dashboard=False)
print(ray.get(ray.remote(lambda: "own").remote()))
"""


def start(home, program=PROGRAM, **settings):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {"HOME": str(home)}
    return subprocess.run([sys.executable, "-c", program], env=clean | settings, capture_output=True, text=True)


def test_a_notebook_that_imported_ray_starts_two_private_rays_on_loopback_and_then_its_own(tmp_path):
    done = start(tmp_path)
    assert done.stdout.split() == ["127.0.0.1"] * 4 + ["own"], done.stderr


def test_a_node_whose_agent_is_too_slow_is_an_error_for_the_user(tmp_path):
    slow = "import os, sys, time\nif any('dashboard/agent.py' in x for x in sys.orig_argv): time.sleep(20); os._exit(1)"
    (tmp_path / "sitecustomize.py").write_text(slow)
    line = start(tmp_path, PYTHONPATH=str(tmp_path)).stderr.splitlines()[-1]
    assert line.startswith("arena_ray.errors.ArenaError: Ray did not start in time") and "bytecode" in line


def test_a_temporary_folder_as_long_as_slurms_is_used_and_no_obstacle(tmp_path):
    (folder := tmp_path / ("job" * 21)).mkdir()
    program = "import ray\nfrom arena_ray.cluster.connection import connect\n"
    program += "with connect(): print(ray.get(ray.remote(lambda: 7).remote()))"
    done = start(tmp_path, program, TMPDIR=str(folder))
    assert done.stdout.split() == ["7"] and list(folder.glob("ray/session_2*/logs/raylet.out")), done.stderr
