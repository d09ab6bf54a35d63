"""Choosing the finalists of a rewind from scores on a few questions."""

from collections.abc import Sequence

import numpy as np

from arena_ray.analysis.pareto import choose
from arena_ray.evaluation.comparison import Row

FINALISTS = 2


def finalists(rows: Sequence[Row], max_drop: float) -> list[Row]:
    """`rows` holds the base and then the candidates, each with `variant`, `alpha` and its two changes.

    Few questions give a jagged curve where the true one is smooth, so the curve is read off a cubic through the base.
    """
    changes = np.array([[row["target_delta"], row["general_delta"]] for row in rows], dtype=float)
    curve = [place for place, row in enumerate(rows) if row["alpha"] is not None]
    powers = np.array([rows[place]["alpha"] for place in curve])[:, None] ** np.arange(1, 4)
    if np.isnan(changes[0, 0]):  # with no target, the gain is how much of the update is kept
        changes[:, 0] = [row["alpha"] or 0 for row in rows]
    changes[curve] = powers @ np.linalg.lstsq(powers, changes[curve])[0]
    left = [place for place, row in enumerate(rows) if row["alpha"] not in (0, 1)]
    chosen: list[Row] = []
    while left and len(chosen) < FINALISTS:
        chosen.append(rows[left.pop(choose([(changes[x, 0], changes[x, 1]) for x in left], max_drop))])
    return chosen
