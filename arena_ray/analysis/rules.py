"""What a point must show to be recommended: a gain, no breakage, and losses within the user's limits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from arena_ray.analysis.intervals import TWO_SIDED, QuestionScores, Standings, Term, standard_error
from arena_ray.analysis.pareto import DIGITS

TOLERATED_LOSS = 0.2
"""The share of the base's score on a general benchmark past which a point is task-only."""
LIMIT_ERROR_RATE = 0.1
RESOLVING_ERRORS = 4.6
"""A limit of so many standard errors is passed four times in five by a point that loses half of it."""
CHURN = 0.05
"""The share of questions whose verdict is assumed to flip either way, beside those that make up the loss."""

Rung = Mapping[str, int]
"""How many of each benchmark's first questions are meant."""


@dataclass(frozen=True)
class Limit:
    """On the mean loss over some benchmarks, in which a gain counts as no loss."""

    terms: Sequence[Term]
    points: float


@dataclass(frozen=True)
class Rules:
    """Each term of `general`, `behaviour` and a limit is one benchmark by itself."""

    target: Sequence[Term]
    general: Sequence[Term]
    behaviour: Sequence[Term] = ()
    limits: Sequence[Limit] = ()
    of_bound: bool = True
    """Whether a limit must be shown to hold, and not only hold as measured."""
    only_task: bool = False
    tolerance: float = 1.0

    def on_first(self, rung: Rung) -> Self:
        return self._narrowed(lambda term: term.between(0, rung[term.name]))

    def after(self, rung: Rung) -> Self:
        return self._narrowed(lambda term: term.between(rung[term.name]))

    def _narrowed(self, narrow: Callable[[Term], Term]) -> Self:
        def each(terms: Sequence[Term]) -> list[Term]:
            return [term for term in map(narrow, terms) if term.weights.any()]

        limits = [Limit(each(limit.terms), limit.points) for limit in self.limits]
        target, general, behaviour = map(each, (self.target, self.general, self.behaviour))
        return replace(self, target=target, general=general, behaviour=behaviour, limits=limits)


class Losses:
    """What some points lose against the base on each of some benchmarks. Arrays are [points, benchmarks]."""

    def __init__(self, terms: Sequence[Term], base: QuestionScores, points: Sequence[QuestionScores]) -> None:
        self._standings = [Standings([*points, base], [term]) for term in terms]
        self._count = len(points)
        self.of_base = np.array([standings.scores[-1] for standings in self._standings])
        self.values = np.nan_to_num(self.of_base - self._stacked([x.scores for x in self._standings])).round(DIGITS)
        self.mean = self.values.clip(0).sum(1) / max(1, len(terms))
        """For each point. A gain on one benchmark offsets no loss on another."""

    def _stacked(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([column[:-1] for column in columns]).reshape(len(columns), self._count).T

    def margins(self, error_rate: float, rival: int = -1) -> np.ndarray:
        """Of the differences from the base, or from a rival."""
        return np.nan_to_num(self._stacked([x.margins([rival], error_rate)[:, 0] for x in self._standings]), nan=1e9)

    def at_least(self, error_rate: float) -> np.ndarray:
        """A lower bound of each point's `mean`."""
        return (self.values - self.margins(error_rate)).clip(0).sum(1) / max(1, self.values.shape[1])

    def at_most(self, error_rate: float) -> np.ndarray:
        """An upper bound of each point's `mean`, which is the largest bound of the sum over any set of benchmarks.

        That set is the first few, in the order of loss over variance.
        """
        variances = np.square(self.margins(error_rate).clip(1e-9, 1e9))
        order = np.argsort(-self.values / variances, axis=1)
        losses, variances = (np.take_along_axis(x, order, 1).cumsum(1) for x in (self.values, variances))
        return (losses + np.sqrt(variances)).max(1, initial=0) / max(1, self.values.shape[1])


def breaches(
    rules: Rules, base: QuestionScores, points: Sequence[QuestionScores], error_rate: float = TWO_SIDED
) -> np.ndarray:
    """[points, general and then behaviour benchmarks]: where a point is shown to be task-only.

    That is where it clearly loses over a fifth of the base's score, or clearly breaks more replies than the base.
    """
    losses = Losses([*rules.general, *rules.behaviour], base, points)
    tolerated = losses.of_base * TOLERATED_LOSS * (np.arange(len(losses.of_base)) < len(rules.general))
    return losses.values - losses.margins(error_rate) > tolerated


def are_task_only(
    rules: Rules, base: QuestionScores, points: Sequence[QuestionScores], error_rate: float = TWO_SIDED
) -> np.ndarray:
    """Those that are barred for it. Where only the task counts, none is."""
    return np.asarray(breaches(rules, base, points, error_rate).any(1) & (not rules.only_task))


def keeps_limits(rules: Rules, selection: Rung, base: QuestionScores, point: QuestionScores) -> bool:
    """On all questions, and also as measured on the test half alone."""
    for limit, on_test_half in zip(rules.limits, rules.after(selection).limits, strict=True):
        losses = Losses(limit.terms, base, [point])
        overall = losses.at_most(LIMIT_ERROR_RATE) if rules.of_bound else losses.mean
        if max(overall[0], Losses(on_test_half.terms, base, [point]).mean[0]) > limit.points:
            return False
    return True


def resolves(terms: Sequence[Term], limit: float) -> bool:
    """Whether these benchmarks have enough questions to hold a limit on their mean loss."""
    shared = [replace(term, share=1 / len(terms)) for term in terms]
    return limit >= min(100, RESOLVING_ERRORS * standard_error(shared, CHURN + limit / 100))
