"""A race: ask ever more of the selection half, drop the points that are ruled out, and check the winner.

It is a pure function of the answers so far. It reads only the questions that it asks for, so it resumes the same, and
it can be simulated without a model. The error rate of dropping is shared among all rungs and all points.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from arena_ray.analysis.contest import Contest, Entrant
from arena_ray.analysis.intervals import TWO_SIDED, Standings, difference
from arena_ray.analysis.rules import Rules, Rung, are_task_only, keeps_limits

GROWTH = 1.5
ERROR_RATE = 0.05

Bar = Literal["task_only", "over_limit"]


def rungs_up_to(selections: Rung, shard_size: int) -> list[Rung]:
    """Whole shards, half as many again each time, up to the end of each benchmark's selection half."""
    shards = [1]
    while shards[-1] * shard_size < max(selections.values()):
        shards.append(math.ceil(GROWTH * shards[-1]))
    return [{name: min(size, count * shard_size) for name, size in selections.items()} for count in shards]


@dataclass(frozen=True)
class Outcome:
    """Entrants are named by their places."""

    asked: list[Rung]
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
    """Whether that checkpoint clearly gains."""

    @property
    def recommended(self) -> int | None:
        return self.best if self.beats_base else None


class _UnansweredError(Exception):
    """The race cannot go on until more questions are answered."""


def race(rules: Rules, rungs: Sequence[Rung], base: Entrant, entrants: Sequence[Entrant]) -> Outcome:
    running = _Race(rules, rungs, base, entrants)
    try:
        while (outcome := running.run()) is None:
            pass
    except _UnansweredError:
        return Outcome(running.asked, barred=running.barred)
    return outcome


class _Race:
    """The state of one run of a race: which points are left, and what each has been asked."""

    def __init__(self, rules: Rules, rungs: Sequence[Rung], base: Entrant, entrants: Sequence[Entrant]) -> None:
        self._rules = rules
        self._rungs = rungs
        self._base = base
        self._entrants = entrants
        self._every = {name: base.by_question[name].shape[1] for name in rungs[0]}
        self._rate = ERROR_RATE / (len(rungs) * max(2, len(entrants)))
        self.asked = [rungs[0]] * len(entrants)
        self.barred = dict[int, Bar]()
        self._checked: dict[int, int | None] = {}

    def run(self) -> Outcome | None:
        """None if it must be run again, as a point that ruled others out is no longer eligible."""
        alive = [place for place in range(len(self._entrants)) if place not in self.barred]
        leaders = set[int]()
        for rung in self._rungs[:-1]:
            contest = self._contest(alive, rung)
            if eligible := contest.eligible():
                leaders |= {alive[contest.gains_most(eligible)], alive[contest.best(eligible)]}
                alive = [alive[number] for number in np.flatnonzero(~contest.ruled_out(eligible))]
            alive = [place for place in alive if place not in self.barred]
        contest = self._contest(alive, self._rungs[-1])
        for number in np.flatnonzero(contest.over_limit):
            self.barred.setdefault(alive[number], "over_limit")
        while leaders.isdisjoint(self.barred):
            if not (eligible := [number for number, place in enumerate(alive) if place not in self.barred]):
                return Outcome(self.asked, True, self.barred)
            top = alive[contest.gains_most(eligible)]
            best = alive[contest.best(eligible)]
            self._ask([top, best], self._every)  # the best point is measured against the top gain, so both must pass
            if self._checked_seed(top) is not None and (seed := self._checked_seed(best)) is not None:
                out = contest.ruled_out(eligible)
                contenders = [alive[number] for number in eligible if not out[number]]
                return Outcome(self.asked, True, self.barred, contenders, best, seed, self._beats_base(best, seed))
        return None

    def _beats_base(self, place: int, seed: int) -> bool:
        """It must be clearly ahead on the test half, which had no part in the choice.

        Or it is ahead there, and clearly ahead on all questions, allowing for how many checkpoints it was chosen from.
        """
        if not self._rules.target:
            return True
        own = self._entrants[place].seeds()[seed].by_question
        on_test_half = difference(own, self._base.by_question, self._rules.after(self._rungs[-1]).target)
        overall = Standings([own, self._base.by_question], self._rules.target)
        candidates = sum(len(entrant.seeds()) for entrant in self._entrants)
        least_gain = overall.scores[0] - overall.scores[1] - overall.margins([1], TWO_SIDED / candidates)[0, 0]
        return bool(on_test_half.low > 0 or (on_test_half.value > 0 and least_gain > 0))

    def _ask(self, places: Sequence[int], rung: Rung) -> None:
        for place in places:
            self.asked[place] = {name: max(count, self.asked[place][name]) for name, count in rung.items()}
        if not (self._base.has_answered(self._every) and all(self._entrants[x].has_answered(rung) for x in places)):
            raise _UnansweredError

    def _contest(self, places: Sequence[int], rung: Rung) -> Contest:
        self._ask(places, rung)
        contest = Contest(
            self._rules.on_first(rung), self._base.by_question, [self._entrants[x] for x in places], self._rate
        )
        for number, place in enumerate(places):
            if contest.task_only[number] or contest.clearly_over_limit[number]:
                self.barred[place] = "task_only" if contest.task_only[number] else "over_limit"
        return contest

    def _checked_seed(self, place: int) -> int | None:
        """The best of its seeds that pass. If none does, it is barred, and for a limit so are its larger alphas."""
        if place in self._checked:
            return self._checked[place]
        rules = self._rules
        base = self._base.by_question
        selection = self._rungs[-1]
        entrant = self._entrants[place]
        seeds = entrant.seeds()
        is_task_only = are_task_only(rules, base, [seed.by_question for seed in seeds])
        sound = [number for number in range(len(seeds)) if not is_task_only[number]]
        passing = [number for number in sound if keeps_limits(rules, selection, base, seeds[number].by_question)]
        if not sound:
            self.barred[place] = "task_only"
        elif not passing:
            for number, other in enumerate(self._entrants):
                if number == place or other.is_past(entrant):
                    self.barred.setdefault(number, "over_limit")
        self._checked[place] = Contest(rules.on_first(selection), base, seeds).best(passing) if passing else None
        return self._checked[place]
