"""A search: Optuna extends a plan one trial at a time, from the scores of those so far."""

from collections.abc import Iterator
from typing import Any

from arena_ray.config import grid
from arena_ray.config.grid import Range
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.plan import Arena, Plan, Trial
from arena_ray.planning.planner import plan_trial
from arena_ray.scoring.decision import contest_of, looks_of, rules_of
from arena_ray.scoring.fitness import unfit_benchmarks
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.training.settings import ALGORITHMS

Choices = dict[str, Any]
"""By axis: a number from a range, or the place of a value in a list."""


class Search:
    """Each suggestion follows from the stored choices and scores. So a search resumes, and can be extended."""

    def __init__(self, inputs: Inputs, store: Store, plan: Plan) -> None:
        self._inputs, self._store, self._sweep, self.plan = inputs, store, inputs.config.sweep, plan
        arena = plan.arenas[0]
        self.key = self._key_of(plan.config, arena)
        self.plan = plan.model_copy(update={"uses": [self.key]})
        self._scorer, self._tried = Scorer(store, arena), list[tuple[Choices, Trial]]()
        stored = store.read_json(f"searches/{self.key}.json") or self._taken_over()
        for choices in stored["choices"][: self._sweep.trials] if stored else ():
            self._add(choices)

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

    def new_trials(self) -> Iterator[Trial]:
        """Each is suggested when it is asked for, and is then in `plan`. One that is there already is passed over."""
        while self.trials_left:
            known = {trial.key for trial in self.plan.trials}
            trial = self._add(self._suggest())
            self._store.write_json(f"searches/{self.key}.json", {"choices": [choices for choices, _ in self._tried]})
            if trial.key not in known:
                yield trial

    def _add(self, choices: Choices) -> Trial:
        def chosen(name: str, axis: list[Any] | Range) -> list[Any]:
            return [axis[choices[name]] if isinstance(axis, list) else choices[name]]

        (candidate,), (arena, *others) = grid.candidates(self._sweep, chosen), self.plan.arenas
        trial = plan_trial(self._inputs, self._store, arena, candidate)
        self.plan = self.plan.model_copy(update={"arenas": [arena.with_trials([trial]), *others]})
        self._tried.append((choices, trial))
        return trial

    def objectives(self) -> list[tuple[float, float] | None]:
        """For each trial so far, what its best point gains and keeps on the selection half."""
        scorer, (selection,) = self._scorer, looks_of(self.plan, self.plan.arenas[0])
        scorer.refresh(self.plan.arenas[0])
        rules = rules_of(scorer, self.plan, unfit_benchmarks(scorer, [], selection))
        found: list[tuple[float, float] | None] = []
        for _, trial in self._tried:
            final = [point for point in trial.points if point.step is None and not scorer.failure(point.key)]
            if scored := [[point] for point in final if scorer.has_answered(point.key, selection)]:
                best = (contest := contest_of(scorer, rules, selection, scored)).best_or_mildest()
            found.append((contest.gains[best], -contest.losses[best]) if scored else None)
        return found

    def _suggest(self) -> Choices:
        """The study is made anew each time, since a new trial can change the scale of a likelihood for all of them."""
        import optuna

        sampler = optuna.samplers.TPESampler(seed=(int(self.key[:7], 16) + len(self._tried)) % 2**32)
        study = optuna.create_study(directions=["maximize", "maximize"], sampler=sampler)
        for (choices, _), objectives in zip(self._tried, self.objectives(), strict=True):
            study.enqueue_trial(choices)
            earlier = self._ask(study)
            if objectives:
                study.tell(earlier, objectives)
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
