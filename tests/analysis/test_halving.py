"""The rules of successive halving, on made-up pilots."""

import numpy as np
import pytest
from scipy import stats

from arena_ray.analysis.halving import DIVERGED, Fit, are_tied, has_clearly_fallen, rungs, standard_error, survivors

ROWS, TOKENS = 64, 256
HARDNESS = np.random.default_rng(0).exponential(size=ROWS)


def fit(loss, drift=0.0, noise=0.0, seed=0):
    """Its rows are as hard as those of every other, but for the noise."""
    wobble = np.random.default_rng(seed).normal(size=ROWS)
    return Fit(loss * TOKENS / ROWS + HARDNESS - HARDNESS.mean() + noise * (wobble - wobble.mean()), TOKENS, drift)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(4, [4]), (31, [16]), (32, [16]), (100, [25, 50]), (128, [16, 32, 64]), (4096, [256, 512, 1024, 2048])],
)
def test_rungs_double_from_a_sixteenth_of_the_run_and_from_no_fewer_than_16_steps(steps, expected):
    assert [round(share * steps) for share in rungs(steps)] == expected


def test_the_standard_error_is_that_of_a_paired_test():
    first, second = fit(1.0, noise=0.3, seed=1), fit(1.1, noise=0.3, seed=2)
    expected = stats.sem(first.losses - second.losses, ddof=0) * ROWS / TOKENS
    assert standard_error(first, second) == pytest.approx(expected)
    fewer = Fit(second.losses[:32], TOKENS // 2, 0.0)
    assert standard_error(first, fewer) > 2 * expected


def test_drift_counts_beside_the_loss():
    assert survivors([fit(0.5, drift=0.4), fit(0.7, drift=0.1), fit(2.0)], [3e-3, 1e-3, 3e-4], 2) == [1, 0]


def test_of_rates_that_cannot_be_told_apart_the_lower_goes_on():
    low, high = fit(0.51, noise=0.5, seed=1), fit(0.5, noise=0.5, seed=2)
    assert are_tied(low, high) and survivors([high, low], [3e-3, 1e-3], 1) == [1]
    assert survivors([high, fit(0.8, noise=0.5, seed=1)], [3e-3, 1e-3], 1) == [0]


def test_a_pilot_that_diverged_or_has_no_finite_loss_never_survives():
    assert survivors([DIVERGED, fit(np.nan), fit(0.1, drift=np.nan), fit(9.0)], [1, 2, 3, 4], 2) == [3]


def test_a_fall_counts_only_beyond_the_noise():
    falls = [
        has_clearly_fallen(fit(1.0), Fit(fit(1.0).losses + x, TOKENS, 0))
        for x in np.random.default_rng(0).normal(size=(400, ROWS))
    ]
    assert np.mean(falls) < 0.05
    assert has_clearly_fallen(fit(1.0), fit(0.8, noise=1.0)) and not has_clearly_fallen(fit(1.0), DIVERGED)
