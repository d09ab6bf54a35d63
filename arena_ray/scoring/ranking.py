"""Points against each other: the best of several, the front, and the finalists of a rewind."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from arena_ray.analysis.intervals import RESAMPLES
from arena_ray.analysis.pareto import choose, on_front
from arena_ray.planning.plan import ROLES
from arena_ray.scoring.rows import PointRow
from arena_ray.scoring.scorer import PointResult, RoleScore, Scorer

FINALISTS = 2

R = TypeVar("R", bound=PointRow)


def best_of(points: Sequence[tuple[RoleScore, RoleScore, float | None]], max_drop: float | None) -> int:
    """The place of the best (target, general, alpha), by the selection half. With no target, alpha is the gain."""
    changes = [
        (alpha or 0.0 if np.isnan(target.value) else target.select_delta, general.select_delta)
        for target, general, alpha in points
    ]
    return choose(changes, max_drop)


def best_row(rows: Sequence[R], max_drop: float | None) -> R:
    return rows[best_of([(row.target, row.general, row.alpha) for row in rows], max_drop)]


def ranked(scorer: Scorer, scored: Sequence[tuple[R, PointResult]], max_drop: float | None) -> list[R]:
    """The rows with `pareto`, `front_share` and `chosen` filled in."""
    if not scored:
        return []
    rows = [row for row, _ in scored]
    front = on_front(*(np.nan_to_num([row.score(role).value for row in rows]) for role in ROLES))
    target, general = (np.nan_to_num([scorer.draws(result, role) for _, result in scored]) for role in ROLES)
    shares = np.mean([on_front(target[:, i], general[:, i]) for i in range(0, RESAMPLES, 4)], axis=0)
    by_trial = defaultdict(list)
    for row in rows:
        if row.final and not row.is_base:
            by_trial[row.trial].append(row)
    chosen = {id(best_row(points, max_drop)) for points in by_trial.values()}
    return [
        replace(row, pareto=bool(on), front_share=float(share), chosen=id(row) in chosen)
        for row, on, share in zip(rows, front, shares, strict=True)
    ]


def finalists(rows: Sequence[PointRow], max_drop: float) -> list[PointRow]:
    """Of a rewind, from the base and then the candidates, as scored on a few questions.

    Few questions give a jagged curve where the true one is smooth, so the curve is read off a cubic through the base.
    """
    changes = np.array([[row.target.delta.value, row.general.delta.value] for row in rows])
    curve = [place for place, row in enumerate(rows) if row.alpha is not None]
    powers = np.array([rows[place].alpha for place in curve])[:, None] ** np.arange(1, 4)
    if np.isnan(changes[0, 0]):  # with no target, the gain is how much of the update is kept
        changes[:, 0] = [row.alpha or 0 for row in rows]
    changes[curve] = powers @ np.linalg.lstsq(powers, changes[curve])[0]
    left = [place for place, row in enumerate(rows) if row.alpha not in (0, 1)]
    chosen: list[PointRow] = []
    while left and len(chosen) < FINALISTS:
        chosen.append(rows[left.pop(choose([(changes[x, 0], changes[x, 1]) for x in left], max_drop))])
    return chosen
