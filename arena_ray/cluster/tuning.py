"""Ray Tune fans out the trials: those of a grid, or those that Optuna suggests."""

import pickle
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any
from uuid import uuid4

import ray
from ray import tune
from ray.tune.search.optuna import OptunaSearch

from arena_ray.cluster.capacity import on_this_node
from arena_ray.cluster.failures import root_cause
from arena_ray.cluster.trial import OBJECTIVES, Context, run_trial
from arena_ray.events import Failed
from arena_ray.planning.search import Search
from arena_ray.planning.trial import Trial

DRIVER_RESTARTS = 3


class _Suggestions(OptunaSearch):
    """Earlier suggestions are replayed first. Their results are stored, so Optuna learns them again at no cost."""

    def __init__(self, search: Search, prepare: Callable[[Trial], None]) -> None:
        remembered = search.remembered()
        seed = (int(search.key[:7], 16) + len(remembered)) % 2**32  # a resumed search must not draw its first again
        super().__init__(search.space, OBJECTIVES, ["max", "max"], points_to_evaluate=remembered, seed=seed)
        self._search, self._prepare, self._numbers = search, prepare, count()

    def suggest(self, trial_id: str) -> dict[str, Any]:
        choices = super().suggest(trial_id)
        trial = self._search.trial(choices)
        self._prepare(trial)
        self._search.remember(next(self._numbers), choices)
        return {"trial": pickle.dumps(trial)}

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        scored = result is not None and OBJECTIVES[0] in result
        super().on_trial_complete(trial_id, result if scored else None, error or not scored)

    def save(self, checkpoint_path: str) -> None:
        """The store holds the suggestions, so Tune need keep no copy of this searcher."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


def run_grid(context: Context, trials: Sequence[Trial]) -> None:
    _fit(context, {"trial": tune.grid_search([pickle.dumps(trial) for trial in trials])})


def run_search(context: Context, search: Search, prepare: Callable[[Trial], None]) -> None:
    _fit(context, {}, search_alg=_Suggestions(search, prepare), num_samples=search.budget)


def _fit(context: Context, space: dict[str, Any], **options: Any) -> None:
    shared, store, name = ray.put(context), context.store, f"tune-{uuid4().hex[:8]}"

    def trial(config: dict[str, Any]) -> None:
        run_trial(config, ray.get(shared))

    # A sliver of the node's own resource keeps each driver beside this process without taking a CPU.
    node = next(x for x in ray.nodes() if x["NodeID"] in on_this_node()["label_selector"].values())
    home = (
        "node:__internal_head__"
        if "node:__internal_head__" in node["Resources"]
        else f"node:{node['NodeManagerAddress']}"
    )
    tuner = tune.Tuner(
        tune.with_resources(trial, tune.PlacementGroupFactory([{home: 0.001}])),
        param_space=space,
        tune_config=tune.TuneConfig(
            max_concurrent_trials=context.resources.trials,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: trial.trial_id,
            **options,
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
        for result in tuner.fit():
            if result.error:
                context.events.put(Failed(pickle.loads(result.config["trial"]).key, root_cause(result.error)))
    finally:
        store.remove(f"ray/{name}")
