"""A race: look at ever more of the selection half, and drop the points that are ruled out.

It is a pure function of the answers so far. It reads only the questions of each look, so it resumes the same, and it
can be simulated without a model. The error rate is shared among all looks and all points.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from arena_ray.analysis.contest import Contest, Entrant, Rules
from arena_ray.analysis.intervals import Answers

GROWTH = 1.5
FINALISTS = 2

Look = Mapping[str, int]
"""How many of each benchmark's first questions have been asked."""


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
    survivors: list[int] = field(default_factory=list)
    """Those that have not been ruled out, the best first."""
    best: int | None = None
    """None while answers are missing."""
    recommended: int | None = None
    keeps_limits: bool = True
    rival: int | None = None
    """The best of the other survivors."""
    times_more_questions: float = math.nan
    """That would tell the best point from its rival, or show that they are within the tolerance."""


def has_answered(answers: Answers, look: Look) -> bool:
    return not any(np.isnan(answers[name][:, :count]).any() for name, count in look.items())


def race(rules: Rules, looks: Sequence[Look], base: Answers, entrants: Sequence[Entrant]) -> Outcome:
    every = {name: values.shape[1] for name, values in base.items()}
    asked, alive = [looks[0]] * len(entrants), list(range(len(entrants)))
    resting: list[int] = []  # not ruled out, but more questions on them could gain no more than the tolerance
    tests = len(looks) * (len(entrants) - 1 + len(rules.limits()))

    def contest_of(places: Sequence[int], look: Look) -> Contest | None:
        """None while an answer is missing."""
        for place in places:
            asked[place] = look
        if places and all(has_answered(answers, look) for answers in (base, *(entrants[x].answers for x in places))):
            return Contest(rules.on_first(look), base, [entrants[place] for place in places], tests)
        return None

    for look in looks:
        if (contest := contest_of(entered := alive, look)) is None:
            return Outcome(asked, alive + resting)
        out = contest.ruled_out()
        kept = [place for place in contest.order if not out[place]]
        harmless, leader = contest.within_tolerance(), entrants[entered[kept[0]]]
        if harmless[kept].all():
            break
        # One that drifts less goes on, since it may yet be shown to be close enough to be preferred.
        rests = [entered[x] for x in kept[1:] if harmless[x] and not entrants[entered[x]].kl < leader.kl]
        alive = sorted({entered[place] for place in kept} - set(rests))
        resting += rests
    assert contest is not None
    survivors = [entered[place] for place in kept]
    finalists = sorted(list(dict.fromkeys([survivors[0], entered[contest.preferred()], *survivors]))[:FINALISTS])
    if (final := contest_of(finalists, every)) is None:
        return Outcome(asked, list(dict.fromkeys(survivors + resting)))
    best, recommended = finalists[final.order[0]], finalists[final.preferred()]
    rival, more = next((place for place in survivors if place not in (best, recommended)), None), math.nan
    if rival is not None:
        share_asked = sum(look.values()) / sum(looks[-1].values())
        more = share_asked * contest.times_more_questions(entered.index(best), entered.index(rival))
    survivors = list(dict.fromkeys([recommended, best, *survivors, *resting]))
    return Outcome(asked, survivors, best, recommended, bool(final.keeps_limits[final.order[0]]), rival, more)
