"""What MLflow shows: a run for the sweep, one under it for each trial, and one under that for each point."""

import json
import math
import os
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode
from uuid import uuid4

from filelock import FileLock

from actors.tracking import MlflowWriter, Run
from arena_ray.errors import cause
from arena_ray.events import Event, Stepped
from arena_ray.planning.plan import ROLES, Arena, Plan, Trial
from arena_ray.report.naming import point_name, trial_name
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow, PooledRow
from arena_ray.store.columns import columns_of, to_table
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.training.snapshots import History

SWEEP = "sweep"
_METRICS = [x for x in columns_of(PointRow) if x.type == "float64" or x.name == "trainable_params"]
_FRONT = ["model", "domain", "algorithm", "trial_label", "point_label", *ROLES, "target_delta", "general_delta"]


def database(store: Store) -> Path:
    return store.local_folder() / "mlflow.db"


def is_damaged(path: Path) -> bool:
    try:
        with closing(sqlite3.connect(path)) as connection:
            return connection.execute("PRAGMA quick_check").fetchall() != [("ok",)]
    except sqlite3.OperationalError:  # it is locked or out of reach, which a new one would not mend
        raise
    except sqlite3.DatabaseError:
        return True


def point_links(store: Store, server: str) -> dict[str, str]:
    """By sweep, the page that lists its points with their scores. MLflow's own first page shows neither."""
    from mlflow import MlflowClient

    columns = [f"metrics.`{name}`" for name in ("target", "general", "target_delta", "general_delta")]
    query = {"searchFilter": "tags.arena.kind = 'point'", "orderByKey": columns[0], "orderByAsc": "false"}
    query |= {"selectedColumns": ",".join([*columns, "tags.`pareto`"]), "workflowType": "machine_learning"}
    experiments = MlflowClient(f"sqlite:///{database(store)}").search_experiments()
    ours = [x for x in experiments if x.name in store.names("sweeps")]
    return {x.name: f"{server}/#/experiments/{x.experiment_id}/runs?{urlencode(query)}" for x in ours}


class View:
    """Writes from one thread, in order. If MLflow fails, that is said once and the sweep goes on."""

    def __init__(self, store: Store, plan: Plan, say: Callable[[str], None]) -> None:
        self._store, self._name, self._say = store, plan.name, say
        self.server = os.environ.get("MLFLOW_TRACKING_URI")
        self._thread = ThreadPoolExecutor(1)
        self._writer: MlflowWriter | None = None
        self._broken = False
        self._parent = Run(SWEEP, plan.name, tags={"arena.kind": "sweep", "profile": plan.profile})

    def __enter__(self) -> Self:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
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
        if self.server:
            return MlflowWriter(self.server, self._name)
        if (path := database(self._store)).exists() and is_damaged(path):
            aside = path.replace(path.with_name(f"mlflow.damaged-{uuid4().hex[:8]}.db"))
            self._say(f"{path} was damaged, and is now {aside.name}; `arena-ray report` brings back any other sweep")
        return MlflowWriter(f"sqlite:///{path}", self._name, self._store.local_folder("mlflow"))

    def _write(self, run: Run) -> None:
        self._submit(lambda writer: writer.write(run))

    def show(self, event: Event, plan: Plan) -> None:
        if isinstance(event, Stepped) and event.metrics:
            arena, trial = plan.find(event.owner)
            assert trial is not None
            curves = {f"train/{name}": {event.step: value} for name, value in event.metrics.items()}
            self._write(replace(_trial_run(arena, trial), status="RUNNING", curves=curves))

    def rebuild(self, arenas: Sequence[ArenaResults], files: Mapping[str, bytes]) -> None:
        front = to_table(PooledRow, (row for results in arenas for row in results.pooled if row.pareto))
        shown = {Path(name).name: files[name] for name in files if name.endswith(("tradeoff.png", ".html", ".json"))}
        status = _status([row for results in arenas for row in results.rows])
        tables = {"front.json": front.select(_FRONT).to_pydict()}
        runs = [replace(self._parent, status=status, files=shown, tables=tables)]
        runs += [run for results in arenas for run in _runs(results)]
        self._submit(lambda writer: writer.replace_all(runs))


def _status(rows: Sequence[PointRow]) -> str:
    found = {row.status for row in rows}
    return "FAILED" if "failed" in found else "KILLED" if "pending" in found else "FINISHED"


def _trial_run(arena: Arena, trial: Trial) -> Run:
    params = {"model": arena.model, "domain": arena.domain, "algorithm": trial.algorithm, "method": trial.method}
    name = trial.label + " (grpo)" * (trial.algorithm == "grpo")
    # MLflow cannot change a logged value, so a trial that is scored in another way is another run.
    key = key_of(trial.key, arena.base.key, [benchmark.shards for benchmark in arena.benchmarks])
    return Run(key, name, SWEEP, params=params | {"seed": trial.seed} | trial.params, tags={"arena.kind": "trial"})


def _numbers(row: PointRow) -> dict[str, float]:
    return {column.name: float(value) for column in _METRICS if (value := column.of(row)) is not None}


def _point_run(row: PointRow, parent: str, params: Mapping[str, Any]) -> Run:
    own = {"variant": row.variant, "step": row.step} | json.loads(row.variant_options)
    tags = {"pareto": str(row.pareto).lower(), "chosen": str(row.chosen).lower(), "checkpoint": row.checkpoint or ""}
    tags |= {name: str(getattr(row, name)).lower() for name in ("recommended", "contender", "partial")}
    key = key_of(parent, row.trial, row.point, own, row.target.value, row.general.value)
    name = f"{trial_name(row)} {point_name(row)}".strip()
    return Run(key, name, parent, params={**own, **params}, tags={"arena.kind": "point"} | tags, metrics=_numbers(row))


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


def _runs(results: ArenaResults) -> Iterator[Run]:
    base, by_trial = results.rows[0], defaultdict(list)
    for row in results.rows:
        by_trial[row.trial].append(row)
    if base.status == "ok":
        params = {"model": base.model, "domain": base.domain, "algorithm": base.algorithm, "method": base.method}
        yield _point_run(base, SWEEP, params)
    for trial in results.arena.trials:
        rows, run = by_trial[trial.key], _trial_run(results.arena, trial)
        scored = [row for row in rows if row.status == "ok"]
        best = next((_numbers(row) for row in scored if row.chosen), {})
        metrics = {f"best/{name}": best[name] for name in ("alpha", *ROLES) if name in best}
        tags = {**run.tags, "error": next((row.error for row in rows if row.error), "")}
        curves = _curves(base, scored, results.histories[trial.key])
        yield replace(run, status=_status(rows), curves=curves, metrics=metrics, tags=tags)
        yield from (_point_run(row, run.key, run.params) for row in scored)
