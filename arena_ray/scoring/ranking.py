"""Rows against each other: the front, each trial's best point, and the recommendation."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from arena_ray.analysis.intervals import resampled_changes
from arena_ray.analysis.pareto import on_front
from arena_ray.planning.plan import ROLES, Plan, Point
from arena_ray.scoring.decision import Decision, breached_by, contest_of, rungs_of
from arena_ray.scoring.rows import PointRow
from arena_ray.scoring.scorer import Scorer

R = TypeVar("R", bound=PointRow)


def ranked(scorer: Scorer, plan: Plan, decision: Decision, scored: Sequence[tuple[R, Sequence[Point]]]) -> list[R]:
    """Each row comes with its seeds, and gets the columns that compare it with the others.

    Points are compared by their change from the base, which is fair to one that has answered only some questions.
    """
    if not scored:
        return []
    rows = [row for row, _ in scored]
    points = [seeds for _, seeds in scored]
    front = on_front(*(np.nan_to_num([row.score(role).delta.value for row in rows]) for role in ROLES))
    shares = _front_shares(scorer, points)
    outcome = decision.outcome
    contenders = {point.key for place in outcome.contenders for _, point in decision.entrants[place]}
    barred = {x.key for place, bar in outcome.barred.items() if bar == "task_only" for _, x in decision.entrants[place]}
    task_only = [
        all(point.key in barred or breached_by(scorer, decision.rules, point.key) for point in seeds)
        for seeds in points
    ]
    _, recommended = decision.recommended or (None, None)
    is_recommended = [any(point is recommended for point in seeds) for seeds in points]
    by_trial = defaultdict(list)
    for place, row in enumerate(rows):
        if row.final and not row.is_base:
            by_trial[row.trial].append(place)
    chosen = set()
    for places in by_trial.values():
        candidates = [x for x in places if is_recommended[x]] or [x for x in places if not task_only[x]] or places
        chosen.add(candidates[_best_of(scorer, plan, decision, [points[place] for place in candidates])])
    return [
        replace(
            row,
            pareto=bool(front[place]),
            front_share=float(shares[place]),
            task_only=task_only[place],
            chosen=place in chosen,
            contender=points[place][0].key in contenders and (plan.evaluation.task_only or not task_only[place]),
            recommended=is_recommended[place],
        )
        for place, row in enumerate(rows)
    ]


def _front_shares(scorer: Scorer, points: Sequence[Sequence[Point]]) -> np.ndarray:
    answers = [scorer.by_question(*(x.key for x in seeds)) for seeds in points]
    base = scorer.by_question(scorer.arena.base.key)
    target, general = (
        np.nan_to_num(resampled_changes(answers, base, scorer.terms(scorer.arena.of_role(role)), seed))
        for seed, role in enumerate(ROLES)
    )
    return np.mean([on_front(*draw) for draw in zip(target.T, general.T, strict=True)], axis=0)


def _best_of(scorer: Scorer, plan: Plan, decision: Decision, points: Sequence[Sequence[Point]]) -> int:
    """On the selection half. In a race it is among those that lasted longest, on the questions asked of them."""
    whole = rungs_of(plan, scorer.arena)[-1]
    asked = [decision.asked.get(seeds[0].key, whole) for seeds in points]
    rungs = [{name: min(rung[name], whole[name]) for name in whole} for rung in asked]
    last = max(rungs, key=lambda rung: sum(rung.values()))
    places = [place for place, rung in enumerate(rungs) if rung == last]
    return places[contest_of(scorer, decision.rules, last, [points[place] for place in places]).best_or_mildest()]
