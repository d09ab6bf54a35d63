"""`arena-ray ui`."""

import os
import socket
import sys
from pathlib import Path

from arena_ray.errors import InputError
from arena_ray.report.database import database, follow_store, is_usable, served_database
from arena_ray.report.heartbeat import Heartbeat
from arena_ray.report.mlflow_writer import end_running_runs
from arena_ray.report.tracking import guide
from arena_ray.store.files import Store


def run(store: Store, port: int) -> None:
    """This process becomes MLflow's server."""
    uri = served_database(store) or f"sqlite:///{database(store)}"
    path = Path(uri.removeprefix("sqlite:///"))
    if not store.names("sweeps") or not path.exists():
        server = os.environ.get("MLFLOW_TRACKING_URI")
        hint = "run a sweep, or `arena-ray report`, first" if served_database(store) else f"its runs are at {server}"
        raise InputError(f"{store.uri} has no MLflow database: {hint}")
    if not is_usable(path):
        raise InputError(f"{path} is damaged: `arena-ray report` rebuilds it")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            raise InputError(f"--port {port}: {error.strerror}") from error
        port = probe.getsockname()[1]
    print("MLflow is starting. Ctrl-C stops it.")
    for line in guide(uri, f"http://127.0.0.1:{port}", store.names("sweeps")):
        print(line)
    if path == database(store):
        follow_store(store)
    for sweep in store.names("sweeps"):
        beat = Heartbeat.load(store, sweep)
        if beat and not beat.is_running:  # its driver was killed, and could not say so
            end_running_runs(uri, sweep)
    sys.stdout.flush()
    options = ["--backend-store-uri", uri, "--host", "127.0.0.1", "--port", str(port)]
    command = [sys.executable, "-m", "mlflow", "server", *options, "--workers", "1", "--no-serve-artifacts"]
    command += ["--default-artifact-root", str(store.local_folder("mlflow"))]
    os.execve(sys.executable, command, {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})
