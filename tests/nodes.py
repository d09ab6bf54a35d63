"""A cluster of several Ray nodes on this machine, and a method that lets a test strike at a chosen moment."""

import json
import os
import secrets
import signal
import socket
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

RAY = str(Path(sys.executable).with_name("ray"))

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
        import torch.distributed as dist

        if folder := _folder():
            size, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
            entry = {"update": number, "rank": rank, "workers": size, "pid": os.getpid(), "lora_rank": self.rank}
            with (folder / "log").open("a") as log:
                log.write(json.dumps(entry | {"node": _node()}) + "\n")
            if _claim(folder / f"engine-{number}", folder / "engine-armed"):
                return
            _hold(folder, number)

    def updates(self, site):
        if (folder := _folder()) and not _trains and psutil.Process().cmdline()[0].startswith("ray::"):
            if _claim(folder / "engine-armed", folder / f"engine-died-{os.getpid()}"):
                threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGKILL)).start()
            _hold(folder, "engine")
        return super().updates(site)


def _node():
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().get_node_id() if ray and ray.is_initialized() else None


def _folder():
    return Path(os.environ["TRIPWIRES"]) if "TRIPWIRES" in os.environ and "RAY_JOB_ID" in os.environ else None


def _claim(wire, sprung):
    with suppress(FileNotFoundError):
        return wire.rename(sprung)


def _hold(folder, name):
    if _claim(folder / f"hold-{name}", held := folder / f"held-{name}"):
        while held.exists():
            time.sleep(0.1)


def wait_for(condition, seconds=300, driver=None, every=0.2):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out" + (f"\n{driver.said()}" if driver else "")
        assert driver is None or driver.process.poll() is None, driver.said()
        time.sleep(every)
    return found


def running(processes):
    """The names of those that still run. Any of them may end between two looks at it."""
    names = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                names.append(process.name())
    return names


def command_lines(process):
    """Of all its descendants."""
    lines = []
    for member in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            lines.append(" ".join(member.cmdline()))
    return lines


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

    def says(self, text):
        """Wait for a line with this text, and return it."""
        return wait_for(lambda: next((x for x in self.said().splitlines() if text in x), None), driver=self)

    def finish(self, status=0):
        assert self.process.wait(400) == status, self.said()


class Program:
    """Another of Ray's drivers, which runs the lines of Python that it is sent."""

    def __init__(self):
        code = "import sys, ray\nfor line in sys.stdin: exec(eval(line)); print('reply', globals().pop('result', 0), flush=True)"
        self.process = subprocess.Popen(
            [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def run(self, code):
        """Returns what the code leaves in `result`, as a word."""
        print(repr(code), file=self.process.stdin, flush=True)
        return _reply(self.process)


def listening(process):
    """The addresses on which a process and its family take connections."""
    addresses = set()
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            addresses |= {x.laddr.ip for x in member.net_connections("tcp") if x.status == psutil.CONN_LISTEN}
    return addresses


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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def head(folder, *options, port=None):
    """`ray start --head`, within `private`. Yields its process and the address that takes jobs."""
    dashboard, said = free_port(), folder / "head.out"
    ports = (
        f"--port={port or free_port()}",
        f"--dashboard-port={dashboard}",
        f"--dashboard-agent-listen-port={free_port()}",
    )
    with said.open("w") as output:
        command, environment = (
            [RAY, "start", "--head", "--block", *ports, *options],
            os.environ | {"PYTHONUNBUFFERED": "1"},
        )
        process = psutil.Popen(command, stdout=output, stderr=output, env=environment)
        wait_for(lambda: "Ray runtime started" in said.read_text(), 120)
        yield process, f"http://127.0.0.1:{dashboard}"


@contextmanager
def cluster(folder, dashboard=False):
    """A head with no CPU, to which nodes are added."""
    with private(folder) as wires:
        script = Path(__file__)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, script, str(dashboard)], **pipes) as keeper:
            os.environ["RAY_ADDRESS"] = _reply(keeper)
            yield Nodes(keeper), wires


def _reply(keeper):
    return next(line for line in keeper.stdout if line.startswith("reply ")).split()[1]


class Nodes:
    def __init__(self, keeper):
        self._keeper = keeper

    def add(self, cpus=1, gpus=None, **environment):
        print(
            "add",
            json.dumps({"num_cpus": cpus, "num_gpus": gpus, "env_vars": environment}),
            file=self._keeper.stdin,
            flush=True,
        )
        return _reply(self._keeper)

    def raylet(self, node):
        family = psutil.Process(self._keeper.pid).children()
        return next(x for x in family if x.name() == "raylet" and f"--node_id={node}" in x.cmdline())

    def processes(self, title):
        family = psutil.Process(self._keeper.pid).children(recursive=True)
        return [member for member in family if running([member]) and " ".join(member.cmdline()).startswith(title)]

    def remove(self, node):
        print("remove", node, file=self._keeper.stdin, flush=True)
        _reply(self._keeper)


def _keep():
    """Holds the nodes in a fresh process, since Ray reads its token and its address family once."""
    from ray.cluster_utils import Cluster

    memory = {"object_store_memory": 2**27}
    dashboard = {"include_dashboard": sys.argv[1] == "True", "dashboard_port": 0}
    made = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **dashboard, **memory})
    print("reply", made.address, flush=True)
    added = {}
    for verb, argument in (line.strip().split(maxsplit=1) for line in sys.stdin):
        if verb == "add":
            node = made.add_node(**json.loads(argument), **memory)
            added[argument := node.node_id] = node
        else:
            made.remove_node(added.pop(argument), allow_graceful=False)
        print("reply", argument, flush=True)
    made.shutdown()


if __name__ == "__main__":
    _keep()
