"""Choosing a learning rate and a number of steps from pilot runs.

It is a pure function of the pilots' results so far, so it resumes, and it can be simulated without a model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

FIRST_STEPS = 16
LONG_RUN = 4 * FIRST_STEPS
RATE_FACTOR = 3
FARTHEST = 4
"""In such factors, from the first rate."""
CLEAR_ERRORS = 2
LEARNT_LOSS = 0.1
"""In nats a reply. Below it the model gives nine held-out replies in ten exactly, and little is left to gain."""


class Setting(NamedTuple):
    """Of one run."""

    rate: float
    steps: int


@dataclass(frozen=True)
class Fit:
    """How a pilot ended."""

    losses: np.ndarray
    """Of each held-out row, summed over its reply."""
    tokens: int
    drift: float
    """From the base, on the base's own text, in nats a token."""

    @property
    def loss(self) -> float:
        return float(self.losses.sum()) / self.tokens

    @property
    def total(self) -> float:
        """Loss alone would pick the rate that forgets most."""
        return self.loss + self.drift if math.isfinite(self.loss + self.drift) else math.inf


DIVERGED = Fit(np.array([math.inf]), 1, math.inf)

Fits = dict[Setting, Fit | None]
"""None for a run that is still to come."""

Pilots = Callable[[list[Setting]], Fits]
"""Gives the results of some runs, or nothing if there is no time for them."""


class Choice(NamedTuple):
    steps: int
    reason: str
    """Why there are no more."""


def choose_rate(first: Setting, longest: int, pilots: Pilots) -> float:
    """The first rate stands until another has beaten it.

    Short runs flatter a high rate: it gets ahead at once, and a lower one passes it later. So unless the whole run is
    short too, a higher rate must also beat the lower one's run of twice the length.
    """
    rates = {power: float(f"{first.rate * RATE_FACTOR**power:.1g}") for power in range(-FARTHEST, FARTHEST + 1)}
    short = {power: Setting(rate, first.steps) for power, rate in rates.items()}
    long = {power: Setting(rate, 2 * first.steps) for power, rate in rates.items()} if longest >= LONG_RUN else short

    def beats(challenger: Setting | None, holder: Setting) -> bool:
        """Of two runs that diverged, the lower rate is the better."""
        if not (challenger and (fits := pilots([holder, challenger]))):
            return False
        new, old = fits[challenger], fits[holder]
        return bool(new and old and (new.total, challenger.rate) < (old.total, holder.rate))

    power = 0
    while beats(short.get(power - 1), short[power]):
        power -= 1
    if beats(long.get(power - 1), short[power]):
        return rates[power - 1]
    while beats(short.get(power + 1), short[power]) and beats(short[power + 1], long[power]):
        power += 1
    return rates[power]


def choose_steps(first: Setting, longest: int, pilots: Pilots) -> Choice:
    """They double while the held-out loss falls. It is expected to fall in the runs that are still to come."""
    run, before = first, pilots([first])[first]
    while (longer := Setting(run.rate, 2 * run.steps)).steps <= longest:
        if not (fits := pilots([longer])):
            return Choice(run.steps, "more would not fit the budget")
        after = fits[longer]
        if before and after and not _has_clearly_fallen(before, after):
            better = longer if after.total < before.total else run
            return Choice(better.steps, "the held-out loss had stopped falling")
        if after and after.losses.mean() < LEARNT_LOSS:
            return Choice(longer.steps, "the held-out replies were learnt")
        run, before = longer, after
    return Choice(run.steps, "that is the most for so many rows")


def _has_clearly_fallen(before: Fit, after: Fit) -> bool:
    if not math.isfinite(before.total + after.total):
        return False
    falls = before.losses - after.losses
    return bool(falls.mean() > CLEAR_ERRORS * falls.std() / math.sqrt(len(falls)))
