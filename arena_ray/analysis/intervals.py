"""Means over benchmarks, and their paired bootstrap over questions."""

import warnings
from collections.abc import Callable, Mapping
from math import comb
from typing import Any

import numpy as np

from arena_ray.analysis.pareto import DIGITS
from arena_ray.store.keys import seed_of

RESAMPLES = 2000

PerQuestion = Mapping[str, np.ndarray]
"""By benchmark, one value for each question. A question's samples are already averaged, and so stay together."""


Scale = Callable[[np.ndarray], np.ndarray]
"""Turns a benchmark's mean over its questions into its score."""


class Bootstrap:
    """Resamples questions within each benchmark. Every point meets the same resamples, so differences are paired."""

    def __init__(self, weights: PerQuestion, parts: PerQuestion | None = None, seed: int = 0) -> None:
        """`parts` has the indices of the questions that count; by default all do."""
        self._parts = parts or {name: np.arange(len(weights[name])) for name in weights}
        self._weights = {name: weights[name][part] for name, part in self._parts.items() if len(part)}
        self._seed = seed
        self._resampled: dict[str, np.ndarray] = {}

    def mean(self, values: PerQuestion, scales: Mapping[str, Scale] | None = None) -> float:
        """The unweighted mean over benchmarks; NaN if there are no questions."""
        means = {name: np.average(values[name][self._parts[name]], weights=w) for name, w in self._weights.items()}
        return float(_over_benchmarks(means, scales or {})) if means else np.nan

    def draws(self, values: PerQuestion, scales: Mapping[str, Scale] | None = None) -> np.ndarray:
        """The mean in each resample."""
        means = {name: self._resample(name) @ values[name][self._parts[name]] for name in self._weights}
        return _over_benchmarks(means, scales or {}) if means else np.full(RESAMPLES, np.nan)

    def change(
        self, values: PerQuestion, base: PerQuestion, scales: Mapping[str, Scale] | None = None
    ) -> tuple[float, float, float]:
        """The change from the base, and the ends of its 95% interval."""
        low, high = np.quantile(self.draws(values, scales) - self.draws(base, scales), [0.025, 0.975]).round(DIGITS)
        return self.mean(values, scales) - self.mean(base, scales), float(low), float(high)

    def _resample(self, name: str) -> np.ndarray:
        """[resamples, questions], each row summing to 1. Drawing n - 1 of n makes the variance unbiased."""
        if name not in self._resampled:
            weights, place = self._weights[name], list(self._weights).index(name)
            generator = np.random.default_rng(seed_of(self._seed, place, weights.tolist()))
            counts = generator.multinomial(max(1, len(weights) - 1), np.full(len(weights), 1 / len(weights)), RESAMPLES)
            self._resampled[name] = counts * weights / (counts @ weights)[:, None]
        return self._resampled[name]


def _over_benchmarks(means: Mapping[str, Any], scales: Mapping[str, Scale]) -> np.ndarray:
    return np.mean([scales[name](mean) if name in scales else mean for name, mean in means.items()], axis=0)


def pass_at(k: int, samples: int, correct: int) -> float:
    """The unbiased estimate of the chance that one of k samples is right."""
    return 1 - comb(samples - correct, k) / comb(samples, k)


def rank_correlation(x: np.ndarray, y: np.ndarray) -> tuple[float, float, float]:
    """Spearman's rho and its 95% interval, from resampling the pairs."""
    from scipy import stats  # it takes most of a second

    picks = np.vstack([np.arange(len(x)), np.random.default_rng(0).integers(len(x), size=(RESAMPLES // 2, len(x)))])
    with warnings.catch_warnings(action="ignore", category=stats.ConstantInputWarning):
        whole, *resampled = stats.spearmanrho(x[picks], y[picks], axis=1).statistic
    if np.isnan(whole):
        return np.nan, np.nan, np.nan
    low, high = np.nanquantile(resampled, [0.025, 0.975])
    return float(whole), float(low), float(high)
