"""A search: Optuna suggests a few cells at a time, from the scores of the trials so far."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from arena_ray.config import grid
from arena_ray.config.cell import Cell
from arena_ray.config.grid import Range
from arena_ray.lab.lab import Lab
from arena_ray.planning.plan import ROLES
from arena_ray.planning.planner import plan_trials
from arena_ray.scoring.decision import gain_and_loss
from arena_ray.scoring.scorer import Scorer
from arena_ray.store.keys import key_of

HALVING_BATCH = 8
"""With `halving`, so many suggestions compete, and one of them is trained to its end."""

Choices = dict[str, Any]
"""By axis: a number from a range, or the place of a value in a list."""
Objectives = dict[int, tuple[float, float] | None]
"""By suggestion: the gain and the loss of its trial, or None if that failed. One that halving dropped is absent."""


def batches_of(lab: Lab) -> Iterable[Sequence[Cell]]:
    """Returns the sweep's cells: all of a grid at once, or a search's a few at a time."""
    return Search(lab).batches() if lab.inputs.config.sweep.searches else [lab.inputs.cells]


class Search:
    """Each suggestion follows from the stored choices and scores. So a search resumes, and can be extended."""

    def __init__(self, lab: Lab) -> None:
        self._lab, self._sweep = lab, lab.inputs.config.sweep
        plan = lab.plan
        self.key = self._key_of(plan.config, plan.arenas[0].model_dump())
        self._scorer = Scorer(lab.store, plan.arenas[0])
        self._tried = lab.inputs.migration.search_choices(self.key, self._key_of)
        lab.uses.add(self.key)

    def _key_of(self, config: dict[str, Any], arena: dict[str, Any]) -> str:
        space = {name: config[name] for name in ("algorithm", "seed", "methods", "sft", "grpo", "variants")}
        shards = [shard for x in arena["benchmarks"] if x["role"] in ROLES for shard in x["shards"]]
        cell = self._lab.inputs.cells[0]
        data = self._lab.inputs.training_set(cell.subject.domain, cell.train)
        if config.get("halving"):
            space["halving"] = True
        return key_of(space, arena["base"]["key"], shards, data.digest)

    def batches(self) -> Iterator[list[Cell]]:
        """Yields the stored suggestions, and then new ones for as long as there are trials and time left."""
        asked = self._sweep.trials or 0
        most = self._lab.schedule.trials or asked
        size = HALVING_BATCH if self._sweep.halving else self._sweep.resources.trials
        done = 0
        while done < most:
            if done == len(self._tried):
                if done and not self._lab.has_time_for(f"the trials after {done}"):
                    break
                self._extend(size if self._sweep.halving else min(size, most - done))
            self._save()
            numbers = range(done, min(done + size, most, len(self._tried)))
            yield [self._cell(number) for number in numbers]
            done = numbers.stop
        if done < asked:
            self._lab.choose(f"the search ends after {done} trials, as more would not fit the budget")

    def _save(self) -> None:
        self._lab.store.write_json(f"searches/{self.key}.json", {"choices": self._tried})

    def _cell(self, number: int) -> Cell:
        choices = self._tried[number]

        def chosen(name: str, axis: list[Any] | Range) -> list[Any]:
            return [axis[choices[name]] if isinstance(axis, list) else choices[name]]

        (cell,) = grid.cells(self._sweep, chosen)
        return replace(cell, suggestion=number)

    def _extend(self, count: int) -> None:
        objectives = self.objectives()
        judged = len(self._tried)
        for _ in range(count):
            self._tried.append(self._suggest(objectives, judged))

    def objectives(self) -> Objectives:
        """Trains the trials so far, and scores them on the selection half."""
        lab = self._lab
        if not lab.cells:
            return {}
        lab.score(next(lab.rounds()))
        lab.delete_pilots()
        plan = lab.plan
        (arena,) = plan.arenas
        self._scorer.refresh(arena)
        trials = {cell.suggestion or 0: plan_trials(lab.inputs, lab.store, arena, cell)[0] for cell in lab.cells}
        return {number: gain_and_loss(self._scorer, plan, trial) for number, trial in trials.items()}

    def _suggest(self, objectives: Objectives, judged: int) -> Choices:
        """The study is made anew each time from the stored choices and scores."""
        import optuna

        sampler = optuna.samplers.TPESampler(seed=(int(self.key[:7], 16) + len(self._tried)) % 2**32)
        study = optuna.create_study(directions=["maximize", "minimize"], sampler=sampler)
        for number, choices in enumerate(self._tried[:judged]):
            study.enqueue_trial(choices)
            earlier = self._ask(study)
            if number not in objectives:
                study.tell(earlier, state=optuna.trial.TrialState.PRUNED)
            elif objectives[number]:
                study.tell(earlier, objectives[number])
        return self._ask(study).params

    def _ask(self, study: Any) -> Any:
        """Returns an Optuna trial, with a value for each axis of the method that it picks."""
        suggestion = study.ask()

        def choose(name: str, axis: list[Any] | Range) -> list[Any]:
            if isinstance(axis, list):
                return [axis[suggestion.suggest_categorical(name, range(len(axis)))]]
            suggest = suggestion.suggest_int if axis.is_of_whole_numbers else suggestion.suggest_float
            return [suggest(name, axis.low, axis.high, log=axis.log)]

        grid.cells(self._sweep, choose)
        return suggestion
