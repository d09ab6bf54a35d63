"""Scores as means over benchmarks, and intervals for the paired difference of two.

An interval is a t interval on the questions' differences. Two made-up questions on which the points disagree, one each
way, keep its level when there are few questions or all answers are equal (Bonett and Price). Seeds widen it.
Questions that are not independent count as one: their errors are added up first.
Two points with as many seeds are compared seed by seed, so that what a run's luck gives to both cancels.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import comb, nan

import numpy as np
from scipy.special import stdtrit

RESAMPLES = 1000
TWO_SIDED = 0.025

QuestionScores = Mapping[str, np.ndarray]
"""One point's values by benchmark, as [seeds, questions]. A question that it has not answered is NaN.

For a benchmark whose score is an F1, it also has each reply's number of items, under `items_of` that name.
"""


def items_of(benchmark: str) -> str:
    return f"{benchmark} (items)"


def _linearised(point: QuestionScores, name: str, places: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A micro-averaged F1 is a ratio of two sums. This gives values whose mean and variance are that ratio's."""
    if items_of(name) not in point:
        return point[name]
    values = point[name].copy()
    for seed, items in zip(values, point[items_of(name)][:, places], strict=True):
        if items.any():
            shares = items / (items @ weights)
            ratio = (shares * seed[places]) @ weights
            seed[places] = ratio + shares * (seed[places] - ratio)
    return values


@dataclass(frozen=True)
class Term:
    """One benchmark's part in a score."""

    name: str
    weights: np.ndarray
    """Of its questions. Those of weight 0 do not count."""
    share: float = 1.0
    spread: float = 100.0
    """By how much two points can differ on a question; 0 where values are continuous."""
    scale: Callable[[np.ndarray], np.ndarray] | None = None
    """Turns the mean over its questions into its score."""
    strata: np.ndarray | None = None
    """Each question's task. The tasks count the same on any part of the questions."""
    groups: np.ndarray | None = None
    """Each question's group. By default each is by itself."""

    def between(self, start: int, stop: int | None = None) -> "Term":
        """With only the questions at these places counting."""
        weights = np.zeros(len(self.weights))
        weights[start:stop] = self.weights[start:stop]
        return replace(self, weights=weights)

    def of_questions(self, places: np.ndarray) -> "Term":
        """For values that hold only these questions."""
        strata, groups = (None if x is None else x[places] for x in (self.strata, self.groups))
        return replace(self, weights=self.weights[places], strata=strata, groups=groups)

    def by_group(self, values: np.ndarray, places: np.ndarray) -> np.ndarray:
        """From [rows, these questions]: each group's sum in its first question's place, and 0 in the others'."""
        if self.groups is None:
            return values
        _, firsts, members = np.unique(self.groups[places], return_index=True, return_inverse=True)
        sums = np.zeros_like(values)
        np.add.at(sums.T, firsts[members], values.T)
        return sums

    def shares_of(self, places: np.ndarray) -> np.ndarray:
        """The weights of these questions, which add up to 1."""
        weights = self.weights[places]
        if self.strata is not None:
            weights = weights / np.bincount(self.strata[places], weights)[self.strata[places]]
        return weights / weights.sum()


@dataclass(frozen=True)
class Difference:
    """A paired difference of two scores, with its confidence interval."""

    value: float = nan
    low: float = nan
    high: float = nan
    questions: int = 0


class Standings:
    """Several points' scores on the questions that all of them have answered. Without any, the scores are NaN."""

    def __init__(self, points: Sequence[QuestionScores], terms: Sequence[Term]) -> None:
        self.scores = np.zeros(len(points)) if terms else np.full(len(points), nan)
        self.questions, self._made_up = 0, 0.0
        self._seeds = np.array([len(next(iter(point.values()))) for point in points])
        self._by_seed = [np.zeros((count, 0)) for count in self._seeds]
        self._seed_scores = [np.zeros(count) for count in self._seeds]
        self._sizes: list[float] = []
        parts = [self._add(term, points, len(terms)) for term in terms]
        self._residuals = np.hstack([np.zeros((len(points), 0)), *parts])
        sizes = np.maximum(2, self._sizes)
        variances = np.array([term.share for term in terms]) ** 2 / sizes
        self._freedom = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum() if terms else nan  # Satterthwaite's

    def _add(self, term: Term, scores: Sequence[QuestionScores], terms: int) -> np.ndarray:
        """Returns [points, questions]: what each question adds to a score's error."""
        is_unanswered = np.isnan(np.vstack([point[term.name] for point in scores])).any(0)
        shared = np.flatnonzero((term.weights > 0) & ~is_unanswered)
        if not len(shared):
            self.scores += nan
            self._sizes.append(0)
            return np.zeros((len(scores), 0))
        weights = term.shares_of(shared)
        points = [_linearised(point, term.name, shared, weights) for point in scores]
        values = np.stack([seeds[0] if len(seeds) == 1 else seeds.mean(0) for seeds in points])[:, shared]
        means = values @ weights
        (of_groups,) = term.by_group(weights[None], shared)
        size = len(shared) if term.groups is None else 1 / (of_groups @ of_groups)  # Kish's effective number
        self._sizes.append(size)
        residuals = term.by_group((values - means[:, None]) * weights, shared) * np.sqrt(size / max(1, size - 1))
        slopes = np.full(len(points), term.share)
        if term.scale:  # its slope across the mean's own uncertainty, as a cap is flat on one side
            reach = 2 * np.linalg.norm(residuals, axis=1) + 1e-9
            slopes *= (term.scale(means + reach) - term.scale(means - reach)) / (2 * reach)
        self.scores += term.share * (term.scale(means) if term.scale else means)
        self.questions += len(shared)
        made_up = 2 / terms * (term.share * term.spread * (of_groups @ of_groups)) ** 2
        self._made_up += made_up if term.spread or size > 1 else np.inf
        for place in np.flatnonzero(self._seeds > 1):
            by_seed = slopes[place] * (points[place][:, shared] - values[place])
            self._seed_scores[place] += by_seed @ weights
            noise = term.by_group((by_seed - (by_seed @ weights)[:, None]) * weights, shared)
            self._by_seed[place] = np.hstack([self._by_seed[place], noise])
        return slopes[:, None] * residuals

    @property
    def errors(self) -> np.ndarray:
        """What each shared question adds to the error of the first point's difference from the second."""
        return self._residuals[0] - self._residuals[1]

    def margins(self, rivals: Sequence[int], error_rate: float = TWO_SIDED) -> np.ndarray:
        """[points, rivals]: a true difference exceeds the one seen by more than this at the given rate."""
        sizes = np.square(self._residuals).sum(1)
        variances = sizes[:, None] + sizes[rivals] - 2 * self._residuals @ self._residuals[rivals].T
        of_questions = stdtrit(self._freedom, error_rate) ** 2 * (variances.clip(0) + self._made_up)
        alone = [_seed_margin(*own, error_rate) for own in zip(self._seed_scores, self._by_seed, strict=True)]
        of_seeds = np.square(alone)[:, None] + np.square(alone)[rivals]
        for place, column in np.argwhere((self._seeds[:, None] == self._seeds[rivals]) & (self._seeds[rivals] > 1)):
            scores, noise = (part[place] - part[rivals[column]] for part in (self._seed_scores, self._by_seed))
            of_seeds[place, column] = _seed_margin(scores, noise, error_rate) ** 2
        return np.sqrt(of_questions + of_seeds)


def _seed_margin(scores: np.ndarray, noise: np.ndarray, error_rate: float) -> float:
    """From each seed's score, and from what each question adds to its error, [seeds, questions]."""
    if (seeds := len(scores)) == 1:
        return 0.0
    # The questions' noise is in both parts. With few seeds, taking all of it out would often leave nothing.
    counted_twice = (1 - 1 / (seeds - 1)) * noise.var(0, ddof=1).sum()
    return float(-stdtrit(seeds - 1, error_rate) * np.sqrt(max(0, scores.var(ddof=1) - counted_twice) / seeds))


def difference(a: QuestionScores, b: QuestionScores, terms: Sequence[Term]) -> Difference:
    """`a` less `b` on the questions that both have answered, with its 95% interval."""
    standings = Standings([a, b], terms)
    value = float(standings.scores[0] - standings.scores[1])
    margin = float(standings.margins([1])[0, 0])
    if not np.isfinite(margin):
        return Difference(value, questions=standings.questions)
    most = 100 if all(term.spread for term in terms) and abs(value) <= 100 + 1e-9 else np.inf
    return Difference(value, max(-most, value - margin), min(most, value + margin), standings.questions)


def resampled_changes(
    points: Sequence[QuestionScores], base: QuestionScores, terms: Sequence[Term], seed: int
) -> np.ndarray:
    """[points, resamples]: each one's change from the base, with every question's error times a shared normal draw."""
    draws = np.zeros((len(points), RESAMPLES // 2))
    generator = np.random.default_rng(seed)
    for term in terms:
        pairs = [Standings([point, base], [term]) for point in points]
        errors = np.zeros((len(points), len(term.weights)))
        for row, point, pair in zip(errors, points, pairs, strict=True):
            row[(term.weights > 0) & ~np.isnan((point[term.name].mean(0)) + base[term.name][0])] = pair.errors
        draws += np.array([pair.scores[0] - pair.scores[1] for pair in pairs])[:, None]
        for start in range(0, errors.shape[1], 1024):
            chunk = errors[:, start : start + 1024]
            draws += chunk @ generator.standard_normal((chunk.shape[1], draws.shape[1]))
    return draws


def standard_error(terms: Sequence[Term], disagreement: float) -> float:
    """Of the difference between two points that disagree on that share of questions."""
    variance = 0.0
    for term in terms:
        (weights,) = term.by_group(term.weights[None] / term.weights.sum(), np.arange(len(term.weights)))
        variance += (term.share * term.spread) ** 2 * disagreement * (weights @ weights)
    return variance**0.5


def detectable(terms: Sequence[Term], disagreement: float) -> float:
    """The difference that an interval shows four times in five."""
    return 2.8 * standard_error(terms, disagreement)


def pass_at(k: int, samples: int, correct: int) -> float:
    """The unbiased estimate of the chance that one of k samples is right."""
    return 1 - comb(samples - correct, k) / comb(samples, k)


def rank_correlation(x: np.ndarray, y: np.ndarray) -> tuple[float, float, float]:
    """Spearman's rho and its 95% interval, from resampling the pairs."""
    from scipy import stats  # it takes most of a second

    picks = np.vstack([np.arange(len(x)), np.random.default_rng(0).integers(len(x), size=(RESAMPLES, len(x)))])
    with warnings.catch_warnings(action="ignore", category=stats.ConstantInputWarning):
        whole, *resampled = stats.spearmanrho(x[picks], y[picks], axis=1).statistic
    if np.isnan(whole):
        return np.nan, np.nan, np.nan
    low, high = np.nanquantile(resampled, [0.025, 0.975])
    return float(whole), float(low), float(high)
