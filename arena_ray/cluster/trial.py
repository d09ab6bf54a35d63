"""A trial's driver. It takes no resources, so it never holds what its training or scoring waits for."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.queue import Queue

from arena_ray.cluster.capacity import Slot
from arena_ray.cluster.failures import root_cause
from arena_ray.config.schema import Resources
from arena_ray.errors import ArenaError
from arena_ray.events import Failed, Graded, Note, Stepped
from arena_ray.planning.plan import Arena, Trial
from arena_ray.store.files import Store
from arena_ray.work.work import Work, missing


@dataclass(frozen=True)
class Context:
    """What every trial of a sweep shares."""

    store: Store
    slot: Slot
    resources: Resources
    pool: Any
    events: Queue
    fit: Callable[..., None]
    """Runs a training, as `cluster.training.fit` does."""


def run_trial(trial: Trial, context: Context, waits_for_scores: bool) -> None:
    try:
        for training in trial.trainings:
            _train(training, trial.key, context)
        if waits_for_scores:
            grade([trial], context)
    except Exception as error:
        traceback.print_exc()
        context.events.put(Failed(trial.key, root_cause(error)))


def _train(training: Work[Any], owner: str, context: Context, is_start: bool = False) -> None:
    if training.is_done(context.store):
        return
    events = context.events
    for start in (need for need in training.needs if need.runs_on == "workers"):
        _train(start, owner, context, is_start=True)
    if lessons := missing(context.store, (need for need in training.needs if need.runs_on == "engine")):
        events.put(Note("waits for the text that it trains on to be generated", owner))
        if error := ray.get(context.pool.finish.remote(lessons)):
            raise ArenaError(error)

    def on_step(step: int, steps: int, metrics: dict[str, float]) -> None:
        events.put(Stepped(owner, step, steps, {} if is_start else metrics))

    context.fit(training, context.slot, context.resources, on_step, lambda text: events.put(Note(text, owner)))
    if not training.is_done(context.store):
        raise ArenaError("training ended without its checkpoint")


def grade(owners: Sequence[Arena | Trial], context: Context) -> None:
    """Trials' points, or an arena's base. A failure is reported, and the other points go on."""
    waiting = {}
    for owner in owners:
        by_point = defaultdict(list)
        for piece in owner.work:
            if piece.runs_on in ("graders", "engine"):
                by_point[piece.point].append(piece)
        for point in owner.points if isinstance(owner, Trial) else [owner.base]:
            if point.key in by_point:
                waiting[context.pool.finish.remote(by_point[point.key])] = owner.key, point, by_point[point.key]
    while waiting:
        (done,), _ = ray.wait(list(waiting))
        key, point, work = waiting.pop(done)
        try:
            error = ray.get(done)
        except RayError as failure:  # the pool itself is lost
            error = root_cause(failure)
        names = tuple(piece.name for piece in work)
        context.events.put(Failed(key, f"{point.label}: {error}", names) if error else Graded(key, point.key))


def grade_if_trained(trial: Trial, context: Context) -> None:
    """One whose training failed has been reported."""
    try:
        if not missing(context.store, trial.trainings):
            grade([trial], context)
    except (OSError, ArenaError) as error:
        context.events.put(Failed(trial.key, root_cause(error)))
