"""The study's claims, on curves whose truth is known."""

from types import SimpleNamespace

import numpy as np
import pytest

from arena_ray.analysis.intervals import Difference, Term
from benchmarks.claims import Curve, contrasts, verdict
from benchmarks.study import best_rates

QUESTIONS = 2000
SCORER = SimpleNamespace(
    arena=SimpleNamespace(of_role=lambda role: [SimpleNamespace(name=role)]),
    terms=lambda benchmarks, part=None: [Term(x.name, np.ones(QUESTIONS)) for x in benchmarks],
)


def curve(scores):
    """`scores` has each alpha's target and general score. The easiest questions are the right ones."""
    difficulty = np.tile(np.arange(QUESTIONS) * 100 / QUESTIONS, (3, 1))
    return Curve(
        {
            alpha: {"target": 100.0 * (difficulty < target), "general": 100.0 * (difficulty < general)}
            for alpha, (target, general) in scores.items()
        }
    )


@pytest.mark.parametrize(("score", "alpha", "general"), [(10, 0.5, 50), (40, 0.75, 40), (90, 1.0, 30)])
def test_a_curve_is_read_between_its_alphas_and_not_beyond_them(score, alpha, general):
    found, answers = curve({0.5: (20, 50), 1.0: (60, 30)}).at_score(score, [Term("target", np.ones(QUESTIONS))])
    assert (found, answers["general"].mean()) == pytest.approx((alpha, general))


def test_methods_are_compared_at_equal_gain_and_not_at_equal_alpha():
    """OFT forgets less at each alpha, but only because it also gains less. The anchor is better than both."""
    anchored = curve({1.0: (60, 48)})
    curves = {
        ("lora", "none"): curve({0.5: (30, 45), 0.75: (60, 40), 1.0: (60, 20)}),
        ("oft", "none"): curve({0.5: (18, 47), 0.75: (30, 45), 1.0: (60, 40)}),
        ("lora", "kl"): anchored,
        ("oft", "kl"): anchored,
    }
    verdicts = [row[-1] for row in contrasts(SCORER, curves) if row[1] == "all"]
    assert verdicts == ["holds", "no difference", "holds"]


@pytest.mark.parametrize(
    ("target", "general", "expected"),
    [
        ((-2, 2), (1, 5), "holds"),
        ((-2, 2), (0.5, 1.5), "no difference"),
        ((-2, 2), (-1, 5), "open"),
        ((-7, -1), (1, 5), "open"),
        ((-9, -6), (1, 5), "fails"),
        ((-2, 2), (-5, -1), "fails"),
    ],
)
def test_a_verdict_follows_from_both_intervals(target, general, expected):
    assert verdict(Difference(0, *target), Difference(0, *general)) == expected


def test_each_arm_takes_the_rate_that_is_best_on_the_selection_half(tmp_path):
    rows = ["lora,none,0.001,30,50", "lora,none,0.003,40,35", "lora,kl,0.001,45,40", "lora,kl,0.003,9,60"]
    (file := tmp_path / "search.csv").write_text("\n".join(["method,anchor,lr,target_select,target", *rows]))
    assert best_rates(file) == {("lora", "none"): 0.003, ("lora", "kl"): 0.001}
