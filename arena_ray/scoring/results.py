"""A sweep's results, from its plan and the store."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np
import pyarrow as pa

from arena_ray.analysis.probe import ProbeMeasures
from arena_ray.checkpoints.checkpoint import MANIFEST
from arena_ray.planning.plan import Arena, Plan, Trial
from arena_ray.scoring.ranking import ranked
from arena_ray.scoring.rows import BenchmarkRow, Labels, PointRow, PooledRow, SpectrumRow, describe_point, with_result
from arena_ray.scoring.scorer import PointResult, Scorer
from arena_ray.store.columns import to_table
from arena_ray.store.files import Store
from arena_ray.training.snapshots import History
from arena_ray.work.decompose import read_spectra


@dataclass(frozen=True)
class ArenaResults:
    arena: Arena
    rows: list[PointRow]
    """The base, and then every point of every trial."""
    pooled: list[PooledRow]
    """The scored points, with an experiment's seeds as one."""
    benchmarks: list[BenchmarkRow]
    spectra: list[SpectrumRow]
    histories: Mapping[str, History]

    def failures(self) -> list[tuple[str, str]]:
        """The trials that lack a point, each with the cause."""
        return sorted({(row.trial_label, row.error or "not run yet") for row in self.rows if row.status != "ok"})


def collect(store: Store, plan: Plan) -> list[ArenaResults]:
    return [_collect(store, plan, arena) for arena in plan.arenas]


def as_tables(results: Sequence[ArenaResults]) -> dict[str, pa.Table]:
    """By the name of its file. A sweep without spectra has no such table."""
    benchmarks = [row for arena in results for row in arena.benchmarks]
    tables = {
        "results": to_table(PointRow, (row for arena in results for row in arena.rows)),
        "pooled": to_table(PooledRow, (row for arena in results for row in arena.pooled)),
        "benchmarks": to_table(BenchmarkRow, benchmarks),
    }
    for name in dict.fromkeys(name for row in benchmarks for name in row.extras):
        tables["benchmarks"] = tables["benchmarks"].append_column(name, [[row.extras.get(name) for row in benchmarks]])
    if spectra := [row for arena in results for row in arena.spectra]:
        tables["spectra"] = to_table(SpectrumRow, spectra)
    return tables


def _collect(store: Store, plan: Plan, arena: Arena) -> ArenaResults:
    scorer, histories = Scorer(store, arena), {trial.key: _history(store, trial) for trial in arena.trials}
    rows = [describe_point(store, arena, None, arena.base, None)]
    for trial in arena.trials:
        rows += [
            describe_point(store, arena, trial, point, len(histories[trial.key]) or None) for point in trial.points
        ]
    has_base, scored = scorer.score(arena.base.key).complete, {}
    for place, row in enumerate(rows):
        result = scorer.score(row.point)
        error = result.failure if result.complete else plan.errors.get(row.trial if has_base else arena.key)
        if result.complete and not error:
            scored[place] = with_result(store, scorer, row, result), result
        elif error:
            rows[place] = replace(row, status="failed", error=error)
    for place, row in zip(scored, ranked(scorer, list(scored.values()), plan.max_drop), strict=True):
        rows[place] = row
    pooled = ranked(scorer, list(_pooled(scorer, [row for row, _ in scored.values()])), plan.max_drop)
    benchmarks = [found for row, result in scored.values() for found in _benchmark_rows(scorer, row, result)]
    return ArenaResults(arena, rows, pooled, benchmarks, list(_spectrum_rows(store, arena, rows)), histories)


def _history(store: Store, trial: Trial) -> History:
    stored = trial.checkpoints[0].stored
    manifest = store.read_json_in(stored, MANIFEST) if stored else None
    return manifest["history"] if manifest else []


def _pooled(scorer: Scorer, rows: Sequence[PointRow]) -> Iterator[tuple[PooledRow, PointResult]]:
    """A question's scores are averaged over seeds, so an interval covers the questions, and `_sd` the seeds."""
    experiments = {trial.key: trial.experiment for trial in scorer.arena.trials}
    groups, first_trials = defaultdict(list), dict[str | None, str]()
    for row in rows:
        first_trials.setdefault(experiments.get(row.trial), row.trial)
        groups[experiments.get(row.trial), row.variant, row.variant_options, row.final or row.point_label].append(row)
    for (experiment, *_), seeds in groups.items():
        result = scorer.score(*(row.point for row in seeds))
        pooled = replace(PooledRow(**vars(seeds[0]), seeds=len(seeds)), trial=first_trials[experiment])
        if len(seeds) > 1:
            pooled = replace(
                pooled,
                seed=None,
                target=result.target,
                general=result.general,
                target_sd=float(np.std([row.target.value for row in seeds], ddof=1)),
                general_sd=float(np.std([row.general.value for row in seeds], ddof=1)),
                general_probe=ProbeMeasures(*np.mean([astuple(row.general_probe) for row in seeds], axis=0).tolist()),
                target_probe=ProbeMeasures(*np.mean([astuple(row.target_probe) for row in seeds], axis=0).tolist()),
            )
        yield pooled, result


def _benchmark_rows(scorer: Scorer, row: PointRow, result: PointResult) -> Iterator[BenchmarkRow]:
    for benchmark in scorer.arena.benchmarks:
        verdicts = scorer.verdicts(row.point)[benchmark.name]
        yield BenchmarkRow(
            labels=Labels.of(row),
            point=row.point,
            point_label=row.point_label,
            benchmark=benchmark.name,
            role=benchmark.role,
            grader=benchmark.grader,
            questions=len(benchmark.weights),
            score=scorer.benchmark_score(result, benchmark.name, benchmark.weights),
            rates=verdicts.rates,
            response_tokens=verdicts.response_tokens,
            confusions=json.dumps(list(map(vars, verdicts.confusions))) if benchmark.grader == "label" else None,
            extras=verdicts.extras,
        )


def _spectrum_rows(store: Store, arena: Arena, rows: Sequence[PointRow]) -> Iterator[SpectrumRow]:
    by_checkpoint = {(row.trial, None if row.final else row.step): row for row in rows}
    for trial in arena.trials:
        for checkpoint in trial.checkpoints:
            row = by_checkpoint[trial.key, checkpoint.step]
            stamp = store.stamp_of(checkpoint.stored) if checkpoint.stored else None
            for spectrum in read_spectra(store, checkpoint.key, arena.modules, stamp):
                yield SpectrumRow(
                    spectrum=spectrum,
                    checkpoint=row.checkpoint,
                    labels=Labels.of(row),
                    method=row.method,
                    step=row.step,
                    final=row.final,
                )
