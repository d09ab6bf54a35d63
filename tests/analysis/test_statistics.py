import tracemalloc
from itertools import combinations

import numpy as np
import pytest
from scipy.stats import spearmanr, ttest_rel

from arena_ray.analysis.intervals import (
    Standings,
    Term,
    detectable,
    difference,
    pass_at,
    rank_correlation,
    resampled_changes,
)
from arena_ray.analysis.pareto import on_front

RUNS = 1000


def coverage(truth, draw, terms):
    found = [difference(*draw(), terms) for _ in range(RUNS)]
    covered = np.mean([x.low <= truth <= x.high for x in found])
    print(f"coverage {covered:.3f}, width {np.mean([x.high - x.low for x in found]):.1f}")
    return covered


@pytest.mark.parametrize(("sizes", "samples"), [((500, 40, 30), 16), ((200, 100, 50), 1), ((48,), 1)])
def test_intervals_cover_the_true_change(sizes, samples):
    """Questions differ in difficulty, which both models share, and each benchmark changes by its own amount."""
    generator, shrinks = np.random.default_rng(0), dict(zip("abc", (0.7, 0.9, 0.5)[: len(sizes)], strict=False))
    terms = [
        Term(name, np.ones(size), 1 / len(sizes), 100 / samples**0.5) for name, size in zip(shrinks, sizes, strict=True)
    ]

    def draw():
        chances = {x.name: generator.beta(0.7, 0.7, (1, len(x.weights))) for x in terms}
        base = {name: 100 * generator.binomial(samples, x) / samples for name, x in chances.items()}
        return {
            name: 100 * generator.binomial(samples, shrinks[name] * x) / samples for name, x in chances.items()
        }, base

    assert 0.93 <= coverage(np.mean([50 * (shrink - 1) for shrink in shrinks.values()]), draw, terms) <= 0.98


@pytest.mark.parametrize(("questions", "lost"), [(4, 0.3), (8, 0.1), (24, 0.05), (24, 0.12), (200, 0.01), (24, 0.95)])
def test_they_hold_their_level_with_few_questions_and_where_answers_are_mostly_equal(questions, lost):
    generator, base = np.random.default_rng(0), {"a": np.full((1, questions), 100.0)}

    def draw():
        return {"a": 100.0 * (generator.random((1, questions)) > lost)}, base

    assert coverage(-100 * lost, draw, [Term("a", np.ones(questions))]) >= 0.93
    assert difference(base, base, [Term("a", np.ones(questions))]).high > 100 / questions


@pytest.mark.parametrize(("seeds", "seed_sd"), [(2, 0.1), (2, 0.05), (3, 0.05), (5, 0.1), (3, 0)])
def test_they_cover_the_seeds_as_well_as_the_questions(seeds, seed_sd):
    generator = np.random.default_rng(0)

    def draw():
        ease = generator.random((1, 400))
        own = np.where(generator.random((seeds, 400)) < 0.2, generator.random((seeds, 400)), ease)
        return {"a": 100.0 * (own < 0.6 + generator.normal(0, seed_sd, (seeds, 1)))}, {"a": 100.0 * (ease < 0.5)}

    assert coverage(10, draw, [Term("a", np.ones(400))]) >= 0.93


@pytest.mark.parametrize(("seeds", "own_sd"), [(2, 0), (3, 0), (3, 0.01), (5, 0.03)])
def test_two_alphas_of_the_same_runs_are_compared_seed_by_seed(seeds, own_sd):
    """A run's luck, of 8 points, is in both of its alphas. Unpaired, it would make the interval ±20 or wider."""
    generator, terms = np.random.default_rng(0), [Term("a", np.ones(400))]

    def draw():
        ease = np.where(generator.random((seeds, 400)) < 0.2, generator.random((seeds, 400)), generator.random(400))
        luck = generator.normal(0.5, 0.08, (seeds, 1))
        return tuple({"a": 100.0 * (ease < luck + x + generator.normal(0, own_sd, (seeds, 1)))} for x in (0.02, 0))

    assert coverage(2, draw, terms) >= 0.94
    found = [difference(*draw(), terms) for _ in range(50)]
    assert np.median([x.high - x.value for x in found]) < 8


def test_a_benchmarks_tasks_count_the_same_in_each_half():
    """The first half has three questions of one task and one of the other, as where BBH's sizes differ."""
    term = Term("bbh", np.array([1, 1, 1, 2, 1, 1, 1, 2, 2, 0.0]), strata=np.array([0, 0, 0, 1, 0, 0, 0, 1, 1, 1]))
    values = {"bbh": 100.0 * term.strata[None]}
    assert [Standings([values], [half]).scores[0] for half in (term.between(0, 4), term.between(4))] == [50, 50]


def test_on_continuous_values_it_is_the_paired_t_interval():
    a, b = np.random.default_rng(0).normal(size=(2, 1, 12))
    found = difference({"x": a}, {"x": b}, [Term("x", np.ones(12), spread=0)])
    assert (found.low, found.high) == pytest.approx(tuple(ttest_rel(a[0], b[0]).confidence_interval()))


def test_benchmarks_count_by_their_share_and_questions_by_their_weight():
    values = {"small": np.array([[100.0, 0]]), "large": np.arange(100.0)[None]}
    terms = [Term("small", np.array([3.0, 1]), 0.5), Term("large", np.ones(100), 0.5)]
    assert Standings([values], terms).scores == pytest.approx([(75 + 49.5) / 2])


def test_fifty_thousand_questions_take_little_memory():
    a, b = ({"x": 100.0 * x} for x in np.random.default_rng(0).integers(2, size=(2, 1, 50_000)))
    terms = [Term("x", np.ones(50_000))]
    tracemalloc.start()
    found, draws = difference(a, b, terms), resampled_changes([a], b, terms, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 and np.quantile(draws, [0.025, 0.975]) == pytest.approx([found.low, found.high], abs=0.1)


def test_a_detectable_difference_is_detected_four_times_in_five():
    generator, terms = np.random.default_rng(0), [Term("a", np.ones(1000))]
    gap, base = detectable(terms, 0.2) / 100, {"a": np.zeros((1, 1000))}
    draws = generator.choice([100.0, -100, 0], (RUNS, 1, 1000), p=[0.1 + gap / 2, 0.1 - gap / 2, 0.8])
    assert np.mean([difference({"a": x}, base, terms).low > 0 for x in draws]) == pytest.approx(0.8, abs=0.04)


def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample():
    subsets = list(combinations([1, 1, 0, 0, 0, 0, 0], 3))
    assert pass_at(3, 7, 2) == pytest.approx(sum(map(any, subsets)) / len(subsets))


@pytest.mark.parametrize("seed", range(20))
def test_front_and_correlation_match_brute_force(seed):
    target, general = np.random.default_rng(seed).integers(0, 8, (2, 12)).astype(float)
    points = list(zip(target, general, strict=True))
    assert list(on_front(target, general)) == [
        not any(q != p and q[0] >= p[0] and q[1] >= p[1] for q in points) for p in points
    ]
    rho, low, high = rank_correlation(target, general)
    assert rho == pytest.approx(spearmanr(target, general).statistic) and low <= rho <= high
