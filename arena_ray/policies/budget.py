"""A sweep's time: how much is spent, and how fast this machine has been. A resumed sweep goes on from both."""

import math
import time
from collections.abc import Collection, Iterable
from dataclasses import asdict, replace
from typing import Any, Literal

from arena_ray.errors import InputError
from arena_ray.planning.inputs import Inputs
from arena_ray.planning.planner import plan_arena
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.work.cost import Cost, Rates
from arena_ray.work.graph import Graph, with_needs
from arena_ray.work.work import Work

OUTSIDE_SECONDS = 45
"""For starting, the report and the export."""
QUESTION_LIMITS = 64, 32, 16
SCORED_MODELS = 3
"""The base, the model as it was trained, and one more. Scoring them may take half of a budget."""

Kind = Literal["training", "scoring"]


def cost_of(work: Iterable[Work[Any]]) -> Cost:
    return sum((piece.cost for piece in work), Cost())


class Budget:
    """Without a `budget` it allows everything."""

    def __init__(self, inputs: Inputs, store: Store, rates: Rates, started: float | None = None) -> None:
        sweep = inputs.config.sweep
        self._store, self._name, self.seconds = store, f"sweeps/{sweep.name}/clock.json", sweep.budget_seconds
        settings = sweep.model_dump(mode="json", exclude={"budget", "resources", "data"})
        self._key = key_of(
            settings, [x.digest for x in inputs.bases.values()], [x.digest for x in inputs.training_sets.values()]
        )
        stored = (store.read_json(self._name) or {}) if sweep.budget else {}
        stored = stored if stored.get("of") == self._key else {}
        self._rates = Rates(**stored["rates"]) if stored else rates
        self._paces: dict[Kind, float] = stored.get("paces", {"training": 1.0, "scoring": 1.0})
        self._started, self._is_resumed = (started or time.monotonic()) - stored.get("spent", 0), bool(stored)
        self._round: tuple[Kind, float, float] | None = None

    def time_for(self, kind: Kind, cost: Cost) -> float:
        return self._paces[kind] * self._rates.seconds(cost)

    def time_for_all(self, work: Collection[Work[Any]]) -> float:
        training, scoring = (cost_of(x for x in work if (x.runs_on == "workers") == kind) for kind in (True, False))
        return self.time_for("training", training) + self.time_for("scoring", scoring)

    def allows(self, seconds: float) -> bool:
        return time.monotonic() - self._started + seconds + OUTSIDE_SECONDS <= self.seconds

    def require(self, seconds: float) -> None:
        """A sweep that has begun is finished."""
        if not (self._is_resumed or self.allows(seconds)):
            needed = math.ceil((time.monotonic() - self._started + seconds + OUTSIDE_SECONDS) / 60)
            raise InputError(
                f"the least that this sweep can do takes about {needed} min on this machine, which is past its "
                f"budget: give it --budget {needed + 1}m or more, or take a smaller model"
            )

    def end_round(self) -> None:
        """Each kind of work is expected to keep the pace of its last round, unless that was too short to tell."""
        if self._round and self.seconds < math.inf:
            kind, expected, began = self._round
            if expected > 0.02 * self.seconds:
                self._paces[kind] = (time.monotonic() - began) / expected
            clock = {"spent": time.monotonic() - self._started, "paces": self._paces, "rates": asdict(self._rates)}
            self._store.write_json(self._name, {"of": self._key} | clock)
        self._round = None

    def begin_round(self, graph: Graph) -> None:
        kind: Kind = "training" if any(x.runs_on == "workers" for x in graph.pending.values()) else "scoring"
        self._round = kind, self._rates.seconds(cost_of(graph.pending.values())), time.monotonic()

    def with_fewer_questions(self, inputs: Inputs) -> Inputs:
        """As `eval.limit` would cut them. A `max_drop` needs them all."""
        sweep, cut = inputs.config.sweep, inputs
        limits = [x.max_drop for by_role in inputs.benchmarks.values() for group in by_role.values() for x in group]
        if self.seconds == math.inf or any(limit is not None for limit in (sweep.eval.max_drop, *limits)):
            return inputs
        for limit in (limit for limit in QUESTION_LIMITS if limit < (sweep.eval.limit or math.inf)):
            arenas = [plan_arena(cut, model, domain) for model in cut.bases for domain in cut.benchmarks]
            scoring = self._rates.seconds(cost_of(with_needs(piece for arena in arenas for piece in arena.work)))
            if SCORED_MODELS * scoring <= self.seconds / 2:
                break
            limited = sweep.model_copy(update={"eval": sweep.eval.model_copy(update={"limit": limit})})
            cut = replace(inputs.with_first_questions(limit), config=replace(inputs.config, sweep=limited))
        return cut
