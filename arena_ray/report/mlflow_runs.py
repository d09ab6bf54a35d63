"""What MLflow shows: a run for the sweep, one under it for each trial, and one under that for each point."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from arena_ray.checkpoints.checkpoint import MANIFEST
from arena_ray.errors import printable
from arena_ray.planning.plan import ROLES, Arena, Plan, Trial
from arena_ray.report.formats import as_markdown
from arena_ray.report.mlflow_writer import EXPORT_TAG, Link, Run, rounded
from arena_ray.report.naming import point_name, trial_name, verdict
from arena_ray.report.recommendation import export_command, recommend
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow
from arena_ray.store.columns import columns_of, to_table
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.training.steps import History

SWEEP = "sweep"
"""The key of the sweep's own run."""
_REPORT = Link("The report", SWEEP, "artifacts/report.html")
_PILOTS = Link("The pilot runs that chose the settings", SWEEP, "artifacts/pilots.json")
_METRICS = [x for x in columns_of(PointRow) if x.type == "float64"]
_MARKS = "pareto", "chosen", "recommended", "task_only", "contender", "partial"
_FRONT = ["model", "domain", "algorithm", "trial_label", "point_label", *ROLES, "target_delta", "general_delta"]
_FRONT += ["seed", "partial"]
_OF_SEEDS = "Here each seed's point is a run, and `pareto` compares those. The report's front is of their means."


def metric_name(text: str) -> str:
    """MLflow refuses most punctuation in the name of a metric."""
    return re.sub(r"[^\w -]+|\.(?!\d)", " ", text)


def sweep_run(plan: Plan) -> Run:
    return Run(SWEEP, plan.name, tags={"arena.kind": "sweep", "profile": plan.profile})


def all_runs(store: Store, plan: Plan, arenas: Sequence[ArenaResults], files: Mapping[str, bytes]) -> list[Run]:
    """Returns parents before their children. `files` are the report's."""
    runs = [_finished_sweep_run(store, plan, arenas, files)]
    for results in arenas:
        base = results.rows[0]
        if base.status == "ok":
            params = {"model": base.model, "domain": base.domain, "algorithm": base.algorithm, "method": base.method}
            runs.append(point_run(store, plan, results, base, replace(runs[0], params=params)))
        for trial in results.arena.trials:
            runs += _runs_of_trial(store, plan, results, trial)
    return runs


def _finished_sweep_run(store: Store, plan: Plan, arenas: Sequence[ArenaResults], files: Mapping[str, bytes]) -> Run:
    rows = [row for results in arenas for row in results.rows]
    tables = {"front.json": to_table(PointRow, (row for row in rows if row.pareto)).select(_FRONT).to_pydict()}
    links = [_REPORT]
    pilots = [
        {"model": arena.model, "domain": arena.domain} | pilot.model_dump()
        for arena in plan.arenas
        for pilot in arena.pilots
    ]
    if pilots:
        tables["pilots.json"] = {name: [pilot[name] for pilot in pilots] for name in pilots[0]}
        links.append(_PILOTS)
    paragraphs = [_answer(store, plan, results) for results in arenas]
    if any(row.seeds > 1 for results in arenas for row in results.pooled):
        paragraphs.append(_OF_SEEDS)
    return replace(
        sweep_run(plan),
        status=_status(rows),
        files={Path(name).name: files[name] for name in files if name.endswith(("tradeoff.png", ".html", ".json"))},
        tables=tables,
        description="\n\n".join(paragraphs),
        links=links,
    )


def _answer(store: Store, plan: Plan, results: ArenaResults) -> str:
    """Returns the recommendation as Markdown."""
    headline, *lines = map(as_markdown, recommend(store, plan, results).text.splitlines())
    if len(plan.arenas) > 1:
        headline = f"{as_markdown(results.arena.model)}, {as_markdown(results.arena.domain)}. {headline}"
    return "\n".join([headline, *(f"- {line}" for line in lines)])


def trial_run(plan: Plan, arena: Arena, trial: Trial) -> Run:
    """Returns what is known of it before it is trained."""
    params = {"model": arena.model, "domain": arena.domain, "algorithm": trial.algorithm, "method": trial.method}
    tags = {"arena.kind": "trial"}
    if trial.checkpoints[0].stored and not trial.is_repair:
        tags["data"] = _data_name(plan, arena)
    # MLflow cannot change a logged value, so a trial that is scored in another way is another run.
    key = key_of(trial.key, arena.base.key, [benchmark.shards for benchmark in arena.benchmarks])
    name = _short_name(plan, arena, trial)
    return Run(key, name, SWEEP, params=params | {"seed": trial.seed} | trial.params, tags=tags)


def _data_name(plan: Plan, arena: Arena) -> str:
    data = plan.config.get("data") or plan.config["domains"].get(arena.domain, {}).get("data") or {}
    return printable(data.get("path") or data.get("name") or "")


def _short_name(plan: Plan, arena: Arena, trial: Trial) -> str:
    """MLflow cuts a long name at its end, so this leaves out the settings that all of a method's trials share."""
    method, *settings = trial.label.split()
    alike = [other.label.split() for other in arena.trials if other.method == trial.method]
    words = [method, *(word for word in settings if not all(word in label for label in alike))]
    if trial.algorithm == "grpo":
        words.append("(grpo)")
    if len({other.seed for other in arena.trials} - {None}) > 1 and trial.seed is not None:
        words.insert(0, f"seed={trial.seed}")
    return printable(" ".join([*words, _place(plan, arena)]).strip())


def _place(plan: Plan, arena: Arena) -> str:
    return f"{arena.model.rpartition('/')[2]} {arena.domain}" if len(plan.arenas) > 1 else ""


def _runs_of_trial(store: Store, plan: Plan, results: ArenaResults, trial: Trial) -> Iterator[Run]:
    rows = [row for row in results.rows if row.trial == trial.key]
    scored = [row for row in rows if row.status == "ok"]
    history = results.histories[trial.key]
    best = next((_numbers(row) for row in scored if row.chosen), {})
    curves = _curves(results.rows[0], scored, history)
    run = trial_run(plan, results.arena, trial)
    run = replace(
        run,
        status=_status(rows),
        seconds=sum(step.get("seconds", 0) for step in history),
        params=_training_settings(store, trial) | dict(run.params),
        tags={**run.tags, "error": next((row.error for row in rows if row.error), "")},
        metrics={f"best/{name}": best[name] for name in ("alpha", *ROLES) if name in best},
        curves=curves,
        exact_curves=[name for name in curves if name.startswith("by_alpha")],
        links=[_REPORT, _PILOTS] if results.arena.pilots else [_REPORT],
    )
    yield run
    for row in scored:
        yield point_run(store, plan, results, row, run)


def _training_settings(store: Store, trial: Trial) -> dict[str, Any]:
    """Returns every setting that the trial was trained with, so that a comparison shows any that differs."""
    stored = trial.checkpoints[0].stored
    manifest = store.read_json_in(stored, MANIFEST) if stored else None
    settings = manifest["train"] if manifest else {}
    return {name: value for name, value in settings.items() if value is not None}


def point_run(store: Store, plan: Plan, results: ArenaResults, row: PointRow, parent: Run) -> Run:
    """Its parent is its trial's run, or for the base the sweep's."""
    own = {"variant": row.variant, "step": row.step} | json.loads(row.variant_options)
    tags = {mark: str(getattr(row, mark)).lower() for mark in _MARKS}
    tags |= {"arena.kind": "point", "data": parent.tags.get("data", "")}
    tags["verdict"] = ", ".join(filter(None, [verdict(row), "estimate" if row.partial else ""]))
    metrics = _numbers(row)
    for scores in results.benchmarks:
        if scores.point == row.point:
            metrics[f"score on {metric_name(scores.benchmark)}"] = rounded(scores.score)
    place = _place(plan, results.arena)
    seed = f"seed={row.seed}" if row.seed else ""
    identity = printable(" ".join(filter(None, [point_name(row), seed, trial_name(row), place])))
    key = key_of(parent.key, row.trial, row.point, identity, own, row.target.value, row.general.value)
    run = Run(key, identity, parent.key, seconds=0, params={**own, **parent.params}, tags=tags, metrics=metrics)
    if row.is_base:
        return replace(run, links=[_REPORT])
    links = [Link("Its training curves", parent.key, "model-metrics"), _REPORT]
    run = replace(run, name=f"{point_name(row)} {parent.name}", links=links)
    if row.alpha == 0:
        return run
    command = export_command(store, plan, row)
    return replace(run, tags=tags | {EXPORT_TAG: command}, description=f"To export it: `` {command} ``")


def _status(rows: Sequence[PointRow]) -> str:
    statuses = {row.status for row in rows}
    if "failed" in statuses:
        return "FAILED"
    return "KILLED" if "pending" in statuses else "FINISHED"


def _numbers(row: PointRow) -> dict[str, float]:
    values = {column.name: column.of(row) for column in _METRICS}
    numbers = {name: rounded(value) for name, value in values.items() if value is not None}
    if row.trainable_params is not None:
        numbers["trainable_params"] = row.trainable_params
    return numbers


def _curves(base: PointRow, scored: Sequence[PointRow], history: History) -> dict[str, dict[int, float]]:
    """Returns a trial's training metrics by step, and its scores by alpha along its first path."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for step, metrics in enumerate(history, 1):
        for name, value in metrics.items():
            curves[f"train/{name}"][step] = value
    interpolated = [row for row in scored if row.final and row.alpha is not None]
    if not interpolated:
        return curves
    for row in [base, *(row for row in interpolated if row.path == interpolated[0].path)]:
        for role in ROLES:
            if not math.isnan(row.score(role).value):
                curves[f"by_alpha_percent/{role}"][round(100 * (row.alpha or 0))] = rounded(row.score(role).value)
    return curves
