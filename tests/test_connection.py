import os
import subprocess
import sys

PROGRAM = """
import ray
from arena_ray.cluster.connection import connect

with connect():
    print(*{node["NodeManagerAddress"] for node in ray.nodes()}, ray.get_runtime_context().gcs_address.split(":")[0])
"""


def test_a_private_ray_is_on_loopback_even_if_ray_was_imported_first():
    clean = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=clean, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["127.0.0.1", "127.0.0.1"]
