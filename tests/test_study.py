"""The study's contrast, on curves whose truth is known."""

import numpy as np
import pytest

from arena_ray.analysis.intervals import Difference
from benchmarks.study_design import GENERAL, TARGET, at_equal_gain, best_alpha, contrast, power, verdict

HARDNESS = np.arange(2000) / 20


def answers(targets, general):
    """With a target score for each seed. The easiest questions are the right ones."""
    scores = {TARGET: targets} | dict.fromkeys(GENERAL, [general] * len(targets))
    return {name: 100.0 * (np.array(x)[:, None] > HARDNESS) for name, x in scores.items()}


@pytest.mark.parametrize(
    ("wanted", "weights"), [(10, {0: 0.5, 0.5: 0.5}), (50, {0.5: 0.25, 0.8: 0.75}), (90, {0.8: 1}), (-1, {0: 1})]
)
def test_the_best_alpha_is_the_least_that_reaches_the_score_or_else_the_nearest(wanted, weights):
    assert best_alpha({0: 0, 0.5: 20, 0.8: 60, 1: 55}, wanted) == pytest.approx(weights)


def test_each_seed_is_rewound_to_its_own_anchored_runs_gain():
    curve = {0: answers([0, 0], 20), 0.5: answers([30, 30], 12), 1: answers([50, 50], 4)}
    anchored = answers([32, 42], 18)
    rewound, alphas = at_equal_gain(anchored, curve)
    assert alphas == pytest.approx([0.5, 0.75])
    assert contrast(anchored, rewound, [TARGET]).value == pytest.approx(2)
    assert contrast(anchored, rewound, GENERAL).value == pytest.approx(18 - (12 + 8) / 2)


@pytest.mark.parametrize(
    ("interval", "expected"), [((1, 5), "holds"), ((0.5, 1.5), "no difference"), ((-1, 5), "open"), ((-5, -1), "fails")]
)
def test_the_verdict_follows_from_the_interval(interval, expected):
    assert verdict(Difference(0, *interval)) == expected


def test_the_design_has_power_and_seldom_finds_what_is_not_there():
    assert power(7, runs=300) >= 0.8 and power(0, runs=300) <= 0.04
