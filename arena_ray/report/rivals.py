"""A model against what needs no fine-tune, in words and as a table."""

from collections.abc import Iterator

from arena_ray.planning.plan import PlannedBenchmark
from arena_ray.planning.rivals import EARLIER_MODEL
from arena_ray.report.formats import Table
from arena_ray.report.naming import full_name, interval, number, task_name, unit_of
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rivals import Rival, rivals_of
from arena_ray.scoring.rows import PointRow


def _by_target(results: ArenaResults, row: PointRow) -> Iterator[tuple[PlannedBenchmark, list[Rival]]]:
    for target in results.arena.of_role("target"):
        if rivals := rivals_of(results.scorer, target, row.point):
            yield target, rivals


def against_the_best_rival(results: ArenaResults, row: PointRow) -> Iterator[str]:
    """Yields a sentence for each target. A rival that the model does not clearly beat counts before any other."""
    for target, rivals in _by_target(results, row):
        untrained = [rival for rival in rivals if rival.name != EARLIER_MODEL]
        if not untrained:
            continue
        rival = max(untrained, key=lambda rival: (not rival.is_beaten, rival.score))
        if rival.is_beaten:
            standing = f"This model is clearly ahead, by {rival.lead.value:.0f} points."
        elif rival.lead.hi < 0:
            standing = "That is clearly better, so you may not need a fine-tune."
        else:
            standing = "This model is not clearly ahead, so you may not need a fine-tune."
        score = number(rival.score, ".0f") + unit_of(target)
        yield f"With no fine-tune, {rival.name} gets {score} on {task_name(target.name)}. {standing}"


def rivals_table(results: ArenaResults, row: PointRow) -> Table | None:
    cells = [
        [target.name, rival.name, number(rival.score), number(rival.lead.value, "+.1f"), interval(rival.lead)]
        for target, rivals in _by_target(results, row)
        for rival in rivals
    ]
    header = ["benchmark", "rival", "its score", "this model's lead", "95% interval"]
    note = "The rivals need no new training, and answer the same questions."
    return Table("rivals", f"The rivals of {full_name(row)}", header, cells, note) if cells else None
