"""What MLflow shows: a run for the sweep, one under it for each trial, and one under that for each point."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

from filelock import FileLock

from actors.tracking import MlflowWriter, Run
from arena_ray.errors import cause
from arena_ray.evaluation.comparison import Row
from arena_ray.evaluation.record import ROLES, ArenaRecord, SweepRecord, TrialRecord
from arena_ray.evaluation.results import PROBE_COLUMNS, SCORE_COLUMNS, ArenaResults
from arena_ray.events import Event, Stepped
from arena_ray.planning.planner import Planner
from arena_ray.report.naming import point_name, trial_name
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of

SWEEP = "sweep"
_METRICS = (*SCORE_COLUMNS, *PROBE_COLUMNS, "front_share", "rounding_error", "alpha", "trainable_params")
_FRONT = (
    "model",
    "domain",
    "algorithm",
    "trial_label",
    "point_label",
    "target",
    "general",
    "target_delta",
    "general_delta",
)


def database(store: Store) -> Path:
    return store.local_folder() / "mlflow.db"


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

    def __init__(self, store: Store, sweep: SweepRecord, say: Callable[[str], None]) -> None:
        self._store, self._sweep, self._say = store, sweep, say
        self.server = os.environ.get("MLFLOW_TRACKING_URI")
        self._thread = ThreadPoolExecutor(1)
        self._writer: MlflowWriter | None = None
        self._broken = False
        self._parent = Run(SWEEP, sweep.name, tags={"arena.kind": "sweep", "profile": sweep.profile})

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
            return MlflowWriter(self.server, self._sweep.name)
        return MlflowWriter(f"sqlite:///{database(self._store)}", self._sweep.name, self._store.local_folder("mlflow"))

    def _write(self, run: Run) -> None:
        self._submit(lambda writer: writer.write(run))

    def show(self, event: Event, planner: Planner) -> None:
        if isinstance(event, Stepped) and event.metrics:
            trial = planner.trials[event.trial]
            curves = {f"train/{name}": {event.step: value} for name, value in event.metrics.items()}
            self._write(
                replace(_trial_run(planner.arenas[trial.arena].record, trial.record), status="RUNNING", curves=curves)
            )

    def rebuild(self, arenas: Sequence[ArenaResults], files: Mapping[str, bytes]) -> None:
        front = [row for arena in arenas for row in arena.pooled if row["pareto"]]
        shown = {
            Path(name).name: content
            for name, content in files.items()
            if name.endswith(("tradeoff.png", ".html", ".json"))
        }
        table = {name: [row[name] if row[name] == row[name] else None for row in front] for name in _FRONT}
        status = _status([row for arena in arenas for row in arena.rows])
        runs = [replace(self._parent, status=status, files=shown, tables={"front.json": table})]
        runs += [run for arena in arenas for run in _runs(arena)]
        self._submit(lambda writer: writer.replace_all(runs))


def _status(rows: Sequence[Row]) -> str:
    found = {row["status"] for row in rows}
    return "FAILED" if "failed" in found else "KILLED" if "pending" in found else "FINISHED"


def _trial_run(arena: ArenaRecord, trial: TrialRecord) -> Run:
    params = {"model": arena.model, "domain": arena.domain, "algorithm": trial.algorithm, "method": trial.method}
    name = trial.label + " (grpo)" * (trial.algorithm == "grpo")
    # MLflow cannot change a logged value, so a trial that is scored in another way is another run.
    key = key_of(trial.key, arena.base.key, [benchmark.shards for benchmark in arena.benchmarks])
    return Run(key, name, SWEEP, params=params | {"seed": trial.seed} | trial.params, tags={"arena.kind": "trial"})


def _numbers(row: Row) -> dict[str, float]:
    return {name: float(row[name]) for name in _METRICS if row[name] is not None and not math.isnan(row[name])}


def _point_run(row: Row, parent: str, params: Mapping[str, Any]) -> Run:
    own = {"variant": row["variant"], "step": row["step"]} | json.loads(row["variant_options"])
    tags = {"arena.kind": "point", "pareto": str(row["pareto"]).lower(), "chosen": str(row["chosen"]).lower()}
    key = key_of(parent, row["trial"], row["point"], own, row["target"], row["general"])
    name = f"{trial_name(row)} {point_name(row)}".strip()
    return Run(
        key,
        name,
        parent,
        params={**own, **params},
        tags=tags | {"checkpoint": row["checkpoint"] or ""},
        metrics=_numbers(row),
    )


def _runs(arena: ArenaResults) -> Iterator[Run]:
    base, by_trial = arena.rows[0], defaultdict(list)
    for row in arena.rows:
        by_trial[row["trial"]].append(row)
    if base["status"] == "ok":
        yield _point_run(base, SWEEP, {name: base[name] for name in ("model", "domain", "algorithm", "method")})
    for trial in arena.record.trials:
        rows, run = by_trial[trial.key], _trial_run(arena.record, trial)
        scored = [row for row in rows if row["status"] == "ok"]
        curves: dict[str, dict[int, float]] = defaultdict(dict)
        for step, metrics in enumerate(arena.histories[trial.key], 1):
            for name, value in metrics.items():
                curves[f"train/{name}"][step] = value
        line = [row for row in scored if row["final"] and row["alpha"] is not None]
        for row in [base, *line] if line else []:
            for role in (role for role in ROLES if role in _numbers(row)):
                if row is base or row["path"] == line[0]["path"]:
                    curves[f"by_alpha_percent/{role}"][round(100 * row["alpha"])] = row[role]
        best = next((_numbers(row) for row in scored if row["chosen"]), {})
        metrics = {f"best/{name}": best[name] for name in ("alpha", "target", "general") if name in best}
        error = next((row["error"] for row in rows if row["error"]), "")
        yield replace(run, status=_status(rows), curves=curves, metrics=metrics, tags={**run.tags, "error": error})
        yield from (_point_run(row, run.key, run.params) for row in scored)
