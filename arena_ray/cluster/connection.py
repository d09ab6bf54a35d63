"""Joining the Ray cluster that `RAY_ADDRESS` names, or starting a private one."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from arena_ray import plugins
from arena_ray.errors import ArenaError, cause

EVERYWHERE = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",  # what reserved no GPU sees none
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}
_TOO_SLOW = (
    "Ray did not start in time: the machine is too busy, or the libraries were installed without bytecode, "
    "which uv's --compile-bytecode mends"
)


def private_environment(home: Path) -> dict[str, str]:
    """For a Ray of one's own: on loopback, and contacting nothing.

    A head asks cloud metadata addresses where it runs unless its home holds a launcher file, hence this home.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if os.uname().sysname == "Linux" else {}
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


def _usable_cpus() -> int | None:
    """Ray counts the machine's cores, or a container's; Slurm and taskset give fewer."""
    from ray._private.utils import get_num_cpus

    return min(len(os.sched_getaffinity(0)), get_num_cpus()) if hasattr(os, "sched_getaffinity") else None


def _name_own_cluster() -> None:
    """Without this, Ray Train's helpers search the machine for a cluster, and can pick someone else's."""
    import ray

    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address


def _keep_users_token(home: str) -> None:
    """The token that a bare `ray.init()` would use or make, for Ray allows a process only one in all its life."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    with patch.dict(os.environ, HOME=home):
        ensure_token_if_auth_enabled()
    os.environ.setdefault("RAY_AUTH_TOKEN_PATH", f"{home}/.ray/auth_token")


@contextmanager
def connect() -> Iterator[None]:
    """Leaving the block ends every actor and task that was started in it, and a private Ray with them."""
    with ExitStack() as stack:
        workers = {name: os.environ.get(name, value) for name, value in EVERYWHERE.items()}
        stack.enter_context(patch.dict(os.environ, workers))
        if not _is_connected():
            private: Mapping[str, str] = {}
            if not os.environ.get("RAY_ADDRESS"):
                private = private_environment(Path(stack.enter_context(TemporaryDirectory(prefix="arena-ray-"))))
                workers["HOME"] = str(Path.home())  # caches and credentials stay where they are
            os.environ.update(private)
            import ray.job_config

            if private:  # Ray reads its loopback switch when it is imported, which a notebook may have done already
                stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            stack.callback(ray.shutdown)
            own = {"address": "local", "num_cpus": _usable_cpus(), "include_dashboard": False} if private else {}
            job = ray.job_config.JobConfig(_py_driver_sys_path=list(plugins.folders))
            on_terminate = signal.getsignal(signal.SIGTERM)
            environment = {"env_vars": workers, "worker_process_setup_hook": _name_own_cluster}
            try:
                if private:
                    _keep_users_token(workers["HOME"])
                ray.init(runtime_env=environment, job_config=job, **own)
            except Exception as error:  # some of Ray's have no class of their own
                slow = "timed out during startup" in str(error)
                raise ArenaError(_TOO_SLOW if slow else f"Ray did not start: {cause(error)}") from error
            if threading.current_thread() is threading.main_thread() and on_terminate is not None:
                signal.signal(signal.SIGTERM, on_terminate)  # Ray has put its own in place
            if private:
                os.environ["HOME"] = workers["HOME"]
        yield


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()
