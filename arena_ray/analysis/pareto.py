"""Fronts of target against general score, where more is better on both."""

import numpy as np

DIGITS = 9  # scores that differ only by the order of a sum are ties


def on_front(target: np.ndarray, general: np.ndarray) -> np.ndarray:
    """True where no other point is at least as good on both and better on one. Ties are all on it."""
    pairs, places = np.unique(-np.stack([target, general], 1).round(DIGITS), axis=0, return_inverse=True)
    best_so_far = np.minimum.accumulate(np.concatenate([[np.inf], pairs[:-1, 1]]))
    return (pairs[:, 1] < best_so_far)[places.ravel()]
