"""A search's space, and the memory of its suggestions that lets it resume."""

from typing import Any

from arena_ray.config import grid
from arena_ray.config.grid import Candidate, Range
from arena_ray.planning.planner import Planner
from arena_ray.planning.trial import Trial
from arena_ray.store.keys import key_of

Choices = dict[str, Any]
"""By axis: a number from a range, or the place of a value in a list."""


class Search:
    def __init__(self, planner: Planner) -> None:
        self._planner, self.budget = planner, planner.sweep.trials or 0
        (arena, *_) = planner.arenas.values()
        space = planner.sweep.model_dump(
            mode="json", include={"algorithm", "seed", "methods", "sft", "grpo", "variants"}
        )
        data = planner.inputs.training_set(arena.domain, planner.candidates[0].train)
        self.key = key_of(space, arena.base.key, [shard.key for shard in arena.shards], data.digest)

    def space(self, suggestion: Any) -> None:
        """Asks an Optuna trial for each axis of the method that it picks."""

        def choose(name: str, axis: list[Any] | Range) -> list[Any]:
            if isinstance(axis, list):
                return [axis[suggestion.suggest_categorical(name, range(len(axis)))]]
            whole = isinstance(axis.low, int) and isinstance(axis.high, int)
            return [
                (suggestion.suggest_int if whole else suggestion.suggest_float)(name, axis.low, axis.high, log=axis.log)
            ]

        grid.candidates(self._planner.sweep, choose)

    def _candidate(self, choices: Choices) -> Candidate:
        (found,) = grid.candidates(
            self._planner.sweep, lambda name, x: [x[choices[name]] if isinstance(x, list) else choices[name]]
        )
        return found

    def trial(self, choices: Choices) -> Trial:
        return self._planner.add(self._candidate(choices))

    def remembered(self) -> list[Choices]:
        stored = self._planner.store.read_json(f"searches/{self.key}.json")
        return stored["choices"][: self.budget] if stored else []

    def remember(self, number: int, choices: Choices) -> None:
        if number == len(known := self.remembered()):
            self._planner.store.write_json(f"searches/{self.key}.json", {"choices": [*known, choices]})
