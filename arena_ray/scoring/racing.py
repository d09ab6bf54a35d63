"""A plan narrowed to the work that its race wants so far."""

from collections.abc import Mapping

from arena_ray.analysis.rules import Look
from arena_ray.planning.plan import Arena, Plan, Trial
from arena_ray.scoring.decision import decide, looks_of
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.files import Store
from arena_ray.tasks.graders.inference import LIKELIHOOD
from arena_ray.work.generate import ShardWork
from arena_ray.work.grade import Grading


def wanted(store: Store, plan: Plan) -> Plan:
    if not plan.evaluation.race:
        return plan
    arenas = []
    for arena in plan.arenas:
        asked = decide(Scorer(store, arena).read_all(), plan).asked
        arenas.append(arena.model_copy(update={"trials": [_narrowed(plan, arena, x, asked) for x in arena.trials]}))
    return plan.model_copy(update={"arenas": arenas})


def opening(plan: Plan, arena: Arena, trial: Trial) -> Trial:
    """With the work that it has before anything is known of it."""
    first = {point.key: looks_of(plan, arena)[0] for point in trial.points if point.step is None}
    return _narrowed(plan, arena, trial, first) if plan.evaluation.race else trial


def _narrowed(plan: Plan, arena: Arena, trial: Trial, asked: Mapping[str, Look]) -> Trial:
    """A target's likelihood is a share of the best point's gain, so every point answers all of it."""
    unwanted, size = set(), plan.evaluation.shard_size
    for point in (point for point in trial.points if point.key in asked):
        for benchmark in arena.benchmarks:
            if not (benchmark.role == "target" and benchmark.grader == LIKELIHOOD):
                needed = -(-asked[point.key][benchmark.name] // size)
                unwanted |= {(point.key, shard) for shard in benchmark.shards[needed:]}
    work = [
        x for x in trial.work if not (isinstance(x, Grading | ShardWork) and (x.model.key, x.shard.key) in unwanted)
    ]
    return trial.model_copy(update={"work": tuple(work)})
