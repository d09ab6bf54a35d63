"""Which of several points is best on some questions, and which of the others can be ruled out."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from arena_ray.analysis.intervals import TWO_SIDED, QuestionScores, Standings
from arena_ray.analysis.pareto import DIGITS
from arena_ray.analysis.rules import Losses, Rules, Rung, are_task_only

NEAR_BEST = 0.95
"""The share of the best gain that a point must have, to be picked for forgetting least."""


@dataclass(frozen=True)
class Entrant:
    """One point as a contest sees it: its score on each question that it has answered."""

    by_question: QuestionScores
    """NaN also where the grader failed. Such a question counts for none of the points that are being compared."""
    answered: Rung
    alpha: float = 0.0
    """Stands for its gain where there is no target."""
    line: Hashable = None
    """Entrants that share it differ only in alpha, and lose more as that grows."""
    kl: float = 0.0

    def has_answered(self, rung: Rung) -> bool:
        return all(self.answered[name] >= count for name, count in rung.items())

    def seeds(self) -> list[Self]:
        count = len(next(iter(self.by_question.values())))
        return [
            replace(self, by_question={name: x[[seed]] for name, x in self.by_question.items()})
            for seed in range(count)
        ]

    def is_past(self, other: "Entrant") -> bool:
        return self.line is not None and self.line == other.line and self.alpha > other.alpha


class Contest:
    """Of the points with 95% of the best gain, the best is the one that forgets least.

    Entrants are named by their places. "Clearly" means wrongly at the `error_rate`.
    """

    def __init__(
        self, rules: Rules, base: QuestionScores, entrants: Sequence[Entrant], error_rate: float = TWO_SIDED
    ) -> None:
        self._rules, self._entrants, self._rate = rules, entrants, error_rate
        points = [entrant.by_question for entrant in entrants]
        self._target = Standings([*points, base], rules.target)
        changes = np.nan_to_num(self._target.scores[:-1] - self._target.scores[-1])
        self.gains = (changes if rules.target else np.array([entrant.alpha for entrant in entrants])).round(DIGITS)
        self._losses = Losses([*rules.general, *rules.behaviour], base, points)
        self.losses = self._losses.mean.round(DIGITS)
        self.task_only = are_task_only(rules, base, points, error_rate)
        self.over_limit = np.zeros(len(points), bool)
        """As measured, or because a smaller alpha of its line is."""
        self.clearly_over_limit = np.zeros(len(points), bool)
        for limit in rules.limits:
            losses = Losses(limit.terms, base, points)
            self.over_limit |= self._with_larger_alphas(losses.mean.round(DIGITS) > limit.points)
            self.clearly_over_limit |= self._with_larger_alphas(losses.at_least(error_rate) > limit.points)

    def _with_larger_alphas(self, marked: np.ndarray) -> np.ndarray:
        least = defaultdict[Hashable, float](lambda: np.inf)
        for entrant in (self._entrants[place] for place in np.flatnonzero(marked)):
            least[entrant.line] = min(least[entrant.line], entrant.alpha)
        return marked | np.array([x.line is not None and x.alpha > least[x.line] for x in self._entrants], bool)

    def clearly_loses(self) -> np.ndarray:
        return self._losses.at_least(self._rate) > 0

    def eligible(self) -> list[int]:
        return np.flatnonzero(~self.task_only & ~self.over_limit).tolist()

    def gains_most(self, among: Sequence[int]) -> int:
        return min(among, key=lambda place: (-self.gains[place], *self._forgetting(place)))

    def best(self, among: Sequence[int]) -> int:
        top = self.gains[among].max()
        least = top if top <= 0 or self._rules.only_task else NEAR_BEST * top
        return min((place for place in among if self.gains[place] >= least), key=self._forgetting)

    def best_or_mildest(self) -> int:
        """Where none is eligible, the one that forgets least."""
        eligible = self.eligible()
        return self.best(eligible) if eligible else min(range(len(self._entrants)), key=self._forgetting)

    def _forgetting(self, place: int) -> tuple[float, ...]:
        return self.losses[place], self._entrants[place].kl, -self.gains[place], self._entrants[place].alpha

    def ruled_out(self, among: Sequence[int]) -> np.ndarray:
        """Those that cannot be best while the leaders `among` stand.

        Such a point clearly has under 95% of the best gain. Or it neither puts the best point out of that band, nor
        can forget less than it by more than the tolerance.
        """
        top = self.gains_most(among)
        best = self.best(among)
        margins = np.nan_to_num(self._target.margins([top, best], self._rate)[:-1], posinf=np.inf)  # alpha has none
        most = self.gains[:, None] + margins
        share = 1 if self._rules.only_task else NEAR_BEST
        gains_too_little = most[:, 0] < min(self.gains[top], share * self.gains[top])
        unsure = np.linalg.norm(self._losses.margins(self._rate, best), axis=1) / max(1, self._losses.values.shape[1])
        forgets_no_less = self.losses - unsure >= self.losses[best] - self._rules.tolerance
        out = gains_too_little | (forgets_no_less & (share * most[:, 1] <= self.gains[best]))
        out[[top, best]] = False
        return out
