"""A search: Optuna extends a plan one trial at a time, from the scores of those so far."""

from collections.abc import Iterator
from typing import Any

from arena_ray.analysis.race import has_answered
from arena_ray.config import grid
from arena_ray.config.grid import Range
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.plan import Plan, Trial
from arena_ray.planning.planner import plan_trial
from arena_ray.scoring.decision import best_of, looks_of
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of

Choices = dict[str, Any]
"""By axis: a number from a range, or the place of a value in a list."""


class Search:
    """Each suggestion follows from the stored choices and scores. So a search resumes, and can be extended."""

    def __init__(self, inputs: Inputs, store: Store, plan: Plan) -> None:
        self._inputs, self._store, self._sweep, self.plan = inputs, store, inputs.config.sweep, plan
        arena = plan.arenas[0]
        space = self._sweep.model_dump(mode="json", include={"algorithm", "seed", "methods", "sft", "grpo", "variants"})
        shards = [shard for benchmark in arena.benchmarks for shard in benchmark.shards]
        self.key = key_of(
            space, arena.base.key, shards, inputs.training_set(arena.domain, inputs.candidates[0].train).digest
        )
        self.plan = plan.model_copy(update={"uses": [self.key]})
        self._scorer, self._tried = Scorer(store, arena), list[tuple[Choices, Trial]]()
        stored = store.read_json(f"searches/{self.key}.json")
        for choices in stored["choices"][: self._sweep.trials] if stored else ():
            self._add(choices)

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
        """For each trial so far, the target and general scores of its best point on the selection half."""
        scorer, (selection,) = self._scorer, looks_of(self.plan, self.plan.arenas[0])
        scorer.refresh(self.plan.arenas[0])
        found: list[tuple[float, float] | None] = []
        for _, trial in self._tried:
            final = [point for point in trial.points if point.step is None and not scorer.failure(point.key)]
            scored = [[point] for point in final if has_answered(scorer.answers(point.key), selection)]
            best = scorer.score(scored[best_of(scorer, self.plan, scored, {})][0].key) if scored else None
            found.append((best.target.select, best.general.select) if best else None)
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
