"""Ray Tune fans out the training runs, restarts a driver that is lost, and is told each trial's scores.

A trial's driver takes no resources, so it never holds what its training or scoring waits for.
"""

import pickle
import time
import traceback
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import ray
from ray import tune
from ray.tune.search import Searcher
from ray.util.queue import Queue

from arena_ray.cluster.capacity import Slot
from arena_ray.cluster.connection import environment
from arena_ray.cluster.failures import root_cause
from arena_ray.cluster.ray_internals import keep_credentials_out_of_tune, own_node_resource
from arena_ray.config.schema import Resources
from arena_ray.errors import ArenaError
from arena_ray.events import Done, Event, Failed, Note, Stepped
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.work.work import Work

DRIVER_RESTARTS = 3
POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Context:
    """What every trial of a sweep shares."""

    store: Store
    slot: Slot
    resources: Resources
    events: Queue
    fit: Callable[..., None]
    """Runs a training, as `cluster.training.fit` does."""


def _drive(training: Work[Any], scores_name: str, context: Context) -> None:
    store, events, name = context.store, context.events, training.name
    try:
        on_step, say = (lambda *step: events.put(Stepped(name, *step))), (lambda text: events.put(Note(text, name)))
        context.fit(training, context.slot, context.resources, on_step, say)
        if not training.is_done(store):
            raise ArenaError("training ended without its checkpoint")
        events.put(Done(name))
    except Exception as error:
        traceback.print_exc()
        events.put(Failed(name, root_cause(error)))
    while (told := store.read_json(scores_name)) is None:
        time.sleep(POLL_SECONDS)
    tune.report(told["scores"])


class Trials(Searcher):
    """Tune's source of trials, which the runner fills from another thread as runs become ready.

    A trial gives up its place when it is trained, and ends when it is scored.
    """

    def __init__(self, context: Context, tell: Callable[[Event], None]) -> None:
        super().__init__()
        self._context, self._tell, self._folder = context, tell, f"ray/tune-{uuid4().hex[:8]}"
        self._waiting, self._is_complete = deque[Work[Any]](), False
        self._names: dict[str, str] = {}
        self._training, self._trained = set[str](), set[str]()

    def add(self, training: Work[Any]) -> None:
        self._waiting.append(training)

    def give_up_places(self, names: Collection[str], is_last: bool) -> None:
        self._trained |= self._training.intersection(names)
        self._training.difference_update(names)
        self._is_complete = is_last

    def awaiting_scores(self) -> list[str]:
        return list(self._trained)

    def report(self, name: str, scores: dict[str, float]) -> None:
        self._context.store.write_json(self._scores_name(name), {"scores": scores})
        self._trained.discard(name)

    def close(self) -> None:
        """Start no more trials, and keep none waiting."""
        self._is_complete = True
        for name in self._trained | self._training:
            self.report(name, {})

    def _scores_name(self, name: str) -> str:
        return f"{self._folder}/scores-{key_of(name)}.json"

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        if self._is_complete:
            return Searcher.FINISHED
        if not self._waiting or len(self._training) >= self._context.resources.trials:
            return None
        training = self._waiting.popleft()
        self._names[trial_id] = training.name
        self._training.add(training.name)
        return {"training": pickle.dumps(training), "scores": self._scores_name(training.name)}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if error:
            self._tell(Failed(self._names[trial_id], f"its driver was lost {DRIVER_RESTARTS + 1} times"))

    def save(self, checkpoint_path: str) -> None:
        """A sweep resumes from the store, so Tune need keep no copy of this searcher."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def run(self) -> None:
        """Until every trial has ended."""
        shared, store, at_once = ray.put(self._context), self._context.store, self._context.resources.trials

        def trial(config: dict[str, Any]) -> None:
            _drive(pickle.loads(config["training"]), config["scores"], ray.get(shared))

        keep_credentials_out_of_tune()
        tuner = tune.Tuner(
            # A sliver of the node's own resource keeps each driver beside this process without taking a CPU.
            tune.with_resources(trial, tune.PlacementGroupFactory([{own_node_resource(): 0.001}])),
            tune_config=tune.TuneConfig(
                search_alg=self,
                num_samples=-1,
                max_concurrent_trials=4 * at_once,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name=self._folder.removeprefix("ray/"),
                storage_path=f"{store.root}/ray",
                storage_filesystem=store.fs,
                failure_config=tune.FailureConfig(max_failures=DRIVER_RESTARTS),
                verbose=0,
            ),
        )
        try:
            with environment({"TUNE_MAX_PENDING_TRIALS_PG": str(at_once)}):  # or they start one by one
                tuner.fit()
        finally:
            store.remove(self._folder)
