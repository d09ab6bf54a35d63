"""Choosing a learning rate and a number of steps from pilot runs.

It is a pure function of the pilots' results so far, so it resumes, and it can be simulated without a model.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

FIRST_STEPS = 16
RATE_FACTOR = 3
FARTHEST = 4
"""In such factors, from the first rate."""
SURVIVORS = 2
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


class Choice(NamedTuple):
    run: Setting
    reason: str
    """Why it has no more steps."""


def lengths_up_to(most: int) -> list[int]:
    """Each is twice the last."""
    first = min(FIRST_STEPS, most)
    return [first * 2**doublings for doublings in range((most // first).bit_length())]


def choose(
    first: Setting, longer: Sequence[int], searches_rate: bool, pilot: Callable[[list[Setting]], Fits]
) -> Choice:
    """`pilot` gives the results of some runs, or nothing if there is no time for them. It never declines the first.

    Runs that are still to come are taken to go as expected: the leading rate stays in front, and the loss falls.
    """
    fits = pilot([first])
    if searches_rate:
        fits |= _around(first, fits, pilot)
    leaders = _ranked(fits)[:SURVIVORS]
    for steps in longer:
        best, wanted = leaders[0], [Setting(run.rate, steps) for run in leaders if fits[run] is not DIVERGED]
        if not (found := (len(wanted) > 1 and pilot(wanted)) or (wanted and pilot(wanted[:1]))):
            return Choice(best, "more would not fit the budget")
        fits |= found
        leaders = _ranked(found)[:1]
        before, after = fits[best], fits[leaders[0]]
        if before and after and not _has_clearly_fallen(before, after):
            return Choice(leaders[0] if after.total < before.total else best, "the held-out loss had stopped falling")
        if after and after.losses.mean() < LEARNT_LOSS:
            return Choice(leaders[0], "the held-out replies were learnt")
    return Choice(leaders[0], "that is the most for so many rows")


def _around(first: Setting, fits: Fits, pilot: Callable[[list[Setting]], Fits]) -> Fits:
    """A rate on either side, and further ones while the best lies at an edge."""
    runs = {
        x: Setting(float(f"{first.rate * RATE_FACTOR**x:.1g}"), first.steps) for x in range(-FARTHEST, FARTHEST + 1)
    }
    powers, wanted = {run: power for power, run in runs.items()}, [-1, 1]
    while wanted and (found := pilot([runs[power] for power in wanted])):
        fits = fits | found
        best = powers[_ranked(fits)[0]]
        wanted = [power for power in (best - 1, best + 1) if power in runs and runs[power] not in fits]
    return fits


def _ranked(fits: Fits) -> list[Setting]:
    """Best first. Of runs that all diverged, the lowest rate leads."""

    def rank(run: Setting) -> tuple[float, float]:
        fit = fits[run]
        return (fit.total, run.rate) if fit else (math.inf, math.inf)

    return sorted(fits, key=rank)


def _has_clearly_fallen(before: Fit, after: Fit) -> bool:
    if not math.isfinite(before.total + after.total):
        return False
    falls = before.losses - after.losses
    return bool(falls.mean() > CLEAR_ERRORS * falls.std() / math.sqrt(len(falls)))
