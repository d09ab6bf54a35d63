"""Which of several points is best on some questions, and which of the others can be ruled out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from arena_ray.analysis.intervals import TWO_SIDED, Answers, Standings, Term
from arena_ray.analysis.pareto import DIGITS

ERROR_RATE = 0.05
RIVALS = 16
"""Each point is tested against so many of the leaders."""


@dataclass(frozen=True)
class Rules:
    """The best point has the largest sum of target and general change; under `max_drop`, the largest target gain.

    Points that keep every limit come first. Of the others, the best is the one that passes its limits by least.
    """

    target: Sequence[Term]
    general: Sequence[Term]
    max_drop: float | None = None
    max_drops: Mapping[str, float] = field(default_factory=dict)
    """Of single benchmarks."""
    of_bound: bool = False
    """Whether the lower end of a change's interval must keep a limit, and not just its estimate."""
    tolerance: float = 1.0

    def on_first(self, counts: Mapping[str, int]) -> "Rules":
        """On so many of each benchmark's first questions."""

        def cut(terms: Sequence[Term]) -> list[Term]:
            return [replace(x, weights=x.weights * (np.arange(len(x.weights)) < counts[x.name])) for x in terms]

        return replace(self, target=cut(self.target), general=cut(self.general))

    def limits(self) -> list[tuple[Sequence[Term], float]]:
        single = [term for term in (*self.target, *self.general) if term.name in self.max_drops]
        overall = [(self.general, self.max_drop)] if self.max_drop is not None else []
        return [*overall, *(([replace(term, share=1)], self.max_drops[term.name]) for term in single)]


@dataclass(frozen=True)
class Entrant:
    answers: Answers
    alpha: float = 0.0
    """Stands for its gain where there is no target."""
    kl: float = np.nan


class Contest:
    """`tests` is how many comparisons the best point must come through, over all looks, to share the error rate."""

    def __init__(self, rules: Rules, base: Answers, entrants: Sequence[Entrant], tests: int | None = None) -> None:
        self._rules, self._entrants = rules, entrants
        points, limits = [*(entrant.answers for entrant in entrants), base], rules.limits()
        self._rate = ERROR_RATE / max(1, len(entrants) - 1 + len(limits) if tests is None else tests)
        merit_terms = [*rules.target, *(rules.general if rules.max_drop is None else ())]
        self._merit = Standings(points, merit_terms)
        self._limited = [(Standings(points, terms), limit) for terms, limit in limits]
        self.merits = np.nan_to_num(_changes(self._merit)) + [
            entrant.alpha * (not rules.target) for entrant in entrants
        ]
        self.slack = self._slack(-1 if rules.of_bound else 0, TWO_SIDED)
        self.keeps_limits = self.slack.round(DIGITS) >= 0
        general, merits = _changes(Standings(points, rules.general)).round(DIGITS), self.merits.round(DIGITS)
        keys = [
            (1, merits[i], general[i]) if keeps else (0, self.slack[i].round(DIGITS), merits[i])
            for i, keeps in enumerate(self.keeps_limits)
        ]
        self.order = sorted(range(len(entrants)), key=keys.__getitem__, reverse=True)
        """The best first. Of equals the first stays first."""

    def _slack(self, sign: int, error_rate: float) -> np.ndarray:
        """By how much each point keeps its tightest limit, with its margin added, left out or taken away."""
        slack = np.full(len(self._entrants), np.inf)
        for standings, limit in self._limited:
            margin = sign * standings.margins([-1], error_rate)[:-1, 0] if sign else 0
            slack = np.minimum(slack, _changes(standings) + margin + limit)
        return slack

    def leads(self, rivals: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """[points, rivals]: by how much each rival's merit is higher, and the margin of that."""
        margins = np.nan_to_num(self._merit.margins(rivals, self._rate)[:-1], posinf=np.inf)  # alpha has no error
        return self.merits[rivals] - self.merits[:, None], margins

    def ruled_out(self) -> np.ndarray:
        """A point is, if a rival is better whether or not the two truly keep the limits."""
        safe, hopeless = self._slack(-1, self._rate) >= 0, self._slack(1, self._rate) < 0
        rivals = list(dict.fromkeys([*self.order[:RIVALS], *[place for place in self.order if safe[place]][:RIVALS]]))
        lead, margin = self.leads(rivals)
        safer = np.broadcast_to(safe[rivals], lead.shape).copy()
        safer |= np.all(
            [x.scores[rivals] - x.scores[:-1, None] > x.margins(rivals, self._rate)[:-1] for x, _ in self._limited],
            axis=0,
        )
        out = np.array((safer & ((lead > margin) | hopeless[:, None])).any(1))
        out[self.order[0]] = False
        return out

    def within_tolerance(self) -> np.ndarray:
        """Those that cannot beat the leader by more than the tolerance, once it clearly keeps the limits."""
        best, tolerance = self.order[0], self._rules.tolerance * bool(self._rules.target)
        lead, margin = (x[:, 0] for x in self.leads([best]))
        margin[best] = 0
        return (margin - lead <= tolerance) & (self._slack(-1, self._rate)[best] >= 0)

    def times_more_questions(self, best: int, rival: int) -> float:
        """To show their gap, or that it is within the tolerance; and whether the higher one keeps the limits."""
        least, (lead, margin) = max(self._rules.tolerance, 1e-9), (float(x[rival, 0]) for x in self.leads([best]))
        ratios = [margin / max(abs(lead), least)]
        if self._limited:
            higher = best if lead >= 0 else rival
            slack, lowest = (self._slack(sign, self._rate)[higher] for sign in (0, -1))
            ratios.append((slack - lowest) / max(abs(slack), least))
        return float(max(ratios) ** 2)

    def preferred(self) -> int:
        """Of the best and those shown to be within the tolerance of it, the one with the least general KL."""
        best = self.order[0]
        lead, margin = (x[:, 0] for x in self.leads([best]))
        near = (lead + margin <= self._rules.tolerance) & self.keeps_limits & bool(self._rules.target)
        drifts = np.array([entrant.kl for entrant in self._entrants])
        return min((best, *np.flatnonzero(near & (drifts < drifts[best])).tolist()), key=drifts.__getitem__)


def _changes(standings: Standings) -> np.ndarray:
    """The base stands last."""
    return standings.scores[:-1] - standings.scores[-1]
