"""A sweep's results, from its plan and the store."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from arena_ray.analysis.probe import ProbeMeasures
from arena_ray.checkpoints.checkpoint import MANIFEST
from arena_ray.planning.plan import Arena, Plan, Point, Trial
from arena_ray.planning.rivals import CLASSIFIER, FEW_SHOT, NEAREST_ROW
from arena_ray.scoring.decision import Decision, Seeds, decide
from arena_ray.scoring.finer import drift_of, probability_of
from arena_ray.scoring.ranking import ranked
from arena_ray.scoring.rivals import CONSTANT, rivals_of
from arena_ray.scoring.rows import (
    BenchmarkRow,
    Labels,
    PointRow,
    PooledRow,
    RolloutRow,
    SpectrumRow,
    StepRow,
    describe_point,
    with_result,
)
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.columns import to_table
from arena_ray.store.files import Store
from arena_ray.training.snapshots import history_so_far, stored_rollouts
from arena_ray.training.steps import History
from arena_ray.work.decompose import read_spectra

Place = tuple[str, str, str, int | None]
"""Tells a sweep's points apart. Their keys do not: alpha 0 has the base's."""


@dataclass(frozen=True)
class ArenaResults:
    """All that is known of one model in one domain: its tables' rows, and the decision."""

    arena: Arena
    rows: list[PointRow]
    """The base, and then every point of every trial."""
    pooled: list[PooledRow]
    """The scored points, with an experiment's seeds as one."""
    benchmarks: list[BenchmarkRow]
    spectra: list[SpectrumRow]
    histories: Mapping[str, History]
    decision: Decision
    scorer: Scorer

    def pooled_row(self, seeds: Seeds) -> PooledRow:
        """Of one of the decision's entrants."""
        trial, point = seeds[0]
        described = trial.algorithm, trial.label, point.key, json.dumps(point.options)
        return next(x for x in self.pooled if (x.algorithm, x.trial_label, x.point, x.variant_options) == described)

    def row_of(self, trial: Trial, point: Point) -> PointRow:
        described = trial.key, point.key, json.dumps(point.options)
        return next(row for row in self.rows if (row.trial, row.point, row.variant_options) == described)

    def failures(self) -> list[tuple[str, str]]:
        """The trials that lack a point, each with the cause."""
        untrained = {trial.key for trial in self.arena.trials if not self.is_trained(trial)}
        lacking = [row for row in self.rows if row.status != "ok"]
        waits = {True: "not trained yet", False: "not scored yet"}
        has_seeds = len({trial.seed for trial in self.arena.trials} - {None}) > 1

        def name(row: PointRow) -> str:
            return row.trial_label + (f" seed={row.seed}" if has_seeds and row.seed is not None else "")

        return sorted({(name(row), row.error or waits[row.trial in untrained]) for row in lacking})

    def is_trained(self, trial: Trial) -> bool:
        return not trial.checkpoints[0].stored or bool(self.histories[trial.key])

    def seeds_of(self, row: PooledRow) -> list[str]:
        """The keys of the points that it averages."""
        if row.seeds == 1:
            return [row.point]
        return [key for key in self._pools[row.point] if key in self._scored]

    @cached_property
    def _scored(self) -> set[str]:
        return {row.point for row in self.rows if row.status == "ok"}

    @cached_property
    def _pools(self) -> dict[str, list[str]]:
        groups = ([point.key for _, point in seeds] for seeds in self.arena.pooled_points())
        return {key: keys for keys in groups for key in keys}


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


def history_table(store: Store, results: Sequence[ArenaResults]) -> pa.Table:
    """A trial that is still training has the steps up to its last saved state."""
    rows = []
    for arena in results:
        labels = {row.trial: Labels.of(row) for row in arena.rows}
        for trial in arena.arena.trials:
            checkpoint = trial.checkpoints[0]
            history = arena.histories[trial.key]
            if not history and checkpoint.stored:
                history = history_so_far(store, checkpoint.key)
            rows += [StepRow(labels[trial.key], step, metrics) for step, metrics in enumerate(history, 1)]
    table = to_table(StepRow, rows)
    for name in dict.fromkeys(name for row in rows for name in row.metrics):
        table = table.append_column(name, pa.array([row.metrics.get(name) for row in rows], pa.float64()))
    return table


def rollouts_table(store: Store, results: Sequence[ArenaResults]) -> pa.Table:
    """A trial that is still training has the steps up to its last saved state."""
    rows = []
    for arena in results:
        labels = {row.trial: Labels.of(row) for row in arena.rows}
        for trial in arena.arena.trials:
            if stored := trial.checkpoints[0].stored:
                rows += [RolloutRow(labels[trial.key], **vars(rollout)) for rollout in stored_rollouts(store, stored)]
    table = to_table(RolloutRow, rows)
    for name in dict.fromkeys(name for row in rows for name in row.parts):
        table = table.append_column(f"reward/{name}", pa.array([row.parts.get(name) for row in rows], pa.float64()))
    return table


def _collect(store: Store, plan: Plan, arena: Arena) -> ArenaResults:
    scorer = Scorer(store, arena).read_all()
    histories = dict(store.each(lambda trial: (trial.key, read_history(store, trial)), arena.trials))
    decision = decide(scorer, plan)
    has_base = scorer.score(arena.base.key).complete
    rows: dict[Place, PointRow] = {}
    points: dict[Place, Point] = {}
    for trial in (None, *arena.trials):
        for point in trial.points if trial else [arena.base]:
            row = describe_point(store, arena, trial, point, len(histories[trial.key]) or None if trial else None)
            result = scorer.score(point.key)
            asked = decision.asked.get(point.key)
            is_done = result.complete or (has_base and asked is not None and scorer.has_answered(point.key, asked))
            if error := result.failure if is_done else plan.errors.get(row.trial if has_base else arena.key):
                row = replace(row, status="failed", error=error)
            place = _place(trial, point)
            points[place] = point
            rows[place] = with_result(scorer, row, result) if is_done and not error else row
    pooled = ranked(scorer, plan, decision, list(_pooled(scorer, rows)))
    if decision.recommended:
        exported = rows[_place(*decision.recommended)].checkpoint
        pooled = [replace(row, checkpoint=exported) if row.recommended else row for row in pooled]
    scored = {place: (row, [points[place]]) for place, row in rows.items() if row.status == "ok"}
    rows.update(zip(scored, ranked(scorer, plan, decision, list(scored.values())), strict=True))
    benchmarks = [of_one for place in scored for of_one in _benchmark_rows(scorer, rows[place], decision.unfit)]
    spectra = list(_spectrum_rows(store, arena, list(rows.values())))
    return ArenaResults(arena, list(rows.values()), pooled, benchmarks, spectra, histories, decision, scorer)


def _place(trial: Trial | None, point: Point) -> Place:
    return trial.key if trial else "", point.variant, json.dumps(point.options), point.step


def read_history(store: Store, trial: Trial) -> History:
    stored = trial.checkpoints[0].stored
    manifest = store.read_json_in(stored, MANIFEST) if stored else None
    return manifest["history"] if manifest else []


def _pooled(scorer: Scorer, rows: Mapping[Place, PointRow]) -> Iterator[tuple[PooledRow, list[Point]]]:
    """A question's scores are averaged over the seeds."""
    first_trials = dict[str | None, str]()
    groups: list[Sequence[tuple[Trial | None, Point]]] = [[(None, scorer.arena.base)], *scorer.arena.pooled_points()]
    for group in groups:
        if not (scored := [seed for seed in group if rows[_place(*seed)].status == "ok"]):
            continue
        seeds = [rows[_place(*seed)] for seed in scored]
        points = [point for _, point in scored]
        trial = group[0][0]
        keys = [point.key for point in points]
        first = first_trials.setdefault(trial.experiment if trial else None, seeds[0].trial)
        pooled = replace(PooledRow(**vars(seeds[0]), seeds=len(seeds)), trial=first)
        if len(seeds) > 1:
            result = scorer.score(*keys)
            pooled = replace(
                pooled,
                seed=None,
                target=result.target,
                general=result.general,
                broken=result.broken,
                partial=not result.complete,
                questions=result.questions,
                target_sd=float(np.std([row.target.value for row in seeds], ddof=1)),
                general_sd=float(np.std([row.general.value for row in seeds], ddof=1)),
                general_drift=drift_of(scorer, keys),
                general_probe=ProbeMeasures(*np.mean([astuple(row.general_probe) for row in seeds], axis=0).tolist()),
                target_probe=ProbeMeasures(*np.mean([astuple(row.target_probe) for row in seeds], axis=0).tolist()),
            )
        yield pooled, points


def _benchmark_rows(scorer: Scorer, row: PointRow, unfit: Mapping[str, str]) -> Iterator[BenchmarkRow]:
    answers = scorer.by_question(row.point)
    for benchmark in scorer.arena.asked_of(row.point):
        verdicts = scorer.verdicts(row.point)[benchmark.name]
        terms = scorer.terms([benchmark])
        rivals = {rival.name: rival.score for rival in rivals_of(scorer, benchmark, row.point)}
        low, high = (np.nan, np.nan) if benchmark.kind.is_likelihood else scorer.interval(row.point, benchmark)
        score, delta = scorer.level([row.point], answers, terms)
        yield BenchmarkRow(
            labels=Labels.of(row),
            point=row.point,
            point_label=row.point_label,
            benchmark=benchmark.name,
            role=benchmark.role,
            grader=benchmark.grader,
            questions=int(verdicts.answered.sum()),
            measure=benchmark.measure or None,
            score=score,
            score_lo=low,
            score_hi=high,
            delta=delta,
            nats=scorer.nats([row.point], [benchmark]).value,
            constant=rivals.get(CONSTANT, np.nan),
            lookup=rivals.get(CLASSIFIER, rivals.get(NEAREST_ROW, np.nan)),
            few_shot=rivals.get(FEW_SHOT, np.nan),
            excluded=unfit.get(benchmark.name),
            probability=probability_of(scorer, row.point, benchmark),
            rates=verdicts.rates,
            other=verdicts.other,
            response_tokens=verdicts.response_tokens,
            confusions=json.dumps(list(map(vars, verdicts.confusions))) if benchmark.kind.of_labels else None,
            extras=verdicts.extras,
        )


def _spectrum_rows(store: Store, arena: Arena, rows: Sequence[PointRow]) -> Iterator[SpectrumRow]:
    by_checkpoint = {(row.trial, None if row.final else row.step): row for row in rows}
    for trial in arena.trials:
        for checkpoint in trial.checkpoints:
            row = by_checkpoint[trial.key, checkpoint.step]
            digest = store.weights_digest(checkpoint.stored) if checkpoint.stored else None
            for spectrum in read_spectra(store, checkpoint.key, arena.modules, digest):
                yield SpectrumRow(
                    spectrum=spectrum,
                    checkpoint=row.checkpoint,
                    labels=Labels.of(row),
                    method=row.method,
                    step=row.step,
                    final=row.final,
                )
