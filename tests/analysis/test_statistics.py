from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import spearmanr

from arena_ray.analysis.intervals import Bootstrap, pass_at, rank_correlation
from arena_ray.analysis.pareto import choose, hypervolume, on_front
from arena_ray.scoring.ranking import finalists
from arena_ray.scoring.scorer import Change, RoleScore


@pytest.mark.parametrize(("sizes", "samples"), [((500, 40, 30), 16), ((200, 100, 50), 1), ((48,), 1)])
def test_intervals_cover_the_true_change(sizes, samples):
    """Questions differ in difficulty, which both models share, and each benchmark changes by its own amount."""
    generator, runs = np.random.default_rng(0), 2000
    shrinks = dict(zip("abc", (0.7, 0.9, 0.5), strict=True))
    bootstrap = Bootstrap({name: np.ones(size) for name, size in zip(shrinks, sizes, strict=False)})
    truth, covered = np.mean([50 * (shrink - 1) for shrink in list(shrinks.values())[: len(sizes)]]), 0
    for _ in range(runs):
        chances = {name: generator.beta(0.7, 0.7, size) for name, size in zip(shrinks, sizes, strict=False)}
        base = {name: 100 * generator.binomial(samples, x) / samples for name, x in chances.items()}
        tuned = {name: 100 * generator.binomial(samples, shrinks[name] * x) / samples for name, x in chances.items()}
        _, low, high = bootstrap.change(tuned, base)
        covered += low <= truth <= high
    print(f"coverage {sizes} x {samples}: {covered / runs:.3f}")
    assert 0.93 <= covered / runs <= 0.97


def test_benchmarks_count_the_same_and_a_change_is_paired():
    values = {"small": np.array([100.0, 0]), "large": np.arange(100.0)}
    bootstrap = Bootstrap({"small": np.array([3.0, 1]), "large": np.ones(100)})
    assert bootstrap.mean(values) == (75 + 49.5) / 2
    assert bootstrap.change({name: x + 2 for name, x in values.items()}, values) == pytest.approx((2, 2, 2))


def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample():
    subsets = list(combinations([1, 1, 0, 0, 0, 0, 0], 3))
    assert pass_at(3, 7, 2) == pytest.approx(sum(map(any, subsets)) / len(subsets))


@pytest.mark.parametrize("seed", range(20))
def test_front_hypervolume_and_correlation_match_brute_force(seed):
    target, general = np.random.default_rng(seed).integers(0, 8, (2, 12)).astype(float)
    points = list(zip(target, general, strict=True))
    assert list(on_front(target, general)) == [
        not any(q != p and q[0] >= p[0] and q[1] >= p[1] for q in points) for p in points
    ]
    cells = sum(any(t > i and g > j for t, g in points) for i in range(8) for j in range(8))
    assert hypervolume(target, general) == pytest.approx(cells / 100)
    rho, low, high = rank_correlation(target, general)
    assert rho == pytest.approx(spearmanr(target, general).statistic) and low <= rho <= high


def test_choosing():
    changes = [(2, 0), (5, -1), (20, -9), (1, -30)]
    assert [choose(changes, limit) for limit in (None, 1, 0)] == [2, 1, 0]
    assert choose(changes[2:], 1) == 0


def test_finalists_are_read_off_the_curve_and_not_off_one_lucky_point():
    def row(alpha, target, general):
        return SimpleNamespace(
            alpha=alpha, target=RoleScore(delta=Change(target)), general=RoleScore(delta=Change(general))
        )

    rows = [row(x / 10, 2 * x, -((x / 3) ** 3)) for x in range(11)]
    assert [x.alpha for x in finalists(rows, 2.5)] == [0.4, 0.3]
    rows[9] = row(0.9, 18, 0)
    assert all(x.alpha < 0.9 for x in finalists(rows, 2.5))
