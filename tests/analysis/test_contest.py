"""The rule that picks a point, on verdicts that are made to order."""

from dataclasses import replace

import numpy as np
import pytest

from arena_ray.analysis.contest import Contest, Entrant
from arena_ray.analysis.intervals import Term
from arena_ray.analysis.race import race, rungs_up_to
from arena_ray.analysis.rules import Limit, Rules
from benchmarks import race as simulation

SIZE = 4000
NAMES = ("target", "facts", "puzzles", "everyday")
EASE = {name: np.random.default_rng(seed).permutation(SIZE)[None] / SIZE for seed, name in enumerate(NAMES)}
TARGET, FACTS, PUZZLES, EVERYDAY = (Term(name, np.ones(SIZE)) for name in NAMES)
RULES = Rules([TARGET], [FACTS, PUZZLES], [EVERYDAY])
EVERY, HALF = dict.fromkeys(NAMES, SIZE), dict.fromkeys(NAMES, SIZE // 2)


def entrant(target, facts=0, puzzles=0, everyday=0, **options):
    """Its changes from a base that scores 50."""
    changes = dict(zip(NAMES, (target, facts, puzzles, everyday), strict=True))
    return Entrant({x: 100.0 * (EASE[x] < 0.5 + changes[x] / 100 - 1e-9) for x in NAMES}, EVERY, **options)


BASE = entrant(0)


def outcome(*entrants, **rules):
    return race(replace(RULES, **rules), [HALF], BASE, entrants)


def limit(points, *terms):
    return [Limit(terms or (FACTS, PUZZLES), points)]


def test_of_those_with_nearly_the_best_gain_the_one_that_forgets_least_wins():
    assert outcome(entrant(40, -6), entrant(39, -2), entrant(30, 0)).recommended == 1
    assert outcome(entrant(40, kl=1), entrant(39.5, kl=0.5), entrant(30, kl=0.1)).recommended == 1


def test_a_gain_on_one_general_benchmark_offsets_no_loss_on_another():
    assert outcome(entrant(40, -8, +30), entrant(40, -2, -2)).recommended == 1
    assert outcome(entrant(40, -8, +30), limits=limit(3)).recommended is None


@pytest.mark.parametrize("gain", [-11.6, 0])
def test_the_base_is_kept_unless_a_gain_is_shown(gain):
    found = outcome(entrant(gain), entrant(gain - 5))
    assert found.is_over and found.best == 0 and found.recommended is None


@pytest.mark.parametrize(
    "broken", [entrant(45, facts=-14), entrant(45, puzzles=-14, facts=40), entrant(45, everyday=-3)]
)
def test_a_point_that_loses_over_a_fifth_or_breaks_replies_wins_only_if_only_the_task_matters(broken):
    found = outcome(broken, entrant(20, -9))
    assert found.barred == {0: "task_only"} and found.recommended == 1
    assert outcome(broken, entrant(20, -9), only_task=True).recommended == 0


def test_a_limit_must_be_shown_to_hold_and_bars_the_larger_alphas_of_a_point_that_breaks_it():
    assert [outcome(entrant(40, -2.9, -2.9), limits=limit(3), of_bound=x).recommended for x in (True, False)] == [
        None,
        0,
    ]
    assert outcome(entrant(40, -4), entrant(30), limits=limit(3, FACTS)).recommended == 1
    line = [entrant(10 * n, loss, loss, alpha=n / 4, line="lora") for n, loss in ((1, -1), (2, -5), (3, 0))]
    assert outcome(*line, limits=limit(3)).recommended == 0


def test_nothing_that_breaks_a_limit_on_the_test_half_is_recommended():
    lucky = entrant(40).by_question | {
        "facts": np.hstack([BASE.by_question["facts"][:, :2000], entrant(0, -5).by_question["facts"][:, 2000:]])
    }
    assert outcome(Entrant(lucky, EVERY), limits=limit(4, FACTS)).recommended is None
    assert outcome(Entrant(lucky, EVERY), limits=limit(6, FACTS)).recommended == 0


def test_the_seed_to_export_is_the_best_of_those_that_are_sound():
    seeds = [entrant(45, everyday=-1.2), entrant(30), entrant(40)]
    pooled = Entrant({x: np.vstack([seed.by_question[x] for seed in seeds]) for x in NAMES}, EVERY)
    assert (outcome(pooled).recommended, outcome(pooled).seed) == (0, 2)


def test_a_question_on_which_the_grader_failed_counts_for_nobody():
    """It failed on just those that the better point gets right and the base wrong."""
    better, worse = entrant(30), entrant(28)
    failed = (EASE["target"] > 0.5) & (EASE["target"] < 0.6)
    ungraded = Entrant(better.by_question | {"target": np.where(failed, np.nan, better.by_question["target"])}, EVERY)
    contest = Contest(RULES, BASE.by_question, [ungraded, worse])
    assert contest.gains == pytest.approx([20 / 0.9, 18 / 0.9], abs=0.1)


def test_a_race_asks_for_whole_shards_and_decides_from_them_alone():
    entrants, rungs = [entrant(n) for n in (0, 5, 10, 17, 20)], rungs_up_to(HALF, 64)
    assert [rung["target"] for rung in rungs] == [64, 128, 192, 320, 512, 768, 1152, 1728, 2000]
    whole, asked = race(RULES, rungs, BASE, entrants), [dict.fromkeys(NAMES, 0)] * 5
    while True:
        seen = [
            Entrant({x: np.where(np.arange(SIZE) < rung[x], one.by_question[x], np.nan) for x in NAMES}, rung)
            for one, rung in zip(entrants, asked, strict=True)
        ]
        if (found := race(RULES, rungs, BASE, seen)).is_over:
            break
        asked = found.asked
    assert found == whole and found.recommended == 4
    counts = [rung["target"] for rung in asked]
    assert counts == sorted(counts) and counts[0] < 200 and counts[-1] == SIZE


def test_in_simulation_no_gain_is_invented_and_a_limit_holds_without_barring_everything():
    """`make bench ONLY=race` makes ten times as many runs."""
    assert simulation.without_a_gain(100) <= 0.05
    found = simulation.under_a_limit(100)
    assert found["exceed_it"] <= 0.1 and min(found["exported"], found["exported_alone_at_half"]) >= 0.8


def test_in_simulation_a_race_picks_the_full_grids_point_at_a_fraction_of_the_cost():
    found = simulation.raced_and_full(10)
    assert found["same_pick"] >= 0.8 and found["ratio"] <= 0.25


def test_a_gain_that_only_all_questions_can_show_counts_unless_many_points_had_the_chance():
    """It gains on one question in 400. That is five questions of the test half."""
    scores = BASE.by_question["target"].copy()
    scores[0, np.flatnonzero(scores[0] == 0)[::200]] = 100
    slight = replace(BASE, by_question=BASE.by_question | {"target": scores})
    assert outcome(slight).recommended == 0
    assert outcome(slight, *[entrant(-20)] * 20).recommended is None
