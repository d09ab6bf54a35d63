"""Means over benchmarks, and their paired bootstrap over questions."""

from collections.abc import Mapping
from math import comb

import numpy as np

from arena_ray.store.keys import seed_of

RESAMPLES = 2000

PerQuestion = Mapping[str, np.ndarray]
"""By benchmark, one value for each question. A question's samples are already averaged, and so stay together."""


class Bootstrap:
    """Resamples questions within each benchmark. Every point meets the same resamples, so differences are paired."""

    def __init__(self, weights: PerQuestion, parts: Mapping[str, slice] | None = None, seed: int = 0) -> None:
        self._parts = {name: (parts or {}).get(name, slice(None)) for name in weights}
        self._weights = {name: weights[name][part] for name, part in self._parts.items() if len(weights[name][part])}
        self._seed = seed
        self._resampled: dict[str, np.ndarray] = {}

    def mean(self, values: PerQuestion) -> float:
        """The unweighted mean over benchmarks; NaN if there are no questions."""
        means = [np.average(values[name][self._parts[name]], weights=w) for name, w in self._weights.items()]
        return float(np.mean(means)) if means else np.nan

    def draws(self, values: PerQuestion) -> np.ndarray:
        """The mean in each resample."""
        means = [self._resample(name) @ values[name][self._parts[name]] for name in self._weights]
        return np.mean(means, axis=0) if means else np.full(RESAMPLES, np.nan)

    def change(self, values: PerQuestion, base: PerQuestion) -> tuple[float, float, float]:
        """The change from the base, and the ends of its 95% interval."""
        differences = {name: values[name] - base[name] for name in self._weights}
        low, high = np.quantile(self.draws(differences), [0.025, 0.975])
        return self.mean(differences), float(low), float(high)

    def _resample(self, name: str) -> np.ndarray:
        """[resamples, questions], each row summing to 1. Drawing n - 1 of n makes the variance unbiased."""
        if name not in self._resampled:
            weights, place = self._weights[name], list(self._weights).index(name)
            generator = np.random.default_rng(seed_of(self._seed, place, weights.tolist()))
            counts = generator.multinomial(max(1, len(weights) - 1), np.full(len(weights), 1 / len(weights)), RESAMPLES)
            self._resampled[name] = counts * weights / (counts @ weights)[:, None]
        return self._resampled[name]


def pass_at(k: int, samples: int, correct: int) -> float:
    """The unbiased estimate of the chance that one of k samples is right."""
    return 1 - comb(samples - correct, k) / comb(samples, k)


def rank_correlation(x: np.ndarray, y: np.ndarray) -> tuple[float, float, float]:
    """Spearman's rho and its 95% interval, from resampling the pairs."""
    picks = np.vstack([np.arange(len(x)), np.random.default_rng(0).integers(len(x), size=(RESAMPLES // 2, len(x)))])
    a, b = (_centred_ranks(values[picks]) for values in (x, y))
    with np.errstate(invalid="ignore"):
        found = (a * b).sum(1) / np.sqrt((a * a).sum(1) * (b * b).sum(1))
    if np.isnan(found[0]):
        return np.nan, np.nan, np.nan
    low, high = np.nanquantile(found[1:], [0.025, 0.975])
    return float(found[0]), float(low), float(high)


def _centred_ranks(rows: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    pairs = zip(np.sort(rows, axis=1), rows, strict=True)
    return np.array([(np.searchsorted(s, x, "left") + np.searchsorted(s, x, "right") - len(x)) / 2 for s, x in pairs])
