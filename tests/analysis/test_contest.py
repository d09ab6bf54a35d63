import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from arena_ray.analysis.contest import Contest, Entrant, Rules
from arena_ray.analysis.intervals import Term
from arena_ray.analysis.race import looks_at, race

SIZE = 4000
EASE = {name: np.random.default_rng(seed).permutation(SIZE)[None] / SIZE for seed, name in enumerate("tgh")}
RULES = Rules([Term("t", np.ones(SIZE))], [Term(name, np.ones(SIZE), 0.5) for name in "gh"])


def entrant(target, general, other=None, **options):
    """Its changes from a base that scores 50."""
    changes = {"t": target, "g": general, "h": general if other is None else other}
    return Entrant({name: 100.0 * (EASE[name] < 0.5 + changes[name] / 100 - 1e-9) for name in EASE}, **options)


BASE = entrant(0, 0).answers


def contest(entrants, **rules):
    return Contest(replace(RULES, **rules), BASE, entrants)


def test_the_best_has_the_largest_sum_or_the_largest_gain_within_the_limits():
    entrants = [entrant(2, 0), entrant(5, -1), entrant(20, -9), entrant(1, -30), entrant(6, -20, 20)]
    assert [contest(entrants[:4], max_drop=limit).order[0] for limit in (None, 1, 0)] == [2, 1, 0]
    assert contest(entrants[2:4], max_drop=1).order[0] == 0
    assert [contest(entrants, max_drop=1, max_drops=single).order[0] for single in ({}, {"g": 5})] == [4, 1]
    assert contest(entrants[:4], max_drop=1, of_bound=True).order[0] == 0
    assert contest([entrant(0, -n, alpha=n / 4) for n in range(4)], target=[], max_drop=2).order[0] == 2


def test_a_point_is_ruled_out_only_by_one_that_is_better_whichever_keeps_the_limit():
    entrants = [entrant(10, -1), entrant(5, 2), entrant(30, -1.1), entrant(40, -9), entrant(1, 3)]
    assert contest(entrants, max_drop=1).ruled_out().tolist() == [False, False, False, True, True]
    assert contest([entrant(10, 0), entrant(9.95, 0), entrant(8, 0)]).ruled_out().tolist() == [False, False, True]


def test_less_drift_is_preferred_only_where_it_is_shown_to_cost_less_than_the_tolerance():
    entrants = [entrant(10, 0, kl=1), entrant(9.8, 0, kl=0.5), entrant(9.05, 0, kl=0.1)]
    assert [contest(entrants, tolerance=x).preferred() for x in (0, 1, 2)] == [0, 1, 2]


def test_a_race_asks_for_whole_shards_and_decides_from_them_alone():
    entrants, looks = [entrant(n, 0) for n in (0, 5, 10, 19, 20)], looks_at(dict.fromkeys(EASE, SIZE // 2), 64)
    assert [look["t"] for look in looks] == [64, 128, 192, 320, 512, 768, 1152, 1728, 2000]
    whole = race(RULES, looks, BASE, entrants)
    asked, outcome = [dict.fromkeys(EASE, 0)] * 5, None
    while outcome is None or outcome.best is None:
        seen = [
            {x: np.where(np.arange(SIZE) < look[x], one.answers[x], np.nan) for x in EASE}
            for one, look in zip(entrants, asked, strict=True)
        ]
        outcome = race(RULES, looks, BASE, list(map(Entrant, seen)))
        asked = outcome.asked
    assert (outcome.asked, outcome.survivors, outcome.recommended) == (whole.asked, whole.survivors, 4)
    counts = [look["t"] for look in asked]
    assert counts == sorted(counts) and counts[0] < 200 and counts[-1] == SIZE


def test_so_many_questions_would_settle_a_tie():
    def outcome(size):
        rules = RULES.on_first(dict.fromkeys(EASE, size))
        return race(rules, [dict.fromkeys(EASE, size)], BASE, [entrant(10, 0), entrant(8, 0)])

    tied = outcome(100)
    assert tied.rival is not None and tied.times_more_questions > 1
    assert outcome(min(SIZE, 2 * round(100 * tied.times_more_questions))).rival is None


@pytest.mark.parametrize("grid", ["spread", "tied"])
def test_on_real_verdicts_a_race_keeps_the_best_point_at_a_fraction_of_the_cost(grid):
    """`make bench ONLY=race` makes ten times as many runs."""
    simulation = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/race.py"))
    raced, full = simulation["simulate"](simulation["grids"]()[grid], 100).values()
    for found in (raced, full):
        assert found["holds_the_best"] >= 0.93 and min(found["target_covered"], found["general_covered"]) >= 0.9
    assert raced["regret"] <= full["regret"] + 0.5 and raced["share"] <= {"spread": 0.2, "tied": 0.7}[grid]
