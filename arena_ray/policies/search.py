"""A search: Optuna extends a plan by a few trials at a time, from the scores of those so far."""

from typing import Any

from arena_ray.config import grid
from arena_ray.config.grid import Range
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.plan import Arena, Plan, Trial
from arena_ray.planning.planner import plan_trials
from arena_ray.policies.grid import Grid, cost_of
from arena_ray.scoring.decision import gain_and_loss
from arena_ray.scoring.scorer import Scorer
from arena_ray.store import older
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.training.settings import ALGORITHMS
from arena_ray.work.cost import Cost
from arena_ray.work.graph import Graph

Choices = dict[str, Any]
"""By axis: a number from a range, or the place of a value in a list."""


class Search(Grid):
    """Each suggestion follows from the stored choices and scores. So a search resumes, and can be extended."""

    def __init__(self, inputs: Inputs, store: Store, plan: Plan) -> None:
        super().__init__(store, plan)
        self._inputs, self._sweep, arena = inputs, inputs.config.sweep, plan.arenas[0]
        self.key = self._key_of(plan.config, arena)
        self.plan = plan.model_copy(update={"uses": [self.key]})
        self._scorer, self._tried = Scorer(store, arena), list[tuple[Choices, Trial]]()
        stored = store.read_json(f"searches/{self.key}.json") or self._taken_over()
        for choices in stored["choices"][: self._sweep.trials] if stored else ():
            self._add(older.upgrade_choices(choices))

    def _key_of(self, config: dict[str, Any], arena: Arena) -> str:
        space = {name: config[name] for name in ("algorithm", "seed", "methods", "sft", "grpo", "variants")}
        shards = [shard for x in arena.benchmarks if x.role != "behaviour" for shard in x.shards]
        data = self._inputs.training_set(self.plan.arenas[0].domain, self._inputs.candidates[0].train)
        return key_of(space, arena.base.key, shards, data.digest)

    def _taken_over(self) -> dict[str, Any] | None:
        """The choices of this sweep's last run, if it searched the same trials and scored them in another way."""
        if (earlier := Plan.load(self._store, self.plan.name)) is None:
            return None
        used = {run.algorithm for x in self._inputs.candidates for run in (x.train, x.sft_start) if run}
        config = self.plan.config | {name: earlier.config[name] for name in ALGORITHMS if name not in used}
        if stored := self._store.read_json(f"searches/{self._key_of(config, earlier.arenas[0])}.json"):
            self._store.write_json(f"searches/{self.key}.json", stored)
        return stored

    @property
    def trials_left(self) -> int:
        return (self._sweep.trials or 0) - len(self._tried)

    def next(self) -> Graph:
        """Once the trials so far are scored, as many more as may train at once."""
        while (not self._tried or not (graph := super().next())) and self.trials_left:
            objectives = self.objectives()
            for _ in range(min(self._sweep.resources.trials, self.trials_left)):
                self._add(self._suggest(objectives))
            self._store.write_json(f"searches/{self.key}.json", {"choices": [choices for choices, _ in self._tried]})
        return graph

    def cost_later(self) -> Cost:
        so_far = sum((cost_of(piece) for _, trial in self._tried for piece in trial.work), Cost())
        return super().cost_later() + so_far * (self.trials_left / len(self._tried))

    def _races_now(self) -> bool:
        return not self.trials_left

    def _add(self, choices: Choices) -> None:
        def chosen(name: str, axis: list[Any] | Range) -> list[Any]:
            return [axis[choices[name]] if isinstance(axis, list) else choices[name]]

        (candidate,), (arena, *others) = grid.candidates(self._sweep, chosen), self.plan.arenas
        (trial,) = plan_trials(self._inputs, self._store, arena, candidate)
        self.plan = self.plan.model_copy(update={"arenas": [arena.with_trials([trial]), *others]})
        self._tried.append((choices, trial))

    def objectives(self) -> list[tuple[float, float] | None]:
        self._scorer.refresh(self.plan.arenas[0])
        return [gain_and_loss(self._scorer, self.plan, trial) for _, trial in self._tried]

    def _suggest(self, objectives: list[tuple[float, float] | None]) -> Choices:
        """The study is made anew each time, since a new trial can change the scale of a likelihood for all of them."""
        import optuna

        sampler = optuna.samplers.TPESampler(seed=(int(self.key[:7], 16) + len(self._tried)) % 2**32)
        study = optuna.create_study(directions=["maximize", "minimize"], sampler=sampler)
        for (choices, _), scores in zip(self._tried, objectives, strict=False):
            study.enqueue_trial(choices)
            earlier = self._ask(study)
            if scores:
                study.tell(earlier, scores)
        return self._ask(study).params

    def _ask(self, study: Any) -> Any:
        """An Optuna trial, with a value for each axis of the method that it picks."""
        suggestion = study.ask()

        def choose(name: str, axis: list[Any] | Range) -> list[Any]:
            if isinstance(axis, list):
                return [axis[suggestion.suggest_categorical(name, range(len(axis)))]]
            whole = isinstance(axis.low, int) and isinstance(axis.high, int)
            suggest = suggestion.suggest_int if whole else suggestion.suggest_float
            return [suggest(name, axis.low, axis.high, log=axis.log)]

        grid.candidates(self._sweep, choose)
        return suggestion
