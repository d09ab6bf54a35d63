"""Joining the Ray cluster that `RAY_ADDRESS` names, or starting a private one."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from arena_ray import plugins
from arena_ray.cluster.hardware import has_cluster, has_joined_ray
from arena_ray.cluster.reaper import reaping
from arena_ray.errors import ArenaError, cause

EVERYWHERE = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # what reserved no GPU sees none
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
LONGEST_TEMPORARY_FOLDER = 32  # Ray adds 69 bytes, and a socket's path has 103 on macOS and 107 on Linux
_TOO_SLOW = (
    "Ray did not start in time. If the machine is busy, run the same command again. "
    "If you installed with uv, reinstall with --compile-bytecode"
)


def private_environment(home: Path) -> dict[str, str]:
    """For a Ray of one's own: on loopback, and contacting nothing.

    A head asks cloud metadata addresses where it runs unless its home holds a launcher file, hence this home.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo") if sys.platform == "linux" else {}
    return loopback | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
        "RAY_worker_niceness": "0",
        "VLLM_HOST_IP": "127.0.0.1",
    }


def _name_own_cluster() -> None:
    """Without this, Ray Train's helpers search the machine for a cluster, and can pick someone else's."""
    import ray

    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these within the block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def connect() -> Iterator[None]:
    """Leaving the block ends every actor and task that was started in it, and a private Ray with them."""
    workers = {name: os.environ.get(name, value) for name, value in EVERYWHERE.items()}
    with environment(workers), ExitStack() as stack:
        if has_cluster():
            from actors.janitor import start_janitor

            if not has_joined_ray():
                _init(stack, workers)
            start_janitor()
        else:
            _start_private(stack, workers)
        yield


def _start_private(stack: ExitStack, workers: dict[str, str]) -> None:
    users_home = str(Path.home())
    private = private_environment(Path(stack.enter_context(TemporaryDirectory(prefix="arena-ray-"))))
    rays_home = private.pop("HOME")
    # Ray allows a process one token in all its life, so it must be the one that a bare `ray.init()` would use.
    token = os.environ.get("RAY_AUTH_TOKEN_PATH", f"{users_home}/.ray/auth_token")
    stack.enter_context(environment(private | {"RAY_TMPDIR": _short_temporary_folder(stack)}))
    from arena_ray.cluster import ray_internals

    stack.callback(ray_internals.allow_other_machines, ray_internals.allow_other_machines(False))
    cpus = ray_internals.usable_cpus()
    if hasattr(os, "sched_getaffinity"):  # Slurm and taskset give fewer
        cpus = min(cpus, len(os.sched_getaffinity(0)))
    with _failing_in_one_line():
        ray_internals.make_token()
    stack.enter_context(environment({"RAY_AUTH_TOKEN_PATH": token}))
    with environment({"HOME": rays_home}):
        workers = workers | {"HOME": users_home}  # caches and credentials stay where they are
        others = set(psutil.Process().children(recursive=True))
        _init(stack, workers, address="local", num_cpus=cpus, include_dashboard=False)
    stack.enter_context(reaping(others))


def _short_temporary_folder(stack: ExitStack) -> str:
    """Ray's sockets lie deep in it, and their paths are limited. A link keeps its logs and spilled objects there."""
    folder = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    if len(os.fsencode(folder)) <= LONGEST_TEMPORARY_FOLDER:
        return folder
    link = Path(stack.enter_context(TemporaryDirectory(prefix="arena-", dir="/tmp")), "tmp")
    Path(folder).mkdir(parents=True, exist_ok=True)
    link.symlink_to(Path(folder).absolute())
    return str(link)


def _init(stack: ExitStack, workers: dict[str, str], **options: Any) -> None:
    import ray

    from arena_ray.cluster.ray_internals import job_importing_from

    stack.callback(ray.shutdown)
    job = job_importing_from(plugins.folders)
    on_terminate = signal.getsignal(signal.SIGTERM)
    with _failing_in_one_line():
        runtime = {"env_vars": workers, "worker_process_setup_hook": _name_own_cluster}
        ray.init(runtime_env=runtime, job_config=job, **options)
    if threading.current_thread() is threading.main_thread() and on_terminate is not None:
        signal.signal(signal.SIGTERM, on_terminate)  # Ray has put its own in place


@contextmanager
def _failing_in_one_line() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # some of Ray's have no class of their own
        slow = "timed out during startup" in str(error)
        raise ArenaError(_TOO_SLOW if slow else f"Ray did not start: {cause(error)}") from error
