"""A model against what needs no fine-tune, in words and as a table."""

from collections.abc import Iterator

from arena_ray.planning.plan import PlannedBenchmark
from arena_ray.report.formats import Table
from arena_ray.report.naming import in_its_unit, interval, number, task_name
from arena_ray.scoring.results import ArenaResults
from arena_ray.scoring.rivals import Rival, rivals_of
from arena_ray.scoring.rows import PointRow


def _by_target(results: ArenaResults, row: PointRow) -> Iterator[tuple[PlannedBenchmark, list[Rival]]]:
    for target in results.arena.of_role("target"):
        if rivals := rivals_of(results.scorer, target, row.point):
            yield target, rivals


def rivals_scores(results: ArenaResults, row: PointRow, target: PlannedBenchmark) -> str | None:
    rivals = rivals_of(results.scorer, target, row.point)
    scores = ", ".join(f"{rival.name} {in_its_unit(rival.score, target)}" for rival in rivals)
    return f"without a fine-tune: {scores}" if rivals else None


def unbeaten_rivals(results: ArenaResults, row: PointRow) -> Iterator[str]:
    """Yields a sentence for each target on which the model does not clearly beat its strongest rival."""
    for target, rivals in _by_target(results, row):
        if unbeaten := [rival for rival in rivals if not rival.is_beaten]:
            rival = max(unbeaten, key=lambda rival: rival.score)
            own = rival.score + rival.lead.value
            scores = f"{in_its_unit(rival.score, target)} against this model's {in_its_unit(own, target)}"
            if rival.lead.hi < 0:
                finding = f"{rival.name} does better: {scores}."
            else:
                finding = f"{rival.name} may be as good: {scores}, a difference that could be chance."
            yield f"On {task_name(target.name)}, {finding} You may not need a fine-tune."


def rivals_table(results: ArenaResults, row: PointRow) -> Table | None:
    cells = [
        [target.name, rival.name, number(rival.score), number(rival.lead.value, "+.1f"), interval(rival.lead)]
        for target, rivals in _by_target(results, row)
        for rival in rivals
    ]
    header = ["benchmark", "rival", "its score", "this model's lead", "95% interval"]
    note = "The rivals need no fine-tune, and answer the same questions."
    return Table("rivals", "Against its rivals", header, cells, note) if cells else None
