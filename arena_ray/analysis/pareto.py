"""Fronts of target against general score, where more is better on both."""

from collections.abc import Sequence

import numpy as np

DIGITS = 9  # scores that differ only by the order of a sum are ties


def on_front(target: np.ndarray, general: np.ndarray) -> np.ndarray:
    """True where no other point is at least as good on both and better on one. Ties are all on it."""
    pairs, places = np.unique(-np.stack([target, general], 1).round(DIGITS), axis=0, return_inverse=True)
    best_so_far = np.minimum.accumulate(np.concatenate([[np.inf], pairs[:-1, 1]]))
    return (pairs[:, 1] < best_so_far)[places.ravel()]


def hypervolume(target: np.ndarray, general: np.ndarray) -> float:
    """The share, in percent, of the square from (0, 0) to (100, 100) that the points dominate."""
    order = np.argsort(-target)
    widths = -np.diff(np.maximum(target[order], 0), append=0)
    return float(widths @ np.maximum.accumulate(np.maximum(general[order], 0))) / 100


def choose(changes: Sequence[tuple[float, float]], max_drop: float | None) -> int:
    """The best of (target change, general change) pairs: by their sum, or by target within a limit on the drop.

    If none keeps the limit, it is the one that drops least. Of equals the first is taken.
    """

    def merit(place: int) -> tuple[float, ...]:
        target, general = (round(change, DIGITS) for change in changes[place])
        if max_drop is None:
            return round(target + general, DIGITS), general
        return (1, target, general) if general >= -max_drop else (0, general, target)

    return max(range(len(changes)), key=merit)
