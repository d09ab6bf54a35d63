"""`arena-ray ui`."""

import os
import socket
import sys

from arena_ray.errors import InputError
from arena_ray.report.database import database, follow_store, is_usable
from arena_ray.report.tracking import guide
from arena_ray.store.files import Store


def run(store: Store, port: int) -> None:
    """This process becomes MLflow's server."""
    if not store.names("sweeps") or not database(store).exists():
        server = os.environ.get("MLFLOW_TRACKING_URI")
        hint = f"its runs are at {server}" if server else "run a sweep, or `arena-ray report`, first"
        raise InputError(f"{store.uri} has no MLflow database: {hint}")
    if not is_usable(database(store)):
        raise InputError(f"{database(store)} is damaged: `arena-ray report` rebuilds it")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            raise InputError(f"--port {port}: {error.strerror}") from error
        port = probe.getsockname()[1]
    print(f"MLflow is starting at http://127.0.0.1:{port} (Ctrl-C stops it)")
    for line in guide(f"sqlite:///{database(store)}", f"http://127.0.0.1:{port}", store.names("sweeps")):
        print(line)
    follow_store(store)
    sys.stdout.flush()
    options = ["--backend-store-uri", f"sqlite:///{database(store)}", "--host", "127.0.0.1", "--port", str(port)]
    command = [sys.executable, "-m", "mlflow", "server", *options, "--workers", "1", "--no-serve-artifacts"]
    command += ["--default-artifact-root", str(store.local_folder("mlflow"))]
    os.execve(sys.executable, command, {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})
