"""What MLflow shows: a run for the sweep, one under it for each trial, and one under that for each point."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.resources import files as package_files
from itertools import product
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from filelock import FileLock

from arena_ray.errors import ArenaError, cause, printable
from arena_ray.events import Stepped
from arena_ray.planning.plan import ROLES, Arena, Plan, Trial
from arena_ray.report.database import database, follow_store, is_damaged, is_unfinished, is_usable
from arena_ray.report.heartbeat import Heartbeat
from arena_ray.report.mlflow_writer import EXPORT_TAG, MlflowWriter, Run, bin_experiment, rename_experiment
from arena_ray.report.naming import point_name, trial_name, verdict
from arena_ray.report.recommendation import export_command
from arena_ray.report.rollouts import CURVES, columns
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow
from arena_ray.store.columns import columns_of, to_table
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.store.older import second_experiment
from arena_ray.training.steps import History

SWEEP = "sweep"
ROLLOUTS_EVERY = 16
_METRICS = [x for x in columns_of(PointRow) if x.type == "float64" or x.name == "trainable_params"]
_FRONT = ["model", "domain", "algorithm", "trial_label", "point_label", *ROLES, "target_delta", "general_delta"]
_FRONT += ["seed", "partial"]


def guide(uri: str, server: str, sweeps: Iterable[str]) -> Iterator[str]:
    """A link to each sweep's points, on the server that shows the tracking store `uri`."""
    from mlflow import MlflowClient

    for sweep in sweeps:
        if (found := MlflowClient(uri).get_experiment_by_name(sweep)) and found.lifecycle_stage == "active":
            link = f"{server.rstrip('/')}/#/experiments/{found.experiment_id}/runs?workflowType=machine_learning"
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
        self._store, self._plan, self._name, self._say = store, plan, plan.name, say
        self._earlier_name = earlier_name
        self.server = os.environ.get("MLFLOW_TRACKING_URI")
        self._thread = ThreadPoolExecutor(1)
        self._writer: MlflowWriter | None = None
        self._broken = False
        self.guide: list[str] = []
        """Once it is rebuilt on a server, the lines that lead there."""
        self._parent = Run(SWEEP, plan.name, tags={"arena.kind": "sweep", "profile": plan.profile})

    def __enter__(self) -> Self:
        _fail_quickly()
        self._write(replace(self._parent, status="RUNNING"))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._thread.shutdown(cancel_futures=kind is not None)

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
        self._write(replace(_trial_run(arena, trial), status="RUNNING", curves=curves))

    def show_pilot(self, event: Stepped, label: str) -> None:
        """A pilot has no run of its own, so its reward is a curve of the sweep's."""
        name = re.sub(r"[^\w. -]+", " ", label)
        curves = {f"{name}/{x}": {event.step: event.metrics[x]} for x in ("reward", *CURVES) if x in event.metrics}
        self._write(replace(self._parent, status="RUNNING", curves=curves))

    def show_rollouts(self, event: Stepped, label: str) -> None:
        """They go under the sweep's run, whose files are deleted with the sweep."""
        if event.rollouts and (event.step == event.steps or event.step % ROLLOUTS_EVERY == 1):
            name = re.sub(r"[^\w.=-]+", "_", f"rollouts-{label}-step-{event.step:04}")
            self._write(replace(self._parent, status="RUNNING", tables={f"{name}.json": columns(event.rollouts)}))

    def rebuild(self, arenas: Sequence[ArenaResults], files: Mapping[str, bytes]) -> None:
        front = to_table(PointRow, (row for results in arenas for row in results.rows if row.pareto))
        shown = {Path(name).name: files[name] for name in files if name.endswith(("tradeoff.png", ".html", ".json"))}
        status = _status([row for results in arenas for row in results.rows])
        tables = {"front.json": front.select(_FRONT).to_pydict()}
        runs = [replace(self._parent, status=status, files=shown, tables=tables)]
        runs += [run for results in arenas for run in self._runs(results)]
        if (beat := Heartbeat.load(self._store, self._name)) and beat.is_running:
            runs = [replace(run, status="RUNNING") if run.status == "KILLED" else run for run in runs]
        self._submit(lambda writer: self._replace(writer, runs))

    def _replace(self, writer: MlflowWriter, runs: Sequence[Run]) -> None:
        """MLflow's list shows no metric, and its charts no trade-off, unless a saved view asks for them."""
        writer.replace_all(runs)
        view = json.loads((package_files("arena_ray.report") / "assets/mlflow_view.json").read_text())
        writer.tag_experiment({"mlflow.sharedViewState.scores": json.dumps(view)})
        bin_experiment(writer.uri, second_experiment(self._name))
        if self.server:
            self.guide = list(guide(self.server, self.server, [self._name]))

    def register(self, results: ArenaResults, row: PointRow, name: str, folder: Path, flavor: Path) -> str:
        """Adds an exported point to the model registry, with the files in `flavor`. Returns its version."""
        trial = _trial_run(results.arena, next(trial for trial in results.arena.trials if trial.key == row.trial))
        try:
            with FileLock(self._store.local_folder() / ".mlflow.lock"):
                (writer := self._connect()).write(self._parent)
                writer.write(trial)
                return writer.register(self._point_run(row, trial.key, trial.params), name, [folder, flavor])
        except Exception as error:
            raise ArenaError(f"{folder} is written, but MLflow did not register it: {cause(error)}") from error

    def _point_run(self, row: PointRow, parent: str, params: Mapping[str, Any]) -> Run:
        """A list cuts a long name at its end, so what tells points apart comes first."""
        own = {"variant": row.variant, "step": row.step} | json.loads(row.variant_options)
        marks = "pareto", "chosen", "recommended", "task_only", "contender", "partial"
        tags = {mark: str(getattr(row, mark)).lower() for mark in marks} | {"arena.kind": "point"}
        tags["verdict"] = ", ".join(filter(None, [verdict(row), "estimate" * row.partial]))
        if row.alpha != 0:
            tags[EXPORT_TAG] = export_command(self._store, self._plan, row)
        where = f"{row.model.rpartition('/')[2]} {row.domain}" * (len(self._plan.arenas) > 1)
        seed = f"seed={row.seed}" if row.seed else ""
        name = printable(" ".join(filter(None, [point_name(row), seed, trial_name(row), where])))
        key = key_of(parent, row.trial, row.point, name, own, row.target.value, row.general.value)
        return Run(key, name, parent, params={**own, **params}, tags=tags, metrics=_numbers(row))

    def _runs(self, results: ArenaResults) -> Iterator[Run]:
        base = results.rows[0]
        by_trial = defaultdict(list)
        for row in results.rows:
            by_trial[row.trial].append(row)
        if base.status == "ok":
            params = {"model": base.model, "domain": base.domain, "algorithm": base.algorithm, "method": base.method}
            yield self._point_run(base, SWEEP, params)
        for trial in results.arena.trials:
            rows = by_trial[trial.key]
            run = _trial_run(results.arena, trial)
            scored = [row for row in rows if row.status == "ok"]
            best = next((_numbers(row) for row in scored if row.chosen), {})
            metrics = {f"best/{name}": best[name] for name in ("alpha", *ROLES) if name in best}
            tags = {**run.tags, "error": next((row.error for row in rows if row.error), "")}
            curves = _curves(base, scored, results.histories[trial.key])
            by_alpha = [name for name in curves if name.startswith("by_alpha")]
            yield replace(run, status=_status(rows), curves=curves, exact_curves=by_alpha, metrics=metrics, tags=tags)
            yield from (self._point_run(row, run.key, run.params) for row in scored)


def _status(rows: Sequence[PointRow]) -> str:
    found = {row.status for row in rows}
    return "FAILED" if "failed" in found else "KILLED" if "pending" in found else "FINISHED"


def _trial_run(arena: Arena, trial: Trial) -> Run:
    params = {"model": arena.model, "domain": arena.domain, "algorithm": trial.algorithm, "method": trial.method}
    name = trial.label + " (grpo)" * (trial.algorithm == "grpo")
    # MLflow cannot change a logged value, so a trial that is scored in another way is another run.
    key = key_of(trial.key, arena.base.key, [benchmark.shards for benchmark in arena.benchmarks])
    return Run(
        key, printable(name), SWEEP, params=params | {"seed": trial.seed} | trial.params, tags={"arena.kind": "trial"}
    )


def _numbers(row: PointRow) -> dict[str, float]:
    return {column.name: float(value) for column in _METRICS if (value := column.of(row)) is not None}


def _curves(base: PointRow, scored: Sequence[PointRow], history: History) -> dict[str, dict[int, float]]:
    """A trial's training metrics by step, and its scores by alpha along its first path."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for step, metrics in enumerate(history, 1):
        for name, value in metrics.items():
            curves[f"train/{name}"][step] = value
    line = [row for row in scored if row.final and row.alpha is not None]
    for row in [base, *(row for row in line if row.path == line[0].path)] if line else []:
        for role in (role for role in ROLES if not math.isnan(row.score(role).value)):
            curves[f"by_alpha_percent/{role}"][round(100 * (row.alpha or 0))] = row.score(role).value
    return curves
