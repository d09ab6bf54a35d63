"""A race: look at ever more of the selection half, drop the points that are ruled out, and check the winner.

It is a pure function of the answers so far. It reads only the questions that it asks for, so it resumes the same, and
it can be simulated without a model. The error rate of dropping is shared among all looks and all points.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from arena_ray.analysis.contest import Contest, Entrant
from arena_ray.analysis.intervals import difference
from arena_ray.analysis.rules import Look, Rules, are_task_only, keeps_limits

GROWTH = 1.5
ERROR_RATE = 0.05

Bar = Literal["task_only", "over_limit"]


def looks_at(selections: Look, shard_size: int) -> list[Look]:
    """Whole shards, half as many again each time, up to the end of each benchmark's selection half."""
    shards = [1]
    while shards[-1] * shard_size < max(selections.values()):
        shards.append(math.ceil(GROWTH * shards[-1]))
    return [{name: min(size, count * shard_size) for name, size in selections.items()} for count in shards]


@dataclass(frozen=True)
class Outcome:
    """Entrants are named by their places."""

    asked: list[Look]
    """What each entrant has to answer, as far as is known now."""
    is_over: bool = False
    barred: dict[int, Bar] = field(default_factory=dict)
    contenders: list[int] = field(default_factory=list)
    """Those that have not been ruled out."""
    best: int | None = None
    """None if no entrant is eligible."""
    seed: int = 0
    """The place, among the best entrant's seeds, of the checkpoint to export."""
    beats_base: bool = False
    """Whether that checkpoint clearly gains on the test half."""

    @property
    def recommended(self) -> int | None:
        return self.best if self.beats_base else None


class _AnswersMissingError(Exception):
    pass


def race(rules: Rules, looks: Sequence[Look], base: Entrant, entrants: Sequence[Entrant]) -> Outcome:
    running = _Race(rules, looks, base, entrants)
    try:
        while (outcome := running.run()) is None:
            pass
    except _AnswersMissingError:
        return Outcome(running.asked, barred=running.barred)
    return outcome


class _Race:
    def __init__(self, rules: Rules, looks: Sequence[Look], base: Entrant, entrants: Sequence[Entrant]) -> None:
        self._rules, self._looks, self._base, self._entrants = rules, looks, base, entrants
        self._every = {name: values.shape[1] for name, values in base.answers.items()}
        self._rate = ERROR_RATE / (len(looks) * max(2, len(entrants)))
        self.asked, self.barred = [looks[0]] * len(entrants), dict[int, Bar]()
        self._checked: dict[int, int | None] = {}

    def run(self) -> Outcome | None:
        """None if it must be run again, as a point that ruled others out is no longer eligible."""
        alive = [place for place in range(len(self._entrants)) if place not in self.barred]
        leaders = set[int]()
        for look in self._looks[:-1]:
            contest = self._contest(alive, look)
            if eligible := contest.eligible():
                leaders |= {alive[contest.gains_most(eligible)], alive[contest.best(eligible)]}
                alive = [alive[number] for number in np.flatnonzero(~contest.ruled_out(eligible))]
            alive = [place for place in alive if place not in self.barred]
        contest = self._contest(alive, self._looks[-1])
        for number in np.flatnonzero(contest.over_limit):
            self.barred.setdefault(alive[number], "over_limit")
        while leaders.isdisjoint(self.barred):
            if not (eligible := [number for number, place in enumerate(alive) if place not in self.barred]):
                return Outcome(self.asked, True, self.barred)
            top, best = alive[contest.gains_most(eligible)], alive[contest.best(eligible)]
            self._ask([top, best], self._every)  # the best point is measured against the top gain, so both must pass
            if self._checked_seed(top) is not None and (seed := self._checked_seed(best)) is not None:
                out = contest.ruled_out(eligible)
                contenders = [alive[number] for number in eligible if not out[number]]
                return Outcome(self.asked, True, self.barred, contenders, best, seed, self._beats_base(best, seed))
        return None

    def _beats_base(self, place: int, seed: int) -> bool:
        """It is tested once, on questions that had no part in the choice."""
        exported, test_half = self._entrants[place].seeds()[seed], self._rules.after(self._looks[-1])
        return not self._rules.target or difference(exported.answers, self._base.answers, test_half.target).low > 0

    def _ask(self, places: Sequence[int], look: Look) -> None:
        for place in places:
            self.asked[place] = {name: max(count, self.asked[place][name]) for name, count in look.items()}
        if not (self._base.has_answered(self._every) and all(self._entrants[x].has_answered(look) for x in places)):
            raise _AnswersMissingError

    def _contest(self, places: Sequence[int], look: Look) -> Contest:
        self._ask(places, look)
        contest = Contest(
            self._rules.on_first(look), self._base.answers, [self._entrants[x] for x in places], self._rate
        )
        for number, place in enumerate(places):
            if contest.task_only[number] or contest.clearly_over_limit[number]:
                self.barred[place] = "task_only" if contest.task_only[number] else "over_limit"
        return contest

    def _checked_seed(self, place: int) -> int | None:
        """The best of its seeds that pass. If none does, it is barred, and for a limit so are its larger alphas."""
        if place in self._checked:
            return self._checked[place]
        rules, base, selection, entrant = self._rules, self._base.answers, self._looks[-1], self._entrants[place]
        seeds = entrant.seeds()
        is_task_only = are_task_only(rules, base, [seed.answers for seed in seeds])
        sound = [number for number in range(len(seeds)) if not is_task_only[number]]
        passing = [number for number in sound if keeps_limits(rules, selection, base, seeds[number].answers)]
        if not sound:
            self.barred[place] = "task_only"
        elif not passing:
            for number, other in enumerate(self._entrants):
                if number == place or other.is_past(entrant):
                    self.barred.setdefault(number, "over_limit")
        self._checked[place] = Contest(rules.on_first(selection), base, seeds).best(passing) if passing else None
        return self._checked[place]
