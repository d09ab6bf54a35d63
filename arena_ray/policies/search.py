"""A search: Optuna extends a plan by a few trials at a time, from the scores of those so far."""

from typing import Any

from arena_ray.config import grid
from arena_ray.config.grid import Range
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.plan import ROLES, Arena, Plan
from arena_ray.planning.planner import plan_trials
from arena_ray.policies.automatic import Automatic
from arena_ray.policies.budget import Budget, cost_of
from arena_ray.scoring.decision import gain_and_loss
from arena_ray.scoring.scorer import Scorer
from arena_ray.store import older
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.training.settings import ALGORITHMS
from arena_ray.work.cost import Cost
from arena_ray.work.graph import Graph, with_needs
from arena_ray.work.work import Work

Choices = dict[str, Any]
"""By axis: a number from a range, or the place of a value in a list."""


class Search(Automatic):
    """Each suggestion follows from the stored choices and scores. So a search resumes, and can be extended."""

    def __init__(self, inputs: Inputs, store: Store, budget: Budget) -> None:
        super().__init__(inputs, store, budget, [])
        self._sweep, arena = inputs.config.sweep, self.plan.arenas[0]
        self.key = self._key_of(self.plan.config, arena)
        self.plan = self.plan.model_copy(update={"uses": [*self.plan.uses, self.key]})
        self._scorer, self._tried, self._most = Scorer(store, arena), list[Choices](), self._sweep.trials or 0
        stored = store.read_json(f"searches/{self.key}.json") or self._taken_over()
        for choices in stored["choices"][: self._sweep.trials] if stored else ():
            self._add(older.upgrade_choices(choices))
        self._settle()

    def _key_of(self, config: dict[str, Any], arena: Arena) -> str:
        space = {name: config[name] for name in ("algorithm", "seed", "methods", "sft", "grpo", "variants")}
        shards = [shard for x in arena.benchmarks if x.role in ROLES for shard in x.shards]
        data = self.inputs.training_set(self.plan.arenas[0].domain, self.inputs.candidates[0].train)
        return key_of(space, arena.base.key, shards, data.digest)

    def _taken_over(self) -> dict[str, Any] | None:
        """The choices of this sweep's last run, if it searched the same trials and scored them in another way."""
        if (earlier := Plan.load(self._store, self.plan.name)) is None:
            return None
        used = {run.algorithm for x in self.inputs.candidates for run in (x.train, x.sft_start) if run}
        config = self.plan.config | {name: earlier.config[name] for name in ALGORITHMS if name not in used}
        config["sft"] = older.row_limit_in(earlier.config["sft"]) | config["sft"]
        if stored := self._store.read_json(f"searches/{self._key_of(config, earlier.arenas[0])}.json"):
            self._store.write_json(f"searches/{self.key}.json", stored)
        return stored

    @property
    def trials_left(self) -> int:
        return self._most - len(self._tried)

    def _wanted(self) -> Graph:
        return super()._wanted() if self._tried else Graph(self._store, [])

    def _extend(self) -> bool:
        """Once the trials so far are scored, as many more as may train at once."""
        if not (count := min(self._sweep.resources.trials, self.trials_left)):
            return super()._extend()
        if not self._budget.allows(count * self._budget.time_for_all(self._so_far()) / max(1, len(self._tried))):
            self._most = len(self._tried) or 1
            self.choices.append(f"the search ends after {self._most} trials, as more would not fit the budget")
            count = self.trials_left
        objectives = self.objectives()
        for _ in range(count):
            self._add(self._suggest(objectives))
        self._store.write_json(f"searches/{self.key}.json", {"choices": self._tried})
        return True

    def _so_far(self) -> list[Work[Any]]:
        return with_needs(piece for trial in self.plan.trials for piece in trial.work)

    def cost_later(self) -> Cost:
        return super().cost_later() + cost_of(self._so_far()) * (self.trials_left / len(self._tried))

    def _races_now(self) -> bool:
        return not self.trials_left

    def _add(self, choices: Choices) -> None:
        def chosen(name: str, axis: list[Any] | Range) -> list[Any]:
            return [axis[choices[name]] if isinstance(axis, list) else choices[name]]

        self._waiting += grid.candidates(self._sweep, chosen)
        self._tried.append(choices)

    def objectives(self) -> list[tuple[float, float] | None]:
        self._scorer.refresh(arena := self.plan.arenas[0])
        trials = (plan_trials(self.inputs, self._store, arena, candidate)[0] for candidate in self.settled)
        return [gain_and_loss(self._scorer, self.plan, trial) for trial in trials]

    def _suggest(self, objectives: list[tuple[float, float] | None]) -> Choices:
        """The study is made anew each time, since a new trial can change the scale of a likelihood for all of them."""
        import optuna

        sampler = optuna.samplers.TPESampler(seed=(int(self.key[:7], 16) + len(self._tried)) % 2**32)
        study = optuna.create_study(directions=["maximize", "minimize"], sampler=sampler)
        for choices, scores in zip(self._tried, objectives, strict=False):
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
