"""Each task of a sequence after each of its stages."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isnan
from typing import Annotated

import numpy as np

from arena_ray.config.continuation import StageRecord
from arena_ray.planning.plan import Arena, PlannedBenchmark
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow
from arena_ray.scoring.scorer import token_probability

GENERAL, BASE_GENERAL, BROKEN = "general", "base_general", "broken"


@dataclass(frozen=True)
class StageRow:
    """`load_results(table="stages")`"""

    stage: Annotated[int, "The stage after which the model was scored, from 1"]
    name: Annotated[str, "That stage's sweep or file"]
    benchmark: Annotated[
        str,
        "A task's benchmark, `general`, `base_general` for the base's score on that stage's general questions, or "
        "`broken` for the percentage of broken replies",
    ]
    score: Annotated[float, "The score of the model that the stage gave"]


def _score(results: ArenaResults, point_key: str, benchmark: PlannedBenchmark) -> float:
    """A likelihood keeps the scale that it had as a target, though it is now held against the earlier model."""
    scorer = results.scorer
    if benchmark.kind.is_likelihood:
        nats = scorer.verdicts(point_key)[benchmark.name].values
        return float(token_probability(np.average(nats, weights=benchmark.weights)))
    score, _ = scorer.level([point_key], scorer.by_question(point_key), scorer.terms([benchmark]))
    return score


def _comparable_tasks(arena: Arena) -> list[PlannedBenchmark]:
    """Agreement is with the model of the stage before. So it means something else at each later stage."""
    recorded = {name for stage in arena.stages for name in stage.scores}
    earlier = [x for x in arena.of_role("earlier") if not (x.kind.measures_agreement and x.name in recorded)]
    return [*earlier, *arena.of_role("target")]


def scores_of(results: ArenaResults, row: PointRow) -> dict[str, float]:
    """Returns those that are known."""
    scores = {task.name: _score(results, row.point, task) for task in _comparable_tasks(results.arena)}
    base = next(other for other in results.rows if other.is_base)
    scores |= {GENERAL: row.general.value, BASE_GENERAL: base.general.value, BROKEN: row.broken}
    return {name: score for name, score in scores.items() if not isnan(score)}


def earlier_stages(results: ArenaResults) -> list[StageRecord]:
    """A task that came as a file has no recorded score. This sweep's own scores of the earlier model fill that in."""
    arena = results.arena
    if not arena.stages:
        return []
    *others, last = arena.stages
    tasks = [task for task in _comparable_tasks(arena) if task.role == "earlier"]
    measured = {task.name: _score(results, arena.base.key, task) for task in tasks}
    known = {name: score for name, score in measured.items() if not isnan(score)}
    return [*others, last.model_copy(update={"scores": known | last.scores})]


def stage_rows(sweep: str, results: ArenaResults, row: PointRow | None) -> Iterator[StageRow]:
    """`row` is the point that stands for the last stage. A sweep with no earlier stage has no rows."""
    scores = [(stage.name, stage.scores) for stage in earlier_stages(results)]
    if scores and row:
        scores.append((sweep, scores_of(results, row)))
    for number, (name, by_benchmark) in enumerate(scores, 1):
        yield from (StageRow(number, name, *entry) for entry in by_benchmark.items())


def standing_for_the_stage(results: ArenaResults) -> PointRow | None:
    """Returns the recommended point. If there is none, it returns the one that gained most on the selection half."""
    if results.decision.recommended:
        return results.row_of(*results.decision.recommended)
    scored = [row for row in results.rows if row.status == "ok" and row.final and not row.is_base]
    return max(scored, key=lambda row: row.target.select_delta, default=None)
