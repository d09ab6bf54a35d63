"""The rounds of a race: which questions each point must answer next, and the work that this takes."""

from collections.abc import Iterator, Mapping
from typing import Any

from arena_ray.analysis.rules import Rung
from arena_ray.planning.plan import Plan
from arena_ray.scoring.decision import Decision, decide
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.files import Store
from arena_ray.work.generate import ShardWork
from arena_ray.work.grade import Grading
from arena_ray.work.graph import Outcomes
from arena_ray.work.work import Work

Questions = Mapping[tuple[str, str], Rung]
"""How many of each benchmark's questions a point must answer, by its arena's key and its own. Any other answers all."""


def decisions(store: Store, plan: Plan, outcomes: Outcomes) -> dict[str, Decision]:
    """Returns how each arena's race stands, by the arena's key. A failed analysis rules out no point."""
    if not plan.evaluation.race:
        return {}
    analysis = {piece.name for piece in plan.work if piece.runs_on == "task"}
    plan = plan.with_errors({name: cause for name, cause in outcomes.items() if name not in analysis})
    return {arena.key: decide(Scorer(store, arena).read_all(), plan) for arena in plan.arenas}


def work_for(plan: Plan, questions: Questions) -> Iterator[Work[Any]]:
    """Yields all of the plan's work, less the shards that no point is asked yet."""
    size = plan.evaluation.shard_size
    for arena in plan.arenas:
        yield from arena.work
        starts = {shard: (x.name, number * size) for x in arena.benchmarks for number, shard in enumerate(x.shards)}
        for piece in (piece for trial in arena.trials for piece in trial.work):
            asked = questions.get((arena.key, piece.point))
            if asked and isinstance(piece, Grading | ShardWork) and piece.shard.key in starts:
                benchmark, start = starts[piece.shard.key]
                if start >= asked[benchmark]:
                    continue
            yield piece
