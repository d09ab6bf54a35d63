"""A budget: it picks a sweep's schedule once, and stores that with every later decision. So a resumed sweep repeats."""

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
from arena_ray.lab.schedule import BISECTIONS, RATE_FACTORS, Deadline, Schedule
from arena_ray.planning.inputs import Inputs
from arena_ray.store.files import Store
from arena_ray.store.keys import key_of
from arena_ray.work.cost import Cost, Rates

OUTSIDE_SECONDS = 45
"""For starting, the report and the export."""
PLANNED_SHARE = 0.9
"""A schedule leaves some of the time unplanned, so that a slightly slow machine needs no cut."""
QUESTION_LIMITS = 16, 32, 64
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
        # Starting again, and work that an interruption lost, do not count. They would change the result.
        self._started = time.monotonic() - stored["spent_seconds"] if stored else started or time.monotonic()

    def allows(self, part: str) -> bool:
        """A part is allowed if the sweep can still end in time with it, at the pace so far, and with no other."""
        if part not in self.decisions:
            with_it = Decided(self, self.decisions | {part: True}, otherwise=False)
            needed = self._pace * self._rates.seconds(price(self._inputs, self._store, with_it).cost_left)
            self.decisions[part] = time.monotonic() - self._started + needed + OUTSIDE_SECONDS <= self._seconds
            self._save()
        return self.decisions[part]

    @property
    def _pace(self) -> float:
        trusted = TRUSTED_SHARE * self._seconds
        return (self._taken_seconds + trusted) / (self._expected_seconds + trusted)

    def begin(self, cost: Cost) -> None:
        self._begun_seconds = max(self._begun_seconds, self._rates.seconds(cost))
        self._save()

    def count(self, cost: Cost, seconds: float) -> None:
        """The part of the request that was stored before an interruption is charged at the measured pace."""
        self._expected_seconds += self._rates.seconds(cost)
        self._taken_seconds += seconds
        self._started -= self._pace * (self._begun_seconds - self._rates.seconds(cost))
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


def choose_schedule(inputs: Inputs, store: Store, rates: Rates) -> Schedule:
    """Starts from the least that the sweep can do, and widens one thing at a time as far as the budget allows."""
    sweep = inputs.config.sweep

    @cache
    def seconds(schedule: Schedule) -> float:
        return rates.seconds(price(inputs, store, Deadline(schedule)).cost_left)

    limits = _question_limits(inputs)
    schedule = Schedule(min(limits, default=None), FIRST_STEPS, 1, 0, False, 1 if sweep.searches else None)
    if seconds(schedule) + OUTSIDE_SECONDS > sweep.budget_seconds:
        minutes = math.ceil((seconds(schedule) + OUTSIDE_SECONDS) / 60)
        raise InputError(
            f"the least that this sweep can do takes about {minutes} min on this machine, which is past its "
            f"budget: give it --budget {minutes + 1}m or more, or take a smaller model"
        )
    planned = PLANNED_SHARE * (sweep.budget_seconds - OUTSIDE_SECONDS)
    for setting, values in _widenings(inputs, limits):
        allowed = max(planned, seconds(schedule))
        wider = [replace(schedule, **{setting: value}) for value in values]
        if fitting := bisect_left(wider, True, key=lambda option: seconds(option) > allowed):
            schedule = wider[fitting - 1]
    return schedule


def _question_limits(inputs: Inputs) -> list[int]:
    """Returns the limits that would cut anything. A `max_drop` needs every question."""
    settings = inputs.config.sweep.eval
    benchmarks = [x for by_role in inputs.benchmarks.values() for group in by_role.values() for x in group]
    if settings.max_drop is not None or any(benchmark.max_drop is not None for benchmark in benchmarks):
        return []
    largest = max((len(benchmark.questions) for benchmark in benchmarks if not benchmark.has_own_size), default=0)
    return [limit for limit in QUESTION_LIMITS if limit < largest]


def _widenings(inputs: Inputs, limits: Sequence[int]) -> Iterator[tuple[str, Sequence[Any]]]:
    """Yields settings of a schedule, each with ever dearer values. What makes a better model comes first."""
    usual = max((usual_steps(inputs, cell) for cell in inputs.cells if "steps" in cell.automatic), default=0)

    def steps_between(low: int, high: int) -> list[int]:
        return [2**power for power in range(low.bit_length(), high.bit_length())]

    yield "steps", steps_between(FIRST_STEPS, min(64, usual))
    yield "rates", [2]
    yield "steps", steps_between(64, min(128, usual))
    yield "rates", range(3, len(RATE_FACTORS) + 1)
    yield "questions", limits[1:]
    yield "trials", range(2, (inputs.config.sweep.trials or 0) + 1)
    yield "steps", steps_between(128, usual)
    yield "questions", [None]
    yield "alphas", range(1, BISECTIONS + 1)
    yield "unanchored_run", [True]
    yield "steps", steps_between(usual, LONGER_ON_A_BUDGET * usual)
