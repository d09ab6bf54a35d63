"""A sweep's tables, from its record and the store."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

import numpy as np
import pyarrow as pa

from arena_ray.analysis.intervals import PerQuestion
from arena_ray.analysis.stored_spectra import read_spectra
from arena_ray.checkpoints.checkpoint import MANIFEST
from arena_ray.evaluation.comparison import Comparison, Row
from arena_ray.evaluation.probing import probe_name
from arena_ray.evaluation.record import ROLES, ArenaRecord, PointRecord, SweepRecord, TrialRecord
from arena_ray.evaluation.scores import Scores, read_scores
from arena_ray.store.files import Store

_TRIAL_LABELS = ("model", "domain", "algorithm", "trial", "trial_label", "seed")
_RATES = ("truncated", "no_answer", "grader_errors")
_PROBES = ("kl", "drift", "relative_drift", "directional_drift", "procrustes", "gram_distortion", "cka")
_PER_ROLE: tuple[str, ...] = ("", "_delta", "_delta_lo", "_delta_hi", "_select", "_select_delta")
_PER_ROLE += ("_rest", "_rest_delta", "_rest_delta_lo", "_rest_delta_hi", *(f"_{rate}" for rate in _RATES))
PROBE_COLUMNS = [f"{measure}_{role}" for role in ("general", "target") for measure in _PROBES]
SCORE_COLUMNS = [role + suffix for role in ROLES for suffix in _PER_ROLE]
SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("model", "domain", "algorithm", "method", "params")]
    + [("seed", pa.int64()), ("step", pa.int64()), ("variant", pa.string()), ("path", pa.string())]
    + [("alpha", pa.float64()), ("checkpoint", pa.string()), ("trainable_params", pa.int64())]
    + [(name, pa.float64()) for name in (*SCORE_COLUMNS, "front_share", "rounding_error", *PROBE_COLUMNS)]
    + [(name, pa.bool_()) for name in ("pareto", "chosen", "final")]
    + [(name, pa.string()) for name in ("status", "error", "trial", "trial_label", "point", "point_label")]
    + [(name, pa.string()) for name in ("variant_options", "target_tasks", "general_tasks")]
)
POOLED_SCHEMA = pa.schema([*SCHEMA, ("seeds", pa.int64()), ("target_sd", pa.float64()), ("general_sd", pa.float64())])


@dataclass
class ArenaResults:
    record: ArenaRecord
    rows: list[Row] = field(default_factory=list)
    """The base, and then every point of every trial."""
    pooled: list[Row] = field(default_factory=list)
    """The scored points, with a configuration's seeds as one."""
    benchmarks: list[Row] = field(default_factory=list)
    histories: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    spectra: pa.Table | None = None

    def failures(self) -> list[tuple[str, str]]:
        """The trials that lack a point, each with the cause."""
        return sorted({(x["trial_label"], x["error"] or "not run yet") for x in self.rows if x["status"] != "ok"})


def collect(store: Store, sweep: SweepRecord) -> list[ArenaResults]:
    return [_collect(store, sweep, arena) for arena in sweep.arenas]


def _collect(store: Store, sweep: SweepRecord, arena: ArenaRecord) -> ArenaResults:
    results = ArenaResults(arena, [_labels(store, arena, None, arena.base, None)])
    for trial in arena.trials:
        stored = trial.checkpoints[0].stored
        manifest = (store.read_json_in(stored, MANIFEST) if stored else None) or {}
        results.histories[trial.key] = manifest.get("history", [])
        results.rows += [_labels(store, arena, trial, point, manifest.get("step")) for point in trial.points]
    scores = {key: read_scores(store, arena, key) for key in {row["point"] for row in results.rows}}
    for row in results.rows:
        error = sweep.errors.get(arena.key if scores[arena.base.key] is None else row["trial"])
        row |= {"status": "failed" if error else "pending", "error": error}
    if (base := scores[arena.base.key]) is not None:
        _compare(store, sweep, results, base, [(row, x) for row in results.rows if (x := scores[row["point"]])])
    results.spectra = _spectra(store, arena, results.rows)
    return results


def _labels(store: Store, arena: ArenaRecord, trial: TrialRecord | None, point: PointRecord, steps: int | None) -> Row:
    row = dict.fromkeys(SCHEMA.names) | {"model": arena.model, "domain": arena.domain, "pareto": False, "chosen": False}
    row |= {"variant": point.variant, "path": point.path, "alpha": point.alpha, "final": point.step is None}
    row |= {"point": point.key, "point_label": point.label, "variant_options": json.dumps(point.options)}
    row |= {f"{role}_tasks": arena.tasks(role) for role in ROLES}
    if trial is None:
        base = {"algorithm": "base", "method": "base", "params": "{}", "step": 0, "trainable_params": 0}
        return row | base | {"trial": arena.key, "trial_label": "base"}
    checkpoint = next(x for x in trial.checkpoints if x.step == point.step)
    return row | {
        "algorithm": trial.algorithm,
        "method": trial.method,
        "params": json.dumps(trial.params),
        "seed": trial.seed,
        "step": point.step or steps,
        "checkpoint": store.address(checkpoint.stored) if checkpoint.stored else checkpoint.location,
        "trainable_params": trial.trainable_params,
        "trial": trial.key,
        "trial_label": trial.label,
    }


def _compare(
    store: Store, sweep: SweepRecord, results: ArenaResults, base: Scores, scored: list[tuple[Row, Scores]]
) -> None:
    arena = results.record
    tuned = [scores.values for row, scores in scored if row["final"] and row["alpha"] == 1]
    comparison = Comparison(arena, base.values, tuned)
    if comparison.without_gain:
        for row, _ in scored[1:]:
            row |= {"status": "failed", "error": f"no fine-tune raised the likelihood of {comparison.without_gain[0]}"}
        scored = scored[:1]
    for row, scores in scored:
        row |= comparison.figures(scores.values) | {
            "status": "ok",
            "error": None,
            "rounding_error": scores.rounding_error,
        }
        for role in ROLES:
            if details := [scores.details[x.name] for x in arena.benchmarks if x.role == role]:
                row |= {f"{role}_{rate}": fmean(one[rate] for one in details) for rate in _RATES}
        if arena.probe and (probed := store.read_json(probe_name(row["point"], arena.probe))):
            row |= probed["measures"]
        percent = comparison.in_percent(scores.values)
        labels = {name: row[name] for name in (*_TRIAL_LABELS, "point", "point_label")}
        for x in arena.benchmarks:
            about = {"benchmark": x.name, "role": x.role, "grader": x.grader, "questions": len(x.weights)}
            score = float(np.average(percent[x.name], weights=x.weights))
            results.benchmarks.append(labels | about | {"score": score} | scores.details[x.name])
    comparison.rank([row for row, _ in scored], [scores.values for _, scores in scored], sweep.max_drop)
    results.pooled = _pool(comparison, scored, sweep.max_drop)


def _pool(comparison: Comparison, scored: list[tuple[Row, Scores]], max_drop: float | None) -> list[Row]:
    """A question's scores are averaged over seeds, so an interval covers the questions, and `_sd` the seeds."""
    groups: dict[tuple[Any, ...], list[tuple[Row, Scores]]] = defaultdict(list)
    for row, scores in scored:
        groups[tuple(row[x] for x in ("algorithm", "trial_label", "params", "point_label", "path"))].append(
            (row, scores)
        )
    pooled: list[Row] = []
    values: list[PerQuestion] = []
    trials: dict[tuple[Any, ...], str] = {}
    for key, group in groups.items():
        rows = [row for row, _ in group]
        values.append({name: np.mean([x.values[name] for _, x in group], axis=0) for name in group[0][1].values})
        row = rows[0] | {"seeds": len(rows), "target_sd": None, "general_sd": None}
        if len(rows) > 1:
            averaged = [x for x in (*SCORE_COLUMNS, *PROBE_COLUMNS) if all(one[x] is not None for one in rows)]
            row |= (
                {x: fmean(one[x] for one in rows) for x in averaged} | comparison.figures(values[-1]) | {"seed": None}
            )
            row |= {f"{role}_sd": stdev(one[role] for one in rows) for role in ROLES if not np.isnan(row[role])}
        pooled.append(row | {"trial": trials.setdefault(key[:3], row["trial"])})
    comparison.rank(pooled, values, max_drop)
    return pooled


def _spectra(store: Store, arena: ArenaRecord, rows: list[Row]) -> pa.Table | None:
    tables, first = [], {(row["trial"], None if row["final"] else row["step"]): row for row in rows}
    for trial in arena.trials:
        for checkpoint in trial.checkpoints:
            table, row = read_spectra(store, checkpoint.key, arena.modules), first[trial.key, checkpoint.step]
            for column in map(SCHEMA.field, ("checkpoint", *_TRIAL_LABELS, "method", "step", "final")):
                table = table.append_column(column, pa.repeat(pa.scalar(row[column.name], column.type), len(table)))
            tables.append(table)
    return pa.concat_tables(tables) if any(map(len, tables)) else None


def as_table(rows: list[Row], schema: pa.Schema | None = None) -> pa.Table:
    """NaN is stored as null."""
    names = schema.names if schema else list(dict.fromkeys(name for row in rows for name in row))
    return pa.table({name: [None if (x := row.get(name)) != x else x for row in rows] for name in names}, schema)
