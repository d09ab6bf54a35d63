"""Keeps MLflow's view of a sweep up to date, while the sweep runs and when it ends."""

import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from importlib.resources import files as package_files
from itertools import product
from pathlib import Path
from typing import Self
from uuid import uuid4

from filelock import FileLock

from arena_ray.errors import ArenaError, cause
from arena_ray.events import Stepped
from arena_ray.planning.plan import Arena, Plan, Trial
from arena_ray.report.database import database, follow_store, is_damaged, is_unfinished, is_usable
from arena_ray.report.heartbeat import Heartbeat
from arena_ray.report.mlflow_runs import SWEEP, all_runs, metric_name, point_run, sweep_run, trial_run
from arena_ray.report.mlflow_writer import MlflowWriter, Run, bin_experiment, end_running_runs, rename_experiment
from arena_ray.report.rollouts import CURVES, columns
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow
from arena_ray.store.files import Store
from arena_ray.store.older import second_experiment

ROLLOUTS_EVERY = 16


def guide(uri: str, server: str, sweeps: Iterable[str]) -> Iterator[str]:
    """A link to each sweep's points, on the server that shows the tracking store `uri`."""
    from mlflow import MlflowClient

    for sweep in sweeps:
        if (experiment := MlflowClient(uri).get_experiment_by_name(sweep)) and experiment.lifecycle_stage == "active":
            link = f"{server.rstrip('/')}/#/experiments/{experiment.experiment_id}/runs?workflowType=machine_learning"
            yield f"the points of {sweep}: {link}&viewStateShareKey=scores"
            yield f"  its trade-off: {link}&viewStateShareKey=scores&compareRunsMode=CHART"
        else:
            yield f"{sweep} is not in MLflow yet: `arena-ray report {sweep}` adds it"


def forget(store: Store, sweeps: Iterable[str], say: Callable[[str], None]) -> None:
    """Moves the sweeps' runs to MLflow's bin, and deletes the files there that quote the user's rows."""
    uris = [f"sqlite:///{database(store)}"] if is_usable(database(store)) else []
    if uris:
        follow_store(store)
    uris += filter(None, [os.environ.get("MLFLOW_TRACKING_URI")])
    _fail_quickly()
    for uri, sweep in product(uris, sweeps):
        try:
            bin_experiment(uri, sweep)
        except Exception as error:
            say(f"warning: MLflow may still hold the report of {sweep}, which quotes its rows ({cause(error)[:160]})")


def _fail_quickly() -> None:
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")


class View:
    """Writes from one thread, in order. If MLflow fails, that is said once and the sweep goes on."""

    def __init__(self, store: Store, plan: Plan, say: Callable[[str], None], earlier_name: str | None = None) -> None:
        """A sweep that had an `earlier_name` takes its runs along from that experiment."""
        self._store = store
        self._plan = plan
        self._name = plan.name
        self._say = say
        self._earlier_name = earlier_name
        self.server = os.environ.get("MLFLOW_TRACKING_URI")
        self._thread = ThreadPoolExecutor(1)
        self._writer: MlflowWriter | None = None
        self._broken = False
        self.guide: list[str] = []
        """Once it is rebuilt on a server, the lines that lead there."""
        self._parent = sweep_run(plan)

    def __enter__(self) -> Self:
        _fail_quickly()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown(cancel_futures=kind is not None)

    @contextmanager
    def while_working(self) -> Iterator[Self]:
        """The sweep's run lasts as long as its drivers have worked. One that is stopped leaves nothing running."""
        began = time.monotonic()
        with self:
            self._write(replace(self._parent, status="RUNNING"))
            try:
                yield self
            except BaseException:
                self._thread.shutdown(cancel_futures=True)
                self._thread = ThreadPoolExecutor(1)
                self._submit(lambda writer: writer.add_seconds(SWEEP, time.monotonic() - began))
                self._submit(lambda writer: end_running_runs(writer.uri, self._name))
                self._thread.shutdown()
                raise
            self._submit(lambda writer: writer.add_seconds(SWEEP, time.monotonic() - began))

    def _submit(self, action: Callable[[MlflowWriter], None]) -> None:
        def act() -> None:
            try:
                if not self._broken:
                    with FileLock(self._store.local_folder() / ".mlflow.lock"):  # another driver may share the store
                        self._writer = self._writer or self._connect()
                        action(self._writer)
            except Exception as error:
                self._broken = True
                self._say(
                    f"warning: MLflow was not written ({cause(error)[:160]}); `arena-ray report` fills it in later"
                )

        self._thread.submit(act)

    def _connect(self) -> MlflowWriter:
        uri = self.server or f"sqlite:///{self._sound_database()}"
        if self._earlier_name:
            rename_experiment(uri, self._earlier_name, self._name)
        if self.server:
            return MlflowWriter(uri, self._name)
        writer = MlflowWriter(uri, self._name, self._store.local_folder("mlflow"))
        follow_store(self._store)
        return writer

    def _sound_database(self) -> Path:
        path = database(self._store)
        if path.exists() and is_damaged(path):
            aside = path.replace(path.with_name(f"mlflow.damaged-{uuid4().hex[:8]}.db"))
            self._say(f"{path} was damaged, and is now {aside.name}; `arena-ray report` brings back any other sweep")
        elif path.exists() and is_unfinished(path):
            path.unlink()
        return path

    def _write(self, run: Run) -> None:
        self._submit(lambda writer: writer.write(run))

    def show(self, event: Stepped, arena: Arena, trial: Trial) -> None:
        curves = {f"train/{name}": {event.step: value} for name, value in event.metrics.items()}
        self._write(replace(trial_run(self._plan, arena, trial), status="RUNNING", curves=curves))

    def show_pilot(self, event: Stepped, label: str) -> None:
        """A pilot has no run of its own, so its reward is a curve of the sweep's."""
        name = metric_name(label)
        curves = {f"{name}/{x}": {event.step: event.metrics[x]} for x in ("reward", *CURVES) if x in event.metrics}
        self._write(replace(self._parent, status="RUNNING", curves=curves))

    def show_rollouts(self, event: Stepped, label: str) -> None:
        """They go under the sweep's run, whose files are deleted with the sweep."""
        if event.rollouts and (event.step == event.steps or event.step % ROLLOUTS_EVERY == 1):
            name = re.sub(r"[^\w.=-]+", "_", f"rollouts-{label}-step-{event.step:04}")
            self._write(replace(self._parent, status="RUNNING", tables={f"{name}.json": columns(event.rollouts)}))

    def rebuild(self, arenas: Sequence[ArenaResults], files: Mapping[str, bytes]) -> None:
        runs = all_runs(self._store, self._plan, arenas, files)
        if (beat := Heartbeat.load(self._store, self._name)) and beat.is_running:
            runs = [replace(run, status="RUNNING") if run.status == "KILLED" else run for run in runs]
        self._submit(lambda writer: self._replace(writer, runs))

    def _replace(self, writer: MlflowWriter, runs: Sequence[Run]) -> None:
        """MLflow's list shows no metric, and its charts no trade-off, unless a saved view asks for them."""
        writer.replace_all(runs)
        view = json.loads((package_files("arena_ray.report") / "assets/mlflow_view.json").read_text())
        writer.tag_experiment({"mlflow.sharedViewState.scores": json.dumps(view)})
        bin_experiment(writer.uri, second_experiment(self._name))
        if self.server and self.server.startswith(("http://", "https://")):
            self.guide = list(guide(self.server, self.server, [self._name]))

    def register(self, results: ArenaResults, row: PointRow, name: str, folder: Path, flavor: Path) -> str:
        """Adds an exported point to the model registry, with the files in `flavor`. Returns its version."""
        planned = next(trial for trial in results.arena.trials if trial.key == row.trial)
        trial = trial_run(self._plan, results.arena, planned)
        point = point_run(self._store, self._plan, results, row, trial)
        try:
            with FileLock(self._store.local_folder() / ".mlflow.lock"):
                writer = self._connect()
                writer.write(self._parent)
                writer.write(trial)
                return writer.register(point, name, [folder, flavor])
        except Exception as error:
            raise ArenaError(f"{folder} is written, but MLflow did not register it: {cause(error)}") from error
