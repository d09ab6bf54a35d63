"""Choosing a learning rate and a number of steps from pilot runs.

It is a pure function of the pilots' results so far, so it resumes, and it can be simulated without a model.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

FIRST_STEPS = 16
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


def choose_rate(first: Setting, steps: int, is_fixed: bool, pilots: Pilots) -> float:
    """For a run of so many steps, or unless that `is_fixed`, of at most so many.

    Short runs flatter a high rate, since the best one falls with the square root of a run's length. So this finds the
    best rate for a short run, and takes one as far below it as that implies.
    """
    lower_by = round(math.log(steps / first.steps, RATE_FACTOR) / 2)

    def run(power: int) -> Setting:
        return Setting(float(f"{first.rate * RATE_FACTOR**power:.1g}"), first.steps)

    best, is_settled, has_compared = 0, True, False
    for direction in (1, -1):
        while abs(best + direction) <= FARTHEST:
            pair = pilots([run(best), run(best + direction)])
            holder, challenger = pair.get(run(best)), pair.get(run(best + direction))
            is_settled &= bool(holder and challenger)
            has_compared |= bool(holder and challenger)
            # Of two runs that diverged, the lower rate is the better.
            if not (holder and challenger and (challenger.total, direction) < (holder.total, 0)):
                break
            best += direction
            # A higher rate still would add at least as much drift again, which is more than the loss that is left.
            if direction > 0 and challenger.loss < challenger.drift - holder.drift:
                break
    lower = run(best - lower_by)
    if is_fixed:
        return lower.rate if has_compared else first.rate
    # With no time to end the search, the whole run will be short too.
    return lower.rate if is_settled and pilots([lower]) else run(best).rate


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
