"""Rows against each other: the front, each trial's best point, and the recommendation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from arena_ray.analysis.intervals import resampled_changes
from arena_ray.analysis.pareto import on_front
from arena_ray.planning.plan import ROLES, Plan, Point
from arena_ray.scoring.decision import Decision, best_of
from arena_ray.scoring.rows import PointRow
from arena_ray.scoring.scorer import Scorer

R = TypeVar("R", bound=PointRow)


def ranked(scorer: Scorer, plan: Plan, decision: Decision, scored: Sequence[tuple[R, Sequence[Point]]]) -> list[R]:
    """Each row comes with its seeds, and gets `pareto`, `front_share`, `chosen`, `contender` and `recommended`.

    Points are compared by their change from the base, which is fair to one that has answered only some questions.
    """
    if not scored:
        return []
    rows, arena = [row for row, _ in scored], scorer.arena
    front = on_front(*(np.nan_to_num([row.score(role).delta.value for row in rows]) for role in ROLES))
    answers, base = (
        [scorer.answers(*(point.key for point in seeds)) for _, seeds in scored],
        scorer.answers(arena.base.key),
    )
    target, general = (
        np.nan_to_num(resampled_changes(answers, base, scorer.terms(arena.of_role(role)), seed))
        for seed, role in enumerate(ROLES)
    )
    shares = np.mean([on_front(*draw) for draw in zip(target.T, general.T, strict=True)], axis=0)
    by_trial = defaultdict(list)
    for place, row in enumerate(rows):
        if row.final and not row.is_base:
            by_trial[row.trial].append(place)
    chosen = {
        places[best_of(scorer, plan, [scored[place][1] for place in places], decision.asked)]
        for places in by_trial.values()
    }
    outcome = decision.outcome
    contenders = {point.key for place in outcome.survivors for _, point in decision.entrants[place]}
    recommended = {id(point) for _, point in decision.seeds_of(outcome.recommended)[:1] if outcome.keeps_limits}
    return [
        replace(
            row,
            pareto=bool(front[place]),
            front_share=float(shares[place]),
            chosen=place in chosen,
            contender=not row.is_base and seeds[0].key in contenders,
            recommended=id(seeds[0]) in recommended,
        )
        for place, (row, seeds) in enumerate(scored)
    ]
