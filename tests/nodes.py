"""A cluster of several Ray nodes on this machine, and a method that lets a test strike at a chosen moment."""

import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from arena_ray.cluster.connection import private_environment
from arena_ray.methods.lora import Lora

_trains = False


class Tripwire(Lora):
    """LoRA that logs each update, and acts on files in the folder `TRIPWIRES`.

    `hold-N`: stop in update N for as long as `held-N` exists. `engine-N`: after update N, the next engine to take
    these weights dies as it generates. `hold-engine`: an engine stops for as long as `held-engine` exists.
    """

    def attach(self, model, modules):
        global _trains
        _trains = True
        super().attach(model, modules)

    def after_update(self, model, number):
        import ray
        import torch.distributed as dist

        if folder := _folder():
            size, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
            entry = {"update": number, "rank": rank, "workers": size, "pid": os.getpid(), "lora_rank": self.rank}
            with (folder / "log").open("a") as log:
                log.write(json.dumps(entry | {"node": ray.get_runtime_context().get_node_id()}) + "\n")
            if _claim(folder / f"engine-{number}", folder / "engine-armed"):
                return
            _hold(folder, number)

    def updates(self, site):
        if (folder := _folder()) and not _trains and psutil.Process().cmdline()[0].startswith("ray::"):
            if _claim(folder / "engine-armed", folder / f"engine-died-{os.getpid()}"):
                threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGKILL)).start()
            _hold(folder, "engine")
        return super().updates(site)


def _folder():
    return Path(os.environ["TRIPWIRES"]) if "TRIPWIRES" in os.environ and "RAY_JOB_ID" in os.environ else None


def _claim(wire, sprung):
    with suppress(FileNotFoundError):
        return wire.rename(sprung)


def _hold(folder, name):
    if _claim(folder / f"hold-{name}", held := folder / f"held-{name}"):
        while held.exists():
            time.sleep(0.1)


def wait_for(condition, seconds=300, driver=None):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out" + (f"\n{driver.said()}" if driver else "")
        assert driver is None or driver.process.poll() is None, driver.said()
        time.sleep(0.2)
    return found


def running(processes):
    """The names of those that still run. Any of them may end between two looks at it."""
    names = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                names.append(process.name())
    return names


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Wires:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()

    def set(self, *names):
        for name in names:
            (self.folder / name).touch()

    def reached(self, name, driver):
        """Wait until a process is held, and return the last update that was logged."""
        wait_for((self.folder / f"held-{name}").exists, driver=driver)
        return (self.log() or [None])[-1]

    def release(self, name):
        (self.folder / f"held-{name}").unlink()

    def log(self):
        path = self.folder / "log"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class Driver:
    """`python -m arena_ray.sweep`, in a process of its own."""

    def __init__(self, described, folder, *arguments):
        (folder / "tiny.yaml").write_text(json.dumps(described))
        self._output = folder / f"driver-{time.monotonic_ns()}.out"
        with self._output.open("w") as output:
            command = [
                sys.executable,
                "-m",
                "arena_ray.sweep",
                "tiny.yaml",
                "--storage",
                str(folder / "store"),
                *arguments,
            ]
            self.process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)

    def said(self):
        return self._output.read_text()

    def finish(self, status=0):
        assert self.process.wait(400) == status, self.said()


@contextmanager
def private(folder, **more):
    """The environment of a private Ray. Every process that starts within it is ended with it."""
    (home := folder / "home").mkdir()
    (token := home / "token").write_text(secrets.token_hex(32))
    quick = {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "25", "TRIPWIRES": str(folder / "wires"), "OMP_NUM_THREADS": "1"}
    before = set(psutil.Process().children(recursive=True))
    try:
        with patch.dict(os.environ, private_environment(home) | quick | more, RAY_AUTH_TOKEN_PATH=str(token)):
            yield Wires(folder / "wires")
    finally:
        kill(set(psutil.Process().children(recursive=True)) - before)


@contextmanager
def cluster(folder):
    """A head with no CPU, to which nodes are added."""
    with private(folder) as wires:
        script = Path(__file__)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, script], **pipes) as keeper:
            os.environ["RAY_ADDRESS"] = _reply(keeper)
            yield Nodes(keeper), wires


def _reply(keeper):
    return next(line for line in keeper.stdout if line.startswith("reply ")).split()[1]


class Nodes:
    def __init__(self, keeper):
        self._keeper = keeper

    def add(self, cpus=1):
        print("add", cpus, file=self._keeper.stdin, flush=True)
        return _reply(self._keeper)

    def remove(self, node):
        print("remove", node, file=self._keeper.stdin, flush=True)
        _reply(self._keeper)


def _keep():
    """Holds the nodes in a fresh process, since Ray reads its token and its address family once."""
    from ray.cluster_utils import Cluster

    memory = {"object_store_memory": 2**27}
    made = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False, **memory})
    print("reply", made.address, flush=True)
    added = {}
    for verb, argument in map(str.split, sys.stdin):
        if verb == "add":
            node = made.add_node(num_cpus=int(argument), **memory)
            added[argument := node.node_id] = node
        else:
            made.remove_node(added.pop(argument), allow_graceful=False)
        print("reply", argument, flush=True)
    made.shutdown()


if __name__ == "__main__":
    _keep()
