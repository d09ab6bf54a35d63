"""Ray Tune fans out the trials, and restarts a driver that is lost."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any
from uuid import uuid4

import ray
from ray import tune
from ray.tune.search import Searcher

from arena_ray.cluster.connection import environment
from arena_ray.cluster.failures import root_cause
from arena_ray.cluster.ray_internals import own_node_resource
from arena_ray.cluster.trial import Context, run_trial
from arena_ray.events import Failed
from arena_ray.planning.plan import Trial

DRIVER_RESTARTS = 3


class _Trials(Searcher):
    """Asks for a trial only when one can start, so that a search suggests it from all the scores so far."""

    def __init__(self, trials: Iterator[Trial], on_end: Callable[[Trial], None]) -> None:
        super().__init__()
        self._trials, self._on_end, self._running = trials, on_end, dict[str, Trial]()

    def suggest(self, trial_id: str) -> dict[str, bytes] | str:
        if (trial := next(self._trials, None)) is None:
            return Searcher.FINISHED
        self._running[trial_id] = trial
        return {"trial": pickle.dumps(trial)}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        self._on_end(self._running.pop(trial_id))

    def save(self, checkpoint_path: str) -> None:
        """A sweep resumes from the store, so Tune need keep no copy of this searcher."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


def run_trials(context: Context, trials: Iterator[Trial], on_trained: Callable[[Trial], None] | None) -> None:
    """With `on_trained`, a trial ends with its training and is handed to that. Without, it waits for its scores."""
    waits_for_scores = on_trained is None
    shared, store, name = ray.put(context), context.store, f"tune-{uuid4().hex[:8]}"

    def trial(config: dict[str, bytes]) -> None:
        run_trial(pickle.loads(config["trial"]), ray.get(shared), waits_for_scores)

    tuner = tune.Tuner(
        # A sliver of the node's own resource keeps each driver beside this process without taking a CPU.
        tune.with_resources(trial, tune.PlacementGroupFactory([{own_node_resource(): 0.001}])),
        tune_config=tune.TuneConfig(
            search_alg=_Trials(trials, on_trained or (lambda trial: None)),
            num_samples=-1,
            max_concurrent_trials=context.resources.trials,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
        ),
        run_config=tune.RunConfig(
            name=name,
            storage_path=f"{store.root}/ray",
            storage_filesystem=store.fs,
            failure_config=tune.FailureConfig(max_failures=DRIVER_RESTARTS),
            verbose=0,
        ),
    )
    try:
        with environment({"TUNE_MAX_PENDING_TRIALS_PG": str(context.resources.trials)}):  # or they start one by one
            results = tuner.fit()
        for result in results:
            if result.error:
                context.events.put(Failed(pickle.loads(result.config["trial"]).key, root_cause(result.error)))
    finally:
        store.remove(f"ray/{name}")
