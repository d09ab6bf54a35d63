"""The choice of a rate and of steps, on invented curves."""

import math

import numpy as np
import pytest

from arena_ray.analysis.pilots import DIVERGED, Fit, Setting, choose, lengths_up_to

NOISE = np.random.default_rng(0).normal(0, 0.2, (1000, 64))


def chosen(loss, drift=lambda run: 0, first=2e-3, most=256, steps_allowed=math.inf, searches_rate=True):
    """With the runs that it took. `loss` is that of a reply of one token."""
    runs = []

    def pilot(wanted):
        if runs and sum(run.steps for run in runs + wanted) > steps_allowed:
            return {}
        runs.extend(wanted)
        noisy = {run: loss(run) and loss(run) * (1 + NOISE[run.steps]) for run in wanted}
        return {run: DIVERGED if x is None else Fit(x, len(x), drift(run)) for run, x in noisy.items()}

    start, *longer = lengths_up_to(most)
    return choose(Setting(first, start), longer, searches_rate, pilot), runs


def bowl(best, floor=0):
    return lambda run: (1 + math.log(run.rate / best) ** 2) * max(64 / run.steps, floor)


@pytest.mark.parametrize("best", [2e-5, 2e-4, 2e-3, 6e-3, 5e-2])
def test_it_widens_until_the_best_rate_is_inside_and_then_trains_only_that(best):
    choice, runs = chosen(bowl(best))
    first = sorted(run.rate for run in runs if run.steps == 16)
    assert choice.run == (best, 256) and (best == 2e-5 or first[0] < best < first[-1])
    assert [sum(run.steps == steps for run in runs) for steps in (32, 64, 128, 256)] == [2, 1, 1, 1]


def test_a_rate_that_learns_a_little_faster_and_drifts_far_more_loses():
    def loss(run):
        return {7e-4: 1.0, 2e-3: 0.5, 6e-3: 0.45}.get(run.rate, 9) * 16 / run.steps

    assert chosen(loss)[0].run.rate == 6e-3 and chosen(loss, lambda run: 50 * run.rate)[0].run.rate == 2e-3


def test_it_stops_when_the_loss_does_and_takes_the_lower_of_the_last_two():
    assert chosen(bowl(2e-3, floor=1), most=4096)[0].run.steps in (64, 128)
    choice, runs = chosen(lambda run: 1 + abs(math.log2(run.steps / 64)), searches_rate=False, most=4096)
    assert choice.run == (2e-3, 64) and runs[-1].steps == 128 and "stopped falling" in choice.reason
    assert chosen(lambda run: 4 / run.steps, searches_rate=False)[0] == ((2e-3, 64), "the held-out replies were learnt")


def test_where_the_loss_has_stopped_the_run_that_drifts_less_is_taken():
    def drift(run):
        return 50 * run.rate + 4 / run.steps

    choice, _ = chosen(lambda run: {(2e-3, 16): 0.5, (6e-3, 16): 0.2, (2e-3, 32): 0.22}.get(run, 9), drift)
    assert choice == ((2e-3, 32), "the held-out loss had stopped falling")


def test_it_goes_below_rates_that_diverge():
    assert chosen(lambda run: None if run.rate > 1e-4 else bowl(1e-4)(run))[0].run == (7e-5, 256)


def test_less_time_gives_fewer_runs_and_never_none():
    found = [chosen(bowl(6e-3), steps_allowed=allowed) for allowed in (0, 47, 200, 400)]
    assert [choice.run for choice, _ in found] == [(2e-3, 16), (2e-3, 16), (6e-3, 64), (6e-3, 128)]
    assert all("budget" in choice.reason for choice, _ in found)
