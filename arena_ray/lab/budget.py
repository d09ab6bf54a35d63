"""A budget: it picks a sweep's schedule once, and stores that with every later decision. A resumed sweep keeps all."""

import math
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import Any

from arena_ray.analysis.halving import FIRST_STEPS
from arena_ray.errors import InputError
from arena_ray.lab.entrants import LONGER_ON_A_BUDGET, usual_steps
from arena_ray.lab.pricing import Decided, price
from arena_ray.lab.schedule import BISECTIONS, RATE_FACTORS, Deadline, Part, Schedule, scorings_of
from arena_ray.planning.inputs import Inputs
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.work.cost import Cost, Rates

OUTSIDE_SECONDS = 45
"""For starting, the report and the export."""
PLANNED_SHARE = 0.9
"""A schedule leaves some of the time unplanned, so that a slightly slow machine needs no cut."""
TRUSTED_SHARE = 0.02
"""The assumed pace counts as much as the pace that is measured over this share of the budget."""


def deadline_of(inputs: Inputs, store: Store, rates: Rates, started: float | None = None) -> Deadline:
    """`started` is when the command began, on the monotonic clock."""
    return Budget(inputs, store, rates, started) if inputs.config.sweep.budget else Deadline()


class Budget(Deadline):
    """Making one writes nothing, so `plan` does that too, and refuses the same sweeps."""

    def __init__(self, inputs: Inputs, store: Store, rates: Rates, started: float | None = None) -> None:
        sweep = inputs.config.sweep
        self._inputs, self._store, self._seconds = inputs, store, sweep.budget_seconds
        read: list[Any] = [*inputs.bases.values(), *inputs.training_sets.values(), *inputs.external]
        digests = [entry.digest for entry in read]
        key = key_of(sweep.model_dump(mode="json", exclude={"name", "resources", "data"}), digests)
        self._name = f"schedules/{key}.json"
        stored = store.read_json(self._name) or {}
        self._rates = Rates(**stored["rates"]) if stored else rates
        super().__init__(Schedule(**stored["schedule"]) if stored else choose_schedule(inputs, store, rates))
        self.uses = {key}
        self.decisions = stored.get("decisions", {})
        self._expected_seconds: float = stored.get("expected_seconds", 0.0)
        self._taken_seconds: float = stored.get("taken_seconds", 0.0)
        self._begun_seconds: float = stored.get("begun_seconds", 0.0)
        """What was expected of the request that is under way, when it was first made."""
        self._is_resumed = False
        # Starting again, and work that an interruption lost, do not count.
        self._started = time.monotonic() - stored["spent_seconds"] if stored else started or time.monotonic()

    def allows(self, part: Part) -> bool:
        """A part is allowed if, at the pace so far, the sweep can end in time with it and all that goes before it."""
        if part.name not in self.decisions:
            with_it = Decided(self, self.decisions | {part.name: True}, lambda other: _rank(other) < _rank(part))
            needed = self.seconds_for(price(self._inputs, self._store, with_it).cost_left)
            self.decisions[part.name] = time.monotonic() - self._started + needed + OUTSIDE_SECONDS <= self._seconds
            self._save()
        return self.decisions[part.name]

    def seconds_for(self, cost: Cost) -> float:
        return self._pace * self._rates.seconds(cost)

    @property
    def _pace(self) -> float:
        trusted = TRUSTED_SHARE * self._seconds
        return (self._taken_seconds + trusted) / (self._expected_seconds + trusted)

    def begin(self, cost: Cost) -> None:
        self._is_resumed = self._begun_seconds > 0
        self._begun_seconds = max(self._begun_seconds, self._rates.seconds(cost))
        self._save()

    def count(self, cost: Cost, seconds: float) -> None:
        """A request that was interrupted says nothing of the pace. It is charged as a whole, at the pace so far."""
        if self._is_resumed:
            self._started += seconds - self._pace * self._begun_seconds
        else:
            self._expected_seconds += self._rates.seconds(cost)
            self._taken_seconds += seconds
        self._begun_seconds = 0
        self._save()

    def _save(self) -> None:
        record = {
            "schedule": asdict(self.schedule),
            "rates": asdict(self._rates),
            "decisions": self.decisions,
            "expected_seconds": self._expected_seconds,
            "taken_seconds": self._taken_seconds,
            "begun_seconds": self._begun_seconds,
            "spent_seconds": time.monotonic() - self._started,
        }
        self._store.write_json(self._name, record)


def _rank(part: Part) -> int:
    """The planned steps come first, then the rest of the schedule, and then whatever else there is time for."""
    if not part.is_planned:
        return 2
    return 0 if part.adds_steps else 1


def choose_schedule(inputs: Inputs, store: Store, rates: Rates) -> Schedule:
    """Starts from the least that the sweep can do, and widens one thing at a time as far as the budget allows."""
    sweep = inputs.config.sweep

    @cache
    def seconds(schedule: Schedule) -> float:
        return rates.seconds(price(inputs, store, Deadline(schedule)).cost_left)

    trials = 1 if sweep.searches else None
    schedule = Schedule(steps=FIRST_STEPS, scoring=0, rates=1, alphas=0, unanchored_run=False, trials=trials)
    if seconds(schedule) + OUTSIDE_SECONDS > sweep.budget_seconds:
        minutes = math.ceil((seconds(schedule) + OUTSIDE_SECONDS) / 60)
        raise InputError(
            f"the least that this sweep can do takes about {minutes} min on this machine, which is past its "
            f"budget: give it --budget {minutes + 1}m or more, or take a smaller model"
        )
    planned = PLANNED_SHARE * (sweep.budget_seconds - OUTSIDE_SECONDS)
    for setting, values in _widenings(inputs):
        allowed = max(planned, seconds(schedule))
        wider = [replace(schedule, **{setting: value}) for value in values]
        if fitting := bisect_left(wider, True, key=lambda option: seconds(option) > allowed):
            schedule = wider[fitting - 1]
        if setting == "steps" and fitting < len(wider):
            break
    return schedule


def _widenings(inputs: Inputs) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yields settings of a schedule, each with ever dearer values. Nothing else is bought until the steps are."""
    usual = max((usual_steps(inputs, cell) for cell in inputs.cells if "steps" in cell.automatic), default=0)
    scorings = range(1, len(scorings_of(inputs)))

    def steps_between(low: int, high: int) -> list[int]:
        doublings = [2**power for power in range(low.bit_length(), high.bit_length())]
        return [steps for doubled in doublings for steps in (3 * doubled // 4, doubled)]

    yield "steps", steps_between(FIRST_STEPS, usual)
    yield "scoring", scorings[:2]
    yield "rates", range(2, len(RATE_FACTORS) + 1)
    yield "trials", range(2, (inputs.config.sweep.trials or 0) + 1)
    yield "scoring", scorings[2:]
    yield "alphas", range(1, BISECTIONS + 1)
    yield "unanchored_run", [True]
    yield "steps", steps_between(usual, LONGER_ON_A_BUDGET * usual)
