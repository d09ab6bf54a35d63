"""A writer of an MLflow experiment. Writing a run again changes it, and never adds a run or a value."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

KEY_TAG = "arena.key"
WRITER_TAG = "arena.writer"
EXPORT_TAG = "export"
NOTE_TAG = "mlflow.note.content"
WRITTEN_NOTE_TAG = "mlflow.arena.note"
WRITTEN_NAME_TAG = "mlflow.arena.name"
"""These hold what was last written, so that a user's edits can be told from it. Their prefix hides them."""
SECONDS_TAG = "mlflow.arena.seconds"
REGISTERED = "model-"
"""Starts the name of a registered model's folder among a run's artifacts."""
MAX_METRICS_A_CALL = 800
MAX_PARAM_LENGTH = 6000
MAX_DESCRIPTION_LENGTH = 4000


def rounded(value: float) -> float:
    """MLflow shows every digit that it is given."""
    return float(f"{value:.4g}")


@dataclass(frozen=True)
class Link:
    """From a run's description to a page of some run."""

    text: str
    run: str
    """That run's key."""
    page: str


@dataclass(frozen=True)
class Run:
    """All that one of MLflow's runs should show."""

    key: str
    name: str
    parent: str | None = None
    """The key of a run that was written before."""
    status: str = "FINISHED"
    seconds: float | None = None
    """Its duration. MLflow would show how long the run took to write."""
    description: str = ""
    """In Markdown."""
    links: Sequence[Link] = ()
    params: Mapping[str, Any] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)
    """An empty one is removed."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    curves: Mapping[str, Mapping[int, float]] = field(default_factory=dict)
    exact_curves: Sequence[str] = ()
    """Those that may hold no other values than these."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    tables: Mapping[str, Mapping[str, Sequence[Any]]] = field(default_factory=dict)


def bin_experiment(uri: str, name: str) -> None:
    """MLflow's bin keeps a run's artifacts, so those are deleted first. Only registered models stay."""
    from mlflow import MlflowClient
    from mlflow.entities import ViewType
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    client = MlflowClient(uri)
    if (experiment := client.get_experiment_by_name(name)) is None:
        return
    for run in client.search_runs([experiment.experiment_id], "tags.`arena.kind` = 'sweep'", ViewType.ALL):
        artifacts = get_artifact_repository(run.info.artifact_uri, tracking_uri=uri)
        for file in artifacts.list_artifacts():
            if not file.path.startswith(REGISTERED):
                artifacts.delete_artifacts(file.path)
    if experiment.lifecycle_stage == "active":
        client.delete_experiment(experiment.experiment_id)


def end_running_runs(uri: str, name: str) -> None:
    """Marks as killed what a stopped driver has left running in an experiment."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    if (experiment := client.get_experiment_by_name(name)) is None:
        return
    for run in client.search_runs([experiment.experiment_id], "attributes.status = 'RUNNING'"):
        if KEY_TAG in run.data.tags:
            seconds = float(run.data.tags.get(SECONDS_TAG, 0))
            client.set_terminated(run.info.run_id, "KILLED", run.info.start_time + round(1000 * seconds))


def rename_experiment(uri: str, old: str, new: str) -> None:
    """An experiment that holds the new name already, even in the bin, gives way to it."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    experiment = client.get_experiment_by_name(old)
    if experiment is None or experiment.lifecycle_stage != "active":
        return
    if holder := client.get_experiment_by_name(new):
        if holder.lifecycle_stage == "active":  # the same sweep, kept before: its runs may have notes
            return
        client.restore_experiment(holder.experiment_id)
        client.rename_experiment(holder.experiment_id, f"{new} (deleted {holder.experiment_id})")
        client.delete_experiment(holder.experiment_id)
    client.rename_experiment(experiment.experiment_id, new)


class MlflowWriter:
    """Writes the runs of one experiment, and finds each again by its key."""

    def __init__(self, uri: str, experiment: str, artifacts: Path | None = None) -> None:
        from mlflow import MlflowClient

        self.uri = uri
        self._client = MlflowClient(uri)
        if existing := self._client.get_experiment_by_name(experiment):
            self._experiment = existing.experiment_id
            if existing.lifecycle_stage == "deleted":
                self._client.restore_experiment(self._experiment)
        else:
            location = artifacts.as_uri() if artifacts else None
            tags = {"mlflow.experimentKind": "custom_model_development"}  # opens on the runs, not on traces
            self._experiment = self._client.create_experiment(experiment, location, tags)
        self._name = uuid4().hex
        self._ids: dict[str, str] = {}
        self._steps: dict[tuple[str, str], dict[int, float]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Learn of the runs that other writers have made."""
        token = None
        while True:
            page = self._client.search_runs([self._experiment], page_token=token)
            self._ids.update({run.data.tags[KEY_TAG]: run.info.run_id for run in page if KEY_TAG in run.data.tags})
            if not (token := page.token):
                return

    def tag_experiment(self, tags: Mapping[str, str]) -> None:
        for name, value in tags.items():
            self._client.set_experiment_tag(self._experiment, name, value)

    def write(self, run: Run) -> None:
        if run.key not in self._ids:
            self.refresh()
        self._write(run)

    def _write(self, run: Run) -> None:
        from mlflow.entities import Metric, Param, RunTag

        texts = {name: str(value)[:MAX_PARAM_LENGTH] for name, value in run.params.items()}
        stored = self._stored(run, texts)
        run_id = stored.info.run_id
        now = int(time.time() * 1000)
        params = [Param(k, v) for k, v in texts.items() if k not in stored.data.params]
        tags = self._tags(run, stored)
        new_tags = [RunTag(k, v) for k, v in tags.items() if v and stored.data.tags.get(k) != v]
        for name in (name for name, value in tags.items() if not value and name in stored.data.tags):
            self._client.delete_tag(run_id, name)
        metrics = [Metric(k, v, now, 0) for k, v in run.metrics.items() if stored.data.metrics.get(k) != v]
        if run.curves and stored.data.tags.get(WRITER_TAG) != self._name:  # another may have logged steps meanwhile
            self._steps = {key: steps for key, steps in self._steps.items() if key[0] != run_id}
            new_tags.append(RunTag(WRITER_TAG, self._name))
        for name, curve in run.curves.items():
            logged = self._logged(run_id, name, name in stored.data.metrics)
            metrics += [Metric(name, value, now, step) for step, value in curve.items() if step not in logged]
            logged.update(curve)
        if params or new_tags:
            self._client.log_batch(run_id, params=params, tags=new_tags)
        for start in range(0, len(metrics), MAX_METRICS_A_CALL):
            self._client.log_batch(run_id, metrics=metrics[start : start + MAX_METRICS_A_CALL])
        self._write_artifacts(run_id, run)
        self._write_status(run, stored)

    def _tags(self, run: Run, stored: Any) -> dict[str, str]:
        """A run's name and note are its user's to edit. Only what is still as it was written is kept current."""
        tags = dict(run.tags)
        before = stored.data.tags
        if run.parent:
            tags["mlflow.parentRunId"] = self._ids[run.parent]
        if before.get(WRITTEN_NAME_TAG) == stored.info.run_name:
            tags |= {"mlflow.runName": run.name, WRITTEN_NAME_TAG: run.name}
        if ours := self._description(run):
            tags[WRITTEN_NOTE_TAG] = ours
            tags[NOTE_TAG] = before.get(NOTE_TAG, ours)
            for name in (WRITTEN_NOTE_TAG, EXPORT_TAG):
                if name in before and name in tags:
                    tags[NOTE_TAG] = tags[NOTE_TAG].replace(before[name], tags[name])
        return tags

    def _description(self, run: Run) -> str:
        """The links come first, since MLflow folds away the end of a long description."""
        runs = f"#/experiments/{self._experiment}/runs"
        links = " | ".join(f"[{link.text}]({runs}/{self._ids[link.run]}/{link.page})" for link in run.links)
        return f"{links}\n\n{run.description[:MAX_DESCRIPTION_LENGTH]}".strip()

    def _write_status(self, run: Run, stored: Any) -> None:
        info = stored.info
        if run.status == "RUNNING":
            if info.status != run.status:
                self._client.update_run(info.run_id, run.status)
            return
        seconds = stored.data.tags.get(SECONDS_TAG) if run.seconds is None else run.seconds
        end_time = info.end_time if seconds is None else info.start_time + round(1000 * float(seconds))
        if (info.status, info.end_time) != (run.status, end_time):
            self._client.set_terminated(info.run_id, run.status, end_time)

    def add_seconds(self, key: str, seconds: float) -> None:
        """Lengthens a run that several drivers work on in turn."""
        self.refresh()
        if key in self._ids:
            before = float(self._client.get_run(self._ids[key]).data.tags.get(SECONDS_TAG, 0))
            self._client.set_tag(self._ids[key], SECONDS_TAG, before + seconds)

    def _stored(self, run: Run, params: Mapping[str, str]) -> Any:
        """MLflow cannot change a parameter or a logged score, so a run with a wrong one is binned and made anew."""
        if run.key in self._ids:
            stored = self._client.get_run(self._ids[run.key])
            has_the_params = all(stored.data.params.get(name, value) == value for name, value in params.items())
            if has_the_params and self._holds(stored, run):
                return stored
            self._client.delete_run(stored.info.run_id)
        tags = {KEY_TAG: run.key, WRITTEN_NAME_TAG: run.name}
        stored = self._client.create_run(self._experiment, tags=tags, run_name=run.name)
        self._ids[run.key] = stored.info.run_id
        return stored

    def _holds(self, stored: Any, run: Run) -> bool:
        for name in (name for name in run.exact_curves if name in stored.data.metrics):
            logged = {x.step: rounded(x.value) for x in self._client.get_metric_history(stored.info.run_id, name)}
            if not logged.items() <= run.curves[name].items():
                return False
        return True

    def replace_all(self, runs: Sequence[Run]) -> None:
        """Write these, parents first, and move this writer's other runs to MLflow's bin."""
        self.refresh()
        for run in runs:
            self._write(run)
        for key in set(self._ids) - {run.key for run in runs}:
            self._client.delete_run(self._ids.pop(key))

    def register(self, run: Run, name: str, folders: Sequence[Path]) -> str:
        """Copies the folders' files to the run, and adds them to the model registry. Returns the version."""
        self.write(run)
        stored = self._client.get_run(self._ids[run.key]).info
        place = f"{REGISTERED}{uuid4().hex[:8]}"
        for folder in folders:
            self._client.log_artifacts(stored.run_id, str(folder), place)
        try:
            self._client.create_registered_model(name)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_ALREADY_EXISTS":
                raise
        return str(self._client.create_model_version(name, f"{stored.artifact_uri}/{place}", stored.run_id).version)

    def _logged(self, run_id: str, name: str, exists: bool) -> dict[int, float]:
        if (run_id, name) not in self._steps:
            history = self._client.get_metric_history(run_id, name) if exists else []
            self._steps[run_id, name] = {metric.step: metric.value for metric in history}
        return self._steps[run_id, name]

    def _write_artifacts(self, run_id: str, run: Run) -> None:
        if not (run.files or run.tables):
            return
        # `log_table` appends to a table that exists, so the files are written whole and then declared.
        tables = {
            name: json.dumps({"columns": list(table), "data": list(zip(*table.values(), strict=True))}).encode()
            for name, table in run.tables.items()
        }
        with TemporaryDirectory() as folder:
            for name, content in {**run.files, **tables}.items():
                Path(folder, name).write_bytes(content)
            self._client.log_artifacts(run_id, folder)
        earlier = json.loads(self._client.get_run(run_id).data.tags.get("mlflow.loggedArtifacts", "[]"))
        paths = dict.fromkeys([*(table["path"] for table in earlier), *tables])
        declared = [{"path": path, "type": "table"} for path in paths]
        self._client.set_tag(run_id, "mlflow.loggedArtifacts", json.dumps(declared))
