"""A Tune trial's driver. It takes no resources, so it never holds what its training or evaluation waits for."""

import pickle
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
import ray.tune
from ray.util.queue import Queue

from arena_ray.analysis.pareto import choose
from arena_ray.cluster.capacity import Slot
from arena_ray.cluster.failures import root_cause
from arena_ray.cluster.training import fit
from arena_ray.config.schema import Resources
from arena_ray.errors import ArenaError
from arena_ray.evaluation.record import ROLES, ArenaRecord
from arena_ray.evaluation.scores import Scores, quick_mean, read_scores
from arena_ray.evaluation.units import Point
from arena_ray.events import Failed, Note, Scored, Stepped
from arena_ray.planning.trial import Trial
from arena_ray.store.files import Store
from arena_ray.training.job import Job

OBJECTIVES = [f"{role}_select" for role in ROLES]


@dataclass(frozen=True)
class Context:
    """What every trial of a sweep shares."""

    store: Store
    arenas: dict[str, ArenaRecord]
    bases: dict[str, Point]
    slot: Slot
    resources: Resources
    max_drop: float | None
    pool: Any
    events: Queue

    def score(self, owner: str, arena: str, points: Sequence[Point]) -> Iterator[tuple[Point, Scores]]:
        """Each point as it is scored. A failure is reported, and the other points go on."""
        waiting = {self.pool.evaluate.remote(arena, point): point for point in points}
        while waiting:
            (done,), _ = ray.wait(list(waiting))
            point, error = waiting.pop(done), ray.get(done)
            if error or (scores := read_scores(self.store, self.arenas[arena], point.key)) is None:
                self.events.put(Failed(owner, f"{point.label}: {error or 'its verdicts were not stored'}"))
                continue
            self.events.put(
                Scored(owner, point.label, *(quick_mean(self.arenas[arena], scores, role) for role in ROLES))
            )
            yield point, scores


def run_trial(config: dict[str, Any], context: Context) -> None:
    trial: Trial = pickle.loads(config["trial"])
    try:
        if trial.job:
            _train(trial, trial.job, context)
        _evaluate(trial, context, ray.tune.report)
    except Exception as error:
        traceback.print_exc()
        context.events.put(Failed(trial.key, root_cause(error)))


def _train(trial: Trial, job: Job, context: Context) -> None:
    if job.is_done():
        return
    if isinstance(job.start, Job):
        _train(trial, job.start, context)
    key, events, own = trial.key, context.events, job is trial.job

    def on_step(step: int, steps: int, metrics: dict[str, float]) -> None:
        events.put(Stepped(key, step, steps, metrics if own else {}))

    fit(job, trial.points[0].engine, context.slot, context.resources, on_step, lambda text: events.put(Note(text, key)))
    if not job.is_done():
        raise ArenaError("training ended without its checkpoint")


def _evaluate(trial: Trial, context: Context, report: Callable[[dict[str, float]], None]) -> None:
    """Each report carries the objectives of the best point so far, so the last carries the trial's."""
    arena, selected = context.arenas[trial.arena], []
    zero = [0.0, 0.0]
    if context.max_drop is not None and not ray.get(
        context.pool.evaluate.remote(trial.arena, context.bases[trial.arena])
    ):
        base = read_scores(context.store, arena, arena.base.key)
        zero = [quick_mean(arena, base, role, selection=True) for role in ROLES] if base else zero
    for point, scores in context.score(trial.key, trial.arena, trial.points):
        if point.step is None:
            selected.append([quick_mean(arena, scores, role, selection=True) for role in ROLES])
        if selected:
            best = selected[choose([(x[0] - zero[0], x[1] - zero[1]) for x in selected], context.max_drop)]
            report({role: quick_mean(arena, scores, role) for role in ROLES} | dict(zip(OBJECTIVES, best, strict=True)))
