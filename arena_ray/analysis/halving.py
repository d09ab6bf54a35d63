"""Successive halving: train every run for a few steps, keep the better half, and double the steps.

These are pure functions of the pilots' results, so they can be tested without a model.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

FIRST_STEPS = 16
"""No pilot is shorter, unless its whole run is."""
SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
"""Of a run's steps. Ranking runs at a twentieth of their length is known to keep the winner, and earlier is not."""
CLEAR_ERRORS = 2
PATIENT_STEPS = 128
"""Before so many steps, the held-out loss can mislead. It stalls while a model learns how common each label is, and it
does not show whether the model has learnt where its task ends."""
OPEN_ENDED_NATS = 16
"""A reply with a higher loss is one of millions that the model could write, and so is no label."""


@dataclass(frozen=True)
class Fit:
    """How well a pilot fits the held-out rows, and how far it has drifted from the base."""

    losses: np.ndarray
    """The loss of each held-out row, summed over its reply."""
    tokens: int
    drift: float
    """How much worse it predicts the base's own text than the base does, in nats a token."""
    reward: float | None = None
    """For GRPO, the mean reward. A row's loss is then minus its reward, in units of the range of the base's rewards."""
    has_signal: bool = True
    """For GRPO, whether any of its replies beat another to the same prompt."""

    @property
    def loss(self) -> float:
        return float(self.losses.sum()) / self.tokens

    @property
    def has_diverged(self) -> bool:
        return not math.isfinite(self.loss + self.drift)

    @property
    def total(self) -> float:
        """Pilots are ranked by this sum, since loss alone would pick the rate that forgets most."""
        return math.inf if self.has_diverged else self.loss + self.drift

    @property
    def is_learnt(self) -> bool:
        """Whether every held-out reply is likelier than not, so that greedy decoding writes each one exactly."""
        return self.reward is None and bool(self.losses.max() < math.log(2))


DIVERGED = Fit(np.array([math.inf]), 1, math.inf)


def rungs(steps: int) -> list[float]:
    """Returns the shares of their length at which runs are compared, when the shortest has so many steps."""
    return [share for share in SHARES if share * steps >= FIRST_STEPS] or [min(1, FIRST_STEPS / steps)]


def standard_error(first: Fit, second: Fit) -> float:
    """Returns the standard error of the difference of two losses, in nats a token. Rows are paired if they agree."""
    if first.has_diverged or second.has_diverged:
        return 0.0
    if (len(first.losses), first.tokens) == (len(second.losses), second.tokens):
        return float((first.losses - second.losses).std()) * math.sqrt(len(first.losses)) / first.tokens
    return math.hypot(*(float(fit.losses.std()) * math.sqrt(len(fit.losses)) / fit.tokens for fit in (first, second)))


def are_tied(first: Fit, second: Fit, errors: float = CLEAR_ERRORS) -> bool:
    """Says whether the totals of two pilots lie within so many standard errors."""
    return abs(first.total - second.total) <= errors * standard_error(first, second)


def survivors(fits: Sequence[Fit], preferences: Sequence[Any], count: int) -> list[int]:
    """Returns the places of the best so many pilots of one method. One that diverged never survives.

    Of the pilots within one standard error of the best, the one that is lowest in `preferences` goes first.
    """
    left = [place for place, fit in enumerate(fits) if not fit.has_diverged]
    kept: list[int] = []
    while left and len(kept) < count:
        best = min((fits[place] for place in left), key=lambda fit: fit.total)
        as_good = [place for place in left if are_tied(fits[place], best, errors=1)]
        kept.append(min(as_good, key=lambda place: (preferences[place], fits[place].total)))
        left.remove(kept[-1])
    return kept


def has_clearly_fallen(shorter: Fit, longer: Fit) -> bool:
    """Says whether a longer pilot's held-out loss is below a shorter one's by more than noise."""
    return shorter.loss - longer.loss > CLEAR_ERRORS * standard_error(shorter, longer)


def needs_patience(shorter: Fit, longer: Fit) -> bool:
    """Says whether a run should go on to `PATIENT_STEPS`, whatever its held-out loss did.

    Prose has no stall to wait out. It needs patience only while its loss and drift together clearly fall.
    """
    is_open_ended = longer.reward is None and longer.losses.mean() > OPEN_ENDED_NATS
    has_improved = longer.total < shorter.total and not are_tied(shorter, longer)
    return has_improved or not is_open_ended
