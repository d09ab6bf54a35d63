"""Each task of a sequence after each of its stages."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isnan
from typing import Annotated

from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rows import PointRow

GENERAL, BROKEN = "general", "broken"


@dataclass(frozen=True)
class StageRow:
    """`load_results(table="stages")`"""

    stage: Annotated[int, "The stage after which the model was scored, from 1"]
    name: Annotated[str, "That stage's sweep or file"]
    benchmark: Annotated[str, "A task's benchmark, `general`, or `broken` for the percentage of broken replies"]
    score: Annotated[float, "The score of the model that the stage gave"]


def scores_of(results: ArenaResults, row: PointRow) -> dict[str, float]:
    own = (x for x in results.benchmarks if x.point == row.point and x.role in ("earlier", "target"))
    return {x.benchmark: x.score for x in own} | {GENERAL: row.general.value, BROKEN: row.broken}


def stage_rows(sweep: str, results: ArenaResults, row: PointRow | None) -> Iterator[StageRow]:
    """`row` is the point that stands for the last stage. A sweep with no earlier stage has no rows."""
    arena, scorer = results.arena, results.scorer
    if not arena.stages:
        return
    scores = [(stage.name, dict(stage.scores)) for stage in arena.stages]
    for benchmark in arena.of_role("earlier"):  # the earlier model has answered these in this sweep too
        score, _ = scorer.level([arena.base.key], scorer.by_question(arena.base.key), scorer.terms([benchmark]))
        scores[-1][1][benchmark.name] = score
    if row:
        scores.append((sweep, scores_of(results, row)))
    for number, (name, by_benchmark) in enumerate(scores, 1):
        yield from (StageRow(number, name, *entry) for entry in by_benchmark.items() if not isnan(entry[1]))


def standing_for_the_stage(results: ArenaResults) -> PointRow | None:
    """Returns the recommended point. If there is none, it returns the one that gained most on the selection half."""
    if results.decision.recommended:
        return results.row_of(*results.decision.recommended)
    scored = [row for row in results.rows if row.status == "ok" and row.final and not row.is_base]
    return max(scored, key=lambda row: row.target.select_delta, default=None)
